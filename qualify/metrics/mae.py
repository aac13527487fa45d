"""Mean absolute error."""

import numpy as np

from qualify.metrics._metric import Metric


def _mark(label: list[float], answer: list[float]) -> float:
    return float(np.abs(np.subtract(label, answer)).mean())


METRIC = Metric(
    "MAE", "max_mae", ("numbers",), _mark, lambda marks: float(np.mean(marks)), is_share=False
)
