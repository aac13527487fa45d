"""The decision "top-terms": the heaviest terms of a sparse embedding, such as SPLADE's."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ...arrays import Arrays
from ..decision import Decision, DecisionChecks, Pair, labelled

_MOST_TERMS = 1 << 22  # Far past any vocabulary.


class TopTermsDecision(Decision):
    """Each of PyTorch's heaviest terms must be among the file's, in any order.

    The output has a weight for every term of the vocabulary. Or else it lists only some weights,
    and the output that `ids` names says which terms they belong to.
    """

    by_vector = True
    shares_a_unit = True
    terms = 10  # How many of the heaviest terms count.
    ids = ""

    @property
    def index_outputs(self) -> list[str]:  # type: ignore[override]
        return [self.ids] if self.ids else []

    def dense_values(self, name: str, sides: Sequence[Arrays]) -> list[np.ndarray]:
        """Return each side's weights by term id, where a term that it does not list weighs zero."""
        if not self.ids:
            return super().dense_values(name, sides)
        sparse_sides = [(side[self.ids].astype(np.int64), side[name]) for side in sides]
        for ids, weights in sparse_sides:
            if ids.ndim != 1 or ids.shape != weights.shape:
                shapes = f"{list(ids.shape)} and {list(weights.shape)}"
                raise ValueError(
                    f"{name} and its term ids must be lists of one length, not {shapes}"
                )
            if ids.size and not 0 <= ids.min() <= ids.max() < _MOST_TERMS:
                raise ValueError(f"{name} has term ids from {ids.min()} to {ids.max()}")
        width = max(int(ids.max(initial=0)) for ids, _ in sparse_sides) + 1
        return [np.bincount(ids, weights, width)[None] for ids, weights in sparse_sides]

    def predict(self, row: np.ndarray, labels: Sequence[str]) -> Any:
        """Return the heaviest terms that have a positive weight, the heaviest first."""
        heaviest = np.argsort(-row)[: self.terms]
        return labelled([term for term in heaviest if row[term] > 0], labels)

    def decision_checks(self, pair: Pair) -> DecisionChecks:
        """Return a check for each of PyTorch's top terms that has a positive weight."""
        wanted = _as_vectors(pair.wanted)
        got = _as_vectors(pair.got)
        limit = _as_vectors(pair.limit)
        wanted_top = self._top_terms(wanted)
        got_top = self._top_terms(got)
        rows, ranks = np.nonzero(np.take_along_axis(wanted, wanted_top, -1) > 0)
        terms = wanted_top[rows, ranks]
        is_kept = (got_top[rows] == terms[:, None]).any(-1) & (got[rows, terms] > 0)

        # A term's margin is its lead over the heaviest term that is not among PyTorch's top ones.
        other_terms = wanted.copy()
        np.put_along_axis(other_terms, wanted_top, 0, -1)
        margin = wanted[rows, terms] - other_terms.max(-1)[rows]
        return DecisionChecks(
            place=np.stack([rows, ranks], -1),
            expected=terms,
            actual=np.where(is_kept, terms, got_top[rows, ranks]),
            margin=margin,
            differs=~is_kept,
            tied=margin <= limit[rows, terms],
        )

    def _top_terms(self, weights: np.ndarray) -> np.ndarray:
        """Return the ids of each vector's heaviest terms, the heaviest first."""
        return np.argsort(-weights, axis=-1, kind="stable")[:, : self.terms]


def _as_vectors(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1])
