"""A tally of decisions."""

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

KEPT_CHECKS = 5
_COUNTS = ("total", "ties", "flips", "transcripts", "equal_transcripts", "telling", "telling_flips")

Choice = Union[bool, int, float, str]


@dataclass(frozen=True)
class DecisionCheck:
    output: str
    index: list[int]
    expected: Choice
    actual: Choice
    margin: float | None
    outcome: str  # "same", "tie" or "flip".
    shape: Shape = field(default_factory=dict)
    case: str = ""

    def __str__(self) -> str:
        margin = "" if self.margin is None else f" (margin {self.margin:.3g})"
        choices = f"PyTorch decides {self.expected}, ONNX {self.actual}"
        return f"{self.output}{self.index}: {choices}{margin}"


@dataclass(frozen=True)
class Agreement:
    total: int = 0
    ties: int = 0
    flips: int = 0
    transcripts: int = 0
    equal_transcripts: int = 0
    telling: int = 0  # Decisions that a constant output would get wrong.
    telling_flips: int = 0
    classes: dict[str, list[int]] = field(default_factory=dict)  # Up to two an output.
    closest: list[DecisionCheck] = field(default_factory=list)
    flipped: list[DecisionCheck] = field(default_factory=list)
    # For each class: the rulings where both sides name it, and those where either does.
    by_class: dict[str, list[int]] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, rule: Rule, pair: Pair) -> Agreement:
        decision_checks, decision, constant = (
            rule.decider.decision_checks(pair),
            rule.decider,
            rule.constant,
        )
        telling = np.zeros(len(decision_checks.differs), bool)
        if constant:
            dead = np.where(pair.valid, constant if len(constant) == pair.got.shape[-1] else 0, 0)
            guesses = decision.decision_checks(pair._replace(got=dead.astype(pair.got.dtype)))
            telling = guesses.differs & ~guesses.tied
        return cls.of_decision_checks(name, rule, decision_checks, telling)

    @classmethod
    def of_decision_checks(
        cls, name: str, rule: Rule, decision_checks: DecisionChecks, telling: np.ndarray
    ) -> Agreement:
        decision = rule.decider
        flips, texts = (
            decision_checks.differs & ~decision_checks.tied,
            decision.transcripts(decision_checks),
        )

        def decision_check(at: int) -> DecisionCheck:
            choices = (
                decision.worded(side[at].item(), rule.labels)
                for side in (decision_checks.expected, decision_checks.actual)
            )
            margin = (
                float(decision_checks.margin[at])
                if np.isfinite(decision_checks.margin[at])
                else None
            )
            outcome = "flip" if flips[at] else "tie" if decision_checks.differs[at] else "same"
            return DecisionCheck(
                name,
                decision_checks.place[at].tolist(),
                next(choices),
                next(choices),
                margin,
                outcome,
            )

        nearest = np.argsort(decision_checks.margin, kind="stable")[:KEPT_CHECKS]
        return cls(
            total=len(flips),
            ties=int((decision_checks.differs & decision_checks.tied).sum()),
            flips=int(flips.sum()),
            transcripts=len(texts),
            equal_transcripts=sum(texts),
            telling=int(telling.sum()),
            telling_flips=int((telling & flips).sum()),
            classes={name: np.unique(decision_checks.expected)[:2].tolist()}
            if decision.picks_class
            else {},
            closest=[
                decision_check(at) for at in nearest if np.isfinite(decision_checks.margin[at])
            ],
            flipped=[decision_check(at) for at in np.flatnonzero(flips)[:KEPT_CHECKS]],
            by_class=_by_class(decision_checks.classes)
            if decision_checks.classes is not None
            else {},
        )

    @classmethod
    def over(cls, tallies: Iterable[Agreement]) -> Agreement:
        parts = list(tallies)
        classes: dict[str, list[int]] = {}
        for output, seen in (item for part in parts for item in part.classes.items()):
            classes[output] = sorted({*classes.get(output, ()), *seen})[:2]
        by_class: dict[str, list[int]] = {}
        for kind, (both, either) in (item for part in parts for item in part.by_class.items()):
            before = by_class.get(kind, [0, 0])
            by_class[kind] = [before[0] + both, before[1] + either]
        closest = sorted((c for part in parts for c in part.closest), key=lambda c: c.margin or 0)
        return cls(
            **{count: sum(getattr(part, count) for part in parts) for count in _COUNTS},
            classes=classes,
            by_class=by_class,
            closest=closest[:KEPT_CHECKS],
            flipped=[decision_check for part in parts for decision_check in part.flipped][
                :KEPT_CHECKS
            ],
        )

    @property
    def rate(self) -> float | None:
        return 1 - self.flips / self.total if self.total else None

    def is_below(self, least: float) -> bool:
        return self.total - self.flips < round(least * self.total, 9)

    def interval(self, samples: int) -> tuple[float, float]:
        """The 95% Wilson interval. One sample's decisions are correlated, so samples count."""
        z2, n, rate = NormalDist().inv_cdf(CHANCE / 2) ** 2, max(samples, 1), self.rate or 0.0
        middle = (rate + z2 / (2 * n)) / (1 + z2 / n)
        half = math.sqrt(z2 * (rate * (1 - rate) / n + z2 / (4 * n * n))) / (1 + z2 / n)
        return max(0.0, middle - half), min(1.0, middle + half)

    def __str__(self) -> str:
        ties = f", {self.ties} near tie{'s' * (self.ties > 1)}" if self.ties else ""
        return f"{self.total - self.flips - self.ties}/{self.total}{ties}" if self.total else "-"


def _by_class(classes: np.ndarray) -> dict[str, list[int]]:
    ours, theirs = classes.T
    kinds, either = np.unique(np.append(ours, theirs[theirs != ours]), return_counts=True)
    both = np.bincount(np.searchsorted(kinds, ours[ours == theirs]), minlength=len(kinds))
    return {str(k): [int(b), int(e)] for k, b, e in zip(kinds, both, either) if k >= 0}
