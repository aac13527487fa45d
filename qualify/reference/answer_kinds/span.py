"""The part of a passage that answers a question. Its label lists every right answer."""

from collections.abc import Sequence
from typing import Any

from qualify.portable.judge.rule import Rule
from qualify.reference.answer_kinds._base import NeverEmpty


class Span(NeverEmpty):
    name = "span"

    @classmethod
    def fits(cls, rule: Rule, rank: int) -> bool:
        return rule.decision == "span"

    @classmethod
    def summary(cls, labels: list[Any], names: Sequence[str]) -> str:
        unanswered = sum(not answers for answers in labels)
        return f"{len(labels):,} questions, of which {unanswered:,} have no answer"


KIND = Span
