"""Any number of classes for each sample, written as their names or as a 0 or 1 for each."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from qualify.config.samples import Sample
from qualify.portable.judge.rule import Rule
from qualify.reference.answer_kinds._base import AnswerKind, by_class, split_label

_OFF, _ON = ("0", "0.0", "0.", "false"), ("1", "1.0", "1.", "true")


class SeveralClasses(AnswerKind):
    name = "classes"

    @classmethod
    def fits(cls, rule: Rule, rank: int) -> bool:
        return rule.decision == "threshold" and rank == 2

    @classmethod
    def has_label(cls, sample: Sample) -> bool:
        return True  # An empty cell among labels means no class.

    def label_of(self, sample: Sample) -> list[str] | None:
        return self._known(sample, self._class_names(sample)) if self._any_label else None

    def _class_names(self, sample: Sample) -> list[str]:
        values = split_label(sample.label or "")
        if not (self._labels_are_flags and values):
            return values
        flags = self._flags(values)
        if not flags:
            others = f"as other rows have, for the model's {len(self._names)} classes. Mend it."
            raise self._misfit(sample, f"has no 0 or 1 for each class, {others}")
        return [name for name, is_on in zip(self._names, flags) if is_on]

    def _flags(self, values: list[str]) -> list[bool]:
        """The values as a yes or no for each class. Empty if they are no such thing."""
        values = [value.lower() for value in values]
        if len(values) != len(self._names) or not set(values) <= {*_OFF, *_ON}:
            return []
        return [value in _ON for value in values]

    @cached_property
    def _labels_are_flags(self) -> bool:
        """The whole file decides, since `0, 1` could also be the first two classes."""
        rows = (self._flags(split_label(sample.label or "")) for sample in self._samples)
        return any(flags not in ([], [False], [False, True]) for flags in rows)

    @classmethod
    def summary(cls, labels: list[Any], names: Sequence[str]) -> str:
        counts = Counter(name for label in labels for name in label)
        return f"{len(labels):,} samples: {by_class(counts)}"


KIND = SeveralClasses
