"""Whether both sides would act alike: same class, same transcript, same direction, same terms."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .rules import Rule

TOP_TERMS = 10
_KEPT_CALLS = 5


@dataclass
class Agreement:
    total: int = 0
    ties: int = 0
    flips: int = 0
    transcripts: int = 0
    equal_transcripts: int = 0
    classes: dict[str, list[int]] = field(default_factory=dict)  # Up to two an output.
    closest: list[dict[str, Any]] = field(default_factory=list)
    flipped: list[dict[str, Any]] = field(default_factory=list)

    def add(self, other: Agreement) -> None:
        for count in ("total", "ties", "flips", "transcripts", "equal_transcripts"):
            setattr(self, count, getattr(self, count) + getattr(other, count))
        for output, classes in other.classes.items():
            self.classes[output] = sorted({*self.classes.get(output, ()), *classes})[:2]
        self.closest = sorted(self.closest + other.closest, key=lambda c: c["margin"])[:_KEPT_CALLS]
        self.flipped = (self.flipped + other.flipped)[:_KEPT_CALLS]

    @property
    def rate(self) -> float:
        return 1 - self.flips / self.total if self.total else 1.0

    def interval(self, samples: int) -> tuple[float, float]:
        """The 95% Wilson interval. One sample's decisions are correlated, so samples count."""
        z2, n, rate = 1.96**2, max(samples, 1), self.rate
        middle = (rate + z2 / (2 * n)) / (1 + z2 / n)
        half = math.sqrt(z2 * (rate * (1 - rate) / n + z2 / (4 * n * n))) / (1 + z2 / n)
        return max(0.0, middle - half), min(1.0, middle + half)

    def __str__(self) -> str:
        ties = f", {self.ties} tied" if self.ties else ""
        return f"{self.total - self.flips - self.ties}/{self.total}{ties}"


class _Calls(NamedTuple):
    """One decision a row, in parallel arrays."""

    place: np.ndarray
    expected: np.ndarray
    actual: np.ndarray
    margin: np.ndarray  # How far PyTorch was from deciding otherwise.
    differs: np.ndarray
    tied: np.ndarray


def describe_call(call: dict[str, Any]) -> str:
    return (
        f"{call['output']}{call['index']}: PyTorch decides {call['expected']}, "
        f"ONNX {call['actual']} (margin {call['margin']:.3g})"
    )


def collapse(frames: np.ndarray, blank: int) -> list[int]:
    """Greedy CTC decoding."""
    changes = frames[np.diff(frames, prepend=-1) != 0]
    return [int(token) for token in changes if token != blank]


def agreement_of(
    name: str, rule: Rule, wanted: np.ndarray, got: np.ndarray, valid: np.ndarray
) -> Agreement:
    if rule.decision == "none":
        return Agreement()
    calls = DECISIONS[rule.decision](rule, wanted, got, valid)
    flips = calls.differs & ~calls.tied

    def call(at: int) -> dict[str, Any]:
        return {
            "output": name,
            "index": calls.place[at].tolist(),
            "expected": calls.expected[at].item(),
            "actual": calls.actual[at].item(),
            "margin": float(calls.margin[at]),
            "outcome": "flip" if flips[at] else "tie" if calls.differs[at] else "same",
        }

    nearest = np.argsort(calls.margin, kind="stable")[:_KEPT_CALLS]
    result = Agreement(
        total=len(flips),
        ties=int((calls.differs & calls.tied).sum()),
        flips=int(flips.sum()),
        closest=[call(at) for at in nearest if np.isfinite(calls.margin[at])],
        flipped=[call(at) for at in np.flatnonzero(flips)[:_KEPT_CALLS]],
    )
    if rule.decision in ("argmax", "ctc"):
        result.classes[name] = np.unique(calls.expected)[:2].tolist()
    if rule.decision == "ctc":
        for row in np.unique(calls.place[:, 0]):
            mine = calls.place[:, 0] == row
            spoken, heard = (collapse(s[mine], rule.blank) for s in (calls.expected, calls.actual))
            result.transcripts += 1
            result.equal_transcripts += spoken == heard
    return result


