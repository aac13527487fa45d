"""The class of each frame, and so the transcript."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..decision import DecisionChecks, labelled
from .argmax import ArgmaxDecision


class CtcDecision(ArgmaxDecision):
    spells_text = True
    blank = 0
    word_delimiter = "|"

    def _collapsed(self, frames: np.ndarray) -> list[int]:
        changes = frames[np.diff(frames, prepend=-1) != 0]
        return [int(token) for token in changes if token != self.blank]

    def predict(self, row: np.ndarray, labels: Sequence[str]) -> Any:
        text = "".join(map(str, labelled(self._collapsed(row.argmax(-1)), labels)))
        return " ".join(text.replace(self.word_delimiter, " ").split())

    def transcripts(self, decision_checks: DecisionChecks) -> list[bool]:
        rows = (
            decision_checks.place[:, 0] == row for row in np.unique(decision_checks.place[:, 0])
        )
        return [
            self._collapsed(decision_checks.expected[row])
            == self._collapsed(decision_checks.actual[row])
            for row in rows
        ]
