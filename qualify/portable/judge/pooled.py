"""What only many results together can show. Each output is judged by itself."""

from __future__ import annotations

import math
from typing import Iterator, Sequence

from .agreement import Agreement
from .constants import CLEAR_VARIATION, HALFWAY, INT8_AGREEMENT, LEAST_VALUES, MARGIN, MOST_LOST
from .constants import STANDARD_ERRORS as ERRORS
from .decision import labelled
from .policy import FP32
from .result import DRAWN, Deviation, Result
from .rule import Rule
from .sums import Sums
from .verdict import Requirement, UnmetRequirement

_MOST_ERROR = math.sqrt(2 * (1 - INT8_AGREEMENT))  # Of an output's size: what INT8's cosine leaves.
_LISTED = 5


def unmet_requirements(
    results: Sequence[Result], rules: dict[str, Rule], samples: int
) -> Iterator[UnmetRequirement]:
    """`samples` is how many the entry has. The results may hold only some of them."""
    counted = [result for result in results if result.inside]
    real = [result for result in counted if result.sample]
    # Drawn rows are there to find faults of the graph. No calibration covers them, and so many
    # would hold its rounding to a rate that was set for a few.
    others = [result for result in counted if not result.sample and result.group != DRAWN]
    for name, rule in rules.items():
        if rule.limit.flips_allowed:
            yield from _rate_on_samples(name, rule, real, samples)
            yield from _rate_elsewhere(name, rule, others)
        yield from _rows_within_limit(name, "samples", real, rule.policy.agreement)
        yield from _rows_within_limit(name, "other rows", others, _elsewhere(rule))
        # INT8 is calibrated for inputs like the samples, so they are what must be right.
        fair = real if rule.policy.trusts_samples_only else counted
        yield from _classes(name, rule, fair)
        if sums := _sums(name, counted if rule.decider.decides else fair):
            yield from _variation(name, rule, sums)
        if sums := _sums(name, fair):
            yield from _channels(name, rule, sums)
        yield from _too_little(name, rule, counted, samples)
    unjudged = sum(not result.judged for result in counted)
    if MARGIN * unjudged > len(counted):
        title = f"{unjudged} of {len(counted)} cases could not be judged"
        why = "PyTorch's own outputs move too much with rounding. Write their `tolerance`."
        yield UnmetRequirement(Requirement.EVIDENCE, title, [why])


def _of(name: str, results: Sequence[Result]) -> list[Deviation]:
    return [d for result in results for d in result.deviations if d.output == name]


def _tally(name: str, results: Sequence[Result]) -> tuple[Agreement, int]:
    """The decisions, and the rows that they come from."""
    rows = sum(result.shape.get("batch", 1) for result in results)
    return Agreement.over(deviation.agreement for deviation in _of(name, results)), rows


def _elsewhere(rule: Rule) -> float:
    return 1 - MARGIN * (1 - rule.policy.agreement)


def _rate_on_samples(
    name: str, rule: Rule, results: Sequence[Result], samples: int
) -> Iterator[UnmetRequirement]:
    (tally, rows), least = _tally(name, results), rule.policy.agreement
    low, high = tally.interval(rows)
    # Of some of the samples, or of too few, only the whole interval counts.
    if tally.is_below(least) and (rows >= max(samples, rule.policy.min_samples) or high < least):
        interval = f"95% confidence interval {low:.1%} to {high:.1%}, on {rows} samples"
        yield disagreement(f"Decisions on {name}", tally, least, interval)
    elif tally.telling:
        telling = Agreement(tally.telling, flips=tally.telling_flips, flipped=tally.flipped)
        constant = Agreement(tally.total, flips=tally.telling)
        # A mark that a constant meets is no evidence, so it moves to where the constant fails.
        mark = min(least, HALFWAY) if constant.is_below(least) else least
        if telling.interval(min(telling.total, rows))[1] < mark:
            why = f"An output that ignored its input would agree in {constant} of all decisions."
            yield disagreement(f"The decisions on {name} that need the input", telling, mark, why)


def _rate_elsewhere(name: str, rule: Rule, results: Sequence[Result]) -> Iterator[UnmetRequirement]:
    tally, rows = _tally(name, results)
    if tally.total and tally.interval(rows)[1] < _elsewhere(rule):
        yield disagreement(f"On generated inputs, decisions on {name}", tally, _elsewhere(rule))


def disagreement(which: str, tally: Agreement, least: float, *facts: str) -> UnmetRequirement:
    title = f"{which} agree in {tally} ({tally.rate:.1%}); at least {least:.1%} must"
    return UnmetRequirement(Requirement.DECISIONS, title, [*facts, *map(str, tally.flipped)])


def _rows_within_limit(
    name: str, which: str, results: Sequence[Result], least: float
) -> Iterator[UnmetRequirement]:
    """Rounding throws a row far off here and there, as it flips a decision."""
    found = [deviation for deviation in _of(name, results) if deviation.by_row]
    rows = Agreement(sum(len(d.by_row[0]) for d in found), flips=sum(len(d.misses) for d in found))
    if rows.flips and rows.interval(rows.total)[1] < least:
        worst = max(found, key=lambda deviation: deviation.ratio)
        title = f"{name} is past its limit on {rows.flips} of {rows.total} {which}"
        facts = [worst.summary, f"Up to {1 - least:.0%} may be. The limit is {worst.why}."]
        yield UnmetRequirement(Requirement.CASES, title, facts)


