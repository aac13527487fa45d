"""The share of answers that are their label, in any letter case."""

from typing import Any

import numpy as np

from qualify.metrics._metric import Metric, summed
from qualify.metrics._texts import composed


def is_right(answer: str, label: str | None) -> bool:
    return composed(answer) == composed(str(label))


def _score_sample(label: str, answer: str) -> list[Any]:
    return [label, is_right(answer, label)]


def _figure(sample_scores: list[Any]) -> float:
    return float(np.mean([right for _, right in sample_scores]))


def _recall(sample_scores: list[Any]) -> dict[str, float]:
    """Return the share of right answers for each label that more than one sample has."""
    counts = summed([{label: [right, 1]} for label, right in sample_scores])
    return {name: float(right / count) for name, (right, count) in counts.items() if count > 1}


METRIC = Metric(
    title="accuracy",
    key="min_accuracy",
    kinds=("class", "text"),
    score_sample=_score_sample,
    figure=_figure,
    by_class=_recall,
)
