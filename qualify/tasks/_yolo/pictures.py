"""Letterboxes pictures, and makes new ones on which a detector is likely to find something."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qualify.tasks._shared.images import make_picture
from qualify.tasks._yolo.library import resized

FILL = 114
_MOST_PASTES = 3


class Letterbox(NamedTuple):
    """Where a picture lies in the model's input."""

    scale: float
    height: int
    width: int
    top: int
    left: int

    @staticmethod
    def of(picture: tuple[int, ...], canvas: tuple[int, int]) -> "Letterbox":
        """Both sizes are a height and a width."""
        scale = min(canvas[0] / picture[0], canvas[1] / picture[1])
        height, width = (max(round(side * scale), 1) for side in picture[:2])
        return Letterbox(scale, height, width, (canvas[0] - height) // 2, (canvas[1] - width) // 2)


def letterboxed(picture: np.ndarray, canvas: tuple[int, int]) -> np.ndarray:
    """The picture scaled to fit the canvas, and centred on grey."""
    box = Letterbox.of(picture.shape, canvas)
    pixels = np.full((*canvas, picture.shape[2]), FILL, np.uint8)
    inside = slice(box.top, box.top + box.height), slice(box.left, box.left + box.width)
    pixels[inside] = resized(picture, box.height, box.width)
    return pixels


def centre_cropped(picture: np.ndarray, canvas: tuple[int, int]) -> np.ndarray:
    """The picture as Ultralytics' classifiers get it: resized with antialiasing, and cropped."""
    from PIL import Image

    (height, width), (side, other_side) = picture.shape[:2], canvas
    size = other_side, side
    if side == other_side:
        longer = int(side * max(height, width) / min(height, width))
        size = (side, longer) if width <= height else (longer, side)
    image = Image.fromarray(picture.squeeze(2) if picture.shape[2] == 1 else picture)
    pixels = np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BILINEAR)))
    top, left = round((size[1] - side) / 2), round((size[0] - other_side) / 2)
    return pixels[top : top + side, left : left + other_side]


def drawn_shapes(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """A few plain shapes on a dark, a light or a patchy ground."""
    from PIL import Image, ImageDraw

    level = rng.uniform(0, 110, 3) if rng.random() < 0.7 else rng.uniform(150, 255, 3)
    ground = rng.normal(level, rng.uniform(0, 12), (height, width, 3)).clip(0, 255)
    if rng.random() < 0.2:
        ground = make_picture("natural", height, width, rng)
    picture = Image.fromarray(ground.astype(np.uint8))
    for _ in range(rng.integers(1, 5)):
        half = rng.uniform(0.07, 0.2) * min(height, width) * np.array([1, rng.uniform(0.4, 1.2)])
        centre = rng.uniform(0.15, 0.85, 2) * (width, height)
        (left, top), (right, bottom) = centre - half, centre + half
        colour = tuple(np.roll([rng.integers(180, 256), *rng.integers(0, 256, 2)], rng.integers(3)))
        draw, kind = ImageDraw.Draw(picture), rng.integers(3)
        if kind == 0:
            draw.polygon([(centre[0], top), (right, bottom), (left, bottom)], colour)
        else:
            (draw.ellipse if kind == 1 else draw.rectangle)((left, top, right, bottom), colour)
    return np.asarray(picture)


def collage(
    any_picture: Callable[[], np.ndarray], canvas: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    """Parts of a few pictures laid over each other, each zoomed, shifted and perhaps mirrored."""

    def layer() -> np.ndarray:
        picture = any_picture()[:, :: rng.choice([-1, 1])]
        zoomed = [max(round(side * rng.uniform(0.8, 1.25)), 1) for side in picture.shape[:2]]
        pixels = resized(np.ascontiguousarray(picture), *zoomed)
        places = (
            (np.arange(size) + rng.integers(-zoomed_size // 8, zoomed_size // 8 + 1)) % zoomed_size
            for size, zoomed_size in zip(canvas, zoomed)
        )
        return pixels[np.ix_(*places)]

    pixels = layer()
    for _ in range(rng.integers(_MOST_PASTES)):
        part = tuple(slice(*np.sort(rng.integers(0, size + 1, 2))) for size in canvas)
        pixels[part] = layer()[part]
    return pixels
