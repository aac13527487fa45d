"""The decision "ranking": the order of a batch's rows by their scores, as a reranker is used."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..decision import Decision, DecisionChecks, Pair


class RankingDecision(Decision):
    """Decides which of two rows with neighbouring scores comes first.

    A row's score is its first value. Each side's choice is the index of the row that it prefers.
    """

    def predict(self, row: np.ndarray, labels: Sequence[str]) -> Any:
        """Return the row's score."""
        return float(row.ravel()[0])

    def decision_checks(self, pair: Pair) -> DecisionChecks:
        """Return a check for each two rows that are neighbours in PyTorch's order."""
        wanted = _first_of_each_row(pair.wanted)
        got = _first_of_each_row(pair.got)
        limit = _first_of_each_row(pair.limit)
        rows = np.flatnonzero(_first_of_each_row(pair.valid))
        best_first = rows[np.argsort(-wanted[rows], kind="stable")]
        above = best_first[:-1]
        below = best_first[1:]
        actual = np.where(got[above] > got[below], above, below)
        margin = wanted[above] - wanted[below]
        return DecisionChecks(
            place=above[:, None],
            expected=above,
            actual=actual,
            margin=margin,
            differs=above != actual,
            tied=margin <= limit[above],
        )


def _first_of_each_row(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1)[:, 0]
