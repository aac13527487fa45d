"""The size that each element's error is measured against.

It comes from the values that are usual at the element's position. So a coordinate of 640, or a
mask of -10,000, does not loosen the limit of the score beside it.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Sequence

import numpy as np

from .constants import ALIKE, HUGE, LEAST_VALUES, MARGIN, MASK, MOST_POSITIONS, TINY, USUAL_ROW


@dataclass(frozen=True)
class Sizes:
    """What is usual for one output of PyTorch's."""

    typical: float
    by_position: list[list[float]] = field(default_factory=list)  # For each fixed axis.
    least: float = 0.0  # Below this, the task says that rounding error shrinks no further.
    row: float = USUAL_ROW  # The root mean square, in scales, that most samples' rows reach.

    def usual(self, shape: tuple[int, ...]) -> np.ndarray:
        """An array that broadcasts to this shape."""
        usual = np.full([1] * len(shape), self.typical, np.float32)
        for axis, (sizes, width) in enumerate(zip(self.by_position, shape)):
            if len(sizes) == width:
                along = np.array(sizes, np.float32).reshape(-1, *[1] * (len(shape) - axis - 1))
                usual = np.minimum(usual, along)
        return np.maximum(usual, TINY)

    def scales(self, wanted: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """An element's own size, or the usual one, which grows when most of its vector is large."""
        usual = self.usual(wanted.shape)
        some = (Ellipsis, slice(None, None, wanted.shape[-1] // (2 * LEAST_VALUES) + 1))
        sample, units = wanted[some], np.broadcast_to(usual, wanted.shape)[some]
        counted = valid[some] & ~masked(sample, units)
        ordered = np.sort(np.where(counted, np.abs(sample) / units.astype(float), np.inf), axis=-1)
        middle = np.take_along_axis(ordered, (counted.sum(-1, keepdims=True) - 1) // 2, axis=-1)
        level = np.where(np.isfinite(middle), np.clip(2 * middle, 1, HUGE), 1).astype(np.float32)
        return np.maximum(np.abs(wanted), usual * level)

    def of_rows(self, wanted: np.ndarray, valid: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """The size of each row, in scales. A mask has none."""
        live = valid & ~masked(wanted, self.usual(wanted.shape))
        return row_sizes(np.where(live, wanted / scales, 0), live)

    def evened(self, one_unit: bool) -> Sizes:
        """For INT8, whose noise reaches a nearly dead feature as it does any other."""

        def even(sizes: list[float]) -> list[float]:
            features = one_unit or len(sizes) >= 2 * LEAST_VALUES
            return np.maximum(sizes, np.median(sizes)).tolist() if sizes and features else sizes

        return replace(self, by_position=list(map(even, self.by_position)))


def learn_sizes(
    runs: Sequence[tuple[np.ndarray, np.ndarray]], fixed: list[bool], least: float = 0.0
) -> Sizes:
    """From the values and whole masks of a few runs."""
    finite = [np.where(valid & np.isfinite(out), out, 0).astype(float) for out, valid in runs]
    unmasked = [np.where(out > MASK, out, 0) for out in finite]
    sizes = [np.abs(out) for out in (unmasked if any(map(np.any, unmasked)) else finite)]
    typical, profiles = _usual(np.concatenate([size.ravel() for size in sizes])), []
    for axis, is_fixed in enumerate(fixed):
        widths = {size.shape[axis] for size in sizes}
        own = np.zeros(0)
        if is_fixed and len(widths) == 1 and 1 < max(widths) <= MOST_POSITIONS:
            lines = [np.moveaxis(size, axis, 0).reshape(max(widths), -1) for size in sizes]
            own = np.array([_usual(line) or typical for line in np.concatenate(lines, axis=1)])
        profiles.append([max(least, float(f"{own[own <= ALIKE * n].max():.3g}")) for n in own])
    typical = max((max(profile) for profile in profiles if profile), default=typical)
    return Sizes(max(typical, least), profiles, least)


def _usual(sizes: np.ndarray) -> float:
    """The largest that is not far above most of the others."""
    sizes = sizes[sizes > 0]
    if not sizes.size:
        return 0.0
    return float(sizes[sizes <= 2 * ALIKE * np.quantile(sizes, 1 / MARGIN)].max())


def masked(values: np.ndarray, usual: np.ndarray) -> np.ndarray:
    return (values <= np.minimum(MASK, -2 * ALIKE**2 * usual)) | (values >= HUGE)


def as_rows(array: np.ndarray) -> np.ndarray:
    """With at least two axes. A flat output has one number a row."""
    return array if array.ndim > 1 else array.reshape(-1, 1)


def row_sizes(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """The root mean square of each row, whose padding holds zeros."""
    counts = np.maximum(valid.reshape(len(valid), -1).sum(axis=1), 1)
    return np.sqrt(np.square(values).reshape(len(values), -1).sum(axis=1) / counts)
