"""Where along a loop an output's error lies."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

import numpy as np

from .result import Result

# Steps are drawn in stretches that start here: four to each doubling.
STRETCHES = np.unique(np.append(0, 2 ** (np.arange(84) / 4)).astype(int))


def first_step(wrong: np.ndarray) -> int:
    """Of a mask with the steps on axis 1."""
    return int(np.moveaxis(wrong, 1, 0).reshape(wrong.shape[1], -1).any(axis=1).argmax())


def by_stretch(ratios: np.ndarray) -> list[float]:
    """The worst share of the limit in each."""
    worst = ratios.max(axis=(0, *range(2, ratios.ndim)))
    return np.maximum.reduceat(worst, STRETCHES[: STRETCHES.searchsorted(len(worst))]).tolist()


def located(result: Result, place: Callable[[str, int], tuple[int, str]]) -> Result:
    """With the first step and part at which a fault shows."""
    deviations = result.unrounded if result.graph_is_wrong else result.deviations
    places = [place(d.output, d.first_step) for d in deviations if d.fault and d.output]
    return replace(result, place=min(places)[1]) if places else result
