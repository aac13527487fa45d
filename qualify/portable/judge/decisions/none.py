"""The decision "none", for an output whose values are all that counts, as in regression."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..decision import Decision, DecisionChecks, Pair


class NoneDecision(Decision):
    """Makes no decisions, so the output is judged by its values alone."""

    by_vector = True
    decides = False

    def decide(self, row: np.ndarray) -> Any:
        return row

    def decision_checks(self, pair: Pair) -> DecisionChecks:
        empty = np.zeros(0, bool)
        return DecisionChecks(
            place=empty, expected=empty, actual=empty, margin=empty, differs=empty, tied=empty
        )
