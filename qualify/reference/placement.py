"""Measures where the model's input lies on a picture, by giving the task made-up pictures.

Boxes and masks must be mapped back to the picture before they can be compared with its labels.
Processors name their resize, crop and padding in many ways, and a custom `encode` names none.

So the task encodes two black and white pictures that differ only in a band down their middle
quarter. Where that band ends up, and how wide it is, give the horizontal shift and scale. Two more
pictures give the vertical ones, and a negative shows which part of the input is padding.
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
from qualify.portable.logs import log_giving_up
from qualify.reference.model import Model

_EDGES = (0.375, 0.625)  # Of the band that is looked for, as shares of the picture's side.
# The edges wave, so that their mean position is finer than the input's pixels.
_WAVES = 7
_WAVE_HEIGHT = 0.01  # As a share of the picture's side.
_FAINT = 0.25  # A difference below this share of the largest is only blur.
_UNCROPPED = 0.02  # If no more than this share of a side seems lost, none is.
_WHITE = 255
# EXIF orientations. In those above 4, a picture's width and height are swapped.
_LAST_UNSWAPPED = 4
_ON_ITS_SIDE = 6
_EXIF_PROBE_SIZE = (96, 128)


class Window(NamedTuple):
    """The input's extent in the picture's pixels. With padding it reaches past the picture."""

    width: float
    height: float
    left: float
    top: float


class Placement:
    """Tells how one model's task resizes, crops and pads pictures. A size is (height, width)."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._windows: dict[Size, Window | None] = {}

    def seen_size(self, picture: Path) -> Size:
        """Return the picture's size as the task reads it: upright, or as it is stored."""
        upright_size = size_of_picture(picture)
        if turn_of_picture(picture) > _LAST_UNSWAPPED and not self._follows_exif:
            return upright_size[::-1]
        return upright_size

    def input_size(self, picture: Path) -> Size:
        """Return the size of the input that the task makes of the picture."""
        rows, columns = self._encode_file(picture).shape
        return rows, columns

    def window(self, size: Size) -> Window | None:
        """Return the window on pictures of this size.

        It is None if the task does more than scale and shift them, or refuses made-up ones.
        """
        if size not in self._windows:
            try:
                self._windows[size] = self._measure_window(size)
            except Unjudged as refusal:  # The task may take nothing but the user's own files.
                log_giving_up("measuring how the task places a picture", refusal)
                self._windows[size] = None
        return self._windows[size]

    def _measure_window(self, size: Size) -> Window | None:
        """Follow the band's edges, and not grey levels, which `encode` may change in any way."""
        height, width = size
        split_across = [_quartered(height, width, edge) for edge in _EDGES]
        split_down = [_quartered(width, height, edge).T for edge in _EDGES]
        pictures = (_WHITE - split_across[0], *split_across, *split_down)
        planes = [self._encode_pixels(picture) for picture in pictures]
        if len({plane.shape for plane in planes}) > 1:
            return None
        negative, left_edge, right_edge, top_edge, bottom_edge = planes

        # Padding is the same in a picture and in its negative.
        contrast = np.abs(left_edge - negative)
        rows, columns = np.nonzero(contrast > contrast.max() * _FAINT)
        if not rows.size:
            return None
        picture_rows = slice(rows.min(), rows.max() + 1)
        picture_columns = slice(columns.min(), columns.max() + 1)

        horizontal = _extent(np.abs(left_edge - right_edge)[picture_rows], picture_columns)
        vertical = _extent(np.abs(top_edge - bottom_edge).T[picture_columns], picture_rows)
        if not (horizontal and vertical):
            return None
        left, width_share = horizontal
        top, height_share = vertical
        return Window(width_share * width, height_share * height, left * width, top * height)

    @cached_property
    def _follows_exif(self) -> bool:
        """Whether the task turns a picture as its EXIF orientation says."""
        from PIL import ExifTags, Image

        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = _ON_ITS_SIDE
        pixels = _quartered(*_EXIF_PROBE_SIZE, _EDGES[0])
        try:
            with_turn = self._encode_pixels(pixels, ".jpg", exif=exif)
            without_turn = self._encode_pixels(pixels, ".jpg")
        except Unjudged as refusal:
            log_giving_up("trying whether the task follows EXIF orientations", refusal)
            return True
        return not np.array_equal(with_turn, without_turn)

    def _encode_pixels(
        self, pixels: np.ndarray, suffix: str = ".png", **save_options: Any
    ) -> np.ndarray:
        """Save grey pixels as a picture, and return one channel of what the task makes of it."""
        from PIL import Image

        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, f"probe{suffix}")
            Image.fromarray(pixels.astype(np.uint8)).convert("RGB").save(file, **save_options)
            return self._encode_file(file)

    def _encode_file(self, picture: Path) -> np.ndarray:
        """Return one channel of what the task makes of a picture, as [height, width]."""
        inputs = self._model.batch(Case(inputs=[picture])).inputs.values()
        pixels = max(inputs, key=lambda array: (array.ndim, array.size)).astype(float)
        has_channels_last = pixels.ndim > 3 and pixels.shape[-1] in (1, 3)
        if has_channels_last:
            pixels = pixels[..., 0]
        while pixels.ndim > 2:
            pixels = pixels[0]
        return np.atleast_2d(pixels)


def _quartered(height: int, width: int, edge: float) -> np.ndarray:
    """Return a picture of two white and two black parts, whose mean is the same for any `edge`.

    The parts meet halfway down, and along a wavy line at the share `edge` of the width.
    """
    share_down = (np.arange(height)[:, None] + 0.5) / height
    zigzag = np.abs(share_down * _WAVES % 1 - 0.5) * 4 - 1  # Between -1 and 1.
    is_left = np.arange(width) + 0.5 < (edge + _WAVE_HEIGHT * zigzag) * width
    is_upper = share_down < 0.5
    return np.where(is_left ^ is_upper, _WHITE, 0)


def _extent(band: np.ndarray, picture_columns: slice) -> tuple[float, float] | None:
    """Return where the input starts and how wide it is, both as shares of the picture's width.

    `band` is high between the two edges, and the input is padding outside `picture_columns`. The
    result is None if the band is lost or cut. For the height, pass the transpose and the rows.
    """
    start = picture_columns.start
    end = picture_columns.stop
    input_width = band.shape[1]
    profile = band.mean(axis=0)[picture_columns]
    if not profile.max() or max(profile[0], profile[-1]) > profile.max() * _FAINT:
        return None
    band_middle = np.average(np.arange(start, end) + 0.5, weights=profile)
    band_width = profile.sum() / profile[int(band_middle) - start]
    # A processor resizes to whole pixels, and then cuts whole pixels off.
    resized_width = round(band_width / (_EDGES[1] - _EDGES[0]))
    visible_width = end - start
    if resized_width - visible_width <= _UNCROPPED * resized_width + 1:
        return -start / visible_width, input_width / visible_width
    cut_from_left = round(resized_width / 2 - band_middle)
    return cut_from_left / resized_width, input_width / resized_width
