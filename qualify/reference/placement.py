"""Where the model's input lies on a picture, measured by giving the task made-up pictures.

Processors name their resize, crop and padding in many ways, and a custom `encode` names none.
"""

import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qualify.cases.case import Case
from qualify.config.annotations import Size
from qualify.config.picture_labels import size_of_picture, turn_of_picture
from qualify.errors import Unjudged
from qualify.reference.model import Model

_EDGES = (0.375, 0.625)  # Of the band that is looked for, as shares of the picture's side.
_WAVES, _SWAY = 7, 0.01  # The edges wave, so that their mean is finer than the input's pixels.
_UNCROPPED = 0.02  # If no more than this share of a side seems lost, none is.
_ON_ITS_SIDE = 6  # An EXIF orientation.


class Window(NamedTuple):
    """The input's extent in the picture's pixels. With padding it reaches past the picture."""

    width: float
    height: float
    left: float
    top: float


class Placement:
    def __init__(self, model: Model) -> None:
        self._model, self._windows = model, dict[Size, Window | None]()

    def seen_size(self, picture: Path) -> Size:
        """That of the picture as the task reads it: upright, or as it is stored."""
        size = size_of_picture(picture)
        return size[::-1] if turn_of_picture(picture) > 4 and not self._follows_exif else size

    def input_size(self, picture: Path) -> Size:
        rows, columns = self._plane(picture).shape
        return rows, columns

    def window(self, size: Size) -> Window | None:
        """For pictures of this size. It is None if the task does more than scale and shift them."""
        if size not in self._windows:
            try:
                self._windows[size] = self._measured(size)
            except Unjudged:  # It may take nothing but the user's own files.
                self._windows[size] = None
        return self._windows[size]

    def _measured(self, size: Size) -> Window | None:
        """Edges are followed, and not levels, since `encode` may change those in any way."""
        height, width = size
        across = [_quarters(height, width, edge) for edge in _EDGES]
        down = [_quarters(width, height, edge).T for edge in _EDGES]
        planes = list(map(self._encoded, (255 - across[0], *across, *down)))
        if len({plane.shape for plane in planes}) > 1:
            return None
        opposite, left, right, upper, lower = planes
        # Padding is the same whatever the picture shows.
        contrast = np.abs(left - opposite)
        rows, columns = np.nonzero(contrast > contrast.max() / 4)
        if not rows.size:
            return None
        live = slice(rows.min(), rows.max() + 1), slice(columns.min(), columns.max() + 1)
        sideways = _extent(np.abs(left - right)[live[0]], live[1])
        upright = _extent(np.abs(upper - lower).T[live[1]], live[0])
        if not (sideways and upright):
            return None
        (x, breadth), (y, depth) = sideways, upright
        return Window(breadth * width, depth * height, x * width, y * height)

    @cached_property
    def _follows_exif(self) -> bool:
        from PIL import ExifTags, Image

        exif, levels = Image.Exif(), _quarters(96, 128, _EDGES[0])
        exif[ExifTags.Base.Orientation] = _ON_ITS_SIDE
        try:
            turned, plain = self._encoded(levels, ".jpg", exif=exif), self._encoded(levels, ".jpg")
        except Unjudged:
            return True
        return not np.array_equal(turned, plain)

    def _encoded(self, levels: np.ndarray, suffix: str = ".png", **keys: Any) -> np.ndarray:
        from PIL import Image

        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, f"probe{suffix}")
            Image.fromarray(levels.astype(np.uint8)).convert("RGB").save(file, **keys)
            return self._plane(file)

    def _plane(self, picture: Path) -> np.ndarray:
        """One channel of what the task makes of a picture."""
        inputs = self._model.batch(Case(inputs=[picture])).inputs.values()
        pixels = max(inputs, key=lambda array: (array.ndim, array.size)).astype(float)
        if pixels.ndim > 3 and pixels.shape[-1] in (1, 3):
            pixels = pixels[..., 0]
        return np.atleast_2d(pixels[(0,) * max(pixels.ndim - 2, 0)])


def _quarters(lines: int, length: int, edge: float) -> np.ndarray:
    """Two white and two black parts, which meet at `edge`. Its mean is the same for any edge."""
    along = (np.arange(lines)[:, None] + 0.5) / lines
    wave = np.abs(along * _WAVES % 1 - 0.5) * 4 - 1
    is_before = np.arange(length) + 0.5 < (edge + _SWAY * wave) * length
    return 255 * (is_before ^ (along < 0.5))


def _extent(band: np.ndarray, live: slice) -> tuple[float, float] | None:
    """Where the input's lines begin and how long they are, as shares of the picture's side.

    `band` is high between the two edges. The picture fills the `live` part of each line.
    """
    start, end, length = live.start, live.stop, band.shape[1]
    profile, places = band.mean(axis=0)[live], np.arange(start, end) + 0.5
    if not profile.max() or max(profile[0], profile[-1]) > profile.max() / 4:
        return None
    middle = np.average(places, weights=profile)
    breadth = profile.sum() / profile[int(middle) - start]
    # A processor resizes to whole pixels, and then cuts whole pixels off.
    resized = round(breadth / (_EDGES[1] - _EDGES[0]))
    if resized - (end - start) <= _UNCROPPED * resized + 1:
        return -start / (end - start), length / (end - start)
    return round(resized / 2 - middle) / resized, length / resized
