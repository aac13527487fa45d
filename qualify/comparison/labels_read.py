"""A few samples with the labels that were read for them, since a misreading is obvious there."""

from pathlib import Path
from typing import Any

from qualify.comparison.shown_rows import caption, labelled_picture
from qualify.config.samples import Sample
from qualify.evidence import ShownLabel
from qualify.reference.answer_kinds import AnswerKind

_MOST_SHOWN = 4


def shown_labels(kind: type[AnswerKind], labelled: list[tuple[Sample, Any]]) -> list[ShownLabel]:
    """The samples for the page. Those whose labels hold something come first."""
    found = []
    for sample, label in sorted(labelled, key=lambda pair: not pair[1])[:_MOST_SHOWN]:
        if kind.is_on_picture and isinstance(sample.value, Path):
            found.append(labelled_picture(sample, label))
        else:
            found.append(ShownLabel(caption(sample.value), caption(kind.worded(sample, label))))
    return found
