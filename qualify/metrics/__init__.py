"""The figures that a team releases a model by, such as accuracy or the word error rate.

Each file without a leading underscore defines one `METRIC`, and the file's name is the metric's.
Start from _metric.py, which says what a metric is. mae.py is a short example.
"""

import pkgutil
from importlib import import_module

from qualify.metrics._metric import Metric


def built_in() -> dict[str, Metric]:
    """Return every built-in metric, by name."""
    metrics = {}
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            metrics[module.name] = import_module(f"{__name__}.{module.name}").METRIC
    return metrics
