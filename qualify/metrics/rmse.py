"""The root of the mean squared error."""

import numpy as np

from qualify.metrics._metric import Metric


def _mark(label: list[float], answer: list[float]) -> float:
    return float(np.square(np.subtract(label, answer)).mean())


def _figure(marks: list[float]) -> float:
    return float(np.mean(marks) ** 0.5)


METRIC = Metric("RMSE", "max_rmse", ("numbers",), _mark, _figure, is_share=False)
