"""The one comparison, shared by the host and the device."""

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
    limits = {name: expectation.limits.get(name, rule.limit) for name, rule in rules.items()}
    expectation, tallies = replace(expectation, limits=limits), dict.fromkeys(rules, Agreement())
    with np.errstate(over="ignore", invalid="ignore"):
        for name in (name for name in rules if isinstance(rules[name].decider, JointDecision)):
            try:
                tallies[name], expectation, actual, rules = _join(name, expectation, actual, rules)
            except ValueError as problem:
                return Result([Deviation(name, "shape", str(problem))])
        return Result([_output(n, rules[n], expectation, actual, tallies[n]) for n in rules])


def _join(
    name: str, expectation: Expectation, actual: Arrays, rules: dict[str, Rule]
) -> tuple[Agreement, Expectation, Arrays, dict[str, Rule]]:
    """Tally a decision that spans outputs, and put the file's entries in PyTorch's order."""
    decision, limit = rules[name].decider, expectation.limits[name]
    assert isinstance(decision, JointDecision)
    if not (expectation.outputs.keys() & actual.keys()).issuperset(decision.reads):
        return Agreement(), expectation, actual, rules
    wanted, valid = as_decided(decision.reads, expectation.outputs, expectation.valid, rules)
    got, _ = as_decided(decision.reads, actual, {}, rules)
    close = Closeness(limit.atol, limit.rtol, rules[name].sizes.typical, limit.flips_allowed)
    joined = decision.join(wanted, got, valid, close)
    actual, masks, rules = dict(actual), dict(expectation.valid), dict(rules)
    for read in (read for read in decision.reads if read in rules):
        own = rules[read]
        actual[read], masks[read] = map(own.classes_back, (joined.got[read], joined.valid[read]))
        if sizes := joined.usual.get(read):
            usual: list[list[float]] = [[]] * actual[read].ndim
            usual[-1 if own.class_axis is None else own.class_axis] = sizes * (len(sizes) > 1)
            rules[read] = replace(own, sizes=Sizes(max(sizes), usual, own.sizes.least))
    tally = Agreement.of_decision_checks(name, rules[name], joined.decision_checks, np.array(False))
    return tally, replace(expectation, valid=masks), actual, rules


def _output(
    name: str, rule: Rule, expectation: Expectation, actual: Arrays, tally: Agreement
) -> Deviation:
    try:
        wanted, got, valid = aligned(name, rule, expectation, actual)
    except ValueError as problem:
        return Deviation(name, "shape", str(problem))
    limit = expectation.limits[name]
    broken = ~(np.isfinite(got) & np.isfinite(wanted))
    if broken.any():
        count = f"{int(broken.sum())} of {int(valid.sum())} values are not finite"
        summary = f"{_element(name, wanted, got, broken)}; {count}"
        return Deviation(
            name, "non-finite", summary, first_step=rule.stepped and first_step(broken)
        )
    deviation = Deviation(name, "", f"{name} is empty on both sides")
    if wanted.size:
        scale = rule.sizes.scales(wanted, valid)
        pair = Pair(wanted, got, valid, limit.tolerance(scale), _least_cosine(limit, scale, valid))
        deviation = replace(_values(name, rule, limit, pair, scale), sums=channel_sums(pair, rule))
        if not isinstance(rule.decider, JointDecision):
            turned = Pair._make([*map(rule.classes_last, pair[:4]), pair.least_cosine])
            tally = Agreement.of(name, rule, turned)
    if tally.flips and not (deviation.fault or limit.flips_allowed):
        deviation = replace(deviation, fault="decision", summary=str(tally.flipped[0]))
        if rule.stepped:
            deviation = replace(deviation, first_step=[*tally.flipped[0].index, 0][1])
    return replace(deviation, agreement=tally, why=limit.why)


def _least_cosine(limit: Limit, scale: np.ndarray, valid: np.ndarray) -> float:
    """An angle grows with noise, and a cosine's distance from 1 with the angle's square."""
    if not (limit.noise and valid.any()):
        return limit.cosine
    growth = limit.tolerance(scale[valid]) / (limit.atol + limit.rtol * scale[valid] + TINY)
    return 1 - (1 - limit.cosine) * float(np.median(growth)) ** 2


