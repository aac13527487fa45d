"""What every metric is, and the paired test that holds one to a baseline.

A metric is computed in two stages. First each sample gets a score, which is a little JSON: for the
word error rate, [errors, words]. Then a list of scores becomes one figure. The scores are stored
in the bundle, so a later release can be compared with this one sample by sample.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

_DRAWS = 399  # With the observed order these make 400, so a probability is a multiple of 0.25%.
_TIE = 1e-12  # Two gains this close differ only by rounding.


@dataclass(frozen=True)
class Metric:
    """One way to judge answers by their labels.

    Attributes:
        title: Its name in reports.
        key: The key of its gate in models.toml. It starts with max_ if less is better.
        kinds: The kinds of answer that it takes, such as "class" or "text".
        score_sample: Turns a label and an answer into JSON data, the sample's score.
        figure: Turns a list of scores into the metric's value.
        by_class: Turns a list of scores into a value for each class, if there are classes.
        is_share: Whether the value is shown as a percentage.
        library: The module that it needs from the extra [metrics].
        is_for_yolo: Whether it takes the place of another metric, for the task `yolo`.
    """

    title: str
    key: str
    kinds: tuple[str, ...]
    score_sample: Callable[[Any, Any], Any]
    figure: Callable[[list[Any]], float]
    by_class: Callable[[list[Any]], dict[str, float]] = lambda _: {}
    is_share: bool = True
    library: str = ""
    is_for_yolo: bool = False

    @property
    def sign(self) -> int:
        """1 if a higher figure is better, and -1 if a lower one is."""
        return -1 if self.key.startswith("max_") else 1

    def chance_of_fall(self, before: list[Any], now: list[Any]) -> float:
        """Return the probability that an equally good model would do this much worse.

        `before` and `now` are two releases' scores on the same samples. If the releases are
        equally good, each sample's two scores could as well be swapped. So this swaps them at
        random, and counts how often the figure falls as far: a paired permutation test.
        """
        unchanged = [old for old, new in zip(before, now) if old == new]
        changed = [(old, new) for old, new in zip(before, now) if old != new]
        if not changed:
            return 1.0

        def gain(swaps: list[bool]) -> float:
            old_scores = list(unchanged)
            new_scores = list(unchanged)
            for (old, new), is_swapped in zip(changed, swaps):
                old_scores.append(new if is_swapped else old)
                new_scores.append(old if is_swapped else new)
            return self.sign * (self.figure(new_scores) - self.figure(old_scores))

        observed = gain([False] * len(changed))
        if observed >= 0:
            return 1.0
        draws = np.random.default_rng(0).random((_DRAWS, len(changed))) < 0.5
        as_bad = sum(1 for swaps in draws.tolist() if gain(swaps) <= observed + _TIE)
        return (1 + as_bad) / (1 + _DRAWS)


def shown(value: float, is_share: bool) -> str:
    """Return a metric's value as reports print it."""
    return f"{value:.1%}" if is_share else f"{value:.4g}"


def heading(title: str) -> str:
    """Return a metric's title with a capital, to start a line. mAP keeps its small m."""
    return title if title[1:2].isupper() else title[0].upper() + title[1:]


def ratio_of_sums(sample_scores: list[Any]) -> float:
    """Return the sum of the parts over the sum of the wholes, for scores that are [part, whole]."""
    part, whole = np.sum(sample_scores, axis=0)
    return float(part / max(whole, 1))


def summed(sample_scores: list[dict[str, list[int]]]) -> dict[str, np.ndarray]:
    """Add up scores that hold a few counts for each class. The classes come out sorted."""
    counts_by_class: dict[str, list[list[int]]] = {}
    for score in sample_scores:
        for name, counts in score.items():
            counts_by_class.setdefault(name, []).append(counts)
    return {name: np.sum(counts_by_class[name], axis=0) for name in sorted(counts_by_class)}


def mean_over(by_class: Callable[[list[Any]], dict[str, float]]) -> Callable[[list[Any]], float]:
    """Return a `figure` that is the mean of the classes' values, or 0 where there are none."""

    def figure(sample_scores: list[Any]) -> float:
        values = list(by_class(sample_scores).values())
        return float(np.mean(values)) if values else 0.0

    return figure


def for_each_labelled_class(
    figure: Callable[[list[Any]], float],
) -> Callable[[list[Any]], dict[str, float]]:
    """Make a detector's `by_class` from the figure of one class.

    Each picture's score maps a class to its count of labelled objects, and then its detections.
    Classes that no picture has a label for are left out.
    """

    def by_class(pictures: list[Any]) -> dict[str, float]:
        names = {name for picture in pictures for name, (count, *_) in picture.items() if count}
        return {
            name: figure([picture[name] for picture in pictures if name in picture])
            for name in sorted(names)
        }

    return by_class
