"""How close a simulated FP16 graph comes to overflowing, and where."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from qualify.cases.batches import Batch
from qualify.comparison.evaluator import Evaluator
from qualify.evidence import Caveat, Headroom, LayerPeak
from qualify.graph.layers import layer_names
from qualify.graph.taps import tap_extremes
from qualify.portable.arrays import HALF_MAX
from qualify.portable.judge.policy import Policy

_OVERFLOW = 65520.0  # The least value that rounds to inf.
_TIGHT = 4


@dataclass(frozen=True)
class Peak:
    node: str
    value: float  # Before rounding. A mask's negative side does not count.
    masked_overflow: bool
    not_finite: bool

    @property
    def overflows(self) -> bool:
        return self.value >= _OVERFLOW


def peaks(evaluator: Evaluator, batches: list[Batch]) -> list[Peak]:
    """Each rounded tensor's largest magnitude over the batches, in graph order."""
    parts = evaluator.script.parts
    found = ((part, peak) for part in parts for peak in _peaks_of(part, evaluator, batches))
    return [replace(p, node=f"{part}.onnx: {p.node}") if parts[1:] else p for part, p in found]


def _peaks_of(part: str, evaluator: Evaluator, batches: list[Batch]) -> list[Peak]:
    model, rounded = evaluator.variant.graph(part)
    if not rounded:
        return []
    names = tap_extremes(model, [tensor.unrounded for tensor in rounded])
    tapped, runs = {part: evaluator.variant.open_copy(model)}, []
    del model
    for batch in batches:
        for called in evaluator.calls(batch, tapped):
            if called.binding.part == part:
                runs.append([called.fetched[name] for name in names])
                if called.step < 0:
                    break
    results = np.array(runs, np.float64).reshape(len(runs), len(rounded), 3)
    found = []
    for tensor, (highs, lows, sums) in zip(rounded, results.transpose(1, 2, 0)):
        # What is infinite before it is rounded, such as log(0), is no overflow.
        high, low = (np.nan_to_num(ends, posinf=0, neginf=0) for ends in (highs, lows))
        value = min(max(high.max(), 0 if tensor.is_mask else -low.min(), 0), 1e38)
        masked = tensor.is_mask and (lows <= -_OVERFLOW).any()
        found.append(Peak(tensor.node, float(value), bool(masked), bool(np.isnan(sums).any())))
    return found


def first_harm(found: list[Peak], policy: Policy) -> str:
    fix = 'Keep that whole block in FP32: precision = "fp16" finds them, or use `keep_fp32`.'
    if policy.any_layer_half:
        fix = (
            'With --fp16 TensorRT may run it in FP16. Write precision = "fp16" and '
            'engine = "typed", which keeps such parts in FP32.'
        )
    for peak in found:
        if peak.overflows:
            return (
                f"FP16 overflows first at '{peak.node}', which reaches {peak.value:.3g} of "
                f"{HALF_MAX:,.0f}. {fix}"
            )
        if peak.not_finite:
            return (
                f"in FP16 the first NaN is at '{peak.node}'. "
                "A mask constant that became -inf, or an "
                "epsilon that became 0, does this. "
                + (fix if policy.any_layer_half else "Use a mask value such as -1e4.")
            )
    return ""


def _by_layer(found: list[Peak]) -> list[LayerPeak]:
    """Each layer's highest peak, and last that of the nodes outside any layer."""
    names = layer_names([peak.node for peak in found])
    layers: dict[str, LayerPeak] = {}
    for name, peak in zip(names, found):
        if name not in layers or peak.value >= layers[name].peak:
            layers[name] = LayerPeak(name, peak.node, peak.value)
    return sorted(layers.values(), key=lambda layer: layer.layer == "other")


def headroom_of(evaluator: Evaluator, batches: list[Batch]) -> Iterator[Headroom | Caveat]:
    key = ["peaks", repr(evaluator.script), [batch.inputs | batch.implied for batch in batches]]
    found = evaluator.variant.kept.value(key, list[Peak], lambda: peaks(evaluator, batches))
    simulated = (
        "FP16 was simulated on a CPU, by rounding each tensor. TensorRT's kernels differ, and may "
        "also keep their sums in FP16."
    )
    yield Caveat("fp16-simulated", simulated, standing=True)
    if not found:
        return
    top = max(found, key=lambda peak: peak.value)
    masked = sum(peak.masked_overflow for peak in found)
    headroom, harm = HALF_MAX / max(top.value, 1e-6), first_harm(found, evaluator.variant.policy)
    yield Headroom(headroom, top.value, top.node, _by_layer(found), masked, harm, len(batches))
    if harm:
        yield Caveat("fp16-headroom", harm[0].upper() + harm[1:])
    elif headroom < _TIGHT:
        reach = f"'{top.node}' reaches {top.value:,.0f} of {HALF_MAX:,.0f}"
        yield Caveat("fp16-headroom", f"FP16 headroom is only {headroom:.2f}x: {reach}.")
    if masked:
        yield Caveat(
            "mask-overflow",
            f"{masked} tensors overflow to -inf where a mask is added, which softmax ignores.",
        )
