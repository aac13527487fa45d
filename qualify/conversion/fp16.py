"""FP16, apart from what would overflow it or lose too much."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qualify.conversion.calibration import Calibration
from qualify.conversion.mixed_graph import MixedGraph
from qualify.conversion.search import Block, Search
from qualify.graph import editing, half
from qualify.graph.sessions import open_copy
from qualify.graph.simulation import EXACT, mask_tensors
from qualify.graph.taps import tap_extremes
from qualify.portable.arrays import HALF_MAX
from qualify.run import Run

_HEADROOM = 4


def needing_fp32(
    source: Path, kept: set[str], work: dict[str, int], calibration: Calibration, run: Run
) -> tuple[set[str], dict[str, str]]:
    """The nodes that must stay FP32 besides those `kept`, and the reason for each."""
    spared = _too_large(source, kept, calibration, run)
    model = editing.load(source)
    groups = _groups(
        half.prepare(model, {*kept, *spared}), work, _accumulators(model, calibration.state, work)
    )
    members = {name: list(map(editing.name_of, nodes)) for name, nodes in groups.items()}
    # A table in FP32 costs memory, and no time.
    blocks = [Block(name, work.get(name) or _table_size(own[0])) for name, own in groups.items()]
    lossy = Search(_mixed_graph(model, groups, work), calibration, run).spared(blocks)
    return {*spared, *(node for block in lossy for node in members[block])}, spared | lossy


def _too_large(source: Path, kept: set[str], calibration: Calibration, run: Run) -> dict[str, str]:
    """The nodes that take or give a value too near the end of FP16's range."""
    model = editing.load(source)
    nodes = half.prepare(model, kept)
    kinds, masks = editing.element_types(model), mask_tensors(model.graph)

    def floats(node: ir.Node) -> list[ir.Value]:
        ends = (value for value in (*node.inputs, *node.outputs) if value is not None)
        return [
            v for v in ends if kinds.get(v.name) == editing.FULL and editing.constant(v) is None
        ]

    touched = {node: floats(node) for node in nodes}
    values = list(dict.fromkeys(value for ends in touched.values() for value in ends))
    names = tap_extremes(model, values)
    runner, peaks = open_copy(model, run.threads), dict.fromkeys(values, 0.0)
    calls = (
        call
        for calibration_batch in calibration.batches
        for call in calibration.calls(runner, calibration_batch)
    )
    for fetched, _ in calls:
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


def _table_size(node: ir.Node) -> int:
    table = editing.constant(node.inputs[0]) if node.op_type == "Gather" else None
    return 0 if table is None else table.size


def _accumulators(model: ir.Model, state: dict[str, str], work: dict[str, int]) -> set[ir.Node]:
    """The steps that lead from a carried input to its next value with no product between them."""
    reached = {value for value in model.graph.inputs if value.name in state}
    for node in model.graph:
        if editing.name_of(node) not in work and reached.intersection(node.inputs):
            reached.update(node.outputs)
    ends = editing.feeding(value for value in model.graph.outputs if value.name in state.values())
    return {
        step for value in reached & ends if (step := value.producer()) and step.op_type not in EXACT
    }


def _groups(
    nodes: list[ir.Node], work: dict[str, int], accumulators: set[ir.Node]
) -> dict[str, list[ir.Node]]:
    """Each table, the state's own steps, and each product with the cheap steps that follow it."""
    groups: list[list[ir.Node]] = []
    for node in (node for node in nodes if not (_table_size(node) or node in accumulators)):
        if editing.name_of(node) in work or not groups:
            groups.append([])
        groups[-1].append(node)
    groups += [[node] for node in nodes if _table_size(node)]
    groups += [[node for node in nodes if node in accumulators]]
    return {editing.name_of(group[0]): group for group in groups if group}


def _rounded(value: ir.Value, name: str) -> ir.Value:
    narrow = editing.derive(value, f"{name}/half", "Cast", to=int(editing.HALF))
    return editing.derive(narrow, name, "Cast", to=int(editing.FULL))


def _mixed_graph(
    model: ir.Model, groups: dict[str, list[ir.Node]], work: dict[str, int]
) -> MixedGraph:
    floats = {name for name, kind in editing.element_types(model).items() if kind == editing.FULL}
    mixed = MixedGraph(model, len(groups))
    for at, (name, nodes) in enumerate(groups.items()):
        for node in nodes:
            for place, value in enumerate(node.inputs):
                enters = value and value.name in floats and value.producer() not in nodes
                if enters and editing.constant(value) is None:
                    mixed.convert_input(at, node, place, _rounded)
            for value in node.outputs if node.op_type not in EXACT or _table_size(node) else ():
                if value.name in floats:
                    mixed.convert_output(at, value, _rounded)
        if work.get(name) and (weight := editing.weight_of(nodes[0])) is not None:
            mixed.convert_weight(at, nodes[0], partial(_round_weight, weight), weight)
    return mixed


def _round_weight(weight: np.ndarray) -> np.ndarray:
    return weight.clip(-HALF_MAX, HALF_MAX).astype(np.float16).astype(np.float32)
