"""The user's own metric: a function of the labels and the answers."""

import math
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from qualify.errors import Unjudged, brief
from qualify.metrics._metric import Metric
from qualify.portable.answers import unpacked


def own_metric(name: str, key: str, home: Path) -> Metric:
    """`name` is "module:function", and the module is looked for in `home` first."""
    module, _, attribute = name.partition(":")
    if str(home) not in sys.path:
        sys.path.insert(0, str(home))
    try:
        function = getattr(import_module(module), attribute)
    except Exception as error:
        advice = "Modules are looked for beside models.toml, then on sys.path."
        title = f"`metric`: cannot import {name}"
        raise Unjudged(title, [brief(error), advice], blocking=True) from None

    def figure(marks: list[Any]) -> float:
        try:
            value = float(function(*([*map(_usable, side)] for side in zip(*marks))))
        except Exception as error:
            advice = "It takes a list of labels and a list of answers, and returns a number."
            raise Unjudged(f"`metric`: {name} raised {type(error).__name__}", [advice]) from None
        if not math.isfinite(value):
            raise Unjudged(f"`metric`: {name} returned {value}")
        return value

    return Metric(attribute, key, (), lambda *pair: [*pair], figure, is_share=False)


def _usable(value: Any) -> Any:
    return unpacked(value) if isinstance(value, dict) and "runs" in value else value
