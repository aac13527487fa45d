"""Turns the samples' scores into a metric's figure, and finds where the file loses most."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from qualify.cache.digest import digest
from qualify.errors import Unjudged
from qualify.evidence import Answer, Figure, Loss
from qualify.metrics._metric import Metric, shown
from qualify.metrics.accuracy import is_right
from qualify.portable.logs import log_giving_up

_MOST_LISTED = 5
_MOST_RANKED = 500  # A figure for each sample can be slow.
_HASH_LETTERS = 16  # Of the hash that tells whether two figures are for the same samples.


class ScoredSample(NamedTuple):
    """One labelled sample, with what a metric's `score_sample` gives for each side's answer."""

    id: str
    label: str  # A hash of the label.
    place: str  # The sample's file and row.
    caption: str
    pytorch: Any
    onnx: Any


def figure_of(
    name: str,
    metric: Metric,
    rows: list[ScoredSample],
    classes: Sequence[str],
    gates: Mapping[str, float],
) -> Figure:
    """Return the metric for both sides, with the classes and samples that the file loses most on.

    `classes` are the model's names for its classes, and `gates` the entry's bounds by key.
    """
    pytorch_scores = [row.pytorch for row in rows]
    onnx_scores = [row.onnx for row in rows]
    pytorch_by_class = metric.by_class(pytorch_scores)
    onnx_by_class = metric.by_class(onnx_scores)
    names_by_number = {}
    if "mask" in metric.kinds:  # A mask has only the numbers of its classes.
        names_by_number = {str(number): class_name for number, class_name in enumerate(classes)}
    by_class = [
        Loss(names_by_number.get(key, key), "", pytorch_figure, onnx_by_class.get(key, 0.0))
        for key, pytorch_figure in pytorch_by_class.items()
    ]
    changed = [row for row in rows if row.pytorch != row.onnx][:_MOST_RANKED]
    return Figure(
        name,
        metric.title,
        pytorch=metric.figure(pytorch_scores),
        onnx=metric.figure(onnx_scores),
        labelled=len(rows),
        rows=digest([row.id for row in rows])[:_HASH_LETTERS],
        is_share=metric.is_share,
        key=metric.key,
        bound=gates.get(metric.key),
        classes=_largest_losses(metric, by_class),
        samples=_largest_losses(metric, _by_sample(metric, changed)),
    )


def _largest_losses(metric: Metric, losses: list[Loss]) -> list[Loss]:
    """Return the few in which the file is furthest behind PyTorch, the worst first."""

    def gain(loss: Loss) -> float:
        return metric.sign * (loss.onnx - loss.pytorch)

    behind = [loss for loss in losses if gain(loss) < 0]
    return sorted(behind, key=gain)[:_MOST_LISTED]


def _by_sample(metric: Metric, rows: list[ScoredSample]) -> list[Loss]:
    """Return both sides' figures for each sample alone, where the metric can give them."""
    losses = []
    for row in rows:
        try:
            pytorch_figure = metric.figure([row.pytorch])
            onnx_figure = metric.figure([row.onnx])
        except Unjudged:
            # A user's function may need several samples. Its error could quote one, so it is
            # kept out of the log.
            log_giving_up(f"scoring {row.place} alone", "the metric's function failed")
            continue
        losses.append(Loss(row.place, row.caption, pytorch_figure, onnx_figure))
    return losses


def worst_first(metric: Metric, rows: list[ScoredSample], answers: list[Answer]) -> list[str]:
    """Return lines for a log on the few samples that the file does worst on."""
    if "class" in metric.kinds:
        wrong = [answer for answer in answers if not is_right(answer.onnx, answer.label)]
        return [mistake(answer) for answer in wrong[:_MOST_LISTED]]
    losses = _by_sample(metric, rows[:_MOST_RANKED])
    losses.sort(key=lambda loss: metric.sign * loss.onnx)
    return [f"{loss.name}: {shown(loss.onnx, metric.is_share)}" for loss in losses[:_MOST_LISTED]]


def mistake(row: Answer) -> str:
    """Return a line for a log on a sample that the file gets wrong.

    A log must not hold a sample's content. A transcript is content too, so only a class is quoted.
    """
    if row.onnx_class is None:
        return f"{row.place}: the file gets it wrong"
    return f"{row.place} is {row.label}, and the file says {row.onnx}"
