"""Finds the nodes that must stay in FP32 when a graph is converted to FP16.

There are two reasons, and both are measured on the calibration inputs. A node's values may come
too near the end of FP16's range. Or its rounding may move the outputs too much: for that, the nodes
are split into blocks, and a search switches the rounding of each block on and off.
"""

from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qualify.conversion.calibration import Calibration
from qualify.conversion.mixed_graph import MixedGraph
from qualify.conversion.search import Block, Search
from qualify.graph import editing, half
from qualify.graph.sessions import open_copy
from qualify.graph.simulation import EXACT_OPERATORS, mask_tensors
from qualify.graph.taps import tap_extremes
from qualify.portable.arrays import HALF_MAX
from qualify.run import Run

_HEADROOM = 4  # Values must stay this many times under FP16's largest, as other inputs reach more.


def needing_fp32(
    source: Path, kept: set[str], work: dict[str, int], calibration: Calibration, run: Run
) -> tuple[set[str], dict[str, str]]:
    """Find the nodes of an FP32 file that must stay in FP32, besides those named in `kept`.

    `work` gives the multiply-adds of each matrix multiplication and convolution, by name.

    Returns:
        The names of all those nodes, and the reasons. A reason is given under the name of a node,
        or of the first node of a block.
    """
    too_large = _too_large(source, kept, calibration, run)

    model = editing.load(source)
    convertible = half.prepare(model, {*kept, *too_large})
    accumulators = _accumulators(model, calibration.state, work)
    nodes_by_block = _split_into_blocks(convertible, work, accumulators)
    names_by_block = {}
    blocks = []
    for name, nodes in nodes_by_block.items():
        names_by_block[name] = [editing.name_of(node) for node in nodes]
        # A table in FP32 costs memory, and no time.
        blocks.append(Block(name, work.get(name) or _table_size(nodes[0])))
    mixed = _mixed_graph(model, nodes_by_block, work)
    too_lossy = Search(mixed, calibration, run).blocks_to_keep(blocks)

    node_names = set(too_large)
    for block_name in too_lossy:
        node_names.update(names_by_block[block_name])
    return node_names, too_large | too_lossy


def _too_large(source: Path, kept: set[str], calibration: Calibration, run: Run) -> dict[str, str]:
    """Return each node that takes or gives a value too near FP16's largest, with the reason."""
    model = editing.load(source)
    nodes = half.prepare(model, kept)
    dtypes = editing.element_types(model)
    masks = mask_tensors(model.graph)

    tensors_by_node = {node: _computed_floats(node, dtypes) for node in nodes}
    every_tensor = [tensor for tensors in tensors_by_node.values() for tensor in tensors]
    distinct_tensors = list(dict.fromkeys(every_tensor))
    peaks = _measure_peaks(model, distinct_tensors, masks, calibration, run)

    reasons = {}
    for node, tensors in tensors_by_node.items():
        peak = max((peaks[tensor] for tensor in tensors), default=0)
        # A constant is the same on every input, so it needs no headroom.
        largest_constant = half.largest_constant(node)
        if largest_constant > max(HALF_MAX, peak):
            peak = largest_constant
        if peak > HALF_MAX / _HEADROOM:
            reason = f"its values reach {peak:,.0f}, and FP16 ends at {HALF_MAX:,.0f}"
            reasons[editing.name_of(node)] = reason
    return reasons


def _computed_floats(node: ir.Node, dtypes: dict[str | None, ir.DataType]) -> list[ir.Value]:
    """Return the node's FP32 inputs and outputs, apart from constants."""
    tensors = [value for value in (*node.inputs, *node.outputs) if value is not None]
    floats = [value for value in tensors if dtypes.get(value.name) == editing.FLOAT32]
    return [value for value in floats if editing.constant(value) is None]


