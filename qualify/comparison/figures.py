"""A metric's figure for both sides, and the classes and samples on which the file loses most."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from qualify.cache.digest import digest
from qualify.errors import Unjudged
from qualify.evidence import Answer, Figure, Loss
from qualify.metrics._metric import Metric, shown
from qualify.metrics.accuracy import is_right

_LISTED = 5
_MOST_RANKED = 500  # A figure for each sample can be slow.


class ScoredSample(NamedTuple):
    id: str
    label: str  # A hash of it.
    place: str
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
    sides = [row.pytorch for row in rows], [row.onnx for row in rows]
    ours, theirs = map(metric.by_class, sides)
    by_number = dict(zip(map(str, range(len(classes))), classes)) if "mask" in metric.kinds else {}
    by_class = [Loss(by_number.get(n, n), "", ours[n], theirs.get(n, 0.0)) for n in ours]
    changed = [row for row in rows if row.pytorch != row.onnx][:_MOST_RANKED]

    def most_lost(losses: list[Loss]) -> list[Loss]:
        lost = [loss for loss in losses if metric.sign * (loss.onnx - loss.pytorch) < 0]
        return sorted(lost, key=lambda loss: metric.sign * (loss.onnx - loss.pytorch))[:_LISTED]

    return Figure(
        name,
        metric.title,
        pytorch=metric.figure(sides[0]),
        onnx=metric.figure(sides[1]),
        labelled=len(rows),
        rows=digest([row.id for row in rows])[:16],
        is_share=metric.is_share,
        key=metric.key,
        bound=gates.get(metric.key),
        classes=most_lost(by_class),
        samples=most_lost(_by_sample(metric, changed)),
    )


def _by_sample(metric: Metric, rows: list[ScoredSample]) -> list[Loss]:
    losses = []
    for row in rows:
        with contextlib.suppress(Unjudged):  # A user's function may need more than one.
            each = (metric.figure([mark]) for mark in (row.pytorch, row.onnx))
            losses.append(Loss(row.place, row.caption, *each))
    return losses


def worst_first(metric: Metric, rows: list[ScoredSample], answers: list[Answer]) -> list[str]:
    """Lines for a log on the samples that the file does worst on."""
    if "class" in metric.kinds:
        return [mistake(row) for row in answers if not is_right(row.onnx, row.label)][:_LISTED]
    losses = _by_sample(metric, rows[:_MOST_RANKED])
    return [
        f"{loss.name}: {shown(loss.onnx, metric.is_share)}"
        for loss in sorted(losses, key=lambda loss: metric.sign * loss.onnx)[:_LISTED]
    ]


def mistake(row: Answer) -> str:
    """For a log, which must not hold a sample's content. A transcript is content too."""
    if row.onnx_class is None:
        return f"{row.place}: the file gets it wrong"
    return f"{row.place} is {row.label}, and the file says {row.onnx}"
