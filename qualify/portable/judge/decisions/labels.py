"""For an output that is already decided: each element is a class or an id."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..constants import CLASS_AGREEMENT
from ..decision import Decision, DecisionChecks, Pair


class LabelsDecision(Decision):
    by_vector = True
    class_mark = CLASS_AGREEMENT

    def decide(self, row: np.ndarray) -> Any:
        return row

    def decision_checks(self, pair: Pair) -> DecisionChecks:
        expected, actual = pair.wanted[pair.valid], pair.got[pair.valid]
        margin, tied = np.full(len(actual), np.inf), np.zeros(len(actual), bool)
        place, classes = np.argwhere(pair.valid), np.stack([expected, actual], axis=1)
        return DecisionChecks(place, expected, actual, margin, expected != actual, tied, classes)
