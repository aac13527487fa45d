"""Checks what only the results of many cases together can show. Each output is judged by itself.

A file can pass every case and still be wrong. So over all cases:

- Where some decisions may differ, as in INT8, enough must agree, overall and in each class.
- Where some rows may be past their limit, few enough must be.
- Each output and channel must follow its input, and have the right size.
- Enough must have been compared for a pass to mean something.

*Samples* are the real inputs that the user gave. All other inputs are generated.
"""

from __future__ import annotations

import math
from typing import Iterator, Sequence

from .agreement import Agreement
from .constants import (
    CLEAR_VARIATION,
    HALFWAY,
    INT8_AGREEMENT,
    LEAST_VALUES,
    MARGIN,
    MOST_LOST,
    STANDARD_ERRORS,
)
from .decision import labelled
from .details import FIRST_JOINT_CLASS
from .policy import FP32
from .result import DRAWN, Deviation, Result
from .rule import Rule
from .sums import Sums
from .verdict import Requirement, UnmetRequirement

# As a share of an output's size: the error between two vectors at INT8's least cosine.
_MOST_ERROR = math.sqrt(2 * (1 - INT8_AGREEMENT))
_MOST_LISTED = 5  # Classes or channels, in one message.
# Neighbouring pixels or frames are not independent, so more decisions on a class add no certainty.
_MOST_INDEPENDENT_DECISIONS = MARGIN * LEAST_VALUES


def unmet_requirements(
    results: Sequence[Result], rules: dict[str, Rule], samples: int
) -> Iterator[UnmetRequirement]:
    """Yield each requirement that the results, taken together, do not meet.

    `samples` is how many samples the model has. The results may hold only some of them.
    """
    counted = [result for result in results if result.inside]
    on_samples = [result for result in counted if result.sample]
    # The sweep's drawn rows are there to find faults of the graph. No calibration covers them, and
    # so many would hold the file's rounding to a rate that was set for a few.
    generated = [result for result in counted if not result.sample and result.group != DRAWN]
    for name, rule in rules.items():
        if rule.limit.flips_allowed:
            yield from _check_rate_on_samples(name, rule, on_samples, samples)
            yield from _check_rate_on_generated(name, rule, generated)
        yield from _check_rows(name, "samples", on_samples, rule.policy.agreement)
        yield from _check_rows(name, "other rows", generated, _least_rate_on_generated(rule))
        # INT8 is calibrated for inputs like the samples, so they are what must be right.
        trusted = on_samples if rule.policy.trusts_samples_only else counted
        yield from _check_classes(name, rule, trusted)
        if sums := _sums(name, counted if rule.decider.decides else trusted):
            yield from _check_follows_input(name, rule, sums)
        if sums := _sums(name, trusted):
            yield from _check_channels(name, rule, sums)
        yield from _check_evidence(name, rule, counted, samples)
    unjudged = [result for result in counted if not result.judged]
    if MARGIN * len(unjudged) > len(counted):
        title = f"{len(unjudged)} of {len(counted)} cases could not be judged"
        why = "PyTorch's own outputs move too much with rounding. Write their `tolerance`."
        yield UnmetRequirement(Requirement.EVIDENCE, title, [why])


def _deviations(name: str, results: Sequence[Result]) -> list[Deviation]:
    """Return the deviations of the output `name` in all these results."""
    return [
        deviation
        for result in results
        for deviation in result.deviations
        if deviation.output == name
    ]


def _tally(name: str, results: Sequence[Result]) -> Agreement:
    """Return the tally of the decisions on the output `name` in all these results."""
    return Agreement.over(deviation.agreement for deviation in _deviations(name, results))


def _count_rows(results: Sequence[Result]) -> int:
    return sum(result.shape.get("batch", 1) for result in results)


def _least_rate_on_generated(rule: Rule) -> float:
    """Return the rate for generated inputs, which may disagree more often than samples."""
    return 1 - MARGIN * (1 - rule.policy.agreement)


