"""Turns the records of one file into what a task takes: a value and its label."""

import os
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from qualify.config.annotations import Truth, of_record
from qualify.config.columns import WORDS, Columns, plain
from qualify.config.media import is_media
from qualify.config.records import format_of, read_records
from qualify.config.sample_file import TOP_ROWS, SampleError, SampleFile

_LIST_OF_ONE = re.compile(r"""\[(['"]?)([^'",]*)\1\]""")  # As pandas writes it to CSV.
_NAME_THEM = "Name the items of a row in order, such as text and pair, or:"


class Rows:
    def __init__(self, file: SampleFile, form: str, custom: bool) -> None:
        """A `custom` task may take what no built-in one does, so it gets that as it is."""
        self._file, self._keys, self._form = file, file.keys, form
        self._custom = custom or form == "record"
        self.kind = format_of(file, form)
        self.taken: dict[str, str] = {}
        self._found_in: tuple[list[str], Columns] | None = None

    def __iter__(self) -> Iterator[tuple[int, Any, str | None, Truth | None]]:
        """Each row's number, value and labels. A row without an input has the value None."""
        records = read_records(self._file, self.kind, self._form, self._custom)
        top = list(islice(records, TOP_ROWS)) if self._form == "text" else []
        pairs = [record for _, record in top if _is_pair(record)]
        if not self._keys.columns and any(map(_like_labels, zip(*pairs))):
            problem = f"has rows that may be pairs of texts, or texts with labels. {_NAME_THEM}"
            raise SampleError(problem, columns=["text", "label"])
        for number, record in chain(top, records):
            try:
                truth = of_record(record) if isinstance(record, dict) else None
                value, label = self._sample(record)
                # Tags are for these very words, whatever other text the record has.
                value = (
                    " ".join(truth.words) if truth and truth.words and not self._custom else value
                )
                yield number, value, label, truth
            except SampleError as error:
                raise SampleError(f"row {number} {error}", **error.fix) from None

    def _sample(self, record: Any) -> tuple[Any, str | None]:
        if isinstance(record, list) and (names := self._keys.columns):
            if len(record) != len(names):
                raise SampleError(f"has {len(record)} items, but `columns` has {len(names)}.")
            record = None if record == names else dict(zip(names, record))
        if isinstance(record, dict):
            return self._object(record)
        if _is_empty(record):
            return None, None
        if isinstance(record, str):
            return self._path(record) if self._form == "file" else self._text(record), None
        arrays = self._form == "file" and isinstance(record, list) and str not in map(type, record)
        if not (self._custom or arrays or (self._form == "text" and _is_pair(record))):
            raise SampleError(f"is not an input alone. {_NAME_THEM}", columns=["text", "label"])
        return record, None

    def _object(self, record: dict[str, Any]) -> tuple[Any, str | None]:
        if {plain(name) for name in record} <= {"label", "id"} and not self._keys.text:
            return None, None
        asks = "state" in record and isinstance(record.get("question"), dict)  # For laya.
        if asks or not self._found_in or self._found_in[0] != list(record):
            form = "record" if asks else self._form
            self._found_in = list(record), Columns.find(list(record), self._keys, form)
            self.taken |= self._found_in[1].taken
        columns = self._found_in[1]
        label = _label(record[columns.label]) if columns.label else None
        if not columns.text:
            if not (self._custom or asks):
                raise SampleError("has no field that is known as the input. Name it:", text="FIELD")
            return {k: self._field(v) for k, v in record.items() if k != columns.label}, label
        value, pair = record[columns.text], record[columns.pair] if columns.pair else None
        if _is_empty(value):
            return None, None
        if columns.names_file:
            if record.get("offset") not in (None, "", 0, "0", "0.0"):
                raise SampleError("has an `offset` into its file. Save each part as a file.")
            return self._path(value), label
        value = self._text(value, plain(columns.text) in WORDS)
        return (value if _is_empty(pair) else (value, self._text(pair))), label

    def _text(self, value: Any, words: bool = False) -> Any:
        if self._form != "text":
            return self._field(value)
        split = isinstance(value, list) and {*map(type, value)} == {str}
        if split and (words or not self._custom):
            return " ".join(value)
        if words and isinstance(value, str) and re.fullmatch(r"\[['\"].*['\"]\]", value, re.S):
            raise SampleError("holds a list that is written as text. Save the file as JSONL.")
        if isinstance(value, str | int | float):
            return str(value)
        if not self._custom:
            raise SampleError("holds no text as its input. Name a field that does:", text="FIELD")
        return value

    def _path(self, name: Any) -> Path:
        if self._form == "text" and not self._custom:
            raise SampleError("names a file, but the task reads text. Name it:", text="COLUMN")
        if not isinstance(name, str):
            raise SampleError("holds no path. Save the files in a folder, and give that or paths.")
        for spelling in (name, name.replace("\\", "/")):
            if os.path.isfile(path := self._file.path.parent / spelling):
                return path
        if name.startswith("/"):
            raise SampleError(
                "has an absolute path that is not on this machine, as Label Studio's exports do. "
                f"Cut its start, so that it is relative to {self._file.path.name}."
            )
        raise SampleError(
            f"names no file that exists. Paths are relative to {self._file.path.name}. Mend the "
            "path, or name the column of paths with `text`."
        )

    def _field(self, value: Any) -> Any:
        """A custom task cannot know where the table lies, so a file's name becomes its path."""
        if not (isinstance(value, str) and re.fullmatch(r"[^:\n]{1,500}\.[A-Za-z]\w\w\w?", value)):
            return value
        listed = self.kind == "table" and " " not in value and is_media(Path(value))
        there = os.path.isfile(self._file.path.parent / value)
        return self._path(value) if listed or there else value


def _is_empty(value: Any) -> bool:
    return value in (None, "", []) or value != value


def _is_pair(record: Any) -> bool:
    return isinstance(record, list) and list(map(type, record)) == [str, str]


def _like_labels(cells: tuple[str, ...]) -> bool:
    """Lone words, or a few short phrases that keep coming back."""
    short = all(len(cell.split()) <= 3 and len(cell) <= 40 for cell in cells)
    lone = all(cell.isascii() and " " not in cell for cell in cells)
    return short and (lone or 2 * len(set(cells)) <= len(cells))


def _label(value: Any) -> str | None:
    """An empty cell is an empty label, as a recording of silence has. A null is no label."""
    if value is None or value != value:
        return None
    if isinstance(value, list):  # Annotation tools write even one label in a list.
        value = ", ".join(map(str, value))
    text = str(value).strip()
    return listed[2] if (listed := _LIST_OF_ONE.fullmatch(text)) else text
