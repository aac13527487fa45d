"""FP16, apart from what would overflow it or lose too much."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qualify.conversion.calibration import Calibration
from qualify.conversion.mixed_graph import MixedGraph
from qualify.conversion.search import Part, search
from qualify.graph import editing, half
from qualify.graph.sessions import open_copy
from qualify.graph.simulation import EXACT, mask_tensors
from qualify.graph.taps import tap_extremes
from qualify.portable.arrays import HALF_MAX
from qualify.portable.judge.pooled import shortfalls
from qualify.portable.judge.result import Result
from qualify.run import Run

_HEADROOM = 4
_SHARE_OF_LIMIT = 0.4  # The suite runs many more inputs than the search.


def to_fp16(
    source: Path,
    target: Path,
    kept: set[str],
    work: dict[str, int],
    calibration: Calibration,
    run: Run,
) -> dict[str, str]:
    """Returns the nodes that it spared, each with the reason."""
    spared = _too_large(source, kept, calibration, run)
    model = editing.load(source)
    parts = _parts(half.prepare(model, {*kept, *spared}), work)
    members = {part.name: list(map(editing.name_of, part.nodes)) for part in parts}

    def passes(results: Iterable[Result]) -> bool:
        seen = []
        for result in results:
            if result.fault or result.worst.ratio > _SHARE_OF_LIMIT:
                return False
            seen.append(result)
        return not any(
            short.requirement.rejects for short in shortfalls(seen, calibration.rules, 0)
        )

    lossy = search(parts, _mixed_graph(model, parts), calibration, passes, run)
    del model, parts
    model = editing.load(source)
    half.to_half(model, {*kept, *spared, *(name for part in lossy for name in members[part])})
    editing.save(model, target, external=editing.has_external_data(source))
    return spared | lossy


def _too_large(source: Path, kept: set[str], calibration: Calibration, run: Run) -> dict[str, str]:
    """The nodes that take or give a value too near the end of FP16's range."""
    model = editing.load(source)
    nodes, kinds, masks = (
        half.prepare(model, kept),
        editing.element_types(model),
        mask_tensors(model.graph),
    )

    def floats(node: ir.Node) -> list[ir.Value]:
        ends = (value for value in (*node.inputs, *node.outputs) if value is not None)
        return [
            v for v in ends if kinds.get(v.name) == editing.FULL and editing.constant(v) is None
        ]

    touched = {node: floats(node) for node in nodes}
    values = list(dict.fromkeys(value for ends in touched.values() for value in ends))
    names = tap_extremes(model, values)
    runner, peaks = open_copy(model, run.threads), dict.fromkeys(values, 0.0)
    for lesson in calibration.lessons:
        fetched = runner.run(lesson.batch.inputs)
        for value, high, low in zip(values, names[::3], names[1::3]):
            extremes = np.nan_to_num([fetched[high], 0 if value in masks else -fetched[low]])
            peaks[value] = max(peaks[value], *extremes)
    tops = {node: max(map(peaks.__getitem__, ends), default=0) for node, ends in touched.items()}
    held = {node: half.largest_constant(node) for node in nodes}
    tops |= {node: top for node, top in held.items() if top > max(HALF_MAX, tops[node])}
    return {
        editing.name_of(node): f"its values reach {top:,.0f}, and FP16 ends at {HALF_MAX:,.0f}"
        for node, top in tops.items()
        if top > HALF_MAX / _HEADROOM
    }


def _parts(nodes: list[ir.Node], work: dict[str, int]) -> list[Part]:
    """Each product or convolution, with the cheap steps that follow it."""
    parts: list[Part] = []
    for node in nodes:
        if (name := editing.name_of(node)) in work or not parts:
            parts.append(Part(name, [], work.get(name, 0)))
        parts[-1].nodes.append(node)
    return parts


def _rounded(value: ir.Value, name: str) -> ir.Value:
    narrow = editing.derive(value, f"{name}/half", "Cast", to=int(editing.HALF))
    return editing.derive(narrow, name, "Cast", to=int(editing.FULL))


def _mixed_graph(model: ir.Model, parts: list[Part]) -> MixedGraph:
    floats = {name for name, kind in editing.element_types(model).items() if kind == editing.FULL}
    mixed = MixedGraph(model, len(parts))
    for at, part in enumerate(parts):
        for node in part.nodes:
            for place, value in enumerate(node.inputs):
                enters = value and value.name in floats and value.producer() not in part.nodes
                if enters and editing.constant(value) is None:
                    mixed.lower_input(at, node, place, _rounded)
            for value in node.outputs if node.op_type not in EXACT else ():
                if value.name in floats:
                    mixed.lower_output(at, value, _rounded)
        if part.multiply_adds and (weight := editing.weight_of(part.nodes[0])) is not None:
            mixed.lower_weight(at, part.nodes[0], partial(_round_weight, weight), weight)
    return mixed


def _round_weight(weight: np.ndarray) -> np.ndarray:
    return weight.clip(-HALF_MAX, HALF_MAX).astype(np.float16).astype(np.float32)
