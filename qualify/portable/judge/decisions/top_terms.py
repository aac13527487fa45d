"""Whether each of PyTorch's heaviest terms is among the file's."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ...arrays import Arrays
from ..decision import Decision, DecisionChecks, Pair, labelled

_MOST_TERMS = 1 << 22  # Far past any vocabulary.


class TopTermsDecision(Decision):
    by_vector = shares_a_unit = True
    terms = 10
    ids = ""  # For a sparse output: the output that holds its term ids.

    @property
    def index_outputs(self) -> list[str]:  # type: ignore[override]
        return [self.ids] if self.ids else []

    def dense_values(self, name: str, sides: Sequence[Arrays]) -> list[np.ndarray]:
        """Sparse weights are spread by term id, so a term that one side lacks counts as zero."""
        if not self.ids:
            return super().dense_values(name, sides)
        lists = [(side[self.ids].astype(np.int64), side[name]) for side in sides]
        for ids, weights in lists:
            if ids.ndim != 1 or ids.shape != weights.shape:
                shapes = f"{list(ids.shape)} and {list(weights.shape)}"
                raise ValueError(
                    f"{name} and its term ids must be lists of one length, not {shapes}"
                )
            if ids.size and not 0 <= ids.min() <= ids.max() < _MOST_TERMS:
                raise ValueError(f"{name} has term ids from {ids.min()} to {ids.max()}")
        width = max(int(ids.max(initial=0)) for ids, _ in lists) + 1
        return [np.bincount(ids, weights, width)[None] for ids, weights in lists]

    def predict(self, row: np.ndarray, labels: Sequence[str]) -> Any:
        return labelled([term for term in np.argsort(-row)[: self.terms] if row[term] > 0], labels)

    def decision_checks(self, pair: Pair) -> DecisionChecks:
        wanted, got, _, limit = (array.reshape(-1, array.shape[-1]) for array in pair[:4])
        ranked, theirs = (
            np.argsort(-s, axis=-1, kind="stable")[:, : self.terms] for s in (wanted, got)
        )
        rows, ranks = np.nonzero(np.take_along_axis(wanted, ranked, -1) > 0)
        terms = ranked[rows, ranks]
        kept = (theirs[rows] == terms[:, None]).any(-1) & (got[rows, terms] > 0)
        rest = wanted.copy()
        np.put_along_axis(rest, ranked, 0, -1)
        margin = wanted[rows, terms] - rest.max(-1)[rows]
        actual = np.where(kept, terms, theirs[rows, ranks])
        tied = margin <= limit[rows, terms]
        return DecisionChecks(np.stack([rows, ranks], -1), terms, actual, margin, ~kept, tied)
