"""Matches the objects that a detector finds in PyTorch with those that it finds in the file.

Two objects match if they have the same class and their boxes overlap enough. Each of PyTorch's
objects gives one decision check, which differs if the file has no match for it. Each object that
only the file has gives another.

Most of this file tells when such a difference is a tie, since rounding alone can cause it:

- The object's score is at the threshold, or its two best classes score alike.
- Non-maximum suppression (NMS) kept a neighbouring box with nearly the same score instead.
- A neighbour overlaps it by just the amount at which NMS suppresses.
- The list of objects is full, and the object scores like the last one on it.

Functions that serve both directions call the side that they ask about `side`, and the opposite
one `other`. Their matrices, such as `overlap`, are [objects of side, objects of other].
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .boxes import Detections, greedy_pairing, have_no_area, overlaps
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
_LEAST_OBJECTS = 3  # Fewer show no pattern.
_NO_CLASS = -1  # A check with this class is left out of the tally by class.


class MatchThresholds(NamedTuple):
    """The thresholds that make and match objects, and how far rounding may move things."""

    threshold: float  # The least score of an object.
    overlap: float  # The least intersection over union of two boxes that match.
    nms: float | None  # The overlap at which the model suppressed boxes, or None for a raw head.
    band: float  # How far rounding may move a score.
    leeway: float  # How far rounding may move an overlap.


class _Standing(NamedTuple):
    """How the objects of one side stand with the other side, as one flag for each object."""

    found: np.ndarray  # The other side has a match for it, with a score that reaches the threshold.
    near: np.ndarray  # It is so near to some threshold that rounding may add or remove it.
    displaced: np.ndarray  # On the other side, another box may have suppressed it.
    level: np.ndarray  # It scores just as another does, so suppression picks by their order.


class _ObjectCheck(NamedTuple):
    """One entry of `DecisionChecks`, for one object."""

    place: list[int]
    expected: str
    actual: str
    margin: float
    differs: bool
    tied: bool
    classes: list[int]


def match(
    expected: Detections, actual: Detections, widest: MatchThresholds, coarse: bool
) -> tuple[DecisionChecks, np.ndarray]:
    """Return the decision checks on a batch's objects, and the pairs of objects that match.

    `widest` has the most rounding that the file's precision allows, and `coarse` says whether that
    is more than FP32's. The pairs are [pairs, 2], with each object's `place` in PyTorch's outputs
    and in the file's. There are none for a raw head, in which many boxes match each other.
    """
    checks: list[_ObjectCheck] = []
    pairs = [np.zeros((0, 2), int)]
    for row in np.unique([*expected.row, *actual.row]).tolist():
        thresholds = widest
        wanted = _candidates(expected, row, widest)
        got = _candidates(actual, row, widest)
        overlap = overlaps(wanted.box, got.box)
        matches = (wanted.kind[:, None] == got.kind) & (overlap >= thresholds.overlap)
        if thresholds.nms is not None:
            matches = _one_to_one(matches, overlap)
            thresholds = _narrowed(thresholds, wanted, got, overlap * matches)
            matches &= ~_may_be_neighbours(wanted, got, overlap, thresholds, coarse)
            in_wanted, in_got = np.nonzero(matches)
            pairs.append(np.stack([wanted.place[in_wanted], got.place[in_got]], axis=1))
        checks += _check_side(row, wanted, got, overlap, matches, thresholds, coarse, is_file=False)
        checks += _check_side(
            row, got, wanted, overlap.T, matches.T, thresholds, coarse, is_file=True
        )
    return _as_arrays(checks), np.concatenate(pairs)


def _as_arrays(checks: list[_ObjectCheck]) -> DecisionChecks:
    return DecisionChecks(
        place=np.array([check.place for check in checks], int).reshape(-1, 2),
        expected=np.array([check.expected for check in checks], str),
        actual=np.array([check.actual for check in checks], str),
        margin=np.array([check.margin for check in checks], float),
        differs=np.array([check.differs for check in checks], bool),
        tied=np.array([check.tied for check in checks], bool),
        classes=np.array([check.classes for check in checks], int).reshape(-1, 2),
    )


def _candidates(side: Detections, row: int, thresholds: MatchThresholds) -> Detections:
    """Return the objects of one row that score well enough to matter, the best first."""
    least_score = thresholds.threshold - thresholds.band if thresholds.nms is None else TINY
    in_row = side.take((side.row == row) & (side.score >= least_score))
    return in_row.take(np.argsort(-in_row.score, kind="stable")[:MOST_POSITIONS])


def _one_to_one(matches: np.ndarray, overlap: np.ndarray) -> np.ndarray:
    """Return `matches` with at most one match left for each object, preferring large overlaps."""
    partners = greedy_pairing(np.where(matches, 1 - overlap, np.inf))
    return partners[:, None] == np.arange(matches.shape[1])


def _narrowed(
    widest: MatchThresholds, wanted: Detections, got: Detections, overlap: np.ndarray
) -> MatchThresholds:
    """Return the thresholds with `band` and `leeway` cut down to how much this file really rounds.

    The objects that match closely show that. `overlap` is zero for those that do not match.
    """
    in_wanted, in_got = np.nonzero(overlap >= SAME_BOX)
    if len(in_wanted) < _LEAST_OBJECTS:
        return widest
    scores = wanted.score[in_wanted].clip(WIDEST_TIE / 2, 1 - WIDEST_TIE / 2)
    steepness = 1 - (2 * scores - 1) ** 2  # Near 0 and 1, a sigmoid's output moves less.
    score_errors = np.abs(wanted.score[in_wanted] - got.score[in_got]) / steepness
    overlap_error = 1 - overlap[in_wanted, in_got].min()
    band = max(_SPREAD * score_errors.max(), widest.band / _SPREAD, FINEST_TIE)
    leeway = max(MARGIN * overlap_error, widest.leeway / _SPREAD, 2 * FINEST_TIE)
    return widest._replace(band=min(band, widest.band), leeway=min(leeway, widest.leeway))


def _may_be_neighbours(
    wanted: Detections,
    got: Detections,
    overlap: np.ndarray,
    thresholds: MatchThresholds,
    coarse: bool,
) -> np.ndarray:
    """Return which pairs may be two different boxes, of which NMS kept one on each side."""
    scores_alike = np.abs(wanted.score[:, None] - got.score) <= thresholds.band
    neighbours = (overlap < SAME_BOX) & scores_alike
    if coarse:
        return neighbours
    # FP32's rounding changes the order only of scores that are all but equal.
    return neighbours & _shares_its_score(wanted)[:, None]


def _shares_its_score(side: Detections) -> np.ndarray:
    """Return which objects have the same score as another object of their own side."""
    return (np.abs(side.score[:, None] - side.score) <= 2 * FP32_ATOL).sum(axis=1) > 1


def _standing(
    side: Detections,
    other: Detections,
    overlap: np.ndarray,
    matches: np.ndarray,
    thresholds: MatchThresholds,
) -> _Standing:
    """Return which objects of `side` are found in `other`, and what could excuse their absence."""
    band = thresholds.band
    found = (matches & (other.score >= thresholds.threshold)).any(axis=1)
    score_gap = side.score[:, None] - other.score
    near = np.abs(side.score - thresholds.threshold) <= band
    # Its two best classes score alike, and the other side has a box in its place.
    near |= (side.lead <= band) & (overlap >= thresholds.overlap).any(axis=1)
    list_may_be_cut = thresholds.nms is not None or len(side.score) == MOST_POSITIONS
    if list_may_be_cut and len(other.score) >= len(side.score) > 0:
        near |= np.abs(score_gap[:, -1]) <= band  # A full list may have had no room for it.
    if thresholds.nms is None:
        never = np.zeros(len(found), bool)
        return _Standing(found, near, displaced=never, level=never)

    # Boxes without area overlap only by luck, so any of them may stand for another.
    both_without_area = have_no_area(side.box)[:, None] & have_no_area(other.box)
    touching = (overlap >= thresholds.nms - thresholds.leeway) | both_without_area
    rivals = touching & (score_gap <= band)  # The other side's boxes that could suppress it.
    other_is_matched = matches.any(axis=0)
    barely_touching = overlap <= thresholds.nms + thresholds.leeway
    near |= (rivals & barely_touching & other_is_matched).any(axis=1)
    # Another class can win the same box, which the outputs no longer show.
    rivals &= (side.kind[:, None] == other.kind) | (np.abs(score_gap) <= band)
    displaced = (rivals & ~other_is_matched).any(axis=1)
    return _Standing(found, near, displaced, level=_shares_its_score(side))


def _check_side(
    row: int,
    side: Detections,
    other: Detections,
    overlap: np.ndarray,
    matches: np.ndarray,
    thresholds: MatchThresholds,
    coarse: bool,
    is_file: bool,
) -> list[_ObjectCheck]:
    """Return a check for each of PyTorch's objects or, if `is_file`, each that the file adds."""
    standing = _standing(side, other, overlap, matches, thresholds)
    counted = side.score >= thresholds.threshold
    if is_file:
        counted &= ~standing.found  # Those that match were checked from PyTorch's side.
        counted |= _kept_by_a_lower_threshold(side, other, thresholds)
    displaced = standing.displaced & counted & ~standing.found
    # Rounding displaces an object here and there, and never all of them.
    are_few_displaced = (displaced & ~standing.level).sum() < max(MARGIN, counted.sum())
    displacement_is_a_tie = coarse and are_few_displaced
    # Among equal scores, the choice is the runtime's own, and so no decision of the model's.
    arbitrary = standing.level & ~standing.found & (displaced | standing.near)

    checks = []
    for index in np.flatnonzero(counted & ~arbitrary):
        found = standing.found[index]
        near = standing.near[index]
        text = _describe(side, int(index))
        other_text = _describe_nearest(other, overlap[index], matches[index], thresholds)
        class_id = _NO_CLASS if near else side.kind[index]
        other_class_id = class_id if found else _NO_CLASS
        check = _ObjectCheck(
            place=[row, side.place[index]],
            expected=other_text if is_file else text,
            actual=text if is_file else other_text,
            margin=abs(side.score[index] - thresholds.threshold),
            differs=not found,
            tied=near or (displaced[index] and displacement_is_a_tie),
            classes=[other_class_id, class_id] if is_file else [class_id, other_class_id],
        )
        checks.append(check)
    return checks


