"""The figures that a team releases a model by, one file each. Each file's name is its metric's."""

import pkgutil
from importlib import import_module

from qualify.metrics._metric import Metric


def built_in() -> dict[str, Metric]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return {n: import_module(f"{__name__}.{n}").METRIC for n in names if not n.startswith("_")}
