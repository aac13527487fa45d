"""Mean absolute error."""

import numpy as np

from qualify.metrics._metric import Metric


def _score_sample(label: list[float], answer: list[float]) -> float:
    return float(np.abs(np.subtract(label, answer)).mean())


METRIC = Metric(
    "MAE",
    "max_mae",
    ("numbers",),
    _score_sample,
    lambda sample_scores: float(np.mean(sample_scores)),
    is_share=False,
)