def _argmax(rule: Rule, wanted: np.ndarray, got: np.ndarray, valid: np.ndarray) -> _Calls:
    live = valid.any(axis=-1)
    limit = rule.limit(wanted)[live][:, 0]
    wanted, got = (np.where(valid[live], side[live], -np.inf) for side in (wanted, got))
    expected, actual, rows = wanted.argmax(-1), got.argmax(-1), np.arange(len(wanted))
    best, taken = wanted[rows, expected], wanted[rows, actual]
    wanted[rows, expected] = -np.inf
    differs = expected != actual
    margin = best - np.where(differs, taken, wanted.max(-1))
    return _Calls(np.argwhere(live), expected, actual, margin, differs, margin <= limit)


def _threshold(rule: Rule, wanted: np.ndarray, got: np.ndarray, valid: np.ndarray) -> _Calls:
    expected, actual, margin = wanted[valid] > 0, got[valid] > 0, np.abs(wanted[valid])
    limit = np.broadcast_to(rule.limit(wanted), wanted.shape)[valid]
    return _Calls(np.argwhere(valid), expected, actual, margin, expected != actual, margin <= limit)


def _ranking(rule: Rule, wanted: np.ndarray, got: np.ndarray, valid: np.ndarray) -> _Calls:
    """Which of two rows with neighbouring scores comes first."""
    rows = np.flatnonzero(valid.reshape(len(valid), -1)[:, 0])
    scores, others = (side.reshape(len(side), -1)[:, 0] for side in (wanted, got))
    order = rows[np.argsort(-scores[rows], kind="stable")]
    above, below = order[:-1], order[1:]
    actual = np.where(others[above] >= others[below], above, below)
    margin = scores[above] - scores[below]
    tied = margin <= rule.limit(scores[:, None])[above, 0]
    return _Calls(above[:, None], above, actual, margin, above != actual, tied)


def _cosine(rule: Rule, wanted: np.ndarray, got: np.ndarray, valid: np.ndarray) -> _Calls:
    live = valid.any(axis=-1)
    wanted, got = wanted[live].astype(np.float64), got[live].astype(np.float64)
    lengths = np.linalg.norm(wanted, axis=-1) * np.linalg.norm(got, axis=-1)
    cosine = (wanted * got).sum(-1) / np.maximum(lengths, 1e-300)
    vanishing = np.maximum(np.abs(wanted).max(-1), np.abs(got).max(-1)) <= rule.atol
    cosine[vanishing] = 1  # No direction to compare.
    margin = cosine - rule.cosine
    ones, never = np.ones(len(cosine)), np.zeros(len(cosine), bool)
    return _Calls(np.argwhere(live), ones, cosine.round(6), np.abs(margin), margin < 0, never)


def _top_terms(rule: Rule, wanted: np.ndarray, got: np.ndarray, valid: np.ndarray) -> _Calls:
    """Whether each of PyTorch's heaviest terms is among the file's."""
    wanted, got = wanted.reshape(-1, wanted.shape[-1]), got.reshape(-1, got.shape[-1])
    ranked = np.argsort(-wanted, axis=-1, kind="stable")[:, :TOP_TERMS]
    theirs = np.argsort(-got, axis=-1, kind="stable")[:, :TOP_TERMS]
    rows, ranks = np.nonzero(np.take_along_axis(wanted, ranked, -1) > 0)
    terms = ranked[rows, ranks]
    kept = (theirs[rows] == terms[:, None]).any(-1) & (got[rows, terms] > 0)
    rest = wanted.copy()
    np.put_along_axis(rest, ranked, 0, -1)
    margin = wanted[rows, terms] - rest.max(-1)[rows]
    tied = margin <= rule.limit(wanted)[rows, 0]
    actual = np.where(kept, terms, theirs[rows, ranks])
    return _Calls(np.stack([rows, ranks], -1), terms, actual, margin, ~kept, tied)


DECISIONS = {
    "argmax": _argmax,
    "ctc": _argmax,
    "threshold": _threshold,
    "ranking": _ranking,
    "cosine": _cosine,
    "top-terms": _top_terms,
}
