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

_STRAIGHT = 0.01  # How far a ramp may bend, as a share of its rise. 8 bits give 0.002.
_UNCROPPED = 0.004  # A ramp that comes this near to both its ends has lost nothing.
_NEARLY_WHOLE = 0.25  # Of a pixel.
_WAVES = 7  # Few enough to outlast a small input.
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
        height, width = size
        across, down = _ramp(height, width), _ramp(width, height).T
        probes = (0, 255, across, 255 - across, down, 255 - down)
        planes = [self._encoded(np.broadcast_to(levels, size)) for levels in probes]
        if len({plane.shape for plane in planes}) > 1:
            return None
        black, white, rightward, leftward, downward, upward = planes
        # Padding is the same whatever the picture shows.
        rows, columns = np.nonzero(np.abs(white - black) > np.abs(white - black).max() / 2)
        if not rows.size:
            return None
        live = slice(rows.min(), rows.max() + 1), slice(columns.min(), columns.max() + 1)
        with np.errstate(all="ignore"):
            # A resize rounds halves up, which cancels between a ramp and its opposite.
            across = 0.5 + (rightward - leftward) / (white - black) / 2
            down = 0.5 + (downward - upward) / (white - black) / 2
            sideways = _extent(across[live[0]].mean(axis=0), live[1])
            upright = _extent(down[:, live[1]].mean(axis=1), live[0])
        if not (sideways and upright):
            return None
        (left, breadth), (top, depth) = sideways, upright
        return Window(breadth * width, depth * height, left * width, top * height)

    @cached_property
    def _follows_exif(self) -> bool:
        from PIL import ExifTags, Image

        exif, levels = Image.Exif(), _ramp(96, 128)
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


def _ramp(lines: int, length: int) -> np.ndarray:
    """Each pixel's level says how far along its line it is.

    A slow wave across the lines makes them round in all ways, also after a resize, so that their
    mean is finer than 8 bits.
    """
    levels = (np.arange(length) + 0.5) / length * 255
    wave = np.abs((np.arange(lines) + 0.5) / lines * _WAVES % 1 - 0.5) * 4 - 1
    return np.round(levels + wave[:, None]).clip(0, 255)


def _extent(ramp: np.ndarray, live: slice) -> tuple[float, float] | None:
    """Where one line of the input begins and how long it is, as shares of the picture's side.

    The picture fills the `live` part of the line.
    """
    start, end = live.start, live.stop
    margin = (end - start) // 16  # Smoothing bends a ramp at its ends.
    places = np.arange(start + margin, end - margin)
    if len(places) < 2 or not np.isfinite(ramp[places]).all():
        return None
    slope, origin = np.polyfit(places + 0.5, ramp[places], 1)
    bend = np.abs(origin + slope * (places + 0.5) - ramp[places]).mean()
    if slope * (end - start) < _STRAIGHT or bend > _STRAIGHT:
        return None
    if max(abs(origin + slope * start), abs(origin + slope * end - 1)) < _UNCROPPED:
        return float(-start / (end - start)), float(len(ramp) / (end - start))
    # A processor resizes to whole pixels, and then cuts whole pixels off.
    resized = round(1 / slope)
    middle = (start + end) / 2
    cut = (origin + slope * middle) * resized - middle
    cut = round(cut) if abs(cut - round(cut)) < _NEARLY_WHOLE else cut
    return float(cut / resized), len(ramp) / resized
