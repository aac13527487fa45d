"""Reads each picture's mask as the numbers of the model's classes."""

from pathlib import Path

import numpy as np

from qualify.config.entry import Entry
from qualify.config.picture_labels import size_of_picture
from qualify.config.sample_file import SampleError
from qualify.config.samples import Sample
from qualify.config.toml_lines import toml
from qualify.errors import Unjudged, brief
from qualify.metrics.miou import IGNORED
from qualify.reference.checkpoint import Checkpoint
from qualify.users_files import read_json


class Masks:
    def __init__(
        self, entry: Entry, checkpoint: Checkpoint, classes: int, samples: list[Sample]
    ) -> None:
        """`classes` is how many the model names, which may be none."""
        self._entry = entry
        self._count = 2 if classes == 1 else classes  # One channel decides between two.
        settings = read_json((checkpoint.tokenizer or checkpoint.path) / "preprocessor_config.json")
        self._from_one = bool(settings.get("do_reduce_labels", settings.get("reduce_labels")))
        self._values = self._listed_values()
        masked = [sample for sample in samples if sample.truth and sample.truth.kind == "mask"]
        if masked and not self._values:
            self._require_more_than_black_and_white(masked)

    def of(self, sample: Sample) -> np.ndarray:
        mask = _read(sample)
        name = _file(sample).name
        if self._values:
            if strange := sorted({*np.unique(mask).tolist()} - {*self._values, IGNORED}):
                problem = f"has the value {strange[0]} in {name}, which `classes` does not list."
                raise SampleError(f"{problem} Save masks as PNG, and resize them unsmoothed.")
            numbers = np.full(mask.shape, IGNORED)
            for number, value in enumerate(self._values):
                numbers[mask == value] = number
            return numbers
        if self._from_one:  # As the checkpoint's processor reads masks: 0 is ignored.
            mask = np.where((mask == 0) | (mask == IGNORED), IGNORED, mask - 1)
        top = mask[mask != IGNORED].max(initial=0)
        if self._count and top >= self._count:
            raise SampleError(
                f"has class {top} in {name}, and the model's classes are 0 to {self._count - 1}. "
                "Mend it, or give the masks' value for each class in `samples.classes`."
            )
        return mask

    def _listed_values(self) -> list[int]:
        listed = self._entry.samples.classes if self._entry.samples else None
        if not listed:
            return []
        values = [int(value) for value in listed if str(value).isdecimal()]
        if not len(listed) == len(set(values)) == (self._count or len(listed)):
            raise self._needs_classes("`classes` does not fit", list(range(self._count or 2)))
        return values

    def _require_more_than_black_and_white(self, samples: list[Sample]) -> None:
        """If white were ignored, a model that sees only the background would score 100%."""
        seen: set[int] = set()
        for sample in samples:
            try:
                seen.update(np.unique(_read(sample)).tolist())
            except SampleError:  # `of` will say what is wrong with it.
                return
            if seen - {0, IGNORED}:
                return
        if IGNORED in seen:
            problem = f"the masks hold only 0 and {IGNORED}, and {IGNORED} marks pixels to ignore"
            raise self._needs_classes(problem, [0, IGNORED, *range(1, self._count - 1)])

    def _needs_classes(self, problem: str, example: list[int]) -> Unjudged:
        assert self._entry.samples
        line = toml(self._entry.samples.written() | {"classes": example})
        fix = f"Give the masks' value for each class, in the model's order, as in: samples = {line}"
        return Unjudged(f"{self._entry.where('samples')}: {problem}", [fix], blocking=True)


def _file(sample: Sample) -> Path:
    assert sample.truth
    return Path(sample.truth.value)


def _read(sample: Sample) -> np.ndarray:
    from PIL import Image

    file = _file(sample)
    try:
        with Image.open(file) as image:
            mask = np.asarray(image).astype(int)
    except OSError as error:
        raise SampleError(f"has a mask that cannot be read ({brief(error)}).") from None
    if mask.ndim == 3 and (mask[..., :3] == mask[..., :1]).all():
        mask = mask[..., 0]
    if mask.shape != (size := size_of_picture(sample.value)):
        form = "Save a mask with one class number a pixel, at its picture's size."
        raise SampleError(f"is {size}, and {file.name} is {mask.shape}. {form}")
    return mask
