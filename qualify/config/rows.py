"""Turns the records of one file into what a task takes: a value and its label.

The task's `sample_form` says what a value is. For "text" it is a text or a pair of texts, for
"file" it is a path, and for "record" it is all of the record's fields but the label.
"""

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
_PRINTED_LIST = re.compile(r"\[['\"].*['\"]\]", re.S)
_FILE_NAME = re.compile(r"[^:\n]{1,500}\.[A-Za-z]\w\w\w?")
_NO_OFFSET = (None, "", 0, "0", "0.0")
_MOST_LABEL_WORDS = 3  # Anything longer is taken for a text.
_MOST_LABEL_LETTERS = 40
_NAME_THEM = "Name the items of a row in order, such as text and pair, or:"


class Rows:
    """The samples of one file, to be iterated over.

    A `custom` task may take values that no built-in one does, so it gets those as they are.

    Attributes:
        file_format: The file's format, such as "table" or "jsonl".
        taken: The columns that have been used so far, by their role.
    """

    def __init__(self, file: SampleFile, form: str, custom: bool) -> None:
        self._file = file
        self._keys = file.keys
        self._form = form
        self._custom = custom or form == "record"
        self.file_format = format_of(file, form)
        self.taken: dict[str, str] = {}
        self._last_fields: list[str] | None = None
        self._last_columns = Columns()

    def __iter__(self) -> Iterator[tuple[int, Any, str | None, Truth | None]]:
        """Yield each row's number, value, label and `Truth`. An empty row's value is None."""
        records = read_records(self._file, self.file_format, self._form, self._custom)
        top = list(islice(records, TOP_ROWS)) if self._form == "text" else []
        self._require_clear_pairs([record for _, record in top])
        for number, record in chain(top, records):
            try:
                truth = of_record(record) if isinstance(record, dict) else None
                value, label = self._value_and_label(record)
                # Tags are for these very words, whatever other text the record has.
                if truth and truth.words and not self._custom:
                    value = " ".join(truth.words)
                yield number, value, label, truth
            except SampleError as error:
                raise SampleError(f"row {number} {error}", **error.fix) from None

    def _require_clear_pairs(self, records: list[Any]) -> None:
        """Raise `SampleError` if lists of two strings could each be a text and its label."""
        pairs = [record for record in records if _is_pair(record)]
        if not self._keys.columns and any(_look_like_labels(column) for column in zip(*pairs)):
            problem = f"has rows that may be pairs of texts, or texts with labels. {_NAME_THEM}"
            raise SampleError(problem, columns=["text", "label"])

    def _value_and_label(self, record: Any) -> tuple[Any, str | None]:
        """Read any record. Only one with named fields can have a label."""
        names = self._keys.columns
        if isinstance(record, list) and names:
            if len(record) != len(names):
                raise SampleError(f"has {len(record)} items, but `columns` has {len(names)}.")
            if record == names:  # It is a header.
                return None, None
            record = dict(zip(names, record))
        if isinstance(record, dict):
            return self._from_fields(record)
        if _is_empty(record):
            return None, None
        if isinstance(record, str):
            value = self._path(record) if self._form == "file" else self._text(record)
            return value, None
        is_array = (
            self._form == "file" and isinstance(record, list) and str not in map(type, record)
        )
        is_text_pair = self._form == "text" and _is_pair(record)
        if not (self._custom or is_array or is_text_pair):
            raise SampleError(f"is not an input alone. {_NAME_THEM}", columns=["text", "label"])
        return record, None

    def _from_fields(self, record: dict[str, Any]) -> tuple[Any, str | None]:
        """Return the value and the label of a record with named fields."""
        if {plain(name) for name in record} <= {"label", "id"} and not self._keys.text:
            return None, None
        # A Laya model takes its record whole, whatever the task's form.
        is_laya = "state" in record and isinstance(record.get("question"), dict)
        columns = self._columns_of(list(record), is_laya)
        label = _label(record[columns.label]) if columns.label else None
        if not columns.text:
            if not (self._custom or is_laya):
                raise SampleError("has no field that is known as the input. Name it:", text="FIELD")
            fields = {name: self._field(record[name]) for name in record if name != columns.label}
            return fields, label
        value = record[columns.text]
        if _is_empty(value):
            return None, None
        if columns.names_file:
            if record.get("offset") not in _NO_OFFSET:
                raise SampleError("has an `offset` into its file. Save each part as a file.")
            return self._path(value), label
        text = self._text(value, is_words=plain(columns.text) in WORDS)
        pair = record[columns.pair] if columns.pair else None
        if _is_empty(pair):
            return text, label
        return (text, self._text(pair)), label

    def _columns_of(self, fields: list[str], is_laya: bool) -> Columns:
        """Return the roles of a record's fields, which are usually those of the record before."""
        if is_laya or fields != self._last_fields:
            form = "record" if is_laya else self._form
            self._last_columns = Columns.find(fields, self._keys, form)
            self._last_fields = fields
            self.taken |= self._last_columns.taken
        return self._last_columns

    def _text(self, value: Any, is_words: bool = False) -> Any:
        """Return a field as a text. `is_words` says that its column should hold a list of words."""
        if self._form != "text":
            return self._field(value)
        is_list_of_texts = isinstance(value, list) and {type(item) for item in value} == {str}
        if is_list_of_texts and (is_words or not self._custom):
            return " ".join(value)
        if is_words and isinstance(value, str) and _PRINTED_LIST.fullmatch(value):
            raise SampleError("holds a list that is written as text. Save the file as JSONL.")
        if isinstance(value, str | int | float):
            return str(value)
        if not self._custom:
            raise SampleError("holds no text as its input. Name a field that does:", text="FIELD")
        return value

    def _path(self, name: Any) -> Path:
        """Return the path of the file that a field names, relative to the file of samples."""
        if self._form == "text" and not self._custom:
            raise SampleError("names a file, but the task reads text. Name it:", text="COLUMN")
        if not isinstance(name, str):
            raise SampleError("holds no path. Save the files in a folder, and give that or paths.")
        for spelling in (name, name.replace("\\", "/")):
            path = self._file.path.parent / spelling
            if os.path.isfile(path):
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
        """Return a field as it is, or as a path if it names a file.

        The task could not find the file itself, since it does not know where the table lies.
        """
        if not (isinstance(value, str) and _FILE_NAME.fullmatch(value)):
            return value
        # In a table, a picture or recording that is not there is a mistake, and not a text.
        names_media = self.file_format == "table" and " " not in value and is_media(Path(value))
        exists = os.path.isfile(self._file.path.parent / value)
        return self._path(value) if names_media or exists else value


