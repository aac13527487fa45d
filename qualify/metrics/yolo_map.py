"""The mean average precision of boxes from 0.5 to 0.95, as Ultralytics' val() defines it.

It differs from COCO's in that it takes 300 objects of a picture, and the area under a curve that
is drawn with straight lines. Oriented boxes overlap by ProbIoU.

A picture's score has, for each class, [labelled objects, confidences, outcomes]. A detection's
outcome has a letter for each IoU threshold: "1110000000" is a hit up to an IoU of 0.6.
"""

from typing import Any

import numpy as np

from qualify.metrics._metric import Metric, for_each_labelled_class, mean_over
from qualify.portable.judge.boxes import are_oriented, overlaps

_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_MISS = "0"
_HIT = "1"
_CONFIDENCE_DIGITS = 6  # More would only lengthen the stored scores.
_LEAST_UNION = 1e-9  # Two empty boxes would otherwise divide by zero.


def _oriented_box(item: dict[str, Any]) -> list[float]:
    """Return an object's left, top, right and bottom before it is turned, and its angle.

    A detection has those already. A label has the four corners of the turned box as its outline.
    """
    if len(item.get("outline", ())) != 4:
        return [*item["box"], item.get("angle", 0.0)]
    corners = np.array(item["outline"])
    along = corners[1] - corners[0]
    across = corners[2] - corners[1]
    centre = corners.mean(axis=0)
    half_size = np.array([np.hypot(*along), np.hypot(*across)]) / 2
    angle = float(np.arctan2(along[1], along[0]))
    return [*(centre - half_size), *(centre + half_size), angle]


def _boxes(objects: list[Any], oriented: bool) -> np.ndarray:
    return np.array([_oriented_box(item) if oriented else item["box"] for item in objects])


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)


def _iou_table(detected: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """Return the IoU of every pair of boxes, with a row for each detection."""
    if are_oriented(detected):
        return overlaps(detected, labelled)
    rows = detected[:, None]
    columns = labelled[None]
    top_left = np.maximum(rows[..., :2], columns[..., :2])
    bottom_right = np.minimum(rows[..., 2:], columns[..., 2:])
    intersection = (bottom_right - top_left).clip(min=0).prod(-1)
    union = _area(rows) + _area(columns) - intersection
    return intersection / np.maximum(union, _LEAST_UNION)


def _outcomes(label: list[Any], answer: list[Any]) -> list[str]:
    """Return the outcome of each detection of one class. `answer` has the most confident first.

    At each threshold, a detection takes the object that it overlaps most among those still free.
    """
    if not (label and answer):
        return [_MISS * len(_THRESHOLDS)] * len(answer)
    oriented = "angle" in answer[0]
    table = _iou_table(_boxes(answer, oriented), _boxes(label, oriented))
    is_free = np.ones((len(_THRESHOLDS), len(label)), bool)
    outcomes = []
    for ious in table:
        free_ious = ious * is_free
        best = free_ious.argmax(axis=1)
        hits = free_ious.max(axis=1) >= _THRESHOLDS
        is_free[np.flatnonzero(hits), best[hits]] = False
        outcomes.append("".join(_HIT if hit else _MISS for hit in hits.tolist()))
    return outcomes


def _score_sample(label: list[Any], answer: list[Any]) -> dict[str, Any]:
    """Match one picture's detections with its labelled objects, and return its score."""
    by_class = {}
    for name in sorted({item["label"] for item in (*label, *answer)}):
        labelled = [item for item in label if item["label"] == name and not item.get("crowd")]
        detected = [item for item in answer if item["label"] == name]
        confidences = [round(item["score"], _CONFIDENCE_DIGITS) for item in detected]
        by_class[name] = [len(labelled), confidences, _outcomes(labelled, detected)]
    return by_class


def _average_precision(pictures: list[Any]) -> float:
    """Return one class's average precision, from its part of each picture's score."""
    confidences = np.array([value for _, values, _ in pictures for value in values])
    if not confidences.size:
        return 0.0
    letters = np.array([list(outcome) for _, _, outcomes in pictures for outcome in outcomes])
    is_hit = letters[np.argsort(-confidences, kind="stable")] == _HIT
    labelled = sum(count for count, _, _ in pictures)
    areas = []
    for hits in is_hit.cumsum(axis=0).T:  # One curve for each threshold.
        # The curve starts at a precision of 1, and falls to 0 at the last recall that is reached.
        recall = np.r_[0, hits / labelled, hits[-1] / labelled, 1]
        precision = np.r_[1, hits / np.arange(1, len(hits) + 1), 0, 0]
        best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
        heights = np.interp(_RECALLS, recall, best_from_here)
        areas.append((heights[:-1] + heights[1:]).mean() / 2)
    return float(np.mean(areas))


_by_class = for_each_labelled_class(_average_precision)
METRIC = Metric(
    "mAP", "min_map", ("objects",), _score_sample, mean_over(_by_class), _by_class, is_for_yolo=True
)
