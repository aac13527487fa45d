"""Each sample's label in the model's own terms. One that does not fit stops the run."""

import contextlib
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from qualify.config.annotations import size_of_picture
from qualify.config.entry import Entry
from qualify.config.samples import Sample
from qualify.errors import Unjudged, brief
from qualify.metrics.miou import IGNORED
from qualify.portable.answers import packed
from qualify.reference.checkpoint import Checkpoint
from qualify.reference.classes import Classes
from qualify.users_files import read_json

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
        rows = (_listed(sample.label) for sample in samples if sample.label)
        self._flagged = kind == "classes" and _are_flags(rows, len(names))
        self._classes = Classes(entry, names, (n for s in samples for n in self._class_names(s)))
        settings = read_json((checkpoint.tokenizer or checkpoint.path) / "preprocessor_config.json")
        self._from_one = bool(settings.get("do_reduce_labels", settings.get("reduce_labels")))
        self._any = any(sample.label is not None for sample in samples)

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
            return sample.label if self._kind in ("text", "") else None
        if self._kind == "objects":
            names = self._known(sample, (item["label"] for item in truth.value))
            return [item | {"label": name} for item, name in zip(truth.value, names)]
        if self._kind == "mask":
            return self._mask(sample, truth.value)
        return self._tags(sample, truth.value) if self._kind == "tags" else truth.value

    def misfit(self, sample: Sample, problem: str) -> Unjudged:
        return Unjudged(f"{self._entry.where('samples')}: {sample.place} {problem}", blocking=True)

    def _known(self, sample: Sample, labels: Iterable[str]) -> list[str]:
        names = list(map(self._classes.meaning, labels))
        for name in (name for name in names if self._names and name not in self._names):
            own = ", ".join(self._names[:8]) + ", ..." * (len(self._names) > 8)
            fix = "Mend it, or give the file's name for each class in `samples.classes`."
            raise self.misfit(sample, f"has the label {name!r}, and the model's are {own}. {fix}")
        return names

    def _tags(self, sample: Sample, tags: list[str]) -> list[str]:
        known = self._known(sample, tags)
        if self._names and "O" not in self._names:  # Each run of words would count as an entity.
            fix = "Name them in the checkpoint's `id2label`, as in O, B-PER and I-PER."
            raise self.misfit(sample, f"has tags, but none of the model's is called O. {fix}")
        return known

    def _numbers(self, sample: Sample) -> list[float]:
        with contextlib.suppress(ValueError):
            if all(map(math.isfinite, numbers := list(map(float, _listed(sample.label or ""))))):
                return numbers
        raise self.misfit(sample, "has a label that is no number. Write one such as 1.5.")

    def _mask(self, sample: Sample, file: Any) -> Any:
        from PIL import Image

        try:
            with Image.open(file) as image:
                mask = np.asarray(image).astype(int)
        except OSError as error:
            raise self.misfit(sample, f"has a mask that cannot be read ({brief(error)}).") from None
        if mask.ndim == 3 and (mask[..., :3] == mask[..., :1]).all():
            mask = mask[..., 0]
        if mask.shape != (size := size_of_picture(sample.value)):
            form = "Save a mask with one class number a pixel, at its picture's size."
            raise self.misfit(sample, f"is {size}, and {file.name} is {mask.shape}. {form}")
        if self._from_one:  # As the checkpoint's processor reads masks: 0 is ignored.
            mask = np.where((mask == 0) | (mask == IGNORED), IGNORED, mask - 1)
        top, last = mask[mask != IGNORED].max(initial=0), max(len(self._names), 2) - 1
        if self._names and top > last:
            classes = f"the model's classes are 0 to {last}"
            raise self.misfit(sample, f"has class {top} in {file.name}, and {classes}. Mend it.")
        return packed(mask)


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
