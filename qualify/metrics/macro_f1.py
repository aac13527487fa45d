"""The mean of each class's F1, over the classes that are in the labels or the answers."""

from typing import Any

from qualify.metrics._metric import Metric, mean_over


def _score_sample(label: str | list[str], answer: str | list[str]) -> list[list[str]]:
    """Return the label's classes and the answer's classes, as two lists."""
    return [[side] if isinstance(side, str) else sorted(side) for side in (label, answer)]


def _by_class(sample_scores: list[Any]) -> dict[str, float]:
    from sklearn.metrics import f1_score
    from sklearn.preprocessing import MultiLabelBinarizer

    classes: set[str] = set()
    for labelled, predicted in sample_scores:
        classes.update(labelled, predicted)
    names = sorted(classes)
    # sklearn would read a single column as a list of classes, so two unused ones are added.
    binarizer = MultiLabelBinarizer(classes=[*names, None, ()]).fit([])
    labels_and_answers = [binarizer.transform(column) for column in zip(*sample_scores)]
    f1_by_column = f1_score(*labels_and_answers, average=None, zero_division=0)
    return dict(zip(names, f1_by_column.tolist()))


METRIC = Metric(
    "macro F1",
    "min_f1",
    ("class", "classes"),
    _score_sample,
    mean_over(_by_class),
    _by_class,
    library="sklearn",
)