def _values(name: str, rule: Rule, limit: Limit, pair: Pair, scale: np.ndarray) -> Deviation:
    """Told by the element, or else the row, that is worst for its limit."""
    errors, bound = np.abs(pair.got - pair.wanted), pair.limit
    if limit.row is not None:
        bound = limit.atol + (limit.element or HUGE) * scale.astype(float)
    ratios = np.minimum(errors / np.maximum(bound, TINY), HUGE)
    at = np.unravel_index(ratios.argmax(), ratios.shape)
    element, most = _element(name, pair.wanted, pair.got, ratios), float(bound[at])
    summary = f"{element}; error {errors[at]:.3g} against a limit of {most:.3g}"
    of_row = False
    by_row, row_errors = ratios.reshape(len(ratios), -1).max(axis=1), np.zeros((2, 0))
    if limit.row is not None:
        row_errors = _row_errors(pair, scale, np.maximum(errors - limit.atol, 0), rule.sizes)
        whole, row = row_errors[1] / limit.row, int(row_errors[1].argmax())
        if whole[row] >= by_row.max():
            own, of_row = np.zeros(errors.shape), True
            own[row], most = errors[row] / scale[row], limit.row
            how = f"off by {row_errors[1, row]:.0%} of its size, against a limit of {most:.0%}"
            summary = f"row {row} is {how}; {_element(name, pair.wanted, pair.got, own)}"
        by_row = np.maximum(by_row, whole)
    misses = np.flatnonzero(by_row > 1).tolist()
    fault = "value" if misses and not limit.by_rate else ""
    error, ratio = (float(min(values.max(), HUGE)) for values in (errors, by_row))
    live = pair.valid.reshape(len(by_row), -1).any(axis=1)
    measured = row_errors[:, live].tolist() if row_errors.size else []
    found = Deviation(
        name, fault, summary, error, ratio, most, of_row, misses=misses, by_row=measured
    )
    if len(by_row) <= MOST_POSITIONS:
        found = replace(found, row_ratios=by_row.tolist())
    if not rule.stepped:
        return found
    if limit.row is not None:  # The limit is on whole rows, so each step is held to it here.
        ratios = np.sqrt(np.square(errors / scale).mean(-1, keepdims=True)) / limit.row
    return replace(
        found, first_step=first_step(ratios >= min(1, ratios.max())), by_stretch=by_stretch(ratios)
    )


def _row_errors(pair: Pair, scale: np.ndarray, errors: np.ndarray, sizes: Sizes) -> np.ndarray:
    """Of each row: its worst element's error, and its whole error as a share of its size."""
    if pair.wanted.dtype.kind != "f":  # An id has no size: it is right or wrong.
        scaled, size = (errors > 0).astype(float), np.ones(len(errors))
    else:
        scaled = np.minimum(errors / scale.astype(float), HUGE)
        # Rounding error does not shrink with a row that happens to be near zero.
        size = np.maximum(sizes.of_rows(pair.wanted, pair.valid, scale), sizes.row)
    worst = scaled.reshape(len(scaled), -1).max(axis=1)
    return np.stack([worst, row_sizes(scaled, pair.valid) / size])


def _element(name: str, wanted: np.ndarray, got: np.ndarray, badness: np.ndarray) -> str:
    at = np.unravel_index(badness.argmax(), wanted.shape)
    digits = ".6g" if wanted.dtype.kind == "f" else "d"
    values = f"PyTorch {wanted[at]:{digits}}, ONNX {got[at]:{digits}}"
    return f"{name}[{', '.join(map(str, at))}]: {values}"


def aligned(
    name: str, rule: Rule, expectation: Expectation, actual: Arrays
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both sides in one shape, zeroed where they do not count, and the mask."""
    for needed in (name, *rule.decider.index_outputs):
        if needed not in actual:
            raise ValueError(f"the file gives no output {needed}")
    wanted, got = rule.decider.dense_values(name, [expectation.outputs, actual])
    if wanted.shape != got.shape:
        raise ValueError(f"{name} has shape {list(got.shape)}; PyTorch gives {list(wanted.shape)}")
    whole = wanted.dtype.kind in "iub" and got.dtype.kind in "iub"
    kind = np.int64 if whole else np.result_type(wanted.dtype, got.dtype, np.float32)
    valid = as_rows(np.broadcast_to(expectation.valid.get(name, True), wanted.shape))
    wanted, got = (np.where(valid, as_rows(s), 0).astype(kind, copy=False) for s in (wanted, got))
    agreed = np.isinf(wanted) & (wanted == got)
    if rule.policy.half:  # FP16 cannot hold a mask of -1e9, and any of its own serves as well.
        agreed |= (wanted < -HALF_MAX) & (got <= HALF_MASK)
    if agreed.any():
        wanted[agreed] = got[agreed] = np.sign(wanted[agreed]) * HUGE
    return wanted, got, valid
