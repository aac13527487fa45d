"""The mean of each class's F1, over the classes that are in the labels or the answers."""

from typing import Any

from qualify.metrics._metric import Metric, mean_over


def _score_sample(label: str | list[str], answer: str | list[str]) -> list[list[str]]:
    return [[side] if isinstance(side, str) else sorted(side) for side in (label, answer)]


def _by_class(sample_scores: list[Any]) -> dict[str, float]:
    from sklearn.metrics import f1_score
    from sklearn.preprocessing import MultiLabelBinarizer

    names = sorted(
        {name for score_sample in sample_scores for side in score_sample for name in side}
    )
    # With one column it would read a list of classes, so there are always more.
    columns = MultiLabelBinarizer(classes=[*names, None, ()]).fit([])
    sides = (columns.transform(side) for side in zip(*sample_scores))
    return dict(zip(names, f1_score(*sides, average=None, zero_division=0).tolist()))


METRIC = Metric(
    "macro F1",
    "min_f1",
    ("class", "classes"),
    _score_sample,
    mean_over(_by_class),
    _by_class,
    library="sklearn",
)
