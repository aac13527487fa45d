"""The geometry of detected objects: their boxes, overlaps, suppression and pairing."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .constants import FINEST_TIE, FP32_ATOL, MOST_POSITIONS, TINY

_MOST_BOXES = 2 * MOST_POSITIONS  # Where every box is compared with every other, to bound memory.


class Detections(NamedTuple):
    """Objects as parallel arrays, with one entry for each object."""

    place: np.ndarray  # Its index in the outputs, once their leading axes are flattened.
    row: np.ndarray  # Its picture's index in the batch.
    # Left, top, right, bottom. An oriented box has those of before its turn, and then its angle.
    box: np.ndarray
    score: np.ndarray
    kind: np.ndarray  # Its class.
    lead: np.ndarray  # Its class's score less the next best class's, or infinity if unknown.

    def take(self, which: np.ndarray) -> Detections:
        """Return the objects that a mask or an array of indices selects."""
        return Detections(*(column[which] for column in self))


def corners(boxes: np.ndarray, box_format: str) -> np.ndarray:
    """Return boxes of the format "xyxy", "cxcywh" or "xywh" as left, top, right and bottom."""
    if box_format == "cxcywh":
        start = boxes[:, :2] - boxes[:, 2:] / 2
        end = boxes[:, :2] + boxes[:, 2:] / 2
    elif box_format == "xywh":
        start = boxes[:, :2]
        end = boxes[:, :2] + boxes[:, 2:]
    else:
        start = boxes[:, :2]
        end = boxes[:, 2:]
    return np.concatenate([np.minimum(start, end), np.maximum(start, end)], axis=1)


def _negligible_length(boxes: np.ndarray) -> float:
    """Return a length that is tiny beside these boxes' coordinates, whatever their unit."""
    return FINEST_TIE * max(np.abs(boxes[:, :4]).max(initial=0), TINY)


def are_oriented(boxes: np.ndarray) -> bool:
    """Return whether the boxes have an angle after their four coordinates."""
    return bool(boxes.shape[1] == 5)


def have_no_area(boxes: np.ndarray) -> np.ndarray:
    """Return which boxes have next to no width or no height."""
    return (boxes[:, 2:4] - boxes[:, :2]).min(axis=1) <= _negligible_length(boxes)


def overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the intersection over union of each of `boxes` with each of `others`."""
    if are_oriented(boxes):
        return _oriented_overlaps(boxes, others)
    # Every box is grown a little, so that boxes without area can overlap too.
    growth = _negligible_length(boxes) * np.array([-1, -1, 1, 1])
    first = (boxes + growth)[:, None]
    second = (others + growth)[None]
    top_left = np.maximum(first[..., :2], second[..., :2])
    bottom_right = np.minimum(first[..., 2:], second[..., 2:])
    intersection = np.maximum(bottom_right - top_left, 0).prod(-1)
    return intersection / (_area(first) + _area(second) - intersection)


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)


def _oriented_overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the ProbIoU (Llerena and others, 2021) of each of `boxes` with each of `others`.

    Oriented detectors suppress boxes, and are scored, by it. It is one less the Hellinger distance
    between two Gaussians that fill the boxes.
    """
    least_side = _negligible_length(boxes)
    centres, covariances = _gaussians(boxes, least_side)
    other_centres, other_covariances = _gaussians(others, least_side)
    x, y = np.moveaxis(centres[:, None] - other_centres, -1, 0)
    mean = (covariances[:, None] + other_covariances) / 2
    mean_determinant = _determinant(mean)
    # Divided by the determinant, this is the squared Mahalanobis distance between the centres.
    distance = mean[..., 1, 1] * x**2 - 2 * mean[..., 0, 1] * x * y + mean[..., 0, 0] * y**2
    geometric_mean = np.sqrt(_determinant(covariances)[:, None] * _determinant(other_covariances))
    shape_likeness = np.sqrt(geometric_mean / mean_determinant)
    bhattacharyya_coefficient = np.exp(-distance / mean_determinant / 8) * shape_likeness
    return 1 - np.sqrt(np.maximum(1 - bhattacharyya_coefficient, 0))


