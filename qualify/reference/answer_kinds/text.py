"""A transcript, or the text that a decoder writes."""

from qualify.portable.judge.rule import Rule
from qualify.reference.answer_kinds._base import AnswerKind


class Text(AnswerKind):
    name = "text"
    is_text = True

    @classmethod
    def fits(cls, rule: Rule, rank: int) -> bool:
        return rule.decider.spells_text


KIND = Text
