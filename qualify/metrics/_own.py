"""The user's own metric: a function of the labels and the answers."""

import math
from pathlib import Path
from typing import Any

from qualify.errors import Unjudged
from qualify.metrics._metric import Metric
from qualify.portable.answers import unpacked
from qualify.users_files import import_named


def own_metric(name: str, key: str, home: Path) -> Metric:
    """`name` is "module:function", and the module is looked for in `home` first."""
    function, attribute = import_named(name, home, "`metric`"), name.partition(":")[2]

    def figure(sample_scores: list[Any]) -> float:
        try:
            value = float(function(*([*map(_usable, side)] for side in zip(*sample_scores))))
        except Exception as error:
            advice = "It takes a list of labels and a list of answers, and returns a number."
            raise Unjudged(f"`metric`: {name} raised {type(error).__name__}", [advice]) from None
        if not math.isfinite(value):
            raise Unjudged(f"`metric`: {name} returned {value}")
        return value

    return Metric(attribute, key, (), lambda *pair: [*pair], figure, is_share=False)


def _usable(value: Any) -> Any:
    return unpacked(value) if isinstance(value, dict) and "runs" in value else value
