"""Detections as parallel arrays, and the ways of pairing two sets of them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .constants import FINEST_TIE, FP32_ATOL, MOST_POSITIONS, TINY


class Detections(NamedTuple):
    place: np.ndarray  # In the outputs, with their leading axes flattened.
    row: np.ndarray
    box: np.ndarray  # Left, top, right, bottom.
    score: np.ndarray
    kind: np.ndarray
    lead: np.ndarray  # Of its class over the next best, where the outputs say.

    def take(self, which: np.ndarray) -> Detections:
        return Detections(*(column[which] for column in self))


def corners(boxes: np.ndarray, box_format: str) -> np.ndarray:
    first, second = boxes[:, :2], boxes[:, 2:]
    if box_format == "cxcywh":
        first, second = first - second / 2, first + second / 2
    elif box_format == "xywh":
        second = first + second
    return np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=1)


def _margin(boxes: np.ndarray) -> float:
    return FINEST_TIE * max(np.abs(boxes).max(initial=0), TINY)


def flat(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).min(axis=1) <= _margin(boxes)


def overlaps(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Intersection over union, of each with each. A margin lets boxes without area overlap too."""
    margin = _margin(ours) * np.array([-1, -1, 1, 1])
    a, b = (ours + margin)[:, None], (theirs + margin)[None]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = np.maximum(sides, 0).prod(-1)
    areas = sum((box[..., 2:] - box[..., :2]).prod(-1) for box in (a, b))
    return shared / (areas - shared)


def suppressed(found: Detections, overlap: float, most: int) -> Detections:
    """Non-maximum suppression within each class, of detections that come best first."""
    kept: list[int] = []
    left = np.arange(len(found.score))
    while len(left) and len(kept) < most:
        best, left = left[0], left[1:]
        kept.append(best)
        covered = overlaps(found.box[[best]], found.box[left])[0] > overlap
        left = left[~(covered & (found.kind[left] == found.kind[best]))]
    return found.take(np.array(kept, int))


def paired(costs: np.ndarray) -> np.ndarray:
    """Each row's own column, the cheapest first. It is -1 where only infinite costs are left."""
    partners, taken = np.full(len(costs), -1), np.zeros(costs.shape[1])
    for row in np.argsort(costs.min(axis=1), kind="stable") if costs.size else ():
        column = (costs[row] + taken).argmin()
        if np.isfinite(costs[row, column] + taken[column]):
            partners[row], taken[column] = column, np.inf
    return partners


def order_of(wanted: np.ndarray, got: np.ndarray) -> np.ndarray:
    """Which of the file's vectors stands for each of PyTorch's: its own, unless that is far off."""
    order, apart = np.arange(len(wanted)), np.square(wanted - got).sum(-1)
    if apart.max(initial=0) > FP32_ATOL**2:
        moved = np.argsort(-apart, kind="stable")[: 2 * MOST_POSITIONS]
        ours, theirs = wanted[moved], got[moved]
        costs = np.square(ours).sum(-1)[:, None] + np.square(theirs).sum(-1) - 2 * ours @ theirs.T
        partners = paired(costs)
        if np.square(ours - theirs[partners]).sum() < apart[moved].sum() / 2:
            order[moved] = moved[partners]
    return order
