"""Each sample's label in the model's own terms. One that does not fit stops the run."""

import contextlib
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from qualify.config.annotations import Truth
from qualify.config.entry import Entry
from qualify.config.sample_file import SampleError
from qualify.config.samples import Sample
from qualify.errors import Unjudged
from qualify.portable.answers import packed
from qualify.reference.checkpoint import Checkpoint
from qualify.reference.classes import Classes
from qualify.reference.masks import Masks

_NO_NAME = re.compile(r"(LABEL_)?\d+")
_PREFIXED = re.compile(r"[BIESLU][-_].")
_FLAGS = dict.fromkeys(("0", "0.0", "0.", "false"), False) | dict.fromkeys(
    ("1", "1.0", "1.", "true"), True
)


class Labels:
    def __init__(
        self,
        entry: Entry,
        checkpoint: Checkpoint,
        kind: str,
        names: Sequence[str],
        samples: list[Sample],
    ) -> None:
        """`kind` is that of the model's answers, and `names` are its classes, if it has any."""
        self._entry, self._kind, self._names = entry, kind, list(names)
        self._any = any(sample.label for sample in samples)
        rows = (_listed(sample.label) for sample in samples if sample.label)
        self._flagged = kind == "classes" and _are_flags(rows, len(names))
        if kind == "mask":
            self._masks = Masks(entry, checkpoint, len(names), samples)
            return
        if kind == "objects" and not names and entry.samples and entry.samples.classes:
            self._names = list(map(str, range(len(entry.samples.classes))))
        labels = (name for sample in samples for name in self._class_names(sample))
        self._classes = Classes(entry, self._names, labels)

    def _class_names(self, sample: Sample) -> list[str]:
        if sample.truth and sample.truth.kind == self._kind == "tags":
            return list(sample.truth.value)
        if self._kind == "classes":
            given = _listed(sample.label or "")
            if not (self._flagged and given):
                return given
            if not (flags := _flags(given, len(self._names))):
                others = f"as other rows have, for the model's {len(self._names)} classes. Mend it."
                raise self.misfit(sample, f"has no 0 or 1 for each class, {others}")
            return [name for name, on in zip(self._names, flags) if on]
        return [sample.label] if self._kind == "class" and sample.label else []

    def of(self, sample: Sample) -> Any:
        """None for a sample that has none."""
        truth = sample.truth if sample.truth and sample.truth.kind == self._kind else None
        if self._kind == "classes":  # An empty cell among labels means no class.
            return self._known(sample, self._class_names(sample)) if self._any else None
        if self._kind == "class" and sample.label:
            return self._known(sample, [sample.label])[0]
        if self._kind == "numbers" and sample.label:
            return self._numbers(sample)
        if truth is None:
            return sample.label if self._any and self._kind in ("text", "") else None
        if self._kind == "objects":
            return self._objects(sample, truth)
        if self._kind == "mask":
            try:
                return packed(self._masks.of(sample))
            except SampleError as error:
                raise self.misfit(sample, str(error)) from None
        return self._tags(sample, truth.value) if self._kind == "tags" else truth.value

    def require_length(self, sample: Sample, label: Sequence[Any], length: int) -> None:
        """Raises unless the label has as many numbers or tags as the model gives."""
        if len(label) == length:
            return
        problem = f"has a label of {len(label)} values, and the model gives {length}. Mend it."
        if self._kind == "numbers" and re.search(r"\d,\d", sample.label or ""):
            problem = "has a comma within a number. Write a decimal point, and no other mark."
        raise self.misfit(sample, problem)

    def misfit(self, sample: Sample, problem: str) -> Unjudged:
        return Unjudged(f"{self._entry.where('samples')}: {sample.place} {problem}", blocking=True)

    def _known(self, sample: Sample, labels: Iterable[str]) -> list[str]:
        names = list(map(self._classes.meaning, labels))
        for name in (name for name in names if self._names and name not in self._names):
            own = ", ".join(self._names[:8]) + ", ..." * (len(self._names) > 8)
            fix = "Mend it, or give the file's name for each class in `samples.classes`."
            raise self.misfit(sample, f"has the label {name!r}, and the model's are {own}. {fix}")
        return names

    def _objects(self, sample: Sample, truth: Truth) -> list[Any]:
        labels = [item["label"] for item in truth.value]
        keys = self._entry.samples
        # A model whose classes have no names can only be meant by their numbers.
        is_named = not all(map(_NO_NAME.fullmatch, self._names)) or bool(keys and keys.classes)
        if truth.class_list and is_named:
            labels = [truth.class_list[int(own)] if own.isdecimal() else own for own in labels]
        names = self._known(sample, labels)
        for name in (name for name in names if not (self._names or name.isdecimal())):
            fix = "Set the task's `labels`, or list the names in order in `samples.classes`."
            problem = f"has the label {name!r}, and the model's classes have no names. {fix}"
            raise self.misfit(sample, problem)
        return [item | {"label": name} for item, name in zip(truth.value, names)]

    def _tags(self, sample: Sample, tags: list[str]) -> list[str]:
        """Entities are compared whole, so their prefixes need not be the model's."""
        types = {name[2:].casefold(): name[2:] for name in self._names if _PREFIXED.match(name)}

        def known(tag: str) -> str:
            own = types.get(tag[2:].casefold()) if _PREFIXED.match(tag) else None
            if own and self._classes.meaning(tag) not in self._names:
                return tag[:2] + own
            return self._known(sample, [tag])[0]

        found = list(map(known, tags))
        if self._names and "O" not in self._names:  # Each run of words would count as an entity.
            fix = "Name them in the checkpoint's `id2label`, as in O, B-PER and I-PER."
            raise self.misfit(sample, f"has tags, but none of the model's is called O. {fix}")
        return found

    def _numbers(self, sample: Sample) -> list[float]:
        with contextlib.suppress(ValueError):
            if all(map(math.isfinite, numbers := list(map(float, _listed(sample.label or ""))))):
                return numbers
        raise self.misfit(sample, "has a label that is no number. Write one such as 1.5.")


def _listed(label: str) -> list[str]:
    as_numpy_prints = re.fullmatch(r"\[[-+.\deE\s]*\]", label)
    parts = re.split(r"\s+" if as_numpy_prints else "[,;|]", label.strip("[]"))
    return [plain for part in parts if (plain := part.strip(" '\""))]


def _flags(row: list[str], classes: int) -> list[bool]:
    """A row as a 0 or 1 for each class. It is empty if the row is no such thing."""
    fits = len(row) == classes and all(item.lower() in _FLAGS for item in row)
    return [_FLAGS[item.lower()] for item in row] if fits else []


def _are_flags(rows: Iterable[list[str]], classes: int) -> bool:
    """The whole file decides, since `0, 1` could also be the first two classes."""
    flagged = [flags for row in rows if (flags := _flags(row, classes))]
    return any(flags not in ([False], [False, True]) for flags in flagged)
