"""The objects in a picture, each with a class and a box."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from qualify.config.samples import Sample
from qualify.portable.judge.rule import Rule
from qualify.reference.answer_kinds._base import NeverEmpty, by_class

_NO_NAME = re.compile(r"(LABEL_)?\d+")


class Objects(NeverEmpty):
    name = "objects"
    is_on_picture = True

    @classmethod
    def fits(cls, rule: Rule, rank: int) -> bool:
        return rule.decision == "objects"

    def _prepare(self) -> None:
        if not self._names:
            self._names = list(map(str, range(len(self._written_classes))))
        super()._prepare()

    @property
    def _written_classes(self) -> Sequence[Any]:
        """The entry's `samples.classes`."""
        keys = self._entry.samples
        return (keys and keys.classes) or ()

    def label_of(self, sample: Sample) -> list[Any] | None:
        truth = self._truth(sample)
        if not truth:
            return None
        written = [item["label"] for item in truth.value]
        # A model whose classes have no names can only be meant by their numbers.
        is_named = not all(map(_NO_NAME.fullmatch, self._names)) or self._written_classes
        if truth.class_list and is_named:
            written = [truth.class_list[int(own)] if own.isdecimal() else own for own in written]
        names = self._known(sample, written)
        for name in names:
            if not (self._names or name.isdecimal()):
                fix = "Set the task's `labels`, or list the names in order in `samples.classes`."
                problem = f"has the label {name!r}, and the model's classes have no names. {fix}"
                raise self._misfit(sample, problem)
        return [item | {"label": name} for item, name in zip(truth.value, names)]

    @classmethod
    def summary(cls, labels: list[Any], names: Sequence[str]) -> str:
        counts = Counter(item["label"] for label in labels for item in label)
        line = f"{len(labels):,} pictures with {counts.total():,} objects: {by_class(counts)}"
        if [] in labels:
            line += f"; {labels.count([]):,} of the pictures have none"
        return line


KIND = Objects
