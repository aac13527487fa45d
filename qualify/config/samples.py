"""Reads the user's real inputs, from the file or folder that `samples` or `calibration` names.

Where there are more than the key's `limit`, those with the smallest hashes are used. That is as
good as a random choice, and it stays the same when the file is reordered.
"""

import hashlib
import heapq
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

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
    """One real input, with its label if it has one."""

    value: Any  # Text, a pair of texts, the path of a media file, or a record.
    label: str | None = None  # An empty cell or file gives an empty label.
    place: str = field(default="", compare=False)  # Its file and row, which a log may show.
    truth: Truth | None = field(default=None, compare=False)  # Its tags, answers, boxes or mask.

    @property
    def labelled_as(self) -> str:
        """The sample's label or `truth` as text. It is empty if there is neither."""
        if self.truth:
            return repr(self.truth.value)
        return self.label or ""


@dataclass(frozen=True)
class Samples:
    """The samples that were chosen, and what was learnt of their source while it was read."""

    used: tuple[Sample, ...]
    found: int  # How many the source holds.
    source: str  # Its path, as the entry writes it.
    columns: dict[str, str] = field(default_factory=dict)  # The columns that were read, by role.
    skipped: int = 0  # Rows without an input, or files of other kinds.
    sha256: str = ""
    code_page: str = ""  # The file's encoding, if that is not Unicode.
    has_labels: bool = False
    may_abstain: bool = False  # Some of its questions have no answer.

    def __str__(self) -> str:
        roles = ", ".join(f"the {role} is column {name!r}" for role, name in self.columns.items())
        parts = [f"{len(self.used):,} of {self.found:,} from {self.source}"]
        if self.code_page:
            parts.append(f"read as {self.code_page}")
        if roles:
            parts.append(roles)
        parts.append(f"{self.skipped:,} skipped")
        return "; ".join(parts)


def read_samples(entry: Entry, key: str = "samples", form: str = "text") -> Samples:
    """Return the samples that the entry's `key` names, at most its `limit` of them.

    `form` is the task's `sample_form`. Raises `Unjudged` if they cannot be read.
    """
    source = _Source(entry, key, form)
    home = source.path if source.path.is_dir() else source.path.parent
    used = tuple(map(source.checked, _chosen(source, source.keys.limit, home)))
    with source.naming(source.keys.path):
        digest = _hash(source.path, used)
    return Samples(
        used=used,
        found=source.found,
        source=source.keys.path,
        columns=source.columns,
        skipped=source.skipped,
        sha256=digest,
        code_page=source.code_page,
        has_labels=source.has_labels,
        may_abstain=source.may_abstain,
    )


def every_sample(entry: Entry, form: str) -> Iterator[Sample]:
    """Return an iterator over all of `samples` in the file's order, copies included."""
    source = _Source(entry, "samples", form)
    return map(source.checked, source)


class _Kept(NamedTuple):
    """A sample that is chosen so far. Of two with the same value, the lesser one stays.

    So the choice depends on their labels, and not on the order of the file.
    """

    is_unlabelled: bool
    label: str
    position: int
    sample: Sample


def _chosen(samples: Iterable[Sample], limit: int, home: Path) -> list[Sample]:
    """Return the `limit` distinct samples whose values hash lowest, in the file's order.

    A path counts by its name relative to `home`, so that every machine chooses alike.
    """

    def as_text(part: Any) -> str:
        return Path(os.path.relpath(part, home)).as_posix() if isinstance(part, Path) else str(part)

    as_json = json.JSONEncoder(sort_keys=True, default=as_text).encode
    kept: dict[int, _Kept] = {}
    ranks: list[int] = []  # A heap of negated hashes, so that it yields the largest hash.
    for position, sample in enumerate(samples):
        rank = -int.from_bytes(hashlib.sha256(as_json(sample.value).encode()).digest())
        label = sample.labelled_as
        candidate = _Kept(not label, label, position, sample)
        if rank in kept:
            kept[rank] = min(kept[rank], candidate)
            continue
        kept[rank] = candidate
        heapq.heappush(ranks, rank)
        if len(ranks) > limit:
            del kept[heapq.heappop(ranks)]
    in_order = sorted(kept.values(), key=lambda item: item.position)
    return [item.sample for item in in_order]


def _hash(path: Path, used: tuple[Sample, ...]) -> str:
    """Return the hash by which a sign-off names the samples.

    For a file that holds its samples itself, it is the file's. Otherwise it covers the content
    and the label of each sample that is used.
    """
    names_files = any(isinstance(part, Path) for sample in used for part in _parts(sample))
    if path.is_file() and not names_files:
        return sha256(path)
    lines = []
    for sample in used:
        label = sample.truth.value if sample.truth else sample.label
        lines += [f"{_content(part)} {_content(label)}\n" for part in _parts(sample)]
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def _parts(sample: Sample) -> list[Any]:
    """Return the fields of a sample that is a record, or else its one value."""
    return list(sample.value.values()) if isinstance(sample.value, dict) else [sample.value]


def _content(value: Any) -> str:
    """Return a file's hash, or any other value as text."""
    return sha256(value) if isinstance(value, Path) else ascii(value)


def _array_sample(path: Path, place: str, label: str | None) -> Sample:
    """Return an .npz file as a sample. A batch in it is taken apart once the task is known."""
    try:
        labels = read_arrays(path).get(LABEL)
    except ValueError as problem:
        raise SampleError(f"cannot be read: {problem}.") from None
    if labels is not None and labels.size:
        label = str(labels.flat[0])
    return Sample(path, label, place)


