"""For an output whose values are all that counts."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..decision import Decision, DecisionChecks, Pair


class NoneDecision(Decision):
    by_vector = True
    decides = False

    def decide(self, row: np.ndarray) -> Any:
        return row

    def decision_checks(self, pair: Pair) -> DecisionChecks:
        return DecisionChecks(*[np.zeros(0, bool)] * 6)
