"""The user's real inputs: all of them, or as many as `limit`, chosen by their content."""

import hashlib
import heapq
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from qualify.array_files import LABEL, is_array_file, read_arrays
from qualify.config.annotations import Truth
from qualify.config.data_yaml import DataYaml, is_data_yaml
from qualify.config.entry import Entry
from qualify.config.folders import Folder
from qualify.config.keys import TASKS, SampleKeys
from qualify.config.media import is_media, require_known_format, require_readable
from qualify.config.picture_labels import picture_labels
from qualify.config.rows import Rows
from qualify.config.sample_file import SampleError, SampleFile
from qualify.config.toml_lines import toml
from qualify.errors import Unjudged
from qualify.portable.files import sha256


@dataclass(frozen=True)
class Sample:
    value: Any  # Text, a pair of texts, the path of a media file, or a record.
    label: str | None = None  # Empty if its cell or its file is.
    place: str = field(default="", compare=False)  # Its file and row, which a log may show.
    truth: Truth | None = field(default=None, compare=False)

    @property
    def labelled_as(self) -> str:
        """All of its labels as text. It is empty if it has none."""
        return repr(self.truth.value) if self.truth else self.label or ""


@dataclass(frozen=True)
class Samples:
    used: tuple[Sample, ...]
    found: int
    source: str
    columns: dict[str, str] = field(default_factory=dict)  # By their role.
    skipped: int = 0  # Rows without an input, or files of other kinds.
    sha256: str = ""
    code_page: str = ""  # Where the file is not Unicode.
    has_labels: bool = False
    may_abstain: bool = False  # Some of its questions have no answer.

    def __str__(self) -> str:
        roles = ", ".join(f"the {role} is column {name!r}" for role, name in self.columns.items())
        count = f"{len(self.used):,} of {self.found:,} from {self.source}"
        read_as = self.code_page and f"read as {self.code_page}"
        return "; ".join(filter(None, [count, read_as, roles, f"{self.skipped:,} skipped"]))


def read_samples(entry: Entry, key: str = "samples", form: str = "text") -> Samples:
    """`form` is the task's `sample_form`."""
    source = _Source(entry, key, form)
    home = source.path if source.path.is_dir() else source.path.parent
    used = tuple(map(source.checked, _chosen(source, source.keys.limit, home)))
    with source.naming(source.keys.path):
        digest = _hash(source.path, used)
    counts = source.found, source.keys.path, source.columns, source.skipped
    return Samples(used, *counts, digest, source.code_page, source.has_labels, source.may_abstain)


def every_sample(entry: Entry, form: str) -> Iterator[Sample]:
    """Every row of `samples` in the file's order, copies included, one at a time."""
    source = _Source(entry, "samples", form)
    return map(source.checked, source)


def _chosen(samples: Iterable[Sample], limit: int, home: Path) -> list[Sample]:
    """The distinct values with the smallest hashes, in the file's order."""

    def spelled(part: Any) -> str:
        return Path(os.path.relpath(part, home)).as_posix() if isinstance(part, Path) else str(part)

    spell = json.JSONEncoder(sort_keys=True, default=spelled).encode
    kept: dict[int, tuple[tuple[bool, str], int, Sample]] = {}
    ranks: list[int] = []  # Negated, so that the heap yields the largest hash.
    for at, sample in enumerate(samples):
        rank = -int.from_bytes(hashlib.sha256(spell(sample.value).encode()).digest())
        # Of copies, the one whose label sorts first stays, wherever it stands.
        row = (not sample.labelled_as, sample.labelled_as), at, sample
        if rank in kept:
            kept[rank] = min(kept[rank], row)
            continue
        kept[rank] = row
        heapq.heappush(ranks, rank)
        if len(ranks) > limit:
            del kept[heapq.heappop(ranks)]
    return [sample for _, sample in sorted(row[1:] for row in kept.values())]


def _hash(path: Path, used: tuple[Sample, ...]) -> str:
    """A table's own. Where other files are used, it covers those and their labels."""
    rows = [[*s.value.values()] if isinstance(s.value, dict) else [s.value] for s in used]
    if path.is_file() and not any(isinstance(part, Path) for row in rows for part in row):
        return sha256(path)
    listing = "".join(
        f"{sha256(part) if isinstance(part, Path) else ascii(part)} {_labels(sample)}\n"
        for sample, row in zip(used, rows)
        for part in row
    )
    return hashlib.sha256(listing.encode()).hexdigest()


def _labels(sample: Sample) -> str:
    own = sample.truth.value if sample.truth else sample.label
    return sha256(own) if isinstance(own, Path) else ascii(own)


def _array_sample(path: Path, place: str, label: str | None) -> Sample:
    """An .npz file as a sample. A batch in it is taken apart once the task is known."""
    try:
        labels = read_arrays(path).get(LABEL)
    except ValueError as problem:
        raise SampleError(f"cannot be read: {problem}.") from None
    if labels is not None and labels.size:
        label = str(labels.flat[0])
    return Sample(path, label, place)


