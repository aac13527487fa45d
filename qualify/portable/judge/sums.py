"""Per-channel statistics of an output over many cases, which show what no single case can.

Every value can be within its limit while a channel is stuck at a constant, or is 5% too large
throughout. To see that, each case contributes a few sums (`channel_sums`), and `Sums` fits a line
to the file's values against PyTorch's. A healthy channel has a slope of 1 and little scatter, a
dead one has a slope of 0, and a wrongly scaled one has some other slope.
"""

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
from .scale import Sizes, masked


def channel_sums(pair: Pair, rule: Rule) -> list[list[float]]:
    """Return seven lists for one case, each with one number for each channel.

    With w for PyTorch's values and g for the file's, both in units of the output's typical size,
    they are: the count of values, the count of nonzero w, and the sums of w, g, w*w, g*g and w*g.
    """
    shape = pair.wanted.shape
    sizes = rule.sizes
    axis = _channel_axis(shape, sizes)

    def by_channel(array: np.ndarray) -> np.ndarray:
        """Return the array as [channels, values]. Of very many channels, only some are kept."""
        array = np.broadcast_to(array, shape)
        if axis is None:
            return array.reshape(1, -1)
        stride = (shape[axis] - 1) // MOST_POSITIONS + 1
        channels = np.moveaxis(array, axis, 0)[::stride]
        return channels.reshape(len(channels), -1)

    wanted = by_channel(pair.wanted)
    got = by_channel(pair.got)
    counted = by_channel(pair.valid) & ~masked(wanted, by_channel(sizes.usual(shape)))
    unit = sizes.typical or 1
    w = np.where(counted, wanted, 0).astype(float) / unit
    g = np.where(counted, got, 0).astype(float) / unit
    sums = [
        counted.sum(axis=1),
        (w != 0).sum(axis=1),
        w.sum(axis=1),
        g.sum(axis=1),
        np.einsum("ij,ij->i", w, w),
        np.einsum("ij,ij->i", g, g),
        np.einsum("ij,ij->i", w, g),
    ]
    return np.stack(sums).tolist()


def _channel_axis(shape: tuple[int, ...], sizes: Sizes) -> int | None:
    """Return the narrowest axis of fixed size, or None to treat the output as one channel."""
    fixed_axes = [
        axis
        for axis, (usual_sizes, width) in enumerate(zip(sizes.by_position, shape))
        if len(usual_sizes) == width
    ]
    if fixed_axes:
        return min(fixed_axes, key=lambda axis: shape[axis])
    # `Sizes` does not describe an axis as wide as a vocabulary, though that is fixed too.
    if len(shape) == 2 and shape[1] > MOST_POSITIONS:
        return 1
    return None


class Sums:
    """The statistics of one output, from the `channel_sums` of many cases.

    Cases with another number of channels than the first are left out. Every size is in units of
    the output's typical size, and every attribute has one number for each channel.
    """

    def __init__(self, parts: Sequence[list[list[float]]]) -> None:
        same_channels = [part for part in parts if len(part[0]) == len(parts[0][0])]
        totals = np.sum(same_channels, axis=0)
        self.count = totals[0]
        means = totals[1:] / np.maximum(self.count, 1)
        # As in `channel_sums`, w stands for PyTorch's values and g for the file's.
        self._nonzero_share, mean_w, mean_g, self._mean_ww, self._mean_gg, self._mean_wg = means
        self._wanted_variance = np.maximum(self._mean_ww - mean_w**2, TINY**2)
        self._got_variance = np.maximum(self._mean_gg - mean_g**2, 0)
        self._covariance = self._mean_wg - mean_w * mean_g

    @property
    def variation(self) -> float:
        """How much PyTorch's values change from input to input, as a standard deviation."""
        return float(self._wanted_variance.mean() ** 0.5)

    def following(self) -> tuple[float, float]:
        """Return the slope of the file's values against PyTorch's, and the scatter about it.

        The slope is the share of PyTorch's changes that the file follows. The scatter is the
        file's other changes, as a share of `variation`. A perfect file gives (1, 0).
        """
        slope = float(self._covariance.mean() / self._wanted_variance.mean())
        unexplained = self._got_variance.mean() / self._wanted_variance.mean() - slope**2
        return slope, float(max(unexplained, 0) ** 0.5)

    @property
    def size(self) -> float:
        """The root mean square of PyTorch's values."""
        return float(self._mean_ww.mean() ** 0.5)

    @property
    def error(self) -> float:
        """The root mean square of the difference between the file's values and PyTorch's."""
        mean_square = (self._mean_gg - 2 * self._mean_wg + self._mean_ww).mean()
        return float(max(mean_square, 0) ** 0.5)

    @property
    def gain(self) -> float:
        """The factor on PyTorch's values that best fits the file's, by least squares."""
        return float(self._mean_wg.sum() / self._mean_ww.sum()) if self._mean_ww.any() else 1.0

    def dead_channels(self, clear: float, unit: float, floor: float) -> list[int]:
        """Return the channels in which PyTorch's values clearly vary and the file's do not follow.

        A variation is clear if it is over the share `clear` of the channel's size, or of `unit` if
        that is larger. One below `floor` is not, since any rounding may lose it.
        """
        slopes, _, uncertainty = self._fit_by_channel()
        least_variation = np.maximum(clear * np.maximum(self._mean_ww**0.5, unit), floor)
        varies = self._wanted_variance**0.5 > least_variation
        does_not_follow = slopes + uncertainty < HALFWAY
        return np.flatnonzero(varies & self._has_enough_values() & does_not_follow).tolist()

    def scaled_channels(self, most: float, unit: float) -> dict[int, float]:
        """Return the channels that are PyTorch's times a wrong factor, each with that factor.

        `most` is how far from 1 a factor may be. An error that is small beside `unit` is ignored.
        """
        slopes, scatter, uncertainty = self._fit_by_channel()
        gains = self._mean_wg / np.maximum(self._mean_ww, TINY**2)
        gain_errors = np.abs(gains - 1)
        errors = gain_errors * self._mean_ww**0.5
        # A value that hardly varies cannot tell a factor from a bias, so its slope must agree.
        slope_agrees = np.abs(slopes - gains) < gain_errors / 2
        is_beyond_chance = (uncertainty < gain_errors) & (errors > scatter)
        # Coarse weights put every channel off a little, and some more than the rest.
        median_gain_error = np.sort(gain_errors)[(len(gain_errors) - 1) // 2]
        stands_out = gain_errors > max(most, MARGIN * median_gain_error)
        matters = errors > most * unit / MARGIN
        is_scaled = slope_agrees & is_beyond_chance & stands_out & matters
        is_scaled &= (self._got_variance > 0) & self._has_enough_values()
        return {int(channel): float(gains[channel]) for channel in np.flatnonzero(is_scaled)}

    def _fit_by_channel(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each channel's slope, its scatter, and how far chance may have moved the slope."""
        slopes = self._covariance / self._wanted_variance
        scatter = np.maximum(self._got_variance - slopes**2 * self._wanted_variance, 0) ** 0.5
        sum_of_squares = self._wanted_variance * np.maximum(self.count, 1)
        uncertainty = STANDARD_ERRORS * scatter / sum_of_squares**0.5
        return slopes, scatter, uncertainty

    def _has_enough_values(self) -> np.ndarray:
        """Return which channels can show a trend. Rounding may lose one that seldom fires."""
        return (self._nonzero_share > LEAST_ACTIVE) & (self.count >= LEAST_VALUES)