def _gaussians(boxes: np.ndarray, least_side: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the covariance of a uniform distribution over each oriented box."""
    sides = np.maximum(boxes[:, 2:4] - boxes[:, :2], least_side)
    cos = np.cos(boxes[:, 4])
    sin = np.sin(boxes[:, 4])
    rotations = np.stack([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)
    edges = rotations * sides[:, None]
    # A uniform distribution over a length L has the variance L**2 / 12.
    return boxes[:, :2] + sides / 2, edges @ edges.transpose(0, 2, 1) / 12


def _determinant(matrices: np.ndarray) -> np.ndarray:
    """Return the determinants of symmetric 2 x 2 matrices, kept above zero."""
    determinants = matrices[..., 0, 0] * matrices[..., 1, 1] - matrices[..., 0, 1] ** 2
    return np.maximum(determinants, TINY**2)


def suppressed(detections: Detections, overlap: float, most: int) -> Detections:
    """Return up to `most` objects that survive non-maximum suppression within each class.

    The detections must come best first.
    """
    if are_oriented(detections.box):
        return _suppressed_oriented(detections, overlap, most)
    kept: list[int] = []
    remaining = np.arange(len(detections.score))
    while len(remaining) and len(kept) < most:
        best = remaining[0]
        remaining = remaining[1:]
        kept.append(best)
        covered = overlaps(detections.box[[best]], detections.box[remaining])[0] > overlap
        same_class = detections.kind[remaining] == detections.kind[best]
        remaining = remaining[~(covered & same_class)]
    return detections.take(np.array(kept, int))


def _suppressed_oriented(detections: Detections, overlap: float, most: int) -> Detections:
    """Suppress as oriented detectors do, where a suppressed box still suppresses others."""
    best = detections.take(np.arange(min(len(detections.score), _MOST_BOXES)))
    covers = (overlaps(best.box, best.box) >= overlap) & (best.kind[:, None] == best.kind)
    is_covered_by_a_better_box = np.triu(covers, 1).any(axis=0)
    return best.take(np.flatnonzero(~is_covered_by_a_better_box)[:most])


def greedy_pairing(costs: np.ndarray) -> np.ndarray:
    """Return a different column of `costs` for each row, or -1 where no finite cost is left.

    The rows choose in turn, starting from the one that has the least cost.
    """
    partners = np.full(len(costs), -1)
    if not costs.size:
        return partners
    surcharge = np.zeros(costs.shape[1])  # Infinite for the columns that are taken.
    for row in np.argsort(costs.min(axis=1), kind="stable"):
        column = (costs[row] + surcharge).argmin()
        if np.isfinite(costs[row, column] + surcharge[column]):
            partners[row] = column
            surcharge[column] = np.inf
    return partners


def order_of(wanted: np.ndarray, got: np.ndarray) -> np.ndarray:
    """Return the indices that put the file's vectors, `got`, in the order of PyTorch's.

    A model that sorts its entries may swap those with nearly equal scores. The order is left as it
    is, unless pairing the vectors anew at least halves their squared error.
    """
    order = np.arange(len(wanted))
    squared_errors = np.square(wanted - got).sum(-1)
    if squared_errors.max(initial=0) > FP32_ATOL**2:
        worst = np.argsort(-squared_errors, kind="stable")[:_MOST_BOXES]
        worst_wanted = wanted[worst]
        worst_got = got[worst]
        squared_lengths = np.square(worst_wanted).sum(-1)[:, None] + np.square(worst_got).sum(-1)
        squared_distances = squared_lengths - 2 * worst_wanted @ worst_got.T
        partners = greedy_pairing(squared_distances)
        if np.square(worst_wanted - worst_got[partners]).sum() < squared_errors[worst].sum() / 2:
            order[worst] = worst[partners]
    return order
