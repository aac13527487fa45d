"""The mean average precision of boxes from 0.5 to 0.95, as Ultralytics' val() defines it.

It differs from COCO's in that it takes 300 objects of a picture, and the area under a curve that
is drawn with straight lines. Oriented boxes overlap by ProbIoU.
"""

from typing import Any

import numpy as np

from qualify.metrics._metric import Metric, mean_over
from qualify.portable.judge.boxes import are_oriented, overlaps

_OVERLAPS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)


def _oriented(item: dict[str, Any]) -> list[float]:
    """An object's box before its turn, and its angle. A label gives the box's four corners."""
    if len(item.get("outline", ())) != 4:
        return [*item["box"], item.get("angle", 0.0)]
    corners = np.array(item["outline"])
    along, across = corners[1] - corners[0], corners[2] - corners[1]
    centre, half = corners.mean(axis=0), np.array([np.hypot(*along), np.hypot(*across)]) / 2
    return [*(centre - half), *(centre + half), float(np.arctan2(along[1], along[0]))]


def _overlaps(found: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    if are_oriented(found):
        return overlaps(found, labelled)
    ours, theirs = found[:, None], labelled[None]
    sides = np.minimum(ours[..., 2:], theirs[..., 2:]) - np.maximum(ours[..., :2], theirs[..., :2])
    shared = sides.clip(min=0).prod(-1)
    areas = sum((box[..., 2:] - box[..., :2]).prod(-1) for box in (ours, theirs))
    return shared / np.maximum(areas - shared, 1e-9)


def _outcomes(label: list[Any], answer: list[Any]) -> list[str]:
    """For each detection of one class, the best first: a 1 at each overlap at which it is a hit."""
    if not (label and answer):
        return ["0" * len(_OVERLAPS)] * len(answer)
    box_of = _oriented if "angle" in answer[0] else lambda item: item["box"]
    table = _overlaps(*(np.array(list(map(box_of, side))) for side in (answer, label)))
    is_free, outcomes = np.ones((len(_OVERLAPS), len(label)), bool), []
    for own in table:
        best = (own * is_free).argmax(axis=1)
        hits = (own * is_free).max(axis=1) >= _OVERLAPS
        is_free[np.flatnonzero(hits), best[hits]] = False
        outcomes.append("".join("01"[hit] for hit in hits.tolist()))
    return outcomes


def _score_sample(label: list[Any], answer: list[Any]) -> dict[str, Any]:
    """For each class: how many it has, and each detection's score and outcomes."""
    sample_scores = {}
    for name in sorted({item["label"] for item in (*label, *answer)}):
        wanted = [item for item in label if item["label"] == name and not item.get("crowd")]
        found = [item for item in answer if item["label"] == name]
        scores = [round(item["score"], 6) for item in found]
        sample_scores[name] = [len(wanted), scores, _outcomes(wanted, found)]
    return sample_scores


def _average_precision(sample_scores: list[Any]) -> float:
    scores = np.array([score for score_sample in sample_scores for score in score_sample[1]])
    if not scores.size:
        return 0.0
    outcomes = (
        np.array([list(own) for score_sample in sample_scores for own in score_sample[2]]) == "1"
    )
    hits = outcomes[np.argsort(-scores, kind="stable")].cumsum(axis=0)
    labelled, areas = sum(score_sample[0] for score_sample in sample_scores), []
    for own in hits.T:
        # The curve starts at a precision of 1, and falls to 0 at the last recall that is reached.
        recall = np.r_[0, own / labelled, own[-1] / labelled, 1]
        precision = np.r_[1, own / np.arange(1, len(own) + 1), 0, 0]
        heights = np.interp(_RECALLS, recall, np.maximum.accumulate(precision[::-1])[::-1])
        areas.append((heights[:-1] + heights[1:]).mean() / 2)
    return float(np.mean(areas))


def _by_class(sample_scores: list[Any]) -> dict[str, float]:
    names = sorted(
        {name for score_sample in sample_scores for name, own in score_sample.items() if own[0]}
    )
    return {
        n: _average_precision(
            [score_sample[n] for score_sample in sample_scores if n in score_sample]
        )
        for n in names
    }


METRIC = Metric(
    "mAP", "min_map", ("objects",), _score_sample, mean_over(_by_class), _by_class, is_for_yolo=True
)
