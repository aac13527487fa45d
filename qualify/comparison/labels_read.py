"""Shows a few samples on the report's page with their labels, so that a misreading is obvious."""

from pathlib import Path
from typing import Any

from qualify.comparison.shown_rows import caption, labelled_picture
from qualify.config.samples import Sample
from qualify.evidence import ShownLabel
from qualify.reference.answer_kinds import AnswerKind

_MOST_SHOWN = 4


def shown_labels(kind: type[AnswerKind], labelled: list[tuple[Sample, Any]]) -> list[ShownLabel]:
    """Return a few of these pairs of a sample and its label, as the page shows them."""
    empty_labels_last = sorted(labelled, key=lambda pair: not pair[1])
    shown = []
    for sample, label in empty_labels_last[:_MOST_SHOWN]:
        if kind.is_on_picture and isinstance(sample.value, Path):
            shown.append(labelled_picture(sample, label))
        else:
            shown.append(ShownLabel(caption(sample.value), caption(kind.worded(sample, label))))
    return shown