def _measure_peaks(
    model: ir.Model,
    tensors: list[ir.Value],
    masks: set[ir.Value],
    calibration: Calibration,
    run: Run,
) -> dict[ir.Value, float]:
    """Return the largest magnitude of each tensor on the calibration inputs. It adds outputs.

    The negative values of the tensors in `masks` do not count, as they only mean "masked".
    """
    output_names = tap_extremes(model, tensors)  # A maximum, a minimum and a sum for each.
    maximum_names = output_names[::3]
    minimum_names = output_names[1::3]
    runner = open_copy(model, run.threads)
    peaks = dict.fromkeys(tensors, 0.0)
    for batch in calibration.batches:
        for fetched, _ in calibration.calls(runner, batch):
            for tensor, maximum_name, minimum_name in zip(tensors, maximum_names, minimum_names):
                above_zero = fetched[maximum_name]
                below_zero = 0 if tensor in masks else -fetched[minimum_name]
                peaks[tensor] = max(peaks[tensor], *np.nan_to_num([above_zero, below_zero]))
    return peaks


def _table_size(node: ir.Node) -> int:
    """Return the size of the stored table that a Gather reads, or 0 for any other node."""
    table = editing.constant(node.inputs[0]) if node.op_type == "Gather" else None
    return 0 if table is None else table.size


def _accumulators(model: ir.Model, state: dict[str, str], work: dict[str, int]) -> set[ir.Node]:
    """Return the nodes that update a loop's state directly, whose rounding adds up over its steps.

    They lead from a carried input to its next value, with no matrix multiplication or convolution
    on the way. `state` maps each carried input's name to that of its output.
    """
    from_state = {value for value in model.graph.inputs if value.name in state}
    for node in model.graph:
        if editing.name_of(node) not in work and from_state.intersection(node.inputs):
            from_state.update(node.outputs)
    next_state = [value for value in model.graph.outputs if value.name in state.values()]
    on_the_way = from_state & editing.feeding(next_state)
    producers = [value.producer() for value in on_the_way]
    return {node for node in producers if node and node.op_type not in EXACT_OPERATORS}


def _split_into_blocks(
    nodes: list[ir.Node], work: dict[str, int], accumulators: set[ir.Node]
) -> dict[str, list[ir.Node]]:
    """Return the blocks of nodes that are converted together, each by the name of its first node.

    Each matrix multiplication or convolution starts a block, which the cheap nodes after it join.
    Each lookup in a table is a block by itself, and all the accumulators form one.
    """
    blocks: list[list[ir.Node]] = []
    for node in nodes:
        if _table_size(node) or node in accumulators:
            continue
        if editing.name_of(node) in work or not blocks:
            blocks.append([])
        blocks[-1].append(node)
    blocks += [[node] for node in nodes if _table_size(node)]
    blocks.append([node for node in nodes if node in accumulators])
    return {editing.name_of(block[0]): block for block in blocks if block}


def _mixed_graph(
    model: ir.Model, nodes_by_block: dict[str, list[ir.Node]], work: dict[str, int]
) -> MixedGraph:
    """Give each block a switch that rounds its inputs, its results and its weight to FP16."""
    floats = editing.fp32_names(model)
    mixed = MixedGraph(model, len(nodes_by_block))
    for block, (name, nodes) in enumerate(nodes_by_block.items()):
        for node in nodes:
            for index, value in enumerate(node.inputs):
                enters_block = value and value.name in floats and value.producer() not in nodes
                if enters_block and editing.constant(value) is None:
                    mixed.convert_input(block, node, index, _add_rounding)
            # Moving values rounds nothing, but a table would itself be stored in FP16.
            if node.op_type not in EXACT_OPERATORS or _table_size(node):
                for value in node.outputs:
                    if value.name in floats:
                        mixed.convert_output(block, value, _add_rounding)
        weight = editing.weight_of(nodes[0]) if work.get(name) else None
        if weight is not None:
            mixed.convert_weight(block, nodes[0], partial(_rounded_weight, weight), weight)
    return mixed


def _add_rounding(value: ir.Value, name: str) -> ir.Value:
    """Add casts of `value` to FP16 and back, and return their result, which is called `name`."""
    in_fp16 = editing.derive(value, f"{name}/half", "Cast", to=int(editing.FLOAT16))
    return editing.derive(in_fp16, name, "Cast", to=int(editing.FLOAT32))


def _rounded_weight(weight: np.ndarray) -> np.ndarray:
    return weight.clip(-HALF_MAX, HALF_MAX).astype(np.float16).astype(np.float32)
