"""Holds a file to the metrics of an earlier release, whose bundle is called the baseline.

Only the samples that both releases were scored on count. A metric may fall by as much as chance
explains, by a paired test on those samples, or else by the margin that the entry gives.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

from qualify.comparison.comparator import Comparator
from qualify.comparison.figures import ScoredSample, mistake
from qualify.comparison.scoring import Scoring
from qualify.errors import Unjudged, assert_that
from qualify.evidence import AgainstBaseline, Answer
from qualify.metrics._metric import Metric, heading, shown
from qualify.metrics.accuracy import is_right
from qualify.portable.files import ANSWERS, BundleError, read_answers, read_signoff, well_formed
from qualify.portable.judge.constants import CHANCE
from qualify.portable.seal import disagreements

_MOST_MISTAKES_LISTED = 5
_ROUNDING = 1e-9  # So that a fall of exactly the margin passes.


def chance_of(lost: int, won: int) -> float:
    """Return the chance that `lost + won` tosses of a coin would lose at least `lost` times.

    This is McNemar's exact test, one-sided.
    """
    tosses = lost + won

    def chance_of_exactly(wins: int) -> float:
        log_ways = math.lgamma(tosses + 1) - math.lgamma(wins + 1) - math.lgamma(tosses - wins + 1)
        return math.exp(log_ways - tosses * math.log(2))

    return min(1.0, sum(chance_of_exactly(wins) for wins in range(won + 1)))


class _Paired(NamedTuple):
    """One metric for the baseline and for today's file, on the samples that they share."""

    samples: int
    before: float
    now: float
    chance: float  # That an equally good model would fall this far.
    lines: list[str]  # On some samples that were right before, and are wrong now.


class _Graded(NamedTuple):
    """Whether the baseline, and today's file, give one sample its label."""

    answer: Answer
    was_right: bool
    is_right: bool


def assert_keeps(
    comparator: Comparator, scoring: Scoring, bundle: Path, margin: float | None
) -> None:
    """Fail if the file is worse than the bundle's, by more than `margin` or else than chance.

    `margin` applies only to metrics that are shares. Raise `Unjudged` if the bundle is unusable.
    """
    run = comparator.reference.run
    for name in _metrics_to_keep(comparator, scoring.metrics):
        figure = scoring.figure("baseline", name)
        metric = scoring.metrics[name]
        try:
            with well_formed(bundle):
                signoff = _signoff_of_release(bundle)
                if name == "accuracy":
                    paired = _paired_accuracy(comparator, scoring.labelled, bundle, signoff)
                elif metric.kinds == ("text",):
                    paired = _paired_texts(metric, scoring.labelled, bundle, signoff)
                else:
                    paired = _paired_scores(metric, name, scoring.scores[name], bundle, signoff)
        except BundleError as error:
            title = f"{comparator.entry.where('baseline')} cannot be used"
            raise Unjudged(title, [str(error)]) from None
        record = AgainstBaseline(
            metric.title,
            metric.is_share,
            folder=bundle.name,
            model=signoff["model"],
            date=signoff["date"],
            samples=paired.samples,
            before=paired.before,
            now=paired.now,
            chance=paired.chance,
        )
        run.send(record)
        if paired.samples < figure.labelled:
            shared = f"{paired.samples} of the {figure.labelled} labelled samples"
            run.caveat("baseline", f"The baseline shares only {shared}.")
        _assert_kept(metric, paired, margin if metric.is_share else None)


def _metrics_to_keep(comparator: Comparator, metrics: dict[str, Metric]) -> list[str]:
    """Return the names of the metrics that the entry gates on, or else of the task's usual one."""
    gated = [name for name, metric in metrics.items() if metric.key in comparator.entry.gates]
    if gated:
        return gated
    if "accuracy" in metrics and not comparator.entry.metric:
        return ["accuracy"]
    return [next(iter(metrics), "")]  # If there is none, `Scoring.figure` says why.


def _assert_kept(metric: Metric, paired: _Paired, margin: float | None) -> None:
    if margin is None:
        is_kept = paired.chance >= CHANCE
        why = f"An equally good model would do so with a chance of {paired.chance:.2g}."
    else:
        fall = metric.sign * (paired.before - paired.now)
        is_kept = fall <= margin + _ROUNDING
        why = f"`max_accuracy_drop` allows {margin:.1%}."
    before = shown(paired.before, metric.is_share)
    now = shown(paired.now, metric.is_share)
    verb = "fell" if metric.sign > 0 else "rose"
    title = (
        f"{heading(metric.title)} {verb} from {before} to {now} on {paired.samples} shared samples"
    )
    assert_that(is_kept, title, why, *paired.lines)


def _signoff_of_release(bundle: Path) -> Any:
    """Return the bundle's sign-off. Raise `BundleError` unless it is qualified and unaltered."""
    signoff = read_signoff(bundle)
    if signoff["verdict"] == "qualified":
        problems = disagreements(bundle, signoff)
    else:
        problems = [f"it is {signoff['verdict']}"]
    if problems:
        raise BundleError(f"{bundle}: {problems[0]}. Give the bundle of a release.")
    return signoff


