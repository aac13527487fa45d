"""The *scale* of each element of an output: the size that its error is measured against.

A purely relative tolerance would fail a logit that happens to be near zero, whose rounding error
is as large as its neighbours'. One scale for the whole output would let a coordinate of 640, or a
mask value of -10,000, loosen the limit of the score beside it. So an element's scale is its own
size or, if that is larger, the size that is usual at its position. `learn_sizes` finds the usual
sizes from a few runs of PyTorch. This has nothing to do with a quantiser's scale.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Sequence

import numpy as np

from .constants import ALIKE, HUGE, LEAST_VALUES, MARGIN, MASK, MOST_POSITIONS, TINY, USUAL_ROW


@dataclass(frozen=True)
class Sizes:
    """How large the values of one of PyTorch's outputs usually are."""

    typical: float  # For the output as a whole.
    # For each axis: the usual size at each position, or nothing if the axis has no fixed size.
    by_position: list[list[float]] = field(default_factory=list)
    least: float = 0.0  # Below this, the task says that rounding error shrinks no further.
    row: float = USUAL_ROW  # The root mean square, in scales, that most samples' rows reach.

    def usual(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return the usual size at each position, as an array that broadcasts to `shape`."""
        usual = np.full([1] * len(shape), self.typical, np.float32)
        for axis, (sizes, width) in enumerate(zip(self.by_position, shape)):
            if len(sizes) == width:
                later_axes = [1] * (len(shape) - axis - 1)
                usual = np.minimum(usual, np.array(sizes, np.float32).reshape(-1, *later_axes))
        return np.maximum(usual, TINY)

    def scales(self, wanted: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Return the scale of each of PyTorch's values: its own size or, if larger, the usual one.

        The usual size grows for a vector, along the last axis, of which most values are large.
        """
        usual = self.usual(wanted.shape)
        return np.maximum(np.abs(wanted), usual * _growth_of_vectors(wanted, valid, usual))

    def of_rows(self, wanted: np.ndarray, valid: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """Return the root mean square of each row, in scales, without padding and mask values."""
        counted = valid & ~masked(wanted, self.usual(wanted.shape))
        return row_sizes(np.where(counted, wanted / scales, 0), counted)

    def raised_to_median(self, one_unit: bool) -> Sizes:
        """Return these sizes with each feature's raised to at least the median of its axis.

        This is for INT8, whose noise reaches a nearly dead feature as it does any other. A short
        axis may hold unlike things, so it is left alone unless `one_unit` says that it does not.
        """

        def at_least_median(sizes: list[float]) -> list[float]:
            are_features = one_unit or len(sizes) >= 2 * LEAST_VALUES
            if sizes and are_features:
                return np.maximum(sizes, np.median(sizes)).tolist()
            return sizes

        return replace(self, by_position=[at_least_median(sizes) for sizes in self.by_position])


def _growth_of_vectors(wanted: np.ndarray, valid: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Return a factor for each vector: twice its median value in usual sizes, and at least 1."""
    # A few evenly spaced values are enough for a median.
    stride = wanted.shape[-1] // (2 * LEAST_VALUES) + 1
    values = wanted[..., ::stride]
    units = np.broadcast_to(usual, wanted.shape)[..., ::stride]
    counted = valid[..., ::stride] & ~masked(values, units)
    # Values that do not count are sorted to the end, and the median is taken of the rest.
    ordered = np.sort(np.where(counted, np.abs(values) / units.astype(float), np.inf), axis=-1)
    middle_index = (counted.sum(-1, keepdims=True) - 1) // 2
    median = np.take_along_axis(ordered, middle_index, axis=-1)
    return np.where(np.isfinite(median), np.clip(2 * median, 1, HUGE), 1).astype(np.float32)


def learn_sizes(
    runs: Sequence[tuple[np.ndarray, np.ndarray]], fixed: list[bool], least: float = 0.0
) -> Sizes:
    """Return an output's usual sizes, from a few runs of PyTorch.

    Each run is the output's values and a mask of the same shape that is false on padding. `fixed`
    says for each axis whether its size is the same for all inputs. No size is below `least`.
    """
    finite = [
        np.where(valid & np.isfinite(values), values, 0).astype(float) for values, valid in runs
    ]
    unmasked = [np.where(values > MASK, values, 0) for values in finite]
    # If there are only such low values, they are the data, and no mask.
    counted = unmasked if any(map(np.any, unmasked)) else finite
    magnitudes = [np.abs(values) for values in counted]
    typical = _usual_size(np.concatenate([values.ravel() for values in magnitudes]))
    by_position = []
    for axis, is_fixed in enumerate(fixed):
        widths = {values.shape[axis] for values in magnitudes}
        if is_fixed and len(widths) == 1 and 1 < max(widths) <= MOST_POSITIONS:
            by_position.append(_sizes_along(axis, magnitudes, typical, least))
        else:
            by_position.append([])
    typical = max((max(sizes) for sizes in by_position if sizes), default=typical)
    return Sizes(max(typical, least), by_position, least)


def _sizes_along(
    axis: int, magnitudes: list[np.ndarray], typical: float, least: float
) -> list[float]:
    """Return the usual size at each position of an axis. One that is always zero gets `typical`."""
    width = magnitudes[0].shape[axis]
    by_run = [np.moveaxis(values, axis, 0).reshape(width, -1) for values in magnitudes]
    by_position = np.concatenate(by_run, axis=1)
    sizes = np.array([_usual_size(values) or typical for values in by_position])
    shared_sizes = []
    for size in sizes:
        # Positions of a similar size share their rounding error, so each takes the largest.
        largest_alike = sizes[sizes <= ALIKE * size].max()
        rounded = float(f"{largest_alike:.3g}")
        shared_sizes.append(max(least, rounded))
    return shared_sizes


def _usual_size(magnitudes: np.ndarray) -> float:
    """Return the largest magnitude that is not far above most others, or 0 if all are zero."""
    nonzero = magnitudes[magnitudes > 0]
    if not nonzero.size:
        return 0.0
    lower_quartile = np.quantile(nonzero, 1 / MARGIN)
    return float(nonzero[nonzero <= 2 * ALIKE * lower_quartile].max())


def masked(values: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Return which values are no measurements: masks such as -10,000, and infinities."""
    is_mask = values <= np.minimum(MASK, -2 * ALIKE**2 * usual)
    return is_mask | (values >= HUGE)


def as_rows(array: np.ndarray) -> np.ndarray:
    """Return the array with at least two axes. A flat output has one number in each row."""
    return array if array.ndim > 1 else array.reshape(-1, 1)


def row_sizes(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return the root mean square of each row's valid values. The others must be zero."""
    counts = np.maximum(valid.reshape(len(valid), -1).sum(axis=1), 1)
    return np.sqrt(np.square(values).reshape(len(values), -1).sum(axis=1) / counts)
