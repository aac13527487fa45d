"""The root of the mean squared error."""

import numpy as np

from qualify.metrics._metric import Metric


def _score_sample(label: list[float], answer: list[float]) -> float:
    return float(np.square(np.subtract(label, answer)).mean())


def _figure(sample_scores: list[float]) -> float:
    return float(np.mean(sample_scores) ** 0.5)


METRIC = Metric("RMSE", "max_rmse", ("numbers",), _score_sample, _figure, is_share=False)