def _check_rate_on_samples(
    name: str, rule: Rule, results: Sequence[Result], samples: int
) -> Iterator[UnmetRequirement]:
    """Require that enough decisions agree, and also enough of those that a constant gets wrong."""
    tally = _tally(name, results)
    rows = _count_rows(results)
    least = rule.policy.agreement
    low, high = tally.interval(rows)
    # With only some of the samples, or too few, the whole interval must be too low.
    has_enough_rows = rows >= max(samples, rule.policy.min_samples)
    if tally.is_below(least) and (has_enough_rows or high < least):
        interval = f"95% confidence interval {low:.1%} to {high:.1%}, on {rows} samples"
        yield disagreement(f"Decisions on {name}", tally, least, interval)
    elif tally.telling:
        telling = Agreement(tally.telling, flips=tally.telling_flips, flipped=tally.flipped)
        constant = Agreement(tally.total, flips=tally.telling)
        # A rate that a constant output meets is no evidence. The decisions that the constant gets
        # wrong must then meet that rate by themselves, and otherwise only half of them must agree.
        least_telling = min(least, HALFWAY) if constant.is_below(least) else least
        _, telling_high = telling.interval(min(telling.total, rows))
        if telling_high < least_telling:
            which = f"The decisions on {name} that need the input"
            why = f"An output that ignored its input would agree in {constant} of all decisions."
            yield disagreement(which, telling, least_telling, why)


def _check_rate_on_generated(
    name: str, rule: Rule, results: Sequence[Result]
) -> Iterator[UnmetRequirement]:
    """Require that the decisions on generated inputs are not clearly below their own rate."""
    tally = _tally(name, results)
    if not tally.total:
        return
    least = _least_rate_on_generated(rule)
    _, high = tally.interval(_count_rows(results))
    if high < least:
        yield disagreement(f"On generated inputs, decisions on {name}", tally, least)


def disagreement(which: str, tally: Agreement, least: float, *facts: str) -> UnmetRequirement:
    """Return the unmet requirement that the decisions called `which` agree at the rate `least`."""
    title = f"{which} agree in {tally} ({tally.rate:.1%}); at least {least:.1%} must"
    return UnmetRequirement(Requirement.DECISIONS, title, [*facts, *map(str, tally.flipped)])


def _check_rows(
    name: str, which: str, results: Sequence[Result], least: float
) -> Iterator[UnmetRequirement]:
    """Require that the share `least` of a quantised run's rows is within the limit.

    Rounding throws a row far off here and there, just as it flips a decision.
    """
    deviations = [deviation for deviation in _deviations(name, results) if deviation.by_row]
    rows = sum(len(deviation.by_row[0]) for deviation in deviations)
    misses = sum(len(deviation.misses) for deviation in deviations)
    if not misses:
        return
    _, high = Agreement(rows, flips=misses).interval(rows)
    if high < least:
        worst = max(deviations, key=lambda deviation: deviation.ratio)
        title = f"{name} is past its limit on {misses} of {rows} {which}"
        facts = [worst.summary, f"Up to {1 - least:.0%} may be. The limit is {worst.why}."]
        yield UnmetRequirement(Requirement.CASES, title, facts)


def _check_classes(name: str, rule: Rule, results: Sequence[Result]) -> Iterator[UnmetRequirement]:
    """Require agreement within each class, since common classes would hide a rare one's loss."""
    least = min(rule.decider.least_class_agreement, rule.policy.agreement)
    lost = {}
    for class_id, (both, either) in _tally(name, results).by_class.items():
        if either < LEAST_VALUES:
            continue
        in_class = Agreement(either, flips=either - both)
        _, high = in_class.interval(min(either, _MOST_INDEPENDENT_DECISIONS))
        if high < least:
            which = _class_in_words(int(class_id), rule)
            lost[which] = f"{which}: {both:,} of {either:,} clear decisions agree"
    if lost:
        title = f"Decisions on {name} disagree in {', '.join(list(lost)[:_MOST_LISTED])}"
        facts = list(lost.values())[:_MOST_LISTED]
        facts.append(f"In each class, at least {least:.0%} must.")
        if any(which.startswith("joint") for which in lost):
            facts.append("A joint counts if it has about PyTorch's place and score.")
        yield UnmetRequirement(Requirement.DECISIONS, title, facts)


def _class_in_words(class_id: int, rule: Rule) -> str:
    if class_id >= FIRST_JOINT_CLASS:
        return f"joint {class_id - FIRST_JOINT_CLASS}"
    return f"class {labelled([class_id], rule.labels)[0]}"


def _sums(name: str, results: Sequence[Result]) -> Sums | None:
    """Return an output's statistics over these results, or None if there are too few values."""
    parts = [deviation.sums for deviation in _deviations(name, results) if deviation.sums]
    if not parts:
        return None
    sums = Sums(parts)
    return sums if sums.count.max() >= LEAST_VALUES else None


