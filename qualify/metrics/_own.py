"""The user's own metric: a function of the labels and the answers."""

import math
from pathlib import Path
from typing import Any

from qualify.errors import Unjudged
from qualify.metrics._metric import Metric
from qualify.portable.answers import unpacked
from qualify.users_files import import_named


def own_metric(name: str, key: str, home: Path) -> Metric:
    """Return the metric that calls the user's function, which `name` gives as "module:function".

    The module is looked for in the folder `home` first. `key` is "min_metric" or "max_metric". The
    function takes all samples at once, so a sample's score is simply its label and its answer.
    """
    function = import_named(name, home, "`metric`")
    title = name.partition(":")[2]

    def score_sample(label: Any, answer: Any) -> list[Any]:
        return [label, answer]

    def figure(sample_scores: list[Any]) -> float:
        try:
            labels_and_answers = [list(map(_usable, column)) for column in zip(*sample_scores)]
            value = float(function(*labels_and_answers))
        except Exception as error:
            advice = "It takes a list of labels and a list of answers, and returns a number."
            raise Unjudged(f"`metric`: {name} raised {type(error).__name__}", [advice]) from None
        if not math.isfinite(value):
            raise Unjudged(f"`metric`: {name} returned {value}")
        return value

    return Metric(title, key, (), score_sample, figure, is_share=False)


def _usable(value: Any) -> Any:
    """Return a label or an answer as the user's function takes it. A packed mask is unpacked."""
    return unpacked(value) if isinstance(value, dict) and "runs" in value else value
