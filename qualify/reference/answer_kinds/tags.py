"""A tag for each word, such as B-PER, from which named entities are read."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from qualify.config.samples import Sample
from qualify.metrics.entity_f1 import entities
from qualify.portable.judge.rule import Rule
from qualify.reference.answer_kinds._base import NeverEmpty, by_class, picks_class

_PREFIXED = re.compile(r"[BIESLU][-_].")


class Tags(NeverEmpty):
    name = "tags"

    @classmethod
    def fits(cls, rule: Rule, rank: int) -> bool:
        return picks_class(rule) and rank == 3

    def _class_names(self, sample: Sample) -> list[str]:
        truth = self._truth(sample)
        return list(truth.value) if truth else []

    def label_of(self, sample: Sample) -> list[str] | None:
        truth = self._truth(sample)
        if not truth:
            return None
        tags = [self._known_tag(sample, tag) for tag in truth.value]
        if self._names and "O" not in self._names:  # Each run of words would count as an entity.
            fix = "Name them in the checkpoint's `id2label`, as in O, B-PER and I-PER."
            raise self._misfit(sample, f"has tags, but none of the model's is called O. {fix}")
        return tags

    def _known_tag(self, sample: Sample, tag: str) -> str:
        """Entities are compared whole, so a tag's prefix need not be one of the model's."""
        if _PREFIXED.match(tag) and self._classes.meaning(tag) not in self._names:
            types = {name[2:].casefold(): name[2:] for name in self._names if _PREFIXED.match(name)}
            if entity_type := types.get(tag[2:].casefold()):
                return tag[:2] + entity_type
        return self._known(sample, [tag])[0]

    def require_fit(self, sample: Sample, label: Any, answer: Any) -> None:
        self._require_length(sample, label, len(answer))

    @classmethod
    def summary(cls, labels: list[Any], names: Sequence[str]) -> str:
        counts = Counter(entity[0] for label in labels for entity in entities(label))
        return f"{len(labels):,} sentences with {counts.total():,} entities: {by_class(counts)}"

    @classmethod
    def worded(cls, sample: Sample, label: Any) -> str:
        if not sample.truth:
            return super().worded(sample, label)
        words = sample.truth.words
        in_order = sorted(entities(label), key=lambda entity: entity[1])
        return "; ".join(
            f"{' '.join(words[first : last + 1])}: {name}" for name, first, last in in_order
        )


KIND = Tags
