"""Finds where along a loop, such as a decoder's or a streaming model's, an output's error lies.

The outputs of a loop have its steps on axis 1.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

import numpy as np

from .result import Result

# A report plots a loop's error by *stretches* of steps, which grow longer as the loop goes on.
_STRETCHES_A_DOUBLING = 4
_DOUBLINGS = 21  # Enough for two million steps.
_EXPONENTS = np.arange(_DOUBLINGS * _STRETCHES_A_DOUBLING) / _STRETCHES_A_DOUBLING
STRETCHES = np.unique(np.append(0, 2**_EXPONENTS).astype(int))  # The first step of each.


def first_step(wrong: np.ndarray) -> int:
    """Return the first step at which any element of the mask `wrong` is true, or else 0."""
    by_step = np.moveaxis(wrong, 1, 0).reshape(wrong.shape[1], -1)
    return int(by_step.any(axis=1).argmax())


def by_stretch(ratios: np.ndarray) -> list[float]:
    """Return the worst of `ratios`, which are errors divided by limits, in each stretch."""
    worst_by_step = ratios.max(axis=(0, *range(2, ratios.ndim)))
    starts = STRETCHES[: STRETCHES.searchsorted(len(worst_by_step))]
    return np.maximum.reduceat(worst_by_step, starts).tolist()


def located(result: Result, place: Callable[[str, int], tuple[int, str]]) -> Result:
    """Return the result with its `place` set to where a fault first shows, if it has one.

    The function `place` takes an output's name and a step. It returns a number that says when
    that output is made, and the same in words.
    """
    deviations = result.without_qdq if result.graph_is_wrong else result.deviations
    places = [
        place(deviation.output, deviation.first_step)
        for deviation in deviations
        if deviation.fault and deviation.output
    ]
    if not places:
        return result
    _, earliest = min(places)
    return replace(result, place=earliest)
