"""The first and last token of the best answer."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ...arrays import Arrays
from ..decision import DecisionChecks
from ..joint import Closeness, Joined, JointDecision


class SpanDecision(JointDecision):
    starts = "start_logits"
    ends = "end_logits"
    longest = 30

    @property
    def reads(self) -> list[str]:
        return [self.starts, self.ends]

    def _scores(self, outputs: Arrays, valid: Arrays) -> np.ndarray:
        """For each row: every start, with every length."""
        starts, ends = (np.where(valid[name], outputs[name], -np.inf) for name in self.reads)
        ends = np.pad(ends, [(0, 0), (0, self.longest)], constant_values=-np.inf)
        places = np.arange(starts.shape[1])[:, None] + np.arange(self.longest)
        return (starts[..., None] + ends[:, places]).reshape(len(starts), -1)

    def _span(self, place: int) -> tuple[int, int]:
        start, more = divmod(int(place), self.longest)
        return start, start + more

    def predict_rows(
        self, outputs: Arrays, valid: Arrays, rows: int, labels: Sequence[str]
    ) -> list[Any]:
        return list(map(self._span, self._scores(outputs, valid).argmax(-1)))

    def join(self, wanted: Arrays, got: Arrays, valid: Arrays, close: Closeness) -> Joined:
        for name in (name for name in self.reads if got[name].shape != wanted[name].shape):
            shapes = f"{list(got[name].shape)}; PyTorch gives {list(wanted[name].shape)}"
            raise ValueError(f"{name} has shape {shapes}")
        scores = self._scores(wanted, valid)
        expected, actual = scores.argmax(-1), self._scores(got, valid).argmax(-1)
        rows, differs = np.arange(len(scores)), expected != actual
        best, taken = scores[rows, expected], scores[rows, actual]
        scores[rows, expected] = -np.inf
        margin = best - np.where(differs, taken, scores.max(-1))
        tied = margin <= 2 * (close.atol + close.rtol * close.typical)
        texts = ["tokens {} to {}".format(*self._span(at)) for at in (*expected, *actual)]
        ours, theirs = np.array(texts).reshape(2, -1)
        return Joined(
            DecisionChecks(rows[:, None], ours, theirs, margin, differs, tied), got, valid, {}
        )
