"""The decision "span": the first and last token of the best answer, in question answering."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ...arrays import Arrays
from ..decision import DecisionChecks
from ..joint import Closeness, Joined, JointDecision


class SpanDecision(JointDecision):
    """Chooses the span whose start logit and end logit have the highest sum."""

    starts = "start_logits"  # The name of the output that scores each token as a start.
    ends = "end_logits"  # The name of the output that scores each token as an end.
    longest = 30  # The most tokens in a span.

    @property
    def reads(self) -> list[str]:
        return [self.starts, self.ends]

    def predict_rows(
        self, outputs: Arrays, valid: Arrays, rows: int, labels: Sequence[str]
    ) -> list[Any]:
        """Return the indices of the first and the last token of each row's best span."""
        return [self._span(index) for index in self._span_scores(outputs, valid).argmax(-1)]

    def join(self, wanted: Arrays, got: Arrays, valid: Arrays, close: Closeness) -> Joined:
        """Return a check for each row. It is tied if PyTorch scores two spans alike."""
        for name in self.reads:
            if got[name].shape != wanted[name].shape:
                shapes = f"{list(got[name].shape)}; PyTorch gives {list(wanted[name].shape)}"
                raise ValueError(f"{name} has shape {shapes}")
        scores = self._span_scores(wanted, valid)
        expected = scores.argmax(-1)
        actual = self._span_scores(got, valid).argmax(-1)
        differs = expected != actual

        # The margin is by PyTorch's scores: its best span's lead over the file's choice or, where
        # they agree, over the runner-up.
        rows = np.arange(len(scores))
        best_score = scores[rows, expected]
        score_of_actual = scores[rows, actual]
        scores[rows, expected] = -np.inf
        margin = best_score - np.where(differs, score_of_actual, scores.max(-1))
        # A score is the sum of two logits, and each may be off by its limit.
        tied = margin <= 2 * (close.atol + close.rtol * close.typical)

        checks = DecisionChecks(
            rows[:, None], self._describe(expected), self._describe(actual), margin, differs, tied
        )
        return Joined(checks, got, valid, usual={})

    def _span_scores(self, outputs: Arrays, valid: Arrays) -> np.ndarray:
        """Return the score of every start with every length, as [rows, tokens * longest]."""
        starts = np.where(valid[self.starts], outputs[self.starts], -np.inf)
        ends = np.where(valid[self.ends], outputs[self.ends], -np.inf)
        ends = np.pad(ends, [(0, 0), (0, self.longest)], constant_values=-np.inf)
        last_tokens = np.arange(starts.shape[1])[:, None] + np.arange(self.longest)
        return (starts[..., None] + ends[:, last_tokens]).reshape(len(starts), -1)

    def _span(self, index: int) -> tuple[int, int]:
        """Return the first and the last token of the span at this index of `_span_scores`."""
        first, further_tokens = divmod(int(index), self.longest)
        return first, first + further_tokens

    def _describe(self, indices: np.ndarray) -> np.ndarray:
        return np.array([f"tokens {first} to {last}" for first, last in map(self._span, indices)])