class _Source:
    """What one key names. It counts as it is read, and words each error for that key."""

    def __init__(self, entry: Entry, key: str, form: str) -> None:
        self._entry, self._key, self._form = entry, key, form
        self.keys: SampleKeys = getattr(entry, key)
        self.path = entry.path(self.keys.path)
        self.found = self.skipped = 0
        self.columns: dict[str, str] = {}
        self.code_page, self.has_labels, self.may_abstain = "", False, False

    @contextmanager
    def naming(self, name: str) -> Iterator[None]:
        try:
            yield
            return
        except OSError as error:
            relative = f"Paths are relative to {self._entry.file.name}."
            problem = f"cannot be read: {error.strerror}. {relative}"
        except SampleError as error:
            line = f" {self._key} = {toml(self.keys.written() | error.fix)}"
            problem = f"{error}{line if error.fix else ''}"
        raise Unjudged(f"{self._entry.where(self._key)}: {name} {problem}", blocking=True)

    def checked(self, sample: Sample) -> Sample:
        """A built-in task would find a bad recording or picture only after the export."""
        if is_array_file(sample.value) and self._form == "record":
            return sample
        if isinstance(sample.value, Path) and self._entry.task in TASKS:
            with self.naming(sample.place):
                require_readable(sample.value, audio=self._entry.task in ("ctc", "speech-to-text"))
        return sample

    def __iter__(self) -> Iterator[Sample]:
        with self.naming(self.keys.path):
            read = self._folder if self.path.is_dir() else self._file
            for sample in self._annotated(read(self.path, self.keys.path)):
                self.skipped += sample.value is None
                if sample.value is not None:
                    self.found += 1
                    self.has_labels |= bool(sample.labelled_as)
                    self.may_abstain |= bool(sample.truth and sample.truth.may_abstain)
                    yield sample
            if not self.found:
                wanted = ".txt files" if self._form == "text" else "recordings or pictures"
                wanted = ".npz files" if self._entry.task == "module" else wanted
                advice = f"Add {wanted if self.path.is_dir() else 'some'}, or remove the key."
                raise SampleError(f"holds no samples. {advice}")

    def _annotated(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        if not (name := self.keys.annotations or self.keys.masks):
            yield from samples
            return
        if not self.path.is_dir() or (self.keys.annotations and self.keys.masks):
            raise SampleError("must be a folder of pictures, beside `annotations` or `masks`.")
        found = list(map(self.checked, samples))
        pictures = [sample.value for sample in found if isinstance(sample.value, Path)]
        with self.naming(name):
            truths = picture_labels(self._entry.path(name), self.keys, self.path, pictures)
        for sample in found:
            truth = truths.get(sample.value) if isinstance(sample.value, Path) else None
            yield Sample(sample.value, None, sample.place, truth)

    def _file(self, path: Path, name: str) -> Iterator[Sample]:
        with self.naming(name):
            if is_array_file(path) and self._form == "record":
                yield _array_sample(path, name, None)
                return
            if is_data_yaml(path) and self._form != "text" and not self.keys.format:
                yield from self._data_set(path, name)
                return
            if is_media(path) and self._form != "text":
                path.stat()
                require_known_format(path)
                yield Sample(path, None, name)
                return
            file = SampleFile(path, self.keys)
            rows = Rows(file, self._form, custom=":" in self._entry.task)
            for number, value, label, truth in rows:
                yield Sample(value, label, f"{name}, row {number}", truth)
            self.columns |= rows.taken
            if rows.kind != "parquet" and not file.encoding.lower().startswith("utf"):
                self.code_page = file.encoding

    def _data_set(self, path: Path, name: str) -> Iterator[Sample]:
        data = DataYaml(path, self.keys, self._entry.file.parent)
        for picture in data.pictures():
            place = f"{name}, {data.split}: {picture.parent.name}/{picture.name}"
            with self.naming(place):
                require_readable(picture, audio=False)
            yield Sample(picture, None, place, data.truth_of(picture))

    def _folder(self, root: Path, name: str) -> Iterator[Sample]:
        folder = Folder(root, self.keys)
        for table in folder.tables:
            yield from self._file(table, str(PurePosixPath(name, folder.name(table))))
        if folder.tables:
            return
        folder.require_only_inputs()
        arrays = [path for path in folder.files if is_array_file(path) and self._form == "record"]
        has_media = bool(arrays) or any(map(is_media, folder.files))
        texts = self._form == "text" or (self._form == "record" and not has_media)
        for path in folder.files:
            place = str(PurePosixPath(name, folder.name(path)))
            with self.naming(place):
                if texts and path.suffix.lower() == ".txt":
                    yield Sample(folder.text(path) or None, folder.subfolder(path), place)
                elif arrays and is_array_file(path):
                    yield _array_sample(path, place, folder.subfolder(path))
                elif not (texts or arrays) and is_media(path):
                    require_known_format(path)
                    yield Sample(path, folder.label(path), place)
                elif not folder.is_label(path):
                    yield Sample(None)