def _is_empty(value: Any) -> bool:
    return value in (None, "", []) or _is_nan(value)


def _is_nan(value: Any) -> bool:
    """Return whether a value of any type is NaN, which pandas writes for a missing one."""
    return bool(value != value)


def _is_pair(record: Any) -> bool:
    return isinstance(record, list) and list(map(type, record)) == [str, str]


def _look_like_labels(cells: tuple[str, ...]) -> bool:
    """Return whether a column holds lone words, or a few short phrases that keep coming back."""
    are_short = all(
        len(cell.split()) <= _MOST_LABEL_WORDS and len(cell) <= _MOST_LABEL_LETTERS
        for cell in cells
    )
    are_lone_words = all(cell.isascii() and " " not in cell for cell in cells)
    repeat = 2 * len(set(cells)) <= len(cells)
    return are_short and (are_lone_words or repeat)


def _label(value: Any) -> str | None:
    """Return a field as a label, or None for a null.

    An empty cell is an empty label, such as a recording of silence has.
    """
    if value is None or _is_nan(value):
        return None
    if isinstance(value, list):  # Annotation tools write even one label in a list.
        value = ", ".join(map(str, value))
    text = str(value).strip()
    printed_list = _LIST_OF_ONE.fullmatch(text)
    return printed_list[2] if printed_list else text
