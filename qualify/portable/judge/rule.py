"""What an output is compared with, and how."""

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
    """How one output is judged."""

    decision: str
    sizes: Sizes
    policy: Policy
    limit: Limit  # For a case that brings none of its own.
    settings: dict[str, Any] = field(default_factory=dict)  # The decision's attributes.
    source: str = ""  # The code of a user's own decision.
    class_axis: int | None = None
    constant: list[float] = field(default_factory=list)  # The best answer that ignores the input.
    stepped: bool = False  # A loop's steps are on axis 1.
    labels: list[str] = field(default_factory=list)  # The names of its classes.

    @cached_property
    def decider(self) -> Decision:
        return restore(self.decision, self.settings, self.source)

    def classes_last(self, array: np.ndarray) -> np.ndarray:
        moves = self.class_axis is not None and -array.ndim <= self.class_axis < array.ndim
        return np.moveaxis(array, self.class_axis or 0, -1) if moves else array

    def classes_back(self, array: np.ndarray) -> np.ndarray:
        moves = self.class_axis is not None and array.ndim
        return np.moveaxis(array, -1, self.class_axis or 0) if moves else array


@dataclass(frozen=True)
class Expectation:
    """PyTorch's outputs on a case, masks that broadcast to the positions that count, and limits."""

    outputs: Arrays
    valid: Arrays
    limits: dict[str, Limit] = field(default_factory=dict)


def as_decided(
    names: Iterable[str], outputs: Arrays, valid: Arrays, rules: dict[str, Rule]
) -> tuple[Arrays, Arrays]:
    """These outputs and their whole masks, each with its class axis last."""
    turn = {name: rules[name].classes_last if name in rules else np.asarray for name in names}
    masks = {name: np.broadcast_to(valid.get(name, True), outputs[name].shape) for name in turn}
    return {n: turn[n](outputs[n]) for n in turn}, {n: turn[n](masks[n]) for n in turn}
