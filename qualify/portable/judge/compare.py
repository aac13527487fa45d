"""Compares an ONNX file's outputs with PyTorch's on one case, on the host and on the device.

Each output is checked in this order, and its `Deviation` names the first fault:

1. "shape": it is missing, or has another shape than PyTorch's.
2. "non-finite": it holds a NaN, or an infinity that the two sides do not share.
3. "value": an element is past its limit or, in a quantised run, a whole row is.
4. "decision": what a user acts on, such as the best class, has changed and is no near tie.

A *ratio* is an error divided by its limit, so a ratio over 1 is past the limit. A *row* is one
item of the batch. A *scale* is the size that an element's error is measured against.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..arrays import HALF_MASK, HALF_MAX, Arrays
from .agreement import Agreement
from .constants import HUGE, MOST_POSITIONS, TINY
from .decision import Pair
from .joint import Closeness, JointDecision
from .limit import Limit
from .result import Deviation, Result
from .rule import Expectation, Rule, as_decided
from .scale import Sizes, as_rows, row_sizes
from .steps import by_stretch, first_step
from .sums import channel_sums


def compare(expectation: Expectation, actual: Arrays, rules: dict[str, Rule]) -> Result:
    """Return how the file's outputs, `actual`, deviate from PyTorch's, for each of `rules`."""
    limits = {name: expectation.limits.get(name, rule.limit) for name, rule in rules.items()}
    expectation = replace(expectation, limits=limits)
    tallies = dict.fromkeys(rules, Agreement())
    with np.errstate(over="ignore", invalid="ignore"):
        # Decisions on several outputs come first, since they may reorder the file's entries.
        for name in list(rules):
            if not isinstance(rules[name].decider, JointDecision):
                continue
            try:
                tallies[name], expectation, actual, rules = _join(name, expectation, actual, rules)
            except ValueError as problem:
                return Result([Deviation(name, "shape", str(problem))])
        deviations = [
            _compare_output(name, rule, expectation, actual, tallies[name])
            for name, rule in rules.items()
        ]
    return Result(deviations)


def _join(
    name: str, expectation: Expectation, actual: Arrays, rules: dict[str, Rule]
) -> tuple[Agreement, Expectation, Arrays, dict[str, Rule]]:
    """Tally the `JointDecision` of the output `name`, and line up the outputs that it reads.

    A detector, for one, may list the same objects in another order. So with the tally come new
    arguments for the comparison of values: an expectation that masks the entries without a
    partner, the file's outputs in PyTorch's order, and rules with any sizes that the decision set.
    """
    decision = rules[name].decider
    assert isinstance(decision, JointDecision)
    on_both_sides = expectation.outputs.keys() & actual.keys()
    if not on_both_sides.issuperset(decision.reads):
        return Agreement(), expectation, actual, rules
    wanted, valid = as_decided(decision.reads, expectation.outputs, expectation.valid, rules)
    got, _ = as_decided(decision.reads, actual, {}, rules)
    limit = expectation.limits[name]
    closeness = Closeness(limit.atol, limit.rtol, rules[name].sizes.typical, limit.flips_allowed)
    joined = decision.join(wanted, got, valid, closeness)

    actual = dict(actual)
    masks = dict(expectation.valid)
    rules = dict(rules)
    for output in decision.reads:
        if output not in rules:
            continue
        rule = rules[output]
        actual[output] = rule.classes_back(joined.got[output])
        masks[output] = rule.classes_back(joined.valid[output])
        if usual_sizes := joined.usual.get(output):
            rules[output] = _with_usual_sizes(rule, usual_sizes, actual[output].ndim)
    none_telling = np.array(False)
    tally = Agreement.of_decision_checks(name, rules[name], joined.decision_checks, none_telling)
    return tally, replace(expectation, valid=masks), actual, rules


def _with_usual_sizes(rule: Rule, usual_sizes: list[float], ndim: int) -> Rule:
    """Return the rule with these usual sizes along its class axis, and none along the others."""
    by_position: list[list[float]] = [[] for _ in range(ndim)]
    class_axis = -1 if rule.class_axis is None else rule.class_axis
    by_position[class_axis] = usual_sizes if len(usual_sizes) > 1 else []
    return replace(rule, sizes=Sizes(max(usual_sizes), by_position, rule.sizes.least))


def _compare_output(
    name: str, rule: Rule, expectation: Expectation, actual: Arrays, tally: Agreement
) -> Deviation:
    """Return one output's deviation. `tally` is that of its joint decision, or else empty."""
    try:
        wanted, got, valid = aligned(name, rule, expectation, actual)
    except ValueError as problem:
        return Deviation(name, "shape", str(problem))
    limit = expectation.limits[name]
    not_finite = ~(np.isfinite(got) & np.isfinite(wanted))
    if not_finite.any():
        count = f"{int(not_finite.sum())} of {int(valid.sum())} values are not finite"
        summary = f"{_describe_worst(name, wanted, got, not_finite)}; {count}"
        step = first_step(not_finite) if rule.stepped else 0
        return Deviation(name, "non-finite", summary, first_step=step)
    if wanted.size:
        scale = rule.sizes.scales(wanted, valid)
        pair = Pair(wanted, got, valid, limit.tolerance(scale), _least_cosine(limit, scale, valid))
        deviation = _compare_values(name, rule, limit, pair, scale)
        deviation = replace(deviation, sums=channel_sums(pair, rule))
        if not isinstance(rule.decider, JointDecision):
            tally = Agreement.of(name, rule, _with_classes_last(pair, rule))
    else:
        deviation = Deviation(name, "", f"{name} is empty on both sides")
    if tally.flips and not (deviation.fault or limit.flips_allowed):
        flip = tally.flipped[0]
        deviation = replace(deviation, fault="decision", summary=str(flip))
        if rule.stepped:
            # A decision on a whole row has no step in its index.
            deviation = replace(deviation, first_step=flip.index[1] if len(flip.index) > 1 else 0)
    return replace(deviation, agreement=tally, why=limit.why)


