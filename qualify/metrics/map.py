"""COCO's mean average precision, over IoU thresholds from 0.5 to 0.95.

pycocotools matches each picture's objects. The curves are drawn here, so that a baseline's
pictures can be mixed with today's for the paired test.

A picture's score has, for each class, [labelled objects, confidences, outcomes]. A detection's
outcome has a letter for each threshold: "1110000000" is a hit up to an IoU of 0.6.
"""

import contextlib
import io
from typing import Any

import numpy as np

from qualify.metrics._metric import Metric, for_each_labelled_class, mean_over

_RECALLS = np.linspace(0, 1, 101)
_THRESHOLDS = 10  # From 0.5 to 0.95, as pycocotools sets them.
_MISS = "0"
_HIT = "1"
_NEITHER = "-"  # A detection within a crowd counts neither way.
_CONFIDENCE_DIGITS = 6  # More would only lengthen the stored scores.


def _dataset(objects: list[Any], names: list[str]) -> Any:
    """Return one picture's objects as a COCO data set. `names` numbers their classes."""
    from pycocotools.coco import COCO

    def annotation(number: int, item: Any) -> dict[str, Any]:
        left, top, right, bottom = item["box"]
        return {
            "id": number,
            "image_id": 0,
            "category_id": names.index(item["label"]),
            "bbox": [left, top, right - left, bottom - top],
            "area": (right - left) * (bottom - top),
            "iscrowd": int(item.get("crowd", 0)),
            "score": item.get("score"),
        }

    dataset = COCO()
    dataset.dataset = {
        "images": [{"id": 0}],
        "categories": [{"id": index} for index in range(len(names))],
        "annotations": [annotation(number, item) for number, item in enumerate(objects, 1)],
    }
    dataset.createIndex()
    return dataset


def _score_sample(label: list[Any], answer: list[Any]) -> dict[str, Any]:
    """Match one picture's detections with its labelled objects, and return its score."""
    from pycocotools.cocoeval import COCOeval

    names = sorted({item["label"] for item in (*label, *answer)})
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
        evaluator = COCOeval(_dataset(label, names), _dataset(answer, names), "bbox")
        evaluator.params.areaRng = evaluator.params.areaRng[:1]  # Objects of all sizes together.
        evaluator.evaluate()
    by_class = {}
    for matches in evaluator.evalImgs:
        if not matches:
            continue
        letters = np.where(matches["dtMatches"], _HIT, _MISS)  # Thresholds by detections.
        letters = np.where(matches["dtIgnore"], _NEITHER, letters)
        labelled = int((matches["gtIgnore"] == 0).sum())
        confidences = [round(score, _CONFIDENCE_DIGITS) for score in matches["dtScores"]]
        outcomes = ["".join(detection) for detection in letters.T]
        by_class[names[matches["category_id"]]] = [labelled, confidences, outcomes]
    return by_class


def _average_precision(pictures: list[Any]) -> float:
    """Return one class's average precision, from its part of each picture's score."""
    labelled = sum(count for count, _, _ in pictures)
    confidences = np.array([value for _, values, _ in pictures for value in values])
    text = "".join(outcome for _, _, outcomes in pictures for outcome in outcomes)
    letters = np.frombuffer(text.encode(), "S1").reshape(-1, _THRESHOLDS)
    letters = letters[np.argsort(-confidences, kind="stable")]
    hits = (letters == _HIT.encode()).cumsum(axis=0)
    misses = (letters == _MISS.encode()).cumsum(axis=0)
    # The last row is the precision at any recall that is never reached.
    precision = np.vstack([hits / np.maximum(hits + misses, 1), np.zeros(_THRESHOLDS)])
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    recall = hits / labelled
    curves = [
        best_from_here[recall[:, threshold].searchsorted(_RECALLS), threshold]
        for threshold in range(_THRESHOLDS)
    ]
    return float(np.mean(curves))


_by_class = for_each_labelled_class(_average_precision)
METRIC = Metric(
    "mAP",
    "min_map",
    ("objects",),
    _score_sample,
    mean_over(_by_class),
    _by_class,
    library="pycocotools",
)