def _check_follows_input(name: str, rule: Rule, sums: Sums) -> Iterator[UnmetRequirement]:
    """Require that the file's output changes from input to input as PyTorch's does.

    Every value can be near PyTorch's while the small part that depends on the input is lost.
    """
    slope, scatter = sums.following()
    # Many cases share rows, so they are worth only a few independent ones.
    is_dead = slope + STANDARD_ERRORS * scatter / math.sqrt(LEAST_VALUES) < HALFWAY
    if rule.decider.decides or rule.policy.written:
        least_variation = rule.policy.resolution
        squared_share_lost = (1 - slope) ** 2 + scatter**2
        is_drowned = sums.variation > CLEAR_VARIATION and squared_share_lost > MOST_LOST**2
    else:  # Where the values are the answer, a large offset is no excuse for losing them.
        least_variation = FP32.resolution
        is_drowned = sums.error > MOST_LOST * sums.variation
    if sums.variation > least_variation and (is_dead or is_drowned):
        off = sums.error / sums.variation
        how = f"It follows {slope:.0%} of each change in PyTorch's, and is off by {off:.0%} of one."
        yield _wrong_channels(f"The file's {name} does not follow its input", how)


def _check_channels(name: str, rule: Rule, sums: Sums) -> Iterator[UnmetRequirement]:
    """Require that the output, and each of its channels, is alive and has the right size."""
    most_gain_error = rule.policy.gain
    typical = rule.sizes.typical or 1
    floor = rule.limit.atol / typical  # In typical sizes, as everything in `sums` is.
    if most_gain_error is None or sums.size <= floor / most_gain_error:
        return
    allowed = f"Rounding explains up to {most_gain_error:.1%}."
    # Where a decision reads the channels together, a small one matters only as much as its size.
    unit = 1.0 if rule.decider.shares_a_unit else rule.sizes.least / typical
    # If a few values are themselves the answer, then the file must follow any variation in them.
    are_features = rule.decider.decides or len(sums.count) >= 2 * LEAST_VALUES
    clear_variation = CLEAR_VARIATION if are_features else FP32.resolution
    if abs(sums.gain - 1) > most_gain_error:
        yield _wrong_channels(f"The file's {name} is {sums.gain:.3g} times PyTorch's", allowed)
    elif dead := sums.dead_channels(clear_variation, unit, floor):
        listed = ", ".join(map(str, dead[:_MOST_LISTED]))
        how = "PyTorch's changes from input to input there, and the file's does not follow it."
        yield _wrong_channels(f"The file's {name} is dead at position {listed}", how)
    elif scaled := sums.scaled_channels(most_gain_error, unit):
        factors = [
            f"position {channel} is {gain:.3g} times PyTorch's" for channel, gain in scaled.items()
        ]
        title = f"Part of the file's {name} has the wrong size"
        yield _wrong_channels(title, *factors[:_MOST_LISTED], allowed)
    elif sums.error > _MOST_ERROR * sums.size:
        off = f"{sums.error / sums.size:.0%} of its size; the most is {_MOST_ERROR:.0%}"
        yield _wrong_channels(f"The file's {name} is off by {off}")


def _check_evidence(
    name: str, rule: Rule, results: Sequence[Result], samples: int
) -> Iterator[UnmetRequirement]:
    """Require that enough was compared for a pass to mean something."""
    policy = rule.policy
    on_samples = [result for result in results if result.sample]
    if rule.decider.needs_decision_checks and results and not _has_decided(name, results):
        title = f"No case gave an object in {name}, so nothing was compared"
        yield _too_little(title, "Give `samples` in which the model finds some.")
    tally = _tally(name, on_samples)
    if tally.total >= LEAST_VALUES and 2 * tally.ties > tally.total:
        title = f"{tally.ties} of {tally.total} decisions on {name} differ, though only as ties"
        yield _too_little(title, "The model's margins are within rounding. Use a higher precision.")
    if not policy.quantised:
        return
    all_samples_ran = _count_rows(on_samples) >= samples
    if samples < policy.min_samples:
        needed = f"at least {policy.min_samples} distinct real samples, and there are {samples}"
        title = f"{policy.precision.upper()} needs decisions on {needed}"
        yield _too_little(title, "Give more in `samples`.")
    elif rule.decider.decides and all_samples_ran and not _has_decided(name, on_samples):
        advice = []
        if rule.decision == "ranking":
            advice.append("A ranking needs batches of two rows or more.")
        yield _too_little(f"The samples gave no decision on {name}", *advice)


def _has_decided(name: str, results: Sequence[Result]) -> bool:
    """Return whether any of the results has a decision on the output `name`, or a fault in it."""
    deviations = _deviations(name, results)
    return any(deviation.agreement.total or deviation.fault for deviation in deviations)


def _wrong_channels(title: str, *facts: str) -> UnmetRequirement:
    return UnmetRequirement(Requirement.CHANNELS, title, facts)


def _too_little(title: str, *facts: str) -> UnmetRequirement:
    return UnmetRequirement(Requirement.EVIDENCE, title, facts)
