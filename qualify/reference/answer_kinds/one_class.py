"""One class for each sample."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from qualify.config.samples import Sample
from qualify.portable.judge.rule import Rule
from qualify.reference.answer_kinds._base import NeverEmpty, by_class, picks_class


class OneClass(NeverEmpty):
    name = "class"
    is_one_class = True

    @classmethod
    def fits(cls, rule: Rule, rank: int) -> bool:
        return picks_class(rule) and rank == 2

    def _class_names(self, sample: Sample) -> list[str]:
        return [sample.label] if sample.label else []

    def label_of(self, sample: Sample) -> str | None:
        return self._known(sample, [sample.label])[0] if sample.label else None

    @classmethod
    def summary(cls, labels: list[Any], names: Sequence[str]) -> str:
        return f"{len(labels):,} samples: {by_class(Counter(labels))}"


KIND = OneClass
