"""A decision that is read from several outputs together."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from ..arrays import Arrays
from .decision import Decision, DecisionChecks


class Closeness(NamedTuple):
    """How far a healthy file of this precision may be from PyTorch."""

    atol: float
    rtol: float
    typical: float
    rated: bool  # It has a rate of agreement to meet, and need not agree every time.


class Joined(NamedTuple):
    decision_checks: DecisionChecks
    got: Arrays  # The file's outputs, in PyTorch's order.
    valid: Arrays  # False where only PyTorch has an entry.
    usual: dict[str, list[float]]  # Sizes along the last axis, where probe runs cannot tell.


class JointDecision(Decision):
    """It gets each output with its class axis last."""

    @property
    def reads(self) -> list[str]:
        raise NotImplementedError

    def join(self, wanted: Arrays, got: Arrays, valid: Arrays, close: Closeness) -> Joined:
        raise NotImplementedError

    def predict_rows(
        self, outputs: Arrays, valid: Arrays, rows: int, labels: Sequence[str]
    ) -> list[Any]:
        raise NotImplementedError
