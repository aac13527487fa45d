"""Takes INT8's rounding out of a graph, so that what is left can be held to a tight limit."""

from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from qualify.graph import editing


def remove_pairs(model: ir.Model) -> int:
    """Replace each QuantizeLinear and DequantizeLinear pair by its input. Returns how many."""
    pairs = [(node, first) for node in model.graph.all_nodes() if (first := _quantiser_of(node))]
    for node, first in pairs:
        scale = node.inputs[1]
        stored = editing.constant(scale)
        kind = node.attributes.get_int("output_dtype", 0) or (stored and stored.dtype)
        weight = editing.constant(first.inputs[0])
        if weight is not None and weight.dtype == kind and first.inputs[0]:
            _bypass(node, first.inputs[0])
        # The node stays, as a cast, because the pair may have changed the type.
        node.replace_input_with(0, first.inputs[0])
        node.resize_inputs(1)
        node.attributes.clear()
        node.domain, node.op_type = "", "Cast" if kind else "Identity"
        if kind:
            node.attributes["to"] = ir.AttrInt64("to", int(kind))
    RemoveUnusedNodesPass()(model)
    return len(pairs)


def round_weights(model: ir.Model) -> None:
    """Work out once what the pairs make of the weights, as the optimiser would if it were on."""
    for node in model.graph:
        first = _quantiser_of(node)
        given = list(map(editing.constant, first.inputs)) if first else []
        stored = [tensor for tensor in given if tensor is not None]
        plain = len(stored) == 3 and node.attributes.keys() <= {"axis"}
        if plain and stored[2].dtype == ir.DataType.INT8 and not stored[2].numpy().any():
            weight, steps, name = stored[0], stored[1], f"{node.outputs[0].name}/stored"
            values = partial(_rounded, weight, steps, node.attributes.get_int("axis", 1))
            lazy = ir.LazyTensor(values, steps.dtype, ir.Shape(weight.shape.numpy()), name=name)
            model.graph.register_initializer(value := ir.val(name, const_value=lazy))
            _bypass(node, value)
    RemoveUnusedNodesPass()(model)


def _rounded(weight: ir.TensorProtocol, steps: ir.TensorProtocol, axis: int) -> ir.TensorProtocol:
    values, step = (tensor.numpy().astype(np.float32) for tensor in (weight, steps))
    step = (
        step.reshape(-1, *[1] * (values.ndim - 1 - axis % values.ndim)) if step.size > 1 else step
    )
    return ir.tensor((np.rint(values / step).clip(-128, 127) * step).astype(steps.dtype.numpy()))


def _bypass(node: ir.Node, value: ir.Value) -> None:
    for reader, at in node.outputs[0].uses():
        reader.replace_input_with(at, value)


def _quantiser_of(node: ir.Node) -> ir.Node | None:
    """Two that differ in scale or zero point do more than round, so they are no pair."""
    first = node.inputs[0].producer() if node.inputs and node.inputs[0] else None
    while first and first.op_type in ("Cast", "Identity") and first.inputs[0]:
        first = first.inputs[0].producer()
    if not first or (first.op_type, node.op_type) != ("QuantizeLinear", "DequantizeLinear"):
        return None
    ours, theirs = ([*side.inputs, None][1:3] for side in (first, node))
    axes = {side.attributes.get_int("axis", 1) for side in (first, node)}
    per_tensor = (scale := editing.constant(ours[0])) is not None and scale.size == 1
    return first if all(map(_same, ours, theirs)) and (per_tensor or len(axes) == 1) else None


def _same(first: ir.Value | None, second: ir.Value | None) -> bool:
    """An absent zero point is 0."""
    tensors = [ir.tensor(0) if side is None else editing.constant(side) for side in (first, second)]
    known = [np.ravel(tensor.numpy()) for tensor in tensors if tensor is not None]
    fit = len(known) == 2 and (len(known[0]) == len(known[1]) or 1 in map(len, known))
    return first is second or (fit and bool((known[0] == known[1]).all()))
