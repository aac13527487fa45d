"""The decision "threshold": every class whose score is above a level, as with multiple labels."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..constants import CLASS_AGREEMENT, MARGIN
from ..decision import Decision, DecisionChecks, Pair, labelled


class ThresholdDecision(Decision):
    """Decides for each element whether it is above `level`."""

    by_vector = True
    shares_a_unit = True
    least_class_agreement = CLASS_AGREEMENT
    level = 0.0  # For logits, this is a probability of a half.

    def predict(self, row: np.ndarray, labels: Sequence[str]) -> Any:
        """Return the labels of the classes that are above the level."""
        return labelled(np.flatnonzero(row > self.level), labels)

    def decision_checks(self, pair: Pair) -> DecisionChecks:
        """Return a check for each element. It is tied if PyTorch's value is at the level."""
        wanted = pair.wanted[pair.valid]
        got = pair.got[pair.valid]
        limit = pair.limit[pair.valid]
        expected = wanted > self.level
        actual = got > self.level
        place = np.argwhere(pair.valid)
        margin = np.abs(wanted - self.level)

        # A class that is only ever just above the level comes and goes with any rounding, so only
        # clear decisions count in the tally by class.
        errors = np.abs(got - wanted)
        usual_error = np.median(errors) if len(errors) else 0
        is_clear = margin > np.maximum(limit, MARGIN * usual_error)
        is_clearly_chosen = np.stack([expected, actual], axis=1) & is_clear[:, None]
        class_ids = place[:, -1:]
        return DecisionChecks(
            place=place,
            expected=expected,
            actual=actual,
            margin=margin,
            differs=expected != actual,
            tied=margin <= limit,
            classes=np.where(is_clearly_chosen, class_ids, -1),
        )
