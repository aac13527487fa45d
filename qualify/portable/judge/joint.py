"""The base class of decisions that are read from several outputs together.

A detector's objects need both its boxes and its scores, and an answer's span needs both the start
and the end logits.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from ..arrays import Arrays
from .decision import Decision, DecisionChecks


class Closeness(NamedTuple):
    """How far a healthy file of this precision may be from PyTorch."""

    atol: float
    rtol: float
    typical: float  # The usual size of the output's values, which `rtol` is a share of.
    rated: bool  # The file has a rate of agreement to meet, and need not agree every time.


class Joined(NamedTuple):
    """A joint decision's checks on one case, and the outputs lined up for comparing values."""

    decision_checks: DecisionChecks
    got: Arrays  # The file's outputs, with their entries in PyTorch's order.
    valid: Arrays  # False where only PyTorch has an entry.
    # Usual sizes along an output's last axis, which replace those learnt from runs of PyTorch.
    usual: dict[str, list[float]]


class JointDecision(Decision):
    """A decision on several outputs. Its methods get each output with its class axis last."""

    @property
    def reads(self) -> list[str]:
        """The names of the outputs that the decision is read from."""
        raise NotImplementedError

    def join(self, wanted: Arrays, got: Arrays, valid: Arrays, close: Closeness) -> Joined:
        """Return the decisions of PyTorch (`wanted`) and the file (`got`) on one case.

        `valid` is false on padding. Raise ValueError if the file's outputs cannot be read.
        """
        raise NotImplementedError

    def predict_rows(
        self, outputs: Arrays, valid: Arrays, rows: int, labels: Sequence[str]
    ) -> list[Any]:
        """Return one side's decision for each of a batch's `rows`, in the words of `labels`."""
        raise NotImplementedError
