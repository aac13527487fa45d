"""The one or more numbers that a regression gives."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from qualify.config.samples import Sample
from qualify.portable.judge.rule import Rule
from qualify.reference.answer_kinds._base import NeverEmpty, split_label


class Numbers(NeverEmpty):
    name = "numbers"

    @classmethod
    def fits(cls, rule: Rule, rank: int) -> bool:
        return rule.decision in ("none", "ranking") and rank <= 2

    def label_of(self, sample: Sample) -> list[float] | None:
        if not sample.label:
            return None
        misfit = self._misfit(sample, "has a label that is no number. Write one such as 1.5.")
        try:
            numbers = list(map(float, split_label(sample.label)))
        except ValueError:
            raise misfit from None
        if not all(map(math.isfinite, numbers)):
            raise misfit
        return numbers

    def require_fit(self, sample: Sample, label: Any, answer: Any) -> None:
        if len(label) != len(answer) and re.search(r"\d,\d", sample.label or ""):
            problem = "has a comma within a number. Write a decimal point, and no other mark."
            raise self._misfit(sample, problem)
        self._require_length(sample, label, len(answer))

    @classmethod
    def summary(cls, labels: list[Any], names: Sequence[str]) -> str:
        values = np.concatenate(labels)
        return f"{len(labels):,} samples with numbers from {values.min():.4g} to {values.max():.4g}"


KIND = Numbers
