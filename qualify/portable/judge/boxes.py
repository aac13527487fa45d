"""Detections as parallel arrays, and the ways of pairing two sets of them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .constants import FINEST_TIE, FP32_ATOL, MOST_POSITIONS, TINY


class Detections(NamedTuple):
    place: np.ndarray  # In the outputs, with their leading axes flattened.
    row: np.ndarray
    # Left, top, right, bottom. An oriented box has those of before its turn, and then its angle.
    box: np.ndarray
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
    return FINEST_TIE * max(np.abs(boxes[:, :4]).max(initial=0), TINY)


def are_oriented(boxes: np.ndarray) -> bool:
    return bool(boxes.shape[1] == 5)


def flat(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:4] - boxes[:, :2]).min(axis=1) <= _margin(boxes)


def overlaps(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Intersection over union, of each with each. A margin lets boxes without area overlap too."""
    if are_oriented(ours):
        return _oriented_overlaps(ours, theirs)
    margin = _margin(ours) * np.array([-1, -1, 1, 1])
    a, b = (ours + margin)[:, None], (theirs + margin)[None]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = np.maximum(sides, 0).prod(-1)
    areas = sum((box[..., 2:] - box[..., :2]).prod(-1) for box in (a, b))
    return shared / (areas - shared)


def _oriented_overlaps(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """ProbIoU (Llerena and others, 2021), by which oriented detectors suppress and are scored.

    It is one less the Hellinger distance between two Gaussians that fill the boxes.
    """

    def gaussians(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sides = np.maximum(boxes[:, 2:4] - boxes[:, :2], _margin(ours))
        cos, sin = np.cos(boxes[:, 4]), np.sin(boxes[:, 4])
        half_axes = np.stack([[cos, -sin], [sin, cos]]).transpose(2, 0, 1) * sides[:, None]
        return boxes[:, :2] + sides / 2, half_axes @ half_axes.transpose(0, 2, 1) / 12

    def determinant(matrices: np.ndarray) -> np.ndarray:
        product = matrices[..., 0, 0] * matrices[..., 1, 1] - matrices[..., 0, 1] ** 2
        return np.maximum(product, TINY**2)

    (centres, spreads), (other_centres, other_spreads) = gaussians(ours), gaussians(theirs)
    x, y = np.moveaxis(centres[:, None] - other_centres, -1, 0)
    mean = (spreads[:, None] + other_spreads) / 2
    apart = mean[..., 1, 1] * x**2 - 2 * mean[..., 0, 1] * x * y + mean[..., 0, 0] * y**2
    own_sizes = np.sqrt(determinant(spreads)[:, None] * determinant(other_spreads))
    likeness = np.exp(-apart / determinant(mean) / 8) * np.sqrt(own_sizes / determinant(mean))
    return 1 - np.sqrt(np.maximum(1 - likeness, 0))


def suppressed(found: Detections, overlap: float, most: int) -> Detections:
    """Non-maximum suppression within each class, of detections that come best first."""
    if are_oriented(found.box):  # As oriented detectors do, a suppressed box still suppresses.
        found = found.take(np.arange(min(len(found.score), 2 * MOST_POSITIONS)))
        covers = (overlaps(found.box, found.box) >= overlap) & (found.kind[:, None] == found.kind)
        return found.take(np.flatnonzero(~np.triu(covers, 1).any(axis=0))[:most])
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
