"""What an output is compared with (`Expectation`), and how (`Rule`).

Both are plain data. They are stored in the bundle, so the device judges just as the host did.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Iterable

import numpy as np

from ..arrays import Arrays
from .decision import Decision, restore
from .limit import Limit
from .policy import Policy
from .scale import Sizes


@dataclass(frozen=True)
class Rule:
    """How one output of a model is judged, on every case."""

    decision: str  # A built-in decision's short name, such as "argmax", or a user's class name.
    sizes: Sizes  # How large the output's values usually are.
    policy: Policy  # The tolerances of its precision.
    limit: Limit  # For a case that brings no limit of its own.
    settings: dict[str, Any] = field(default_factory=dict)  # The decision's attributes.
    source: str = ""  # The code of a user's own decision.
    class_axis: int | None = None  # The axis along which it decides. None means the last.
    # The best output that ignores the input, with one value for each class. A file must beat it.
    constant: list[float] = field(default_factory=list)
    stepped: bool = False  # Whether the output has a loop's steps on axis 1.
    labels: list[str] = field(default_factory=list)  # The names of the output's classes.

    @cached_property
    def decider(self) -> Decision:
        """The `Decision` object that `decision`, `settings` and `source` describe."""
        return restore(self.decision, self.settings, self.source)

    def classes_last(self, array: np.ndarray) -> np.ndarray:
        """Return the array with its class axis moved to the end, where decisions expect it."""
        if self.class_axis is None or not -array.ndim <= self.class_axis < array.ndim:
            return array
        return np.moveaxis(array, self.class_axis, -1)

    def classes_back(self, array: np.ndarray) -> np.ndarray:
        """Return the array with its last axis moved back, which undoes `classes_last`."""
        if self.class_axis is None or not array.ndim:
            return array
        return np.moveaxis(array, -1, self.class_axis)


@dataclass(frozen=True)
class Expectation:
    """What PyTorch gives on one case. Each field is keyed by the output's name."""

    outputs: Arrays
    valid: Arrays  # Masks that broadcast to the outputs, and are false where values do not count.
    limits: dict[str, Limit] = field(default_factory=dict)  # These replace the rules' limits.


def as_decided(
    names: Iterable[str], outputs: Arrays, valid: Arrays, rules: dict[str, Rule]
) -> tuple[Arrays, Arrays]:
    """Return the named outputs and their full-size masks, each with its class axis last."""
    arrays = {}
    masks = {}
    for name in names:
        mask = np.broadcast_to(valid.get(name, True), outputs[name].shape)
        if name in rules:
            arrays[name] = rules[name].classes_last(outputs[name])
            masks[name] = rules[name].classes_last(mask)
        else:
            arrays[name] = np.asarray(outputs[name])
            masks[name] = mask
    return arrays, masks