def _with_classes_last(pair: Pair, rule: Rule) -> Pair:
    return pair._replace(
        wanted=rule.classes_last(pair.wanted),
        got=rule.classes_last(pair.got),
        valid=rule.classes_last(pair.valid),
        limit=rule.classes_last(pair.limit),
    )


def _least_cosine(limit: Limit, scale: np.ndarray, valid: np.ndarray) -> float:
    """Return the least cosine at which two vectors agree, allowing for PyTorch's own noise.

    An angle grows in proportion to noise, and a cosine's distance from 1 with the angle's square.
    """
    if not (limit.noise and valid.any()):
        return limit.cosine
    growth = limit.tolerance(scale[valid]) / (limit.atol + limit.rtol * scale[valid] + TINY)
    return 1 - (1 - limit.cosine) * float(np.median(growth)) ** 2


def _compare_values(
    name: str, rule: Rule, limit: Limit, pair: Pair, scale: np.ndarray
) -> Deviation:
    """Return the deviation of an output's values. It describes the worst element or row."""
    errors = np.abs(pair.got - pair.wanted)
    if limit.row is None:
        element_limits = pair.limit
    else:  # A quantised run, in which single elements may have no limit at all.
        element_limits = limit.atol + (limit.element or HUGE) * scale.astype(float)
    ratios = np.minimum(errors / np.maximum(element_limits, TINY), HUGE)
    worst = np.unravel_index(ratios.argmax(), ratios.shape)
    reported_limit = float(element_limits[worst])
    element = _describe_worst(name, pair.wanted, pair.got, ratios)
    summary = f"{element}; error {errors[worst]:.3g} against a limit of {reported_limit:.3g}"
    row_ratios = ratios.reshape(len(ratios), -1).max(axis=1)

    reports_a_row = False
    errors_by_row = []
    if limit.row is not None:
        row_errors = _row_errors(pair, scale, np.maximum(errors - limit.atol, 0), rule.sizes)
        whole_row_errors = row_errors[1]
        whole_row_ratios = whole_row_errors / limit.row
        worst_row = int(whole_row_errors.argmax())
        if whole_row_ratios[worst_row] >= row_ratios.max():
            reports_a_row = True
            reported_limit = limit.row
            element = _describe_worst_in_row(name, pair, errors, scale, worst_row)
            share = whole_row_errors[worst_row]
            how = f"off by {share:.0%} of its size, against a limit of {limit.row:.0%}"
            summary = f"row {worst_row} is {how}; {element}"
        row_ratios = np.maximum(row_ratios, whole_row_ratios)
        has_values = pair.valid.reshape(len(row_ratios), -1).any(axis=1)
        errors_by_row = row_errors[:, has_values].tolist()

    misses = np.flatnonzero(row_ratios > 1).tolist()
    deviation = Deviation(
        output=name,
        fault="value" if misses and not limit.by_rate else "",
        summary=summary,
        error=float(min(errors.max(), HUGE)),
        ratio=float(min(row_ratios.max(), HUGE)),
        limit=reported_limit,
        of_row=reports_a_row,
        misses=misses,
        by_row=errors_by_row,
        row_ratios=row_ratios.tolist() if len(row_ratios) <= MOST_POSITIONS else [],
    )
    if not rule.stepped:
        return deviation
    if limit.row is not None:  # The limit is on whole rows, so each step is held to it here.
        ratios = np.sqrt(np.square(errors / scale).mean(-1, keepdims=True)) / limit.row
    # The first step that is past the limit or, if none is, the worst.
    step = first_step(ratios >= min(1, ratios.max()))
    return replace(deviation, first_step=step, by_stretch=by_stretch(ratios))


