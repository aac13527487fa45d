"""Measures how close an FP16 graph comes to overflowing, and where.

FP16 is simulated on the host: each tensor is computed in FP32 and then rounded. So its size before
rounding can be read. The *headroom* is FP16's largest number divided by the largest such size.
"""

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
_LEAST_COMFORTABLE_HEADROOM = 4  # Less gets a caveat.
# These keep a peak, and the headroom, finite.
_LARGEST_PEAK = 1e38
_SMALLEST_PEAK = 1e-6


@dataclass(frozen=True)
class Peak:
    """The largest magnitude that one node's output reaches."""

    node: str
    value: float  # Before rounding. A mask's negative side does not count.
    masked_overflow: bool  # It is an attention mask, whose negative side overflows.
    not_finite: bool  # Its sum is NaN.

    @property
    def overflows(self) -> bool:
        return self.value >= _OVERFLOW


def peaks(evaluator: Evaluator, batches: list[Batch]) -> list[Peak]:
    """Return the peak over these batches of each tensor that is rounded to FP16, in graph order."""
    parts = evaluator.script.parts
    all_peaks = []
    for part in parts:
        part_peaks = _peaks_of_part(part, evaluator, batches)
        if len(parts) > 1:
            part_peaks = [replace(peak, node=f"{part}.onnx: {peak.node}") for peak in part_peaks]
        all_peaks += part_peaks
    return all_peaks


def _peaks_of_part(part: str, evaluator: Evaluator, batches: list[Batch]) -> list[Peak]:
    model, rounded = evaluator.variant.graph(part)
    if not rounded:
        return []
    # Each tensor gets three more outputs: its maximum, its minimum and its sum.
    tap_names = tap_extremes(model, [tensor.without_qdq for tensor in rounded])
    tapped_runners = {part: evaluator.variant.open_copy(model)}
    del model  # The runner has its own copy of the weights.
    taps_by_call = []
    for batch in batches:
        for called in evaluator.calls(batch, tapped_runners):
            if called.binding.part == part:
                taps_by_call.append([called.fetched[name] for name in tap_names])
                if called.step < 0:  # This part runs once, before the loop.
                    break
    taps = np.array(taps_by_call, np.float64).reshape(len(taps_by_call), len(rounded), 3)

    part_peaks = []
    for tensor, (maxima, minima, sums) in zip(rounded, taps.transpose(1, 2, 0)):
        # What is infinite before it is rounded, such as log(0), is no overflow.
        highest = np.nan_to_num(maxima, posinf=0, neginf=0).max()
        lowest = 0 if tensor.is_mask else np.nan_to_num(minima, posinf=0, neginf=0).min()
        magnitude = min(max(highest, -lowest, 0), _LARGEST_PEAK)
        masked_overflow = bool(tensor.is_mask and (minima <= -_OVERFLOW).any())
        has_nan = bool(np.isnan(sums).any())
        part_peaks.append(Peak(tensor.node, float(magnitude), masked_overflow, has_nan))
    return part_peaks


def first_harm(node_peaks: list[Peak], policy: Policy) -> str:
    """Return a text on the first overflow or NaN among the peaks, with its fix. It may be empty."""
    if policy.any_layer_half:
        overflow_fix = nan_fix = (
            'With --fp16 TensorRT may run it in FP16. Write precision = "fp16" and '
            'engine = "typed", which keeps such parts in FP32.'
        )
    else:
        overflow_fix = (
            'Keep that whole block in FP32: precision = "fp16" finds them, or use `keep_fp32`.'
        )
        nan_fix = "Use a mask value such as -1e4."
    for peak in node_peaks:
        if peak.overflows:
            return (
                f"FP16 overflows first at '{peak.node}', which reaches {peak.value:.3g} of "
                f"{HALF_MAX:,.0f}. {overflow_fix}"
            )
        if peak.not_finite:
            return (
                f"in FP16 the first NaN is at '{peak.node}'. A mask constant that became -inf, "
                f"or an epsilon that became 0, does this. {nan_fix}"
            )
    return ""


def _by_layer(node_peaks: list[Peak]) -> list[LayerPeak]:
    """Return each layer's highest peak, and last that of the nodes outside any layer."""
    names = layer_names([peak.node for peak in node_peaks])
    layers: dict[str, LayerPeak] = {}
    for name, peak in zip(names, node_peaks):
        if name not in layers or peak.value >= layers[name].peak:
            layers[name] = LayerPeak(name, peak.node, peak.value)
    return sorted(layers.values(), key=lambda layer: layer.layer == "other")


def headroom_of(evaluator: Evaluator, batches: list[Batch]) -> Iterator[Headroom | Caveat]:
    """Yield the record of the file's headroom on these batches, and the caveats on it."""
    key = ["peaks", repr(evaluator.script), [batch.inputs | batch.implied for batch in batches]]
    node_peaks = evaluator.variant.kept.value(key, list[Peak], lambda: peaks(evaluator, batches))
    simulated = (
        "FP16 was simulated on a CPU, by rounding each tensor. TensorRT's kernels differ, and may "
        "also keep their sums in FP16."
    )
    yield Caveat("fp16-simulated", simulated, standing=True)
    if not node_peaks:
        return
    top = max(node_peaks, key=lambda peak: peak.value)
    masks = len([peak for peak in node_peaks if peak.masked_overflow])
    headroom = HALF_MAX / max(top.value, _SMALLEST_PEAK)
    harm = first_harm(node_peaks, evaluator.variant.policy)
    yield Headroom(headroom, top.value, top.node, _by_layer(node_peaks), masks, harm, len(batches))
    if harm:
        yield Caveat("fp16-headroom", harm[0].upper() + harm[1:])
    elif headroom < _LEAST_COMFORTABLE_HEADROOM:
        reach = f"'{top.node}' reaches {top.value:,.0f} of {HALF_MAX:,.0f}"
        yield Caveat("fp16-headroom", f"FP16 headroom is only {headroom:.2f}x: {reach}.")
    if masks:
        yield Caveat(
            "mask-overflow",
            f"{masks} tensors overflow to -inf where a mask is added, which softmax ignores.",
        )