class _Source:
    """The samples that one key of an entry names, to be iterated over once.

    Its counts are complete only after that. Its readers yield a `Sample` whose value is None for
    each row or file that holds no input.
    """

    def __init__(self, entry: Entry, key: str, form: str) -> None:
        self._entry = entry
        self._key = key
        self._form = form
        self.keys: SampleKeys = getattr(entry, key)
        self.path = entry.path(self.keys.path)
        self.found = 0
        self.skipped = 0
        self.columns: dict[str, str] = {}
        self.code_page = ""
        self.has_labels = False
        self.may_abstain = False

    @contextmanager
    def naming(self, name: str) -> Iterator[None]:
        """Turn an error in the block into `Unjudged`, naming the key and the file `name`."""
        try:
            yield
            return
        except OSError as error:
            relative = f"Paths are relative to {self._entry.file.name}."
            problem = f"cannot be read: {error.strerror}. {relative}"
        except SampleError as error:
            problem = str(error)
            if error.fix:
                problem += f" {self._key} = {toml(self.keys.written() | error.fix)}"
        raise Unjudged(f"{self._entry.where(self._key)}: {name} {problem}", blocking=True)

    def checked(self, sample: Sample) -> Sample:
        """Return the sample, after checking that its recording or picture can be read.

        A built-in task would otherwise find a bad one only after the export.
        """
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
                if sample.value is None:
                    self.skipped += 1
                    continue
                self.found += 1
                if sample.labelled_as:
                    self.has_labels = True
                if sample.truth and sample.truth.may_abstain:
                    self.may_abstain = True
                yield sample
            if not self.found:
                raise SampleError(
                    f"holds no samples. Add {self._what_to_add()}, or remove the key."
                )

    def _what_to_add(self) -> str:
        """Return the words for what an empty file or folder lacks."""
        if not self.path.is_dir():
            return "some"
        if self._entry.task == "module":
            return ".npz files"
        return ".txt files" if self._form == "text" else "recordings or pictures"

    def _annotated(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        """Yield the samples, with the labels of `annotations` or `masks` if either is set."""
        name = self.keys.annotations or self.keys.masks
        if not name:
            yield from samples
            return
        if not self.path.is_dir() or (self.keys.annotations and self.keys.masks):
            raise SampleError("must be a folder of pictures, beside `annotations` or `masks`.")
        checked = list(map(self.checked, samples))
        pictures = [sample.value for sample in checked if isinstance(sample.value, Path)]
        with self.naming(name):
            truths = picture_labels(self._entry.path(name), self.keys, self.path, pictures)
        for sample in checked:
            truth = truths.get(sample.value) if isinstance(sample.value, Path) else None
            yield Sample(sample.value, None, sample.place, truth)

    def _file(self, path: Path, name: str) -> Iterator[Sample]:
        """Yield the samples of one file of any kind, which messages call `name`."""
        with self.naming(name):
            if is_array_file(path) and self._form == "record":
                yield _array_sample(path, name, None)
                return
            if is_data_yaml(path) and self._form != "text" and not self.keys.format:
                yield from self._data_set(path, name)
                return
            if is_media(path) and self._form != "text":
                path.stat()  # It raises the error for a file that is not there.
                require_known_format(path)
                yield Sample(path, None, name)
                return
            file = SampleFile(path, self.keys)
            rows = Rows(file, self._form, custom=":" in self._entry.task)
            for number, value, label, truth in rows:
                yield Sample(value, label, f"{name}, row {number}", truth)
            self.columns |= rows.taken
            if rows.file_format != "parquet" and not file.encoding.lower().startswith("utf"):
                self.code_page = file.encoding

    def _data_set(self, path: Path, name: str) -> Iterator[Sample]:
        """Yield the labelled pictures of a YOLO data.yaml."""
        data = DataYaml(path, self.keys, self._entry.file.parent)
        for picture in data.pictures():
            place = f"{name}, {data.split}: {picture.parent.name}/{picture.name}"
            with self.naming(place):
                require_readable(picture, audio=False)
            yield Sample(picture, None, place, data.truth_of(picture))

    def _folder(self, root: Path, name: str) -> Iterator[Sample]:
        """Yield the samples that a folder's tables list, or else one for each of its files."""
        folder = Folder(root, self.keys)
        for table in folder.tables:
            yield from self._file(table, str(PurePosixPath(name, folder.name(table))))
        if folder.tables:
            return
        folder.require_only_inputs()
        wanted = self._kind_to_read(folder.files)
        for path in folder.files:
            place = str(PurePosixPath(name, folder.name(path)))
            with self.naming(place):
                if wanted == "texts" and path.suffix.lower() == ".txt":
                    yield Sample(folder.text(path) or None, folder.subfolder(path), place)
                elif wanted == "arrays" and is_array_file(path):
                    yield _array_sample(path, place, folder.subfolder(path))
                elif wanted == "media" and is_media(path):
                    require_known_format(path)
                    yield Sample(path, folder.label(path), place)
                elif not folder.is_label(path):
                    yield Sample(None)

    def _kind_to_read(self, files: list[Path]) -> str:
        """Return which of a folder's files are its samples: "texts", "arrays" or "media"."""
        if self._form == "text":
            return "texts"
        if self._form != "record":
            return "media"
        if any(map(is_array_file, files)):
            return "arrays"
        return "media" if any(map(is_media, files)) else "texts"
