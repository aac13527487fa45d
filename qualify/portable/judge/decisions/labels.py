"""The decision "labels", for an output that is already decided: each element is a class or id."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..constants import CLASS_AGREEMENT
from ..decision import Decision, DecisionChecks, Pair


class LabelsDecision(Decision):
    """Two elements agree only if they are equal."""

    by_vector = True
    least_class_agreement = CLASS_AGREEMENT

    def decide(self, row: np.ndarray) -> Any:
        return row

    def decision_checks(self, pair: Pair) -> DecisionChecks:
        """Return a check for each element. Without scores, there are no margins and no ties."""
        expected = pair.wanted[pair.valid]
        actual = pair.got[pair.valid]
        return DecisionChecks(
            place=np.argwhere(pair.valid),
            expected=expected,
            actual=actual,
            margin=np.full(len(actual), np.inf),
            differs=expected != actual,
            tied=np.zeros(len(actual), bool),
            classes=np.stack([expected, actual], axis=1),
        )
