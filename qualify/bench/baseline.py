"""Holds a file to the accuracy of an earlier release."""

import math
from pathlib import Path
from typing import Any

from qualify.bench.accuracy import is_right, mistake
from qualify.bench.bench import Bench
from qualify.bench.recorder import Recorder
from qualify.errors import Unjudged, assert_that
from qualify.evidence import AgainstBaseline, Answer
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


def assert_keeps(
    recorder: Recorder, rows: list[Answer], bundle: Path, margin: float | None
) -> None:
    bench = recorder.bench
    try:
        with well_formed(bundle):
            old = read_signoff(bundle)
            unfit = [f"it is {old['verdict']}"] * (old["verdict"] != "qualified")
            for problem in unfit or disagreements(bundle, old):
                raise BundleError(f"{bundle}: {problem}. Give the bundle of a release.")
            marks = _marks(bench, rows, bundle, old)
    except BundleError as error:
        raise Unjudged(f"{bench.entry.where('baseline')} cannot be used", [str(error)]) from None
    count, before, now = len(marks), sum(was for _, was, _ in marks), sum(it for *_, it in marks)
    lost = [row for row, was, it in marks if was and not it]
    chance, shares = chance_of(len(lost), len(lost) + now - before), (before / count, now / count)
    bench.reference.run.send(
        AgainstBaseline(bundle.name, old["model"], old["date"], count, *shares, chance)
    )
    if count < len(rows):
        bench.reference.run.caveat(
            f"The baseline shares only {count} of the {len(rows)} labelled samples."
        )
    by_chance = f"An equally good model would fall so far with a chance of {chance:.2g}."
    shown = lost[:5] if ANSWERS in old["files"] else []
    assert_that(
        chance >= CHANCE if margin is None else before - now <= margin * count + 1e-9,
        f"Accuracy fell from {shares[0]:.1%} to {shares[1]:.1%} on {count} shared samples",
        by_chance if margin is None else f"`max_accuracy_drop` allows {margin:.1%}.",
        *map(mistake, shown),
    )


def _marks(
    bench: Bench, rows: list[Answer], bundle: Path, old: Any
) -> list[tuple[Answer, bool, bool]]:
    """Whether each sample was right, and is. Both go by today's labels."""
    answers, right = read_answers(bundle, old), {row: is_right(row.onnx, row.label) for row in rows}
    if answers is None and _same_source(old, bench, len(rows)):
        bench.reference.run.caveat(
            "The baseline does not record its samples, so only totals were compared."
        )
        # The same ones are taken to be right as far as can be, which excuses least.
        before = round(old["accuracy"]["onnx"] * len(rows))
        ordered = sorted(rows, key=lambda row: not right[row])
        return [(row, at < before, right[row]) for at, row in enumerate(ordered)]
    earlier, labels = {row["id"]: row for row in answers or ()}, bench.reference.facts.labels
    shared = [row for row in rows if row.id in earlier]
    if not shared or 2 * len(shared) < min(len(rows), len(earlier)):
        sizes = f"{len(shared)} of these {len(rows)} labelled samples"
        raise BundleError(f"{bundle} has decisions on {sizes}. Qualify its model on them again.")

    def by_todays_name(row: Answer) -> str:
        name, number = earlier[row.id]["onnx"], earlier[row.id]["onnx_class"]
        renamed = row.label_is_number or not any(is_right(name, label) for label in labels)
        return labels[number] if renamed and number is not None and number < len(labels) else name

    return [(row, is_right(by_todays_name(row), row.label), right[row]) for row in shared]


def _same_source(old: Any, bench: Bench, labelled: int) -> bool:
    """All that a bundle without answers can tell of its samples."""
    samples, source = old.get("samples") or {}, bench.reference.samples
    same = Path(samples.get("source", "")).name == Path(source.source).name
    return (
        same
        and samples.get("found") == source.found
        and (old.get("accuracy") or {}).get("labelled") == labelled
    )
