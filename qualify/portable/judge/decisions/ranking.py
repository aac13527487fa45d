"""Which of two rows with neighbouring scores comes first."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..decision import Decision, DecisionChecks, Pair


class RankingDecision(Decision):
    def predict(self, row: np.ndarray, labels: Sequence[str]) -> Any:
        return float(row.ravel()[0])

    def decision_checks(self, pair: Pair) -> DecisionChecks:
        scores, others, valid, limit = (array.reshape(len(array), -1)[:, 0] for array in pair[:4])
        rows = np.flatnonzero(valid)
        order = rows[np.argsort(-scores[rows], kind="stable")]
        above, below = order[:-1], order[1:]
        actual = np.where(others[above] > others[below], above, below)
        margin = scores[above] - scores[below]
        return DecisionChecks(
            above[:, None], above, actual, margin, above != actual, margin <= limit[above]
        )
