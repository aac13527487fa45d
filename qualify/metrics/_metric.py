"""What every metric is, and the paired test that holds one to a baseline."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

_DRAWS = 399


@dataclass(frozen=True)
class Metric:
    title: str
    key: str  # That of its gate in models.toml. It starts with max_ if less is better.
    kinds: tuple[str, ...]  # The answers that it takes.
    score_sample: Callable[
        [Any, Any], Any
    ]  # Of a label and an answer: JSON that is all the figure needs.
    figure: Callable[[list[Any]], float]
    by_class: Callable[[list[Any]], dict[str, float]] = lambda _: {}
    is_share: bool = True
    library: str = ""  # The module that it needs from the extra [metrics].
    is_for_yolo: bool = False  # It takes the place of another, for the task `yolo`.

    @property
    def sign(self) -> int:
        """Times a change, it gives the gain."""
        return -1 if self.key.startswith("max_") else 1

    def chance_of_fall(self, before: list[Any], now: list[Any]) -> float:
        """That an equally good model would do this much worse: a paired permutation test."""
        same = [old for old, new in zip(before, now) if old == new]
        pairs = [(old, new) for old, new in zip(before, now) if old != new]

        def gain(swaps: list[bool]) -> float:
            new, old = (
                [pair[s != side] for pair, s in zip(pairs, swaps)] for side in (True, False)
            )
            return self.sign * (self.figure(same + new) - self.figure(same + old))

        if not pairs or (seen := gain([False] * len(pairs))) >= 0:
            return 1.0
        draws = np.random.default_rng(0).random((_DRAWS, len(pairs))) < 0.5
        return (1 + sum(gain(swaps) <= seen + 1e-12 for swaps in draws.tolist())) / (1 + _DRAWS)


def shown(value: float, is_share: bool) -> str:
    return f"{value:.1%}" if is_share else f"{value:.4g}"


def heading(title: str) -> str:
    """At the start of a line. mAP keeps its small m."""
    return title if title[1:2].isupper() else title[0].upper() + title[1:]


def ratio_of_sums(sample_scores: list[Any]) -> float:
    """For marks that are a part and a whole."""
    part, whole = np.sum(sample_scores, axis=0)
    return float(part / max(whole, 1))


def summed(sample_scores: list[dict[str, list[int]]]) -> dict[str, np.ndarray]:
    """For marks that are counts by class."""
    classes: dict[str, list[list[int]]] = {}
    for name, counts in (item for score_sample in sample_scores for item in score_sample.items()):
        classes.setdefault(name, []).append(counts)
    return {name: np.sum(classes[name], axis=0) for name in sorted(classes)}


def mean_over(by_class: Callable[[list[Any]], dict[str, float]]) -> Callable[[list[Any]], float]:
    return lambda sample_scores: float(np.mean([*by_class(sample_scores).values()] or [0]))
