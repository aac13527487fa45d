"""The decision "ctc": the class of each frame of audio, and so the transcript."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..decision import DecisionChecks, labelled
from .argmax import ArgmaxDecision


class CtcDecision(ArgmaxDecision):
    """Checks each frame's best class, and spells a text from them by greedy CTC decoding."""

    spells_text = True
    blank = 0  # The class that stands for no token.
    word_delimiter = "|"  # The label that stands for a space.

    def _collapsed(self, frames: np.ndarray) -> list[int]:
        """Return the tokens that the frames' classes spell: repeats are merged, then blanks go."""
        without_repeats = frames[np.diff(frames, prepend=-1) != 0]
        return [int(token) for token in without_repeats if token != self.blank]

    def predict(self, row: np.ndarray, labels: Sequence[str]) -> Any:
        """Return the row's transcript."""
        tokens = self._collapsed(row.argmax(-1))
        text = "".join(map(str, labelled(tokens, labels)))
        return " ".join(text.replace(self.word_delimiter, " ").split())

    def transcripts(self, decision_checks: DecisionChecks) -> list[bool]:
        """Return for each row whether both sides spell the same tokens."""
        row_of_frame = decision_checks.place[:, 0]
        are_equal = []
        for row in np.unique(row_of_frame):
            in_row = row_of_frame == row
            expected = self._collapsed(decision_checks.expected[in_row])
            actual = self._collapsed(decision_checks.actual[in_row])
            are_equal.append(expected == actual)
        return are_equal
