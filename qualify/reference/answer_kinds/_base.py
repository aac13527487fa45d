"""What every kind of answer has, and the helpers that several kinds share."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from qualify.config.annotations import Truth
from qualify.config.entry import Entry
from qualify.config.samples import Sample
from qualify.errors import Unjudged
from qualify.portable.judge.rule import Rule
from qualify.reference.checkpoint import Checkpoint
from qualify.reference.classes import Classes

_MOST_CLASSES = 8  # That one line names.


class AnswerKind:
    """Reads the labels of some samples in the model's own terms, and describes them.

    This base class serves answers of no known kind, whose labels go as text to the user's metric.
    """

    name = ""  # As in `Metric.kinds`, `Truth.kind` and a bundle's replay plan.
    is_one_class = False  # Whether the answer is the name of one class.
    is_text = False  # Whether the answer is a transcript or a decoder's text.
    is_on_picture = False  # Whether labels are places in the sample's picture.

    def __init__(
        self, entry: Entry, checkpoint: Checkpoint, names: Sequence[str], samples: list[Sample]
    ) -> None:
        """`names` are the model's classes, if it has any."""
        self._entry = entry
        self._checkpoint = checkpoint
        self._names = list(names)
        self._samples = samples
        self._any_label = any(sample.label for sample in samples)
        self._prepare()

    def _prepare(self) -> None:
        """Settle what depends on all the samples together. Raises `Unjudged` if they conflict."""
        _ = self._classes

    @classmethod
    def fits(cls, rule: Rule, rank: int) -> bool:
        """Whether an output with this rule and number of axes gives this kind of answer."""
        return False

    @classmethod
    def has_label(cls, sample: Sample) -> bool:
        """Whether the sample is to be scored. An empty cell is a label too: it says nothing."""
        return bool(sample.labelled_as) or sample.label == ""

    def label_of(self, sample: Sample) -> Any:
        """The label as metrics take it, or None. Raises `Unjudged` if it does not fit the model."""
        if truth := self._truth(sample):
            return truth.value
        return sample.label if self._any_label else None

    def require_fit(self, sample: Sample, label: Any, answer: Any) -> None:
        """Raise `Unjudged` unless the sample's label can be compared with the model's answer."""

    @classmethod
    def summary(cls, labels: list[Any], names: Sequence[str]) -> str:
        """One line that counts what the labels hold. It never quotes a sample."""
        words = sum(len(str(label).split()) for label in labels)
        empty = labels.count("")
        return f"{len(labels):,} texts with {words:,} words in all, and {empty:,} with none"

    @classmethod
    def worded(cls, sample: Sample, label: Any) -> str:
        """One label, for the page."""
        return "; ".join(map(str, label)) if isinstance(label, list) else str(label)

    def _truth(self, sample: Sample) -> Truth | None:
        """The sample's annotation, if it is of this kind."""
        return sample.truth if sample.truth and sample.truth.kind == self.name else None

    def _class_names(self, sample: Sample) -> list[str]:
        """The classes that the sample's label names, as the user wrote them."""
        return []

    @cached_property
    def _classes(self) -> Classes:
        written = (name for sample in self._samples for name in self._class_names(sample))
        return Classes(self._entry, self._names, written)

    def _known(self, sample: Sample, written: Iterable[str]) -> list[str]:
        """The model's names for these classes. Raises `Unjudged` for one that it lacks."""
        names = list(map(self._classes.meaning, written))
        for name in names:
            if self._names and name not in self._names:
                own = ", ".join(self._names[:_MOST_CLASSES])
                if len(self._names) > _MOST_CLASSES:
                    own += ", ..."
                fix = "Mend it, or give the file's name for each class in `samples.classes`."
                problem = f"has the label {name!r}, and the model's are {own}. {fix}"
                raise self._misfit(sample, problem)
        return names

    def _require_length(self, sample: Sample, label: Sequence[Any], length: int) -> None:
        if len(label) != length:
            problem = f"has a label of {len(label)} values, and the model gives {length}. Mend it."
            raise self._misfit(sample, problem)

    def _misfit(self, sample: Sample, problem: str) -> Unjudged:
        return Unjudged(f"{self._entry.where('samples')}: {sample.place} {problem}", blocking=True)


class NeverEmpty(AnswerKind):
    """A kind for which an empty cell means that the sample has no label."""

    @classmethod
    def has_label(cls, sample: Sample) -> bool:
        return bool(sample.labelled_as)

    def label_of(self, sample: Sample) -> Any:
        truth = self._truth(sample)
        return truth.value if truth else None


def picks_class(rule: Rule) -> bool:
    """Whether the decision is a class for each position, and no text that those spell."""
    return rule.decider.picks_class and not rule.decider.spells_text


def split_label(label: str) -> list[str]:
    """The values in a cell such as "a, b", "['a', 'b']" or "[0. 1.]"."""
    as_numpy_prints = re.fullmatch(r"\[[-+.\deE\s]*\]", label)
    parts = re.split(r"\s+" if as_numpy_prints else "[,;|]", label.strip("[]"))
    values = [part.strip(" '\"") for part in parts]
    return [value for value in values if value]


def by_class(counts: Counter[str], form: str = "{:,}") -> str:
    """The commonest classes with their counts, as in "12 bolt, 3 nut"."""
    commonest = sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:_MOST_CLASSES]
    listed = [f"{form.format(count)} {name}" for name, count in commonest]
    if others := len(counts) - len(commonest):
        listed.append(f"and {others:,} more classes")
    return ", ".join(listed) or "none"