def _require_shared(shared: int, today: int, earlier: int, bundle: Path) -> None:
    """Raise `BundleError` unless the two releases share at least half of the smaller set."""
    if not shared or 2 * shared < min(today, earlier):
        sizes = f"{shared} of these {today} labelled samples"
        raise BundleError(f"{bundle} has decisions on {sizes}. Qualify its model on them again.")


def _paired_scores(
    metric: Metric, name: str, rows: list[ScoredSample], bundle: Path, signoff: Any
) -> _Paired:
    """Compare with the scores that the bundle stores. A sample with a changed label is left out."""
    # For each sample's id, the bundle has a hash of its label, and the file's score.
    earlier = (read_answers(bundle, signoff, "marks") or {}).get(name, {})
    shared = [row for row in rows if row.id in earlier and earlier[row.id][0] == row.label]
    _require_shared(len(shared), len(rows), len(earlier), bundle)
    return _paired(metric, [earlier[row.id][1] for row in shared], [row.onnx for row in shared])


def _paired_texts(metric: Metric, rows: list[Answer], bundle: Path, signoff: Any) -> _Paired:
    """Compare with the texts that the bundle stores, scoring both by today's labels and rules."""
    earlier = {row["id"]: row["onnx"] for row in read_answers(bundle, signoff) or ()}
    shared = [row for row in rows if row.id in earlier]
    _require_shared(len(shared), len(rows), len(earlier), bundle)
    before = [metric.score_sample(row.label, earlier[row.id]) for row in shared]
    now = [metric.score_sample(row.label, row.onnx) for row in shared]
    return _paired(metric, before, now)


def _paired(metric: Metric, before: list[Any], now: list[Any]) -> _Paired:
    """Compare two lists of scores, which are for the same samples in the same order."""
    chance = metric.chance_of_fall(before, now)
    return _Paired(len(now), metric.figure(before), metric.figure(now), chance, [])


def _paired_accuracy(
    comparator: Comparator, rows: list[Answer], bundle: Path, signoff: Any
) -> _Paired:
    """Compare with the classes that the bundle stores, judging both by today's labels."""
    answers = read_answers(bundle, signoff)
    if answers is None and _has_same_samples(signoff, comparator, len(rows)):
        comparator.reference.run.caveat(
            "baseline", "The baseline does not record its samples, so only totals were compared."
        )
        graded = _graded_from_total(rows, signoff["accuracy"]["onnx"])
    else:
        graded = _graded_from_answers(rows, answers, comparator.reference.facts.labels, bundle)
    count = len(graded)
    right_before = len([row for row in graded if row.was_right])
    right_now = len([row for row in graded if row.is_right])
    lost = [row.answer for row in graded if row.was_right and not row.is_right]
    won = [row.answer for row in graded if row.is_right and not row.was_right]
    lines = []
    if ANSWERS in signoff["files"]:  # Otherwise it is only a guess which samples were lost.
        lines = [mistake(answer) for answer in lost[:_MOST_MISTAKES_LISTED]]
    chance = chance_of(len(lost), len(won))
    return _Paired(count, right_before / count, right_now / count, chance, lines)


def _graded_from_total(rows: list[Answer], accuracy_before: float) -> list[_Graded]:
    """Grade the samples when only the baseline's accuracy is known.

    The same samples are taken to be right as far as can be, which excuses least.
    """
    right_before = round(accuracy_before * len(rows))
    right_first = sorted(rows, key=lambda row: not is_right(row.onnx, row.label))
    return [
        _Graded(row, index < right_before, is_right(row.onnx, row.label))
        for index, row in enumerate(right_first)
    ]


def _graded_from_answers(
    rows: list[Answer], stored_answers: Any, class_names: list[str], bundle: Path
) -> list[_Graded]:
    """Grade the samples for which the baseline has stored an answer."""
    earlier = {stored["id"]: stored for stored in stored_answers or ()}
    shared = [row for row in rows if row.id in earlier]
    _require_shared(len(shared), len(rows), len(earlier), bundle)

    def earlier_class(row: Answer) -> str:
        """Return the baseline's class by today's name, since classes may have been renamed."""
        name = earlier[row.id]["onnx"]
        number = earlier[row.id]["onnx_class"]
        goes_by_number = row.label_is_number or not any(
            is_right(name, class_name) for class_name in class_names
        )
        if goes_by_number and number is not None and number < len(class_names):
            return class_names[number]
        return name

    return [
        _Graded(row, is_right(earlier_class(row), row.label), is_right(row.onnx, row.label))
        for row in shared
    ]


def _has_same_samples(signoff: Any, comparator: Comparator, labelled: int) -> bool:
    """Whether a bundle without answers has today's samples, by their file's name and counts."""
    earlier = signoff.get("samples") or {}
    today = comparator.reference.samples
    return (
        Path(earlier.get("source", "")).name == Path(today.source).name
        and earlier.get("found") == today.found
        and (signoff.get("accuracy") or {}).get("labelled") == labelled
    )
