"""The decision "cosine": the direction of each vector, as an embedding is used."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..constants import TINY
from ..decision import Decision, DecisionChecks, Pair


class CosineDecision(Decision):
    """Two vectors agree if the cosine between them is high enough.

    Each side's choice is its cosine to PyTorch's vector, so PyTorch's own choice is always 1.
    """

    by_vector = True
    shares_a_unit = True

    def decide(self, row: np.ndarray) -> Any:
        return row

    def worded(self, choice: Any, labels: Sequence[str]) -> str:
        return "its direction" if choice == 1 else f"one at a cosine of {choice:g} to it"

    def decision_checks(self, pair: Pair) -> DecisionChecks:
        """Return a check for each vector. There are no ties."""
        has_values = pair.valid.any(axis=-1)
        wanted = pair.wanted[has_values].astype(np.float64)
        got = pair.got[has_values].astype(np.float64)
        lengths = np.linalg.norm(wanted, axis=-1) * np.linalg.norm(got, axis=-1)
        cosine = (wanted * got).sum(-1) / np.maximum(lengths, TINY**2)
        both_vanish = (np.maximum(np.abs(wanted), np.abs(got)) <= pair.limit[has_values]).all(-1)
        cosine[both_vanish] = 1  # There is no direction to compare.
        margin = cosine - pair.least_cosine
        return DecisionChecks(
            place=np.argwhere(has_values),
            expected=np.ones(len(cosine)),
            actual=cosine.round(6),
            margin=np.abs(margin),
            differs=margin < 0,
            tied=np.zeros(len(cosine), bool),
        )
