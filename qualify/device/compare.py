"""The one comparison, shared by the host and the device."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from .decisions import Agreement, agreement_of
from .rules import Arrays, Expectation, Rule

_MOST_TERMS = 1 << 22


@dataclass
class Deviation:
    """The worst element of one output, relative to its limit."""

    output: str
    fault: str  # "", "value", "non-finite", "shape" or "crash"
    summary: str
    error: float = 0.0  # The largest absolute error, wherever it is.
    ratio: float = 0.0
    limit: float = 0.0


@dataclass
class Measurement:
    deviations: list[Deviation] = field(default_factory=list)
    agreement: Agreement = field(default_factory=Agreement)

    @classmethod
    def of_crash(cls, message: str) -> Measurement:
        return cls([Deviation("", "crash", message)])

    @property
    def worst(self) -> Deviation:
        return max(self.deviations, key=lambda d: (d.fault not in ("", "value"), d.ratio))

    @property
    def fault(self) -> str:
        return self.worst.fault

    @property
    def error(self) -> float:
        return max(deviation.error for deviation in self.deviations)


def measure(expectation: Expectation, actual: Arrays, rules: dict[str, Rule]) -> Measurement:
    result = Measurement()
    for name, rule in rules.items():
        rule = replace(rule, atol=rule.atol + float(expectation.slack.get(name, 0)))
        try:
            wanted, got, valid = _aligned(name, rule, expectation, actual)
        except ValueError as problem:
            result.deviations.append(Deviation(name, "shape", str(problem)))
            continue
        deviation = _deviation(name, rule, wanted, got, valid)
        result.deviations.append(deviation)
        if deviation.fault in ("", "value") and wanted.size:
            result.agreement.add(agreement_of(name, rule, wanted, got, valid))
    return result


def _aligned(
    name: str, rule: Rule, expectation: Expectation, actual: Arrays
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both sides in one shape, zeroed where they do not count, and the mask."""
    for needed in filter(None, (name, rule.ids)):
        if needed not in actual:
            raise ValueError(f"the file gives no output {needed}")
    wanted, got = expectation.outputs[name], actual[name]
    if rule.ids:
        wanted, got = _by_term(name, expectation.outputs[rule.ids], wanted, actual[rule.ids], got)
    if wanted.shape != got.shape:
        raise ValueError(f"{name} has shape {list(got.shape)}; PyTorch gives {list(wanted.shape)}")
    kind = np.result_type(wanted.dtype, got.dtype, np.float32)
    valid = np.broadcast_to(expectation.valid.get(name, True), wanted.shape)
    wanted, got = (np.where(valid, side, 0).astype(kind, copy=False) for side in (wanted, got))
    if wanted.ndim < 2:  # One number a row.
        return wanted.reshape(-1, 1), got.reshape(-1, 1), valid.reshape(-1, 1)
    return wanted, got, valid


def _by_term(
    name: str, wanted_ids: np.ndarray, wanted: np.ndarray, ids: np.ndarray, got: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Spread sparse weights by term id, so a term that one side lacks counts as zero."""
    if ids.ndim != 1 or ids.shape != got.shape:
        shapes = f"{list(ids.shape)} and {list(got.shape)}"
        raise ValueError(f"{name} and its term ids must be lists of one length, not {shapes}")
    if ids.size and not 0 <= ids.min() <= ids.max() < _MOST_TERMS:
        raise ValueError(f"{name} has term ids from {ids.min()} to {ids.max()}")
    width = int(max(wanted_ids.max(initial=0), ids.max(initial=0))) + 1
    return (
        np.bincount(wanted_ids.astype(np.int64), wanted, width)[None],
        np.bincount(ids.astype(np.int64), got, width)[None],
    )


def _deviation(
    name: str, rule: Rule, wanted: np.ndarray, got: np.ndarray, valid: np.ndarray
) -> Deviation:
    if not wanted.size:
        return Deviation(name, "", f"{name} is empty on both sides")

    def element(flat: np.intp) -> tuple[tuple[np.intp, ...], str]:
        at = np.unravel_index(flat, wanted.shape)
        values = f"PyTorch {wanted[at]:.6g}, ONNX {got[at]:.6g}"
        return at, f"{name}[{', '.join(map(str, at))}]: {values}"

    broken = ~(np.isfinite(got) & np.isfinite(wanted))
    if broken.any():
        count = f"{int(broken.sum())} of {int(valid.sum())} values are not finite"
        return Deviation(name, "non-finite", f"{element(broken.argmax())[1]}; {count}")
    errors = np.abs(got - wanted)
    limits = np.broadcast_to(rule.limit(wanted), wanted.shape)
    ratios = errors.max(axis=-1) / np.maximum(limits[..., 0], 1e-30).astype(np.float64)
    vector = np.unravel_index(ratios.argmax(), ratios.shape)
    at, where = element(np.ravel_multi_index((*vector, errors[vector].argmax()), wanted.shape))
    ratio = float(ratios[vector])
    summary = f"{where}; error {errors[at]:.3g} against a limit of {limits[at]:.3g}"
    if not rule.values_judged:
        return Deviation(name, "", summary, float(errors.max()))
    fault = "value" if ratio > 1 else ""
    return Deviation(name, fault, summary, float(errors.max()), ratio, float(limits[at]))
