"""COCO's mean average precision, over overlaps from 0.5 to 0.95.

pycocotools matches each picture's objects. The curves are drawn here, so that a baseline's
pictures can be mixed with today's for the paired test.
"""

import contextlib
import io
from typing import Any

import numpy as np

from qualify.metrics._metric import Metric, mean_over

_RECALLS = np.linspace(0, 1, 101)
_MISS, _HIT, _NEITHER = "0", "1", "-"  # The last is for an object within a crowd.


def _dataset(objects: list[Any], names: list[str]) -> Any:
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

    found = COCO()
    found.dataset = {
        "images": [{"id": 0}],
        "categories": [{"id": at} for at in range(len(names))],
        "annotations": [annotation(*pair) for pair in enumerate(objects, 1)],
    }
    found.createIndex()
    return found


def _score_sample(label: list[Any], answer: list[Any]) -> dict[str, Any]:
    """For each class: how many it has, and each detection's score and outcome at each overlap."""
    from pycocotools.cocoeval import COCOeval

    names = sorted({item["label"] for item in (*label, *answer)})
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = COCOeval(_dataset(label, names), _dataset(answer, names), "bbox")
        evaluator.params.areaRng = evaluator.params.areaRng[:1]
        evaluator.evaluate()
    sample_scores = {}
    for found in filter(None, evaluator.evalImgs):
        outcomes = np.where(found["dtIgnore"], _NEITHER, np.where(found["dtMatches"], _HIT, _MISS))
        count = int((found["gtIgnore"] == 0).sum())
        scores = [round(score, 6) for score in found["dtScores"]]
        sample_scores[names[found["category_id"]]] = [
            count,
            scores,
            ["".join(own) for own in outcomes.T],
        ]
    return sample_scores


def _average_precision(sample_scores: list[Any]) -> float:
    scores = np.array([score for score_sample in sample_scores for score in score_sample[1]])
    letters = "".join(own for score_sample in sample_scores for own in score_sample[2]).encode()
    outcomes = np.frombuffer(letters, "S1").reshape(-1, 10)[np.argsort(-scores, kind="stable")]
    hits, misses = ((outcomes == which.encode()).cumsum(axis=0) for which in (_HIT, _MISS))
    precision = np.vstack([hits / np.maximum(hits + misses, 1), np.zeros(10)])
    best = np.maximum.accumulate(precision[::-1])[::-1]
    recall = hits / sum(score_sample[0] for score_sample in sample_scores)
    return float(np.mean([best[recall[:, at].searchsorted(_RECALLS), at] for at in range(10)]))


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
    "mAP",
    "min_map",
    ("objects",),
    _score_sample,
    mean_over(_by_class),
    _by_class,
    library="pycocotools",
)
