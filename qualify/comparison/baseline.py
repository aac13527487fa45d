"""Holds a file to the metrics of an earlier release."""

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


def chance_of(lost: int, won: int) -> float:
    """That tosses of a coin would lose this many or more: McNemar's exact test, one-sided."""
    count = lost + won
    ways = (
        math.lgamma(count + 1) - math.lgamma(k + 1) - math.lgamma(count - k + 1)
        for k in range(won + 1)
    )
    return min(1.0, sum(math.exp(way - count * math.log(2)) for way in ways))


class _Paired(NamedTuple):
    samples: int
    before: float
    now: float
    chance: float  # That an equally good model would fall this far.
    lines: list[str]


def assert_keeps(
    comparator: Comparator, scoring: Scoring, bundle: Path, margin: float | None
) -> None:
    """By each metric that the entry gates on, or else by the task's usual one."""
    metrics, gates = scoring.metrics, comparator.entry.gates
    gated = [name for name in metrics if metrics[name].key in gates]
    usual = (
        "accuracy"
        if "accuracy" in metrics and not comparator.entry.metric
        else next(iter(metrics), "")
    )
    for name in gated or [usual]:
        figure, metric = scoring.figure("baseline", name), metrics[name]
        try:
            with well_formed(bundle):
                old = _release(bundle)
                if name == "accuracy":
                    found = _accuracies(comparator, scoring.labelled, bundle, old)
                elif metric.kinds == ("text",):
                    found = _error_rates(metric, scoring.labelled, bundle, old)
                else:
                    found = _figures(metric, name, scoring.marks[name], bundle, old)
        except BundleError as error:
            title = f"{comparator.entry.where('baseline')} cannot be used"
            raise Unjudged(title, [str(error)]) from None
        run, about = comparator.reference.run, (bundle.name, old["model"], old["date"])
        shared, before, now, chance, _ = found
        run.send(
            AgainstBaseline(metric.title, metric.is_share, *about, shared, before, now, chance)
        )
        if shared < figure.labelled:
            text = f"The baseline shares only {shared} of the {figure.labelled} labelled samples."
            run.caveat("baseline", text)
        _assert_kept(metric, found, margin if metric.is_share else None)


def _assert_kept(metric: Metric, found: _Paired, margin: float | None) -> None:
    before, now = (shown(value, metric.is_share) for value in (found.before, found.now))
    fall, name = (
        metric.sign * (found.before - found.now),
        heading(metric.title),
    )
    by_chance = f"An equally good model would do so with a chance of {found.chance:.2g}."
    assert_that(
        found.chance >= CHANCE if margin is None else fall <= margin + 1e-9,
        f"{name} {'fell' if metric.sign > 0 else 'rose'} from {before} to {now} "
        f"on {found.samples} shared samples",
        by_chance if margin is None else f"`max_accuracy_drop` allows {margin:.1%}.",
        *found.lines,
    )


def _release(bundle: Path) -> Any:
    old = read_signoff(bundle)
    unfit = [f"it is {old['verdict']}"] * (old["verdict"] != "qualified")
    for problem in unfit or disagreements(bundle, old):
        raise BundleError(f"{bundle}: {problem}. Give the bundle of a release.")
    return old


def _require_shared(shared: int, today: int, earlier: int, bundle: Path) -> None:
    if not shared or 2 * shared < min(today, earlier):
        sizes = f"{shared} of these {today} labelled samples"
        raise BundleError(f"{bundle} has decisions on {sizes}. Qualify its model on them again.")


def _figures(
    metric: Metric, name: str, rows: list[ScoredSample], bundle: Path, old: Any
) -> _Paired:
    """A sample whose label has changed since is left out."""
    earlier = (read_answers(bundle, old, "marks") or {}).get(name, {})
    shared = [row for row in rows if earlier.get(row.id, [None])[0] == row.label]
    _require_shared(len(shared), len(rows), len(earlier), bundle)
    return _paired(metric, [earlier[row.id][1] for row in shared], [row.onnx for row in shared])


def _error_rates(metric: Metric, rows: list[Answer], bundle: Path, old: Any) -> _Paired:
    """Both releases' texts are marked by today's labels, in today's spelling."""
    earlier = {row["id"]: row["onnx"] for row in read_answers(bundle, old) or ()}
    shared = [row for row in rows if row.id in earlier]
    _require_shared(len(shared), len(rows), len(earlier), bundle)
    before = [metric.score_sample(row.label, earlier[row.id]) for row in shared]
    return _paired(metric, before, [metric.score_sample(row.label, row.onnx) for row in shared])


def _paired(metric: Metric, before: list[Any], now: list[Any]) -> _Paired:
    chance = metric.chance_of_fall(before, now)
    return _Paired(len(now), metric.figure(before), metric.figure(now), chance, [])


def _accuracies(comparator: Comparator, rows: list[Answer], bundle: Path, old: Any) -> _Paired:
    marks = _marks(comparator, rows, bundle, old)
    count, before, now = len(marks), sum(was for _, was, _ in marks), sum(it for *_, it in marks)
    lost = [row for row, was, it in marks if was and not it]
    lines = list(map(mistake, lost[:5])) if ANSWERS in old["files"] else []
    return _Paired(
        count, before / count, now / count, chance_of(len(lost), len(lost) + now - before), lines
    )


def _marks(
    comparator: Comparator, rows: list[Answer], bundle: Path, old: Any
) -> list[tuple[Answer, bool, bool]]:
    """Whether each sample was right, and is. Both go by today's labels."""
    answers, right = read_answers(bundle, old), {row: is_right(row.onnx, row.label) for row in rows}
    if answers is None and _same_source(old, comparator, len(rows)):
        comparator.reference.run.caveat(
            "baseline", "The baseline does not record its samples, so only totals were compared."
        )
        # The same ones are taken to be right as far as can be, which excuses least.
        before = round(old["accuracy"]["onnx"] * len(rows))
        ordered = sorted(rows, key=lambda row: not right[row])
        return [(row, at < before, right[row]) for at, row in enumerate(ordered)]
    earlier, labels = {row["id"]: row for row in answers or ()}, comparator.reference.facts.labels
    shared = [row for row in rows if row.id in earlier]
    _require_shared(len(shared), len(rows), len(earlier), bundle)

    def by_todays_name(row: Answer) -> str:
        name, number = earlier[row.id]["onnx"], earlier[row.id]["onnx_class"]
        renamed = row.label_is_number or not any(is_right(name, label) for label in labels)
        return labels[number] if renamed and number is not None and number < len(labels) else name

    return [(row, is_right(by_todays_name(row), row.label), right[row]) for row in shared]


def _same_source(old: Any, comparator: Comparator, labelled: int) -> bool:
    """All that a bundle without answers can tell of its samples."""
    samples, source = old.get("samples") or {}, comparator.reference.samples
    same = Path(samples.get("source", "")).name == Path(source.source).name
    return (
        same
        and samples.get("found") == source.found
        and (old.get("accuracy") or {}).get("labelled") == labelled
    )
