"""Reads and makes pictures."""

from pathlib import Path
from typing import Any

import numpy as np


def make_picture(content: str, height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """An RGB picture of bytes: "black", "white", "noise", or else patches of random colours."""
    from PIL import Image

    if content in ("black", "white"):
        return np.full((height, width, 3), 255 if content == "white" else 0, np.uint8)
    cells = height if content == "noise" else int(rng.integers(2, 24))
    patches = Image.fromarray(rng.integers(0, 256, (cells, cells, 3), np.uint8))
    smoothing = (Image.Resampling.NEAREST, Image.Resampling.BICUBIC)[rng.integers(2)]
    return np.asarray(patches.resize((width, height), smoothing))


def read_picture(sample: Any, mode: str) -> Any:
    """A file or an array as a PIL image of this `mode`: upright, opaque and in 8 bits."""
    from PIL import Image, ImageOps

    if isinstance(sample, str | Path):
        with Image.open(sample) as file:
            narrowed = _has_deep_colour(file)
            image = ImageOps.exif_transpose(file)
        if narrowed:
            _require_all_16_bits(int(np.asarray(image.convert("RGB")).max()) << 8 | 255)
    else:
        image = Image.fromarray(np.asarray(sample))
    if image.mode.startswith(("I", "F")):  # Converting would clip it to black or white.
        image = Image.fromarray(_in_8_bits(np.asarray(image)))
    return (_opaque(image) if image.has_transparency_data else image).convert(mode)


def check_picture(path: Path) -> None:
    """Raises what `read_picture` would. Only a deep picture is decoded, since that is slow."""
    from PIL import Image

    with Image.open(path) as file:
        if file.mode.startswith(("I", "F")) or _has_deep_colour(file):
            read_picture(path, "L")


def _has_deep_colour(file: Any) -> bool:
    """Whether it has 16 bits for each colour. Pillow shows that only in how it will decode it."""
    return file.mode.startswith("RGB") and any(
        f"{file.mode};16" in str(tile.args) or "LA;16" in str(tile.args) for tile in file.tile
    )


def _opaque(image: Any) -> Any:
    """The image laid on white, as a viewer shows it, or on black if it is drawn in white."""
    from PIL import Image

    image = image.convert("RGBA")
    white, black = (
        Image.alpha_composite(Image.new("RGBA", image.size, ground), image)
        for ground in ("white", "black")
    )
    return black if white.convert("L").getextrema()[0] == 255 else white


def _require_all_16_bits(high: int) -> None:
    if high < 1 << 14:
        raise ValueError(
            f"its 16-bit pixels stay below {high + 1}, so it is nearly black or holds 10, 12 or "
            "14 bits. Scale it so that white is 65535, or save it with 8 bits"
        )


def _in_8_bits(values: np.ndarray) -> np.ndarray:
    """Pixels of 16 bits, or floats from 0 to 1 or to 255, as bytes. Raises for other ranges."""
    low, high = values.min(), values.max()
    whole = values.dtype.kind != "f" and low >= 0
    if whole and (values.dtype.itemsize == 2 or 255 < high < 1 << 16):
        if high:
            _require_all_16_bits(int(high))
        return (values >> 8).astype(np.uint8)
    if not 0 <= low <= high <= 255:
        span = f"its {values.dtype} pixels run from {low:.4g} to {high:.4g}"
        raise ValueError(f"{span}, which names no black and white. Save it with 8 or 16 bits")
    return (
        (values * (255 if values.dtype.kind == "f" and high <= 1 else 1)).round().astype(np.uint8)
    )
