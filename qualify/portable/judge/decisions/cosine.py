"""The direction of each vector."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..constants import TINY
from ..decision import Decision, DecisionChecks, Pair


class CosineDecision(Decision):
    by_vector = shares_a_unit = True

    def decide(self, row: np.ndarray) -> Any:
        return row

    def worded(self, choice: Any, labels: Sequence[str]) -> str:
        return "its direction" if choice == 1 else f"one at a cosine of {choice:g} to it"

    def decision_checks(self, pair: Pair) -> DecisionChecks:
        live = pair.valid.any(axis=-1)
        wanted, got = (side[live].astype(np.float64) for side in (pair.wanted, pair.got))
        lengths = np.linalg.norm(wanted, axis=-1) * np.linalg.norm(got, axis=-1)
        cosine = (wanted * got).sum(-1) / np.maximum(lengths, TINY**2)
        vanishing = (np.maximum(np.abs(wanted), np.abs(got)) <= pair.limit[live]).all(-1)
        cosine[vanishing] = 1  # No direction to compare.
        margin = cosine - pair.least_cosine
        ones, never = np.ones(len(cosine)), np.zeros(len(cosine), bool)
        return DecisionChecks(
            np.argwhere(live), ones, cosine.round(6), np.abs(margin), margin < 0, never
        )
