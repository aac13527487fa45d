"""Counts how often the ONNX file makes the same decisions as PyTorch.

A decision is what a user acts on, such as the class of one token. Each has one of three outcomes:

- *same*: both sides decide alike.
- *tie*: they differ, but PyTorch was so near to deciding otherwise that rounding explains it.
- *flip*: they differ, and it is no tie. Only flips count against the file.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Iterable, Union

import numpy as np

from ..arrays import Shape
from .constants import CHANCE
from .decision import DecisionChecks, Pair
from .rule import Rule

KEPT_CHECKS = 5  # How many of the closest decisions, and of the flips, are kept as examples.
_KEPT_CLASSES = 2  # Enough to tell whether PyTorch gives every input the same class.
_COUNTS = ("total", "ties", "flips", "transcripts", "equal_transcripts", "telling", "telling_flips")

Choice = Union[bool, int, float, str]


@dataclass(frozen=True)
class DecisionCheck:
    """One decision, as PyTorch (`expected`) and the file (`actual`) each made it."""

    output: str
    index: list[int]  # Where in the output the decision is made. The row comes first.
    expected: Choice
    actual: Choice
    margin: float | None  # How far PyTorch was from deciding otherwise, if that can be measured.
    outcome: str  # "same", "tie" or "flip".
    shape: Shape = field(default_factory=dict)  # The sizes of the case that it comes from.
    case: str = ""  # That case's id.

    def __str__(self) -> str:
        margin = "" if self.margin is None else f" (margin {self.margin:.3g})"
        choices = f"PyTorch decides {self.expected}, ONNX {self.actual}"
        return f"{self.output}{self.index}: {choices}{margin}"


@dataclass(frozen=True)
class Agreement:
    """A tally of decisions, for one output of one case or summed over many."""

    total: int = 0
    ties: int = 0
    flips: int = 0
    transcripts: int = 0  # Rows whose decisions spell a text, as in speech recognition.
    equal_transcripts: int = 0
    telling: int = 0  # Decisions that a constant output would get wrong.
    telling_flips: int = 0
    # For each output: up to two of the classes that PyTorch chose.
    classes: dict[str, list[int]] = field(default_factory=dict)
    closest: list[DecisionCheck] = field(default_factory=list)  # Those with the least margins.
    flipped: list[DecisionCheck] = field(default_factory=list)  # The first few flips.
    # For each class: in how many decisions both sides choose it, and in how many either does.
    by_class: dict[str, list[int]] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, rule: Rule, pair: Pair) -> Agreement:
        """Return the tally of the output `name` on one case. `pair` has its class axis last."""
        checks = rule.decider.decision_checks(pair)
        if rule.constant:
            telling = _flipped_by_a_constant(rule, pair)
        else:
            telling = np.zeros(len(checks.differs), bool)
        return cls.of_decision_checks(name, rule, checks, telling)

    @classmethod
    def of_decision_checks(
        cls, name: str, rule: Rule, checks: DecisionChecks, telling: np.ndarray
    ) -> Agreement:
        """Return the tally of `checks`. `telling` marks those that a constant would get wrong."""
        is_flip = checks.differs & ~checks.tied
        is_tie = checks.differs & checks.tied
        transcript_is_equal = rule.decider.transcripts(checks)
        classes = {}
        if rule.decider.picks_class:
            classes[name] = np.unique(checks.expected)[:_KEPT_CLASSES].tolist()
        least_margins = np.argsort(checks.margin, kind="stable")[:KEPT_CHECKS]
        closest = [index for index in least_margins if np.isfinite(checks.margin[index])]
        first_flips = np.flatnonzero(is_flip)[:KEPT_CHECKS]
        return cls(
            total=len(is_flip),
            ties=int(is_tie.sum()),
            flips=int(is_flip.sum()),
            transcripts=len(transcript_is_equal),
            equal_transcripts=sum(transcript_is_equal),
            telling=int(telling.sum()),
            telling_flips=int((telling & is_flip).sum()),
            classes=classes,
            closest=[_one_check(name, rule, checks, index) for index in closest],
            flipped=[_one_check(name, rule, checks, index) for index in first_flips],
            by_class={} if checks.classes is None else _count_by_class(checks.classes),
        )

    @classmethod
    def over(cls, tallies: Iterable[Agreement]) -> Agreement:
        """Return the sum of several tallies."""
        parts = list(tallies)
        classes: dict[str, list[int]] = {}
        by_class: dict[str, list[int]] = {}
        closest: list[DecisionCheck] = []
        flipped: list[DecisionCheck] = []
        for part in parts:
            for output, chosen in part.classes.items():
                classes[output] = sorted({*classes.get(output, ()), *chosen})[:_KEPT_CLASSES]
            for class_id, (both, either) in part.by_class.items():
                both_so_far, either_so_far = by_class.get(class_id, [0, 0])
                by_class[class_id] = [both_so_far + both, either_so_far + either]
            closest += part.closest
            flipped += part.flipped
        closest.sort(key=lambda check: check.margin or 0)
        counts = {count: sum(getattr(part, count) for part in parts) for count in _COUNTS}
        return cls(
            **counts,
            classes=classes,
            by_class=by_class,
            closest=closest[:KEPT_CHECKS],
            flipped=flipped[:KEPT_CHECKS],
        )

    @property
    def rate(self) -> float | None:
        """The share of decisions that are not flips, or None if there are no decisions."""
        return 1 - self.flips / self.total if self.total else None

    def is_below(self, least: float) -> bool:
        """Return whether the rate is below `least`."""
        # The product is rounded, so that its floating-point error cannot fail an exact rate.
        return self.total - self.flips < round(least * self.total, 9)

    def interval(self, samples: int) -> tuple[float, float]:
        """Return the 95% Wilson confidence interval of the rate.

        One sample's decisions are correlated, so the width comes from the number of `samples`.
        """
        z_squared = NormalDist().inv_cdf(CHANCE / 2) ** 2
        n = max(samples, 1)
        rate = self.rate or 0.0
        denominator = 1 + z_squared / n
        middle = (rate + z_squared / (2 * n)) / denominator
        variance = rate * (1 - rate) / n + z_squared / (4 * n * n)
        half_width = math.sqrt(z_squared * variance) / denominator
        return max(0.0, middle - half_width), min(1.0, middle + half_width)

    def __str__(self) -> str:
        if not self.total:
            return "-"
        text = f"{self.total - self.flips - self.ties}/{self.total}"
        if self.ties:
            plural = "s" if self.ties > 1 else ""
            text += f", {self.ties} near tie{plural}"
        return text


def _flipped_by_a_constant(rule: Rule, pair: Pair) -> np.ndarray:
    """Return which decisions would flip if the file gave `rule.constant` for every input."""
    constant = rule.constant if len(rule.constant) == pair.got.shape[-1] else 0
    constant_output = np.where(pair.valid, constant, 0).astype(pair.got.dtype)
    checks = rule.decider.decision_checks(pair._replace(got=constant_output))
    return checks.differs & ~checks.tied


def _one_check(name: str, rule: Rule, checks: DecisionChecks, index: int) -> DecisionCheck:
    """Return one entry of the parallel arrays `checks` as a record that a report can show."""
    if not checks.differs[index]:
        outcome = "same"
    elif checks.tied[index]:
        outcome = "tie"
    else:
        outcome = "flip"
    margin = checks.margin[index]
    return DecisionCheck(
        output=name,
        index=checks.place[index].tolist(),
        expected=rule.decider.worded(checks.expected[index].item(), rule.labels),
        actual=rule.decider.worded(checks.actual[index].item(), rule.labels),
        margin=float(margin) if np.isfinite(margin) else None,
        outcome=outcome,
    )


def _count_by_class(classes: np.ndarray) -> dict[str, list[int]]:
    """Return for each class how often both sides choose it, and how often either does.

    `classes` has PyTorch's class and the file's in two columns, where -1 means no class.
    """
    expected, actual = classes.T
    chosen_by_either = np.append(expected, actual[actual != expected])
    class_ids, either_counts = np.unique(chosen_by_either, return_counts=True)
    chosen_by_both = expected[expected == actual]
    both_counts = np.bincount(np.searchsorted(class_ids, chosen_by_both), minlength=len(class_ids))
    return {
        str(class_id): [int(both), int(either)]
        for class_id, both, either in zip(class_ids, both_counts, either_counts)
        if class_id >= 0
    }
