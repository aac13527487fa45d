"""The class with the highest score."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..constants import CLASS_AGREEMENT, MARGIN
from ..decision import Decision, DecisionChecks, Pair, labelled


class ArgmaxDecision(Decision):
    picks_class = by_vector = shares_a_unit = True
    class_mark = CLASS_AGREEMENT

    def predict(self, row: np.ndarray, labels: Sequence[str]) -> Any:
        if row.ndim > 2:
            return row.argmax(-1)  # A map of classes.
        best = labelled(np.ravel(row.argmax(-1)), labels)
        return best if row.ndim > 1 else best[0]

    def decision_checks(self, pair: Pair) -> DecisionChecks:
        live = pair.valid.any(axis=-1)
        wanted, got = (np.where(pair.valid[live], side[live], -np.inf) for side in pair[:2])
        expected, actual, rows = wanted.argmax(-1), got.argmax(-1), np.arange(len(wanted))
        best, taken = wanted[rows, expected], wanted[rows, actual]
        wanted[rows, expected] = -np.inf
        differs = expected != actual
        margin = best - np.where(differs, taken, wanted.max(-1))
        tied = margin <= pair.limit[live][rows, expected]
        # A class that only ever wins narrowly comes and goes with any rounding.
        errors = np.abs(pair.got[live][rows, expected] - best)
        clear = ~tied & (margin > MARGIN * np.median(errors) if len(errors) else False)
        classes = np.where(clear[:, None], np.stack([expected, actual], axis=1), -1)
        return DecisionChecks(np.argwhere(live), expected, actual, margin, differs, tied, classes)
