"""Which of PyTorch's objects the file finds, which it adds, and where rounding explains that."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .boxes import Detections, flat, overlaps, paired
from .constants import (
    FINEST_TIE,
    FP32_ATOL,
    MARGIN,
    MOST_POSITIONS,
    SAME_BOX,
    STANDARD_ERRORS,
    TINY,
    WIDEST_TIE,
)
from .decision import DecisionChecks

_SPREAD = 2 * STANDARD_ERRORS  # From the lowest likely error to the highest.


class MatchThresholds(NamedTuple):
    threshold: float
    overlap: float
    nms: float | None
    band: float  # How far rounding may move a score.
    leeway: float  # And an overlap.


class _Standing(NamedTuple):
    """Of each object of one side."""

    found: np.ndarray
    near: np.ndarray  # Its score is too close to call.
    displaced: np.ndarray  # Another box may have suppressed it.
    level: np.ndarray  # It scores just as another does, so suppression picks by their order.


def match(
    expected: Detections, actual: Detections, widest: MatchThresholds, coarse: bool
) -> tuple[DecisionChecks, np.ndarray]:
    """The rulings, and the places of the entries that stand for each other after suppression."""
    lines: list[tuple[Any, ...]] = []
    pairs = [np.zeros((0, 2), int)]
    for row in np.unique([*expected.row, *actual.row]).tolist():
        thresholds = widest
        ours, theirs = (_candidates(side, row, widest) for side in (expected, actual))
        overlap = overlaps(ours.box, theirs.box)
        alike = (ours.kind[:, None] == theirs.kind) & (overlap >= thresholds.overlap)
        if thresholds.nms is not None:
            alike = _one_to_one(alike, overlap)
            thresholds = _narrowed(thresholds, ours, theirs, overlap * alike)
            swapped = (overlap < SAME_BOX) & (
                np.abs(ours.score[:, None] - theirs.score) <= thresholds.band
            )
            alike &= ~(swapped & (coarse | _level(ours)[:, None]))
            here, there = np.nonzero(alike)
            pairs.append(np.stack([ours.place[here], theirs.place[there]], axis=1))
        lines += _lines(row, ours, theirs, overlap, alike, thresholds, coarse, adds=False)
        lines += _lines(row, theirs, ours, overlap.T, alike.T, thresholds, coarse, adds=True)
    kinds = (int, str, str, float, bool, bool, int)
    columns: Any = (np.array([line[at] for line in lines], kind) for at, kind in enumerate(kinds))
    place, *rest, classes = columns
    fields = [place.reshape(-1, 2), *rest, classes.reshape(-1, 2)]
    return DecisionChecks(*fields), np.concatenate(pairs)


def _candidates(side: Detections, row: int, thresholds: MatchThresholds) -> Detections:
    least = thresholds.threshold - thresholds.band if thresholds.nms is None else TINY
    own = side.take((side.row == row) & (side.score >= least))
    return own.take(np.argsort(-own.score, kind="stable")[:MOST_POSITIONS])


def _one_to_one(alike: np.ndarray, overlap: np.ndarray) -> np.ndarray:
    return paired(np.where(alike, 1 - overlap, np.inf))[:, None] == np.arange(alike.shape[1])


def _narrowed(
    thresholds: MatchThresholds, ours: Detections, theirs: Detections, overlap: np.ndarray
) -> MatchThresholds:
    """The objects that match show how much this file really rounds."""
    here, there = np.nonzero(overlap >= SAME_BOX)
    if len(here) <= 2:
        return thresholds
    scores = ours.score[here].clip(WIDEST_TIE / 2, 1 - WIDEST_TIE / 2)
    steepness = 1 - (2 * scores - 1) ** 2  # Near its ends, a score moves less.
    moved = np.abs(ours.score[here] - theirs.score[there]) / steepness
    band = max(_SPREAD * moved.max(), thresholds.band / _SPREAD, FINEST_TIE)
    leeway = max(
        MARGIN * (1 - overlap[here, there].min()), thresholds.leeway / _SPREAD, 2 * FINEST_TIE
    )
    return thresholds._replace(
        band=min(band, thresholds.band), leeway=min(leeway, thresholds.leeway)
    )


def _level(side: Detections) -> np.ndarray:
    return (np.abs(side.score[:, None] - side.score) <= 2 * FP32_ATOL).sum(axis=1) > 1


def _standing(
    own: Detections,
    other: Detections,
    overlap: np.ndarray,
    alike: np.ndarray,
    thresholds: MatchThresholds,
) -> _Standing:
    found = (alike & (other.score >= thresholds.threshold)).any(axis=1)
    gap = own.score[:, None] - other.score
    near = np.abs(own.score - thresholds.threshold) <= thresholds.band
    near |= (own.lead <= thresholds.band) & (overlap >= thresholds.overlap).any(axis=1)
    if len(other.score) >= len(own.score) > 0 and (
        thresholds.nms is not None or len(own.score) == MOST_POSITIONS
    ):
        near |= np.abs(gap[:, -1]) <= thresholds.band  # A full list may have had no room for it.
    if thresholds.nms is None:
        return _Standing(found, near, *np.zeros((2, len(found)), bool))
    # Boxes without area overlap only by luck, so any of them may stand for another.
    touching = (overlap >= thresholds.nms - thresholds.leeway) | (
        flat(own.box)[:, None] & flat(other.box)
    )
    rivals = touching & (gap <= thresholds.band)
    near |= (rivals & (overlap <= thresholds.nms + thresholds.leeway) & alike.any(axis=0)).any(
        axis=1
    )
    # Another class can win the same box, which the outputs no longer show.
    rivals &= (own.kind[:, None] == other.kind) | (np.abs(gap) <= thresholds.band)
    return _Standing(found, near, (rivals & ~alike.any(axis=0)).any(axis=1), _level(own))


def _lines(
    row: int,
    own: Detections,
    other: Detections,
    overlap: np.ndarray,
    alike: np.ndarray,
    thresholds: MatchThresholds,
    coarse: bool,
    adds: bool,
) -> list[tuple[Any, ...]]:
    """A ruling for each of PyTorch's objects or, with `adds`, for each that only the file has."""
    standing, lines = _standing(own, other, overlap, alike, thresholds), []
    counted = (own.score >= thresholds.threshold) & ~(standing.found & adds)
    # A list that goes on well below where PyTorch's ends was cut at another threshold.
    low = own.score < thresholds.threshold - thresholds.band
    if (
        adds
        and thresholds.nms is not None
        and low.sum() > 2
        and (other.score >= thresholds.threshold).all()
    ):
        counted |= low & (np.ptp(own.score[low]) > 2 * thresholds.band)
    displaced = standing.displaced & counted & ~standing.found
    # Rounding displaces an object here and there, and never all of them.
    excused = (
        displaced & coarse & ((displaced & ~standing.level).sum() < max(MARGIN, counted.sum()))
    )
    undecided = standing.level & ~standing.found & (displaced | standing.near)
    for at in np.flatnonzero(counted & ~undecided):
        found, near = standing.found[at], standing.near[at]
        nearest = (
            (overlap[at] + alike[at]).argmax()
            if (overlap[at] >= thresholds.overlap).any()
            else None
        )
        texts = [_text(own, at), "nothing" if nearest is None else _text(other, nearest)]
        kinds = [-1 if near else own.kind[at], own.kind[at] if found and not near else -1]
        margin, tied = abs(own.score[at] - thresholds.threshold), near or excused[at]
        order = -1 if adds else 1
        lines.append(
            ([row, own.place[at]], *texts[::order], margin, not found, tied, kinds[::order])
        )
    return lines


def _text(side: Detections, at: Any) -> str:
    box = ", ".join(f"{edge:.3g}" for edge in side.box[at])
    return f"class {side.kind[at]} at ({box}) scoring {side.score[at]:.3g}"