def _classes(name: str, rule: Rule, results: Sequence[Result]) -> Iterator[UnmetRequirement]:
    """Common classes would hide the loss of a rare one."""
    (tally, _), mark = _tally(name, results), rule.decider.class_mark
    mark = min(mark, rule.policy.agreement)
    lost = {
        str(labelled([int(kind)], rule.labels)[0]): (both, either)
        for kind, (both, either) in tally.by_class.items()
        if either >= LEAST_VALUES
        # Neighbouring pixels or frames are not independent.
        and Agreement(either, flips=either - both).interval(min(either, MARGIN * LEAST_VALUES))[1]
        < mark
    }
    if lost:
        title = f"Decisions on {name} disagree in class {', '.join([*lost][:_LISTED])}"
        lines = [
            f"class {kind}: {a:,} of {b:,} clear decisions agree" for kind, (a, b) in lost.items()
        ]
        facts = [*lines[:_LISTED], f"In each class, at least {mark:.0%} must."]
        yield UnmetRequirement(Requirement.DECISIONS, title, facts)


def _sums(name: str, results: Sequence[Result]) -> Sums | None:
    parts = [deviation.sums for deviation in _of(name, results) if deviation.sums]
    return sums if parts and (sums := Sums(parts)).count.max() >= LEAST_VALUES else None


def _variation(name: str, rule: Rule, sums: Sums) -> Iterator[UnmetRequirement]:
    """Every value can be near PyTorch's while the small part that depends on the input is lost."""
    slope, scatter = sums.following()
    # Many cases share rows, so they are worth only a few independent ones.
    dead = slope + ERRORS * scatter / math.sqrt(LEAST_VALUES) < HALFWAY
    drowned = sums.variation > CLEAR_VARIATION and (1 - slope) ** 2 + scatter**2 > MOST_LOST**2
    least = rule.policy.resolution
    if not (rule.decider.decides or rule.policy.written):
        # Where the values are the answer, a large offset is no excuse for losing them.
        least, drowned = FP32.resolution, sums.error > MOST_LOST * sums.variation
    if sums.variation > least and (dead or drowned):
        off = sums.error / sums.variation
        how = f"It follows {slope:.0%} of each change in PyTorch's, and is off by {off:.0%} of one."
        yield UnmetRequirement(
            Requirement.CHANNELS, f"The file's {name} does not follow its input", [how]
        )


def _channels(name: str, rule: Rule, sums: Sums) -> Iterator[UnmetRequirement]:
    def short(title: str, *facts: str) -> UnmetRequirement:
        return UnmetRequirement(Requirement.CHANNELS, title, facts)

    most, typical = rule.policy.gain, rule.sizes.typical or 1
    floor = rule.limit.atol / typical
    if most is None or sums.size <= floor / most:
        return
    allowed = f"Rounding explains up to {most:.1%}."
    # Where a decision reads the channels together, a small one matters only as much as its size.
    unit = 1.0 if rule.decider.shares_a_unit else rule.sizes.least / typical
    features = rule.decider.decides or len(sums.count) >= 2 * LEAST_VALUES
    if abs(sums.gain - 1) > most:
        yield short(f"The file's {name} is {sums.gain:.3g} times PyTorch's", allowed)
    elif dead := sums.dead_channels(CLEAR_VARIATION if features else FP32.resolution, unit, floor):
        listed = ", ".join(map(str, dead[:_LISTED]))
        how = "PyTorch's changes from input to input there, and the file's does not follow it."
        yield short(f"The file's {name} is dead at position {listed}", how)
    elif scaled := sums.scaled_channels(most, unit):
        factors = [f"position {at} is {gain:.3g} times PyTorch's" for at, gain in scaled.items()]
        yield short(f"Part of the file's {name} has the wrong size", *factors[:_LISTED], allowed)
    elif sums.error > _MOST_ERROR * sums.size:
        off = f"{sums.error / sums.size:.0%} of its size; the most is {_MOST_ERROR:.0%}"
        yield short(f"The file's {name} is off by {off}")


def _too_little(
    name: str, rule: Rule, results: Sequence[Result], samples: int
) -> Iterator[UnmetRequirement]:
    def thin(title: str, *facts: str) -> UnmetRequirement:
        return UnmetRequirement(Requirement.EVIDENCE, title, facts)

    def decided(some: Sequence[Result]) -> bool:
        return any(d.agreement.total or d.fault for d in _of(name, some))

    real, policy = [result for result in results if result.sample], rule.policy
    all_ran = _tally(name, real)[1] >= samples
    if rule.decider.needs_decision_checks and results and not decided(results):
        title = f"No case gave an object in {name}, so nothing was compared"
        yield thin(title, "Give `samples` in which the model finds some.")
    if (tally := _tally(name, real)[0]).total >= LEAST_VALUES and 2 * tally.ties > tally.total:
        title = f"{tally.ties} of {tally.total} decisions on {name} differ, though only as ties"
        yield thin(title, "The model's margins are within rounding. Use a higher precision.")
    if policy.quantised and samples < policy.min_samples:
        needed = f"at least {policy.min_samples} distinct real samples, and there are {samples}"
        yield thin(
            f"{policy.precision.upper()} needs decisions on {needed}", "Give more in `samples`."
        )
    elif policy.quantised and rule.decider.decides and all_ran and not decided(real):
        advice = ["A ranking needs batches of two rows or more."] * (rule.decision == "ranking")
        yield thin(f"The samples gave no decision on {name}", *advice)