def _kept_by_a_lower_threshold(
    got: Detections, wanted: Detections, thresholds: MatchThresholds
) -> np.ndarray:
    """Return which of the file's objects count as added, though they score below the threshold.

    A list that goes on well below where PyTorch's ends was cut at another threshold.
    """
    is_low = got.score < thresholds.threshold - thresholds.band
    if (
        thresholds.nms is not None
        and is_low.sum() >= _LEAST_OBJECTS
        and (wanted.score >= thresholds.threshold).all()
        and np.ptp(got.score[is_low]) > 2 * thresholds.band
    ):
        return is_low
    return np.zeros(len(is_low), bool)


def _describe_nearest(
    other: Detections, overlap: np.ndarray, matches: np.ndarray, thresholds: MatchThresholds
) -> str:
    """Return in words what `other` has in one object's place, given its line of each matrix."""
    if not (overlap >= thresholds.overlap).any():
        return "nothing"
    # A match comes before any box that only overlaps.
    preference = np.where(matches, overlap + 1, overlap)
    return _describe(other, int(preference.argmax()))


def _describe(side: Detections, index: int) -> str:
    box = ", ".join(f"{edge:.3g}" for edge in side.box[index])
    return f"class {side.kind[index]} at ({box}) scoring {side.score[index]:.3g}"
