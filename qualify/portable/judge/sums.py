"""Running sums of an output's values, which show what no single case can."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from .constants import (
    HALFWAY,
    LEAST_ACTIVE,
    LEAST_VALUES,
    MARGIN,
    MOST_POSITIONS,
    STANDARD_ERRORS,
    TINY,
)
from .decision import Pair
from .rule import Rule
from .scale import masked


def channel_sums(pair: Pair, rule: Rule) -> list[list[float]]:
    """For each position along the narrowest fixed axis: the counts of all and of nonzero values,
    and the sums of PyTorch's w, the file's g, ww, gg and wg, in units of the typical size.
    """
    shape, sizes = pair.wanted.shape, rule.sizes
    fixed = [at for at, (own, n) in enumerate(zip(sizes.by_position, shape)) if len(own) == n]
    wide = [1] if len(shape) == 2 and shape[1] > MOST_POSITIONS else []
    axes = sorted(fixed, key=shape.__getitem__) or wide

    def by_channel(array: np.ndarray) -> np.ndarray:
        array = np.broadcast_to(array, shape)
        if not axes:
            return array.reshape(1, -1)
        some = np.moveaxis(array, axes[0], 0)[:: (shape[axes[0]] - 1) // MOST_POSITIONS + 1]
        return some.reshape(len(some), -1)

    wanted, got, valid, unit = map(by_channel, (*pair[:3], sizes.usual(shape)))
    live = valid & ~masked(wanted, unit)
    w, g = (np.where(live, side, 0).astype(float) / (sizes.typical or 1) for side in (wanted, got))
    products = (np.einsum("ij,ij->i", *sides) for sides in ((w, w), (g, g), (w, g)))
    return np.stack([*(part.sum(axis=1) for part in (live, w != 0, w, g)), *products]).tolist()


class Sums:
    def __init__(self, parts: Sequence[list[list[float]]]) -> None:
        alike = [part for part in parts if len(part[0]) == len(parts[0][0])]
        self.count, *sums = np.sum(alike, axis=0)
        self._busy, w, g, self._ww, self._gg, self._wg = sums / np.maximum(self.count, 1)
        self._spread = np.maximum(self._ww - w**2, TINY**2)
        self._shared, self._own = self._wg - w * g, np.maximum(self._gg - g**2, 0)

    @property
    def variation(self) -> float:
        """How much PyTorch's values change from input to input."""
        return float(self._spread.mean() ** 0.5)

    def following(self) -> tuple[float, float]:
        """The share of those changes that the file follows, and its own beside them, as a share."""
        slope = float(self._shared.mean() / self._spread.mean())
        return slope, float(max(self._own.mean() / self._spread.mean() - slope**2, 0) ** 0.5)

    @property
    def size(self) -> float:
        return float(self._ww.mean() ** 0.5)

    @property
    def error(self) -> float:
        return float(max((self._gg - 2 * self._wg + self._ww).mean(), 0) ** 0.5)

    @property
    def gain(self) -> float:
        return float(self._wg.sum() / self._ww.sum()) if self._ww.any() else 1.0

    def _slopes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of each channel: `following`, and how far chance may have moved the first."""
        slopes = self._shared / self._spread
        scatter = np.maximum(self._own - slopes**2 * self._spread, 0) ** 0.5
        doubt = STANDARD_ERRORS * scatter / (self._spread * np.maximum(self.count, 1)) ** 0.5
        return slopes, scatter, doubt

    def dead_channels(self, clear: float, unit: float, floor: float) -> list[int]:
        """Those that do not follow a variation of `clear` times their size, or `unit` if larger.

        A feature that seldom fires, or one below the `floor`, may be lost to any rounding.
        """
        slopes, _, doubt = self._slopes()
        least = np.maximum(clear * np.maximum(self._ww**0.5, unit), floor)
        lively = (
            (self._spread**0.5 > least) & (self._busy > LEAST_ACTIVE) & (self.count >= LEAST_VALUES)
        )
        return np.flatnonzero(lively & (slopes + doubt < HALFWAY)).tolist()

    def scaled_channels(self, most: float, unit: float) -> dict[int, float]:
        """Those whose error is a wrong factor, and that factor.

        A value that hardly varies cannot tell a factor from a bias, so its slope must show it too.
        """
        (slopes, scatter, doubt), size = self._slopes(), self._ww**0.5
        gains = self._wg / np.maximum(self._ww, TINY**2)
        off = np.abs(gains - 1)
        shown = (np.abs(slopes - gains) < off / 2) & (doubt < off) & (off * size > scatter)
        # Coarse weights put every channel off a little, and some more than the rest.
        apart = off > max(most, MARGIN * np.sort(off)[(len(off) - 1) // 2])
        scaled = shown & apart & (off * size > most * unit / MARGIN) & (self._own > 0)
        scaled &= (self._busy > LEAST_ACTIVE) & (self.count >= LEAST_VALUES)
        return {int(at): float(gains[at]) for at in np.flatnonzero(scaled)}
