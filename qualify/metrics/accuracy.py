"""The share of answers that are their label, in any letter case."""

from typing import Any

import numpy as np

from qualify.metrics._metric import Metric, summed
from qualify.metrics._texts import composed


def is_right(answer: str, label: str | None) -> bool:
    return composed(answer) == composed(str(label))


def _recall(sample_scores: list[Any]) -> dict[str, float]:
    counts = summed([{label: [right, 1]} for label, right in sample_scores])
    return {name: float(right / count) for name, (right, count) in counts.items() if count > 1}


METRIC = Metric(
    "accuracy",
    "min_accuracy",
    ("class", "text"),
    lambda label, answer: [label, is_right(answer, label)],
    lambda sample_scores: float(np.mean([right for _, right in sample_scores])),
    _recall,
)
