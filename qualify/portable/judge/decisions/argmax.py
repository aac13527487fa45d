"""The decision "argmax": the class with the highest score."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..constants import CLASS_AGREEMENT, MARGIN
from ..decision import Decision, DecisionChecks, Pair, labelled


class ArgmaxDecision(Decision):
    """Chooses one class for each vector of scores: for each row, token or pixel."""

    picks_class = True
    by_vector = True
    shares_a_unit = True
    least_class_agreement = CLASS_AGREEMENT

    def predict(self, row: np.ndarray, labels: Sequence[str]) -> Any:
        """Return a label, a list of labels for a sequence, or class indices for a map."""
        if row.ndim > 2:
            return row.argmax(-1)
        best = labelled(np.ravel(row.argmax(-1)), labels)
        return best if row.ndim > 1 else best[0]

    def decision_checks(self, pair: Pair) -> DecisionChecks:
        """Return a check for each vector. It is tied if PyTorch scores two classes alike."""
        has_values = pair.valid.any(axis=-1)
        valid = pair.valid[has_values]
        wanted = np.where(valid, pair.wanted[has_values], -np.inf)
        got = np.where(valid, pair.got[has_values], -np.inf)
        expected = wanted.argmax(-1)
        actual = got.argmax(-1)
        differs = expected != actual

        # The margin is by PyTorch's scores: its best class's lead over the file's choice or, where
        # they agree, over the runner-up.
        vectors = np.arange(len(wanted))
        best_score = wanted[vectors, expected]
        score_of_actual = wanted[vectors, actual]
        wanted[vectors, expected] = -np.inf
        runner_up_score = wanted.max(-1)
        margin = best_score - np.where(differs, score_of_actual, runner_up_score)
        tied = margin <= pair.limit[has_values][vectors, expected]

        # A class that only ever wins narrowly comes and goes with any rounding, so only clear wins
        # count in the tally by class.
        is_clear = ~tied
        errors = np.abs(pair.got[has_values][vectors, expected] - best_score)
        if len(errors):
            is_clear &= margin > MARGIN * np.median(errors)
        classes = np.where(is_clear[:, None], np.stack([expected, actual], axis=1), -1)
        place = np.argwhere(has_values)
        return DecisionChecks(place, expected, actual, margin, differs, tied, classes)
