"""The classes whose score is above a level."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..constants import CLASS_AGREEMENT, MARGIN
from ..decision import Decision, DecisionChecks, Pair, labelled


class ThresholdDecision(Decision):
    by_vector = shares_a_unit = True
    class_mark = CLASS_AGREEMENT
    level = 0.0

    def predict(self, row: np.ndarray, labels: Sequence[str]) -> Any:
        return labelled(np.flatnonzero(row > self.level), labels)

    def decision_checks(self, pair: Pair) -> DecisionChecks:
        wanted, got, limit = (array[pair.valid] for array in (pair.wanted, pair.got, pair.limit))
        expected, actual = wanted > self.level, got > self.level
        place, margin = np.argwhere(pair.valid), np.abs(wanted - self.level)
        errors = np.abs(got - wanted)
        clear = margin > np.maximum(limit, MARGIN * np.median(errors) if len(errors) else 0)
        classes = np.where(np.stack([expected, actual], axis=1) & clear[:, None], place[:, -1:], -1)
        return DecisionChecks(
            place, expected, actual, margin, expected != actual, margin <= limit, classes
        )
