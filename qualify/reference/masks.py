"""Reads the label of a picture for segmentation: a mask with one of the model's classes a pixel."""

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
    """Turns the pixel values of the samples' mask files into the numbers of the model's classes.

    A pixel's value is its class, unless the entry's `samples.classes` lists the value for each
    class, or the checkpoint's processor counts classes from 1.
    """

    def __init__(
        self, entry: Entry, checkpoint: Checkpoint, classes: int, samples: list[Sample]
    ) -> None:
        """`classes` is how many classes the model names, which may be none."""
        self._entry = entry
        self._class_count = 2 if classes == 1 else classes  # One channel decides between two.
        settings = read_json((checkpoint.tokenizer or checkpoint.path) / "preprocessor_config.json")
        self._counts_from_1 = bool(settings.get("do_reduce_labels", settings.get("reduce_labels")))
        self._pixel_values = self._listed_pixel_values()
        masked = [sample for sample in samples if sample.truth and sample.truth.kind == "mask"]
        if masked and not self._pixel_values:
            self._require_more_than_black_and_white(masked)

    def of(self, sample: Sample) -> np.ndarray:
        """Return each pixel's class, or `IGNORED`. Raise `SampleError` if the mask does not fit."""
        mask = _read_mask(sample)
        file_name = _mask_file(sample).name
        if self._pixel_values:
            return self._by_listed_values(mask, file_name)
        if self._counts_from_1:  # As the checkpoint's processor reads masks: 0 is ignored.
            mask = np.where((mask == 0) | (mask == IGNORED), IGNORED, mask - 1)
        highest = mask[mask != IGNORED].max(initial=0)
        if self._class_count and highest >= self._class_count:
            raise SampleError(
                f"has class {highest} in {file_name}, "
                f"and the model's classes are 0 to {self._class_count - 1}. "
                "Mend it, or give the masks' value for each class in `samples.classes`."
            )
        return mask

    def _by_listed_values(self, mask: np.ndarray, file_name: str) -> np.ndarray:
        """Return the mask with each value replaced by its index in `samples.classes`."""
        present = set(np.unique(mask).tolist())
        if unlisted := sorted(present - {*self._pixel_values, IGNORED}):
            problem = f"has the value {unlisted[0]} in {file_name}, which `classes` does not list."
            raise SampleError(f"{problem} Save masks as PNG, and resize them unsmoothed.")
        numbers = np.full(mask.shape, IGNORED)
        for number, value in enumerate(self._pixel_values):
            numbers[mask == value] = number
        return numbers

    def _listed_pixel_values(self) -> list[int]:
        """Return the entry's `samples.classes`, which must be one distinct number a class."""
        listed = self._entry.samples.classes if self._entry.samples else None
        if not listed:
            return []
        values = [int(value) for value in listed if str(value).isdecimal()]
        are_distinct_numbers = len(set(values)) == len(listed)
        has_wrong_length = self._class_count and len(listed) != self._class_count
        if not are_distinct_numbers or has_wrong_length:
            raise self._needs_classes("`classes` does not fit", list(range(self._class_count or 2)))
        return values

    def _require_more_than_black_and_white(self, samples: list[Sample]) -> None:
        """Raise `Unjudged` if the masks hold only 0 and white, the value that means "ignore".

        If white were ignored, a model that sees only the background would score 100%.
        """
        seen: set[int] = set()
        for sample in samples:
            try:
                seen.update(np.unique(_read_mask(sample)).tolist())
            except SampleError:  # `of` reports what is wrong with it.
                return
            if seen - {0, IGNORED}:
                return
        if IGNORED in seen:
            problem = f"the masks hold only 0 and {IGNORED}, and {IGNORED} marks pixels to ignore"
            raise self._needs_classes(problem, [0, IGNORED, *range(1, self._class_count - 1)])

    def _needs_classes(self, problem: str, example: list[int]) -> Unjudged:
        """Return an error that shows the user how to write `samples.classes`."""
        assert self._entry.samples
        line = toml(self._entry.samples.written() | {"classes": example})
        fix = f"Give the masks' value for each class, in the model's order, as in: samples = {line}"
        return Unjudged(f"{self._entry.where('samples')}: {problem}", [fix], blocking=True)


def _mask_file(sample: Sample) -> Path:
    assert sample.truth
    return Path(sample.truth.value)


def _read_mask(sample: Sample) -> np.ndarray:
    """Return the pixel values of the sample's mask, which must have its picture's size."""
    from PIL import Image

    file = _mask_file(sample)
    try:
        with Image.open(file) as image:
            mask = np.asarray(image).astype(int)
    except OSError as error:
        raise SampleError(f"has a mask that cannot be read ({brief(error)}).") from None
    is_grey_saved_as_colour = mask.ndim == 3 and (mask[..., :3] == mask[..., :1]).all()
    if is_grey_saved_as_colour:
        mask = mask[..., 0]
    size = size_of_picture(sample.value)
    if mask.shape != size:
        advice = "Save a mask with one class number a pixel, at its picture's size."
        raise SampleError(f"is {size}, and {file.name} is {mask.shape}. {advice}")
    return mask