def _row_errors(pair: Pair, scale: np.ndarray, errors: np.ndarray, sizes: Sizes) -> np.ndarray:
    """Return two errors for each row, as an array of [2, rows].

    The first is the error of the row's worst element, as a share of that element's scale. The
    second is the root mean square error of the whole row, as a share of the row's size.
    """
    if pair.wanted.dtype.kind != "f":  # An id has no size: it is right or wrong.
        scaled_errors = (errors > 0).astype(float)
        size = np.ones(len(errors))
    else:
        scaled_errors = np.minimum(errors / scale.astype(float), HUGE)
        # Rounding error does not shrink with a row that happens to be near zero.
        size = np.maximum(sizes.of_rows(pair.wanted, pair.valid, scale), sizes.row)
    worst_elements = scaled_errors.reshape(len(scaled_errors), -1).max(axis=1)
    return np.stack([worst_elements, row_sizes(scaled_errors, pair.valid) / size])


def _describe_worst(name: str, wanted: np.ndarray, got: np.ndarray, badness: np.ndarray) -> str:
    """Return text such as "logits[0, 3]: PyTorch 1.5, ONNX 2" for the element of most `badness`."""
    index = np.unravel_index(badness.argmax(), wanted.shape)
    digits = ".6g" if wanted.dtype.kind == "f" else "d"
    values = f"PyTorch {wanted[index]:{digits}}, ONNX {got[index]:{digits}}"
    return f"{name}[{', '.join(map(str, index))}]: {values}"


def _describe_worst_in_row(
    name: str, pair: Pair, errors: np.ndarray, scale: np.ndarray, row: int
) -> str:
    """Return `_describe_worst` for the element of one row whose error is largest for its scale."""
    badness = np.zeros(errors.shape)
    badness[row] = errors[row] / scale[row]
    return _describe_worst(name, pair.wanted, pair.got, badness)


def aligned(
    name: str, rule: Rule, expectation: Expectation, actual: Arrays
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return PyTorch's output `name`, the file's, and the mask of the values that count.

    All three have one shape, of two or more axes. The first two have one dtype, and are zero where
    the mask is false. An infinity on which they agree becomes a huge finite number. Raise
    ValueError if the file lacks the output or gives it another shape.
    """
    for needed in (name, *rule.decider.index_outputs):
        if needed not in actual:
            raise ValueError(f"the file gives no output {needed}")
    wanted, got = rule.decider.dense_values(name, [expectation.outputs, actual])
    if wanted.shape != got.shape:
        raise ValueError(f"{name} has shape {list(got.shape)}; PyTorch gives {list(wanted.shape)}")
    are_integers = wanted.dtype.kind in "iub" and got.dtype.kind in "iub"
    dtype = np.int64 if are_integers else np.result_type(wanted.dtype, got.dtype, np.float32)
    valid = as_rows(np.broadcast_to(expectation.valid.get(name, True), wanted.shape))
    wanted = np.where(valid, as_rows(wanted), 0).astype(dtype, copy=False)
    got = np.where(valid, as_rows(got), 0).astype(dtype, copy=False)
    both_infinite = np.isinf(wanted) & (wanted == got)
    if rule.policy.half:  # FP16 cannot hold a mask of -1e9, and any of its own serves as well.
        both_infinite |= (wanted < -HALF_MAX) & (got <= HALF_MASK)
    if both_infinite.any():
        stand_ins = np.sign(wanted[both_infinite]) * HUGE
        wanted[both_infinite] = stand_ins
        got[both_infinite] = stand_ins
    return wanted, got, valid
