"""Takes Q/DQ pairs out of a graph, or works them out in advance for its weights.

A pair is a QuantizeLinear and a DequantizeLinear with the same scale and zero point, so all it does
is round. INT8's rounding is large enough to hide a real fault. Without its pairs, a file can be
held to the tight limits of FP32 or FP16.
"""

from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from qualify.graph import editing

_INT8_MIN = -128
_INT8_MAX = 127


def remove_pairs(model: ir.Model) -> int:
    """Replace each pair by its input, in place, and return how many pairs there were."""
    pairs = []
    for node in model.graph.all_nodes():
        quantise = _paired_quantise(node)
        if quantise:
            pairs.append((quantise, node))
    for quantise, dequantise in pairs:
        _remove_pair(quantise, dequantise)
    RemoveUnusedNodesPass()(model)
    return len(pairs)


def _remove_pair(quantise: ir.Node, dequantise: ir.Node) -> None:
    """Make the DequantizeLinear pass on the pair's input, which leaves the other node unused."""
    scale = editing.constant(dequantise.inputs[1])
    output_type = dequantise.attributes.get_int("output_dtype", 0)
    if not output_type and scale is not None:
        output_type = scale.dtype
    source = quantise.inputs[0]
    weight = editing.constant(source)
    if source and weight is not None and output_type and weight.dtype == output_type:
        _bypass(dequantise, source)

    # The node stays, as a cast, because the pair may have changed the type.
    dequantise.replace_input_with(0, quantise.inputs[0])
    dequantise.resize_inputs(1)
    dequantise.attributes.clear()
    dequantise.domain = ""
    if output_type:
        dequantise.op_type = "Cast"
        dequantise.attributes["to"] = ir.AttrInt64("to", int(output_type))
    else:
        dequantise.op_type = "Identity"


def round_weights(model: ir.Model) -> None:
    """Replace each weight behind a symmetric INT8 pair by its rounded values, in place.

    onnxruntime's optimiser would do this once. With that off, each run would round them again.
    """
    for node in model.graph:
        quantise = _paired_quantise(node)
        if quantise is None:
            continue
        operands = [editing.constant(value) for value in quantise.inputs]
        constants = [tensor for tensor in operands if tensor is not None]
        has_other_options = not node.attributes.keys() <= {"axis"}
        if len(constants) != 3 or has_other_options:
            continue
        weight, scales, zero_point = constants
        if zero_point.dtype != ir.DataType.INT8 or zero_point.numpy().any():
            continue
        name = f"{node.outputs[0].name}/stored"
        compute = partial(_rounded, weight, scales, node.attributes.get_int("axis", 1))
        lazy = ir.LazyTensor(compute, scales.dtype, ir.Shape(weight.shape.numpy()), name=name)
        rounded = ir.val(name, const_value=lazy)
        model.graph.register_initializer(rounded)
        _bypass(node, rounded)
    RemoveUnusedNodesPass()(model)


def _rounded(weight: ir.TensorProtocol, scales: ir.TensorProtocol, axis: int) -> ir.TensorProtocol:
    """Return what a pair makes of a weight. It has one scale, or one for each place of `axis`."""
    values = weight.numpy().astype(np.float32)
    scale = scales.numpy().astype(np.float32)
    if scale.size > 1:
        later_axes = [1] * (values.ndim - 1 - axis % values.ndim)
        scale = scale.reshape(-1, *later_axes)
    rounded = np.rint(values / scale).clip(_INT8_MIN, _INT8_MAX) * scale
    return ir.tensor(rounded.astype(scales.dtype.numpy()))


def _bypass(node: ir.Node, value: ir.Value) -> None:
    """Make the readers of the node's output read `value` instead."""
    for reader, index in node.outputs[0].uses():
        reader.replace_input_with(index, value)


def _paired_quantise(node: ir.Node) -> ir.Node | None:
    """Return the QuantizeLinear that forms a pair with this node, or None if it ends no pair.

    Two nodes that differ in scale, zero point or axis do more than round, so they are no pair.
    """
    source = node.inputs[0].producer() if node.inputs and node.inputs[0] else None
    while source and source.op_type in ("Cast", "Identity") and source.inputs[0]:
        source = source.inputs[0].producer()
    if not source or source.op_type != "QuantizeLinear" or node.op_type != "DequantizeLinear":
        return None

    quantise_settings = _scale_and_zero_point(source)
    dequantise_settings = _scale_and_zero_point(node)
    same_axis = source.attributes.get_int("axis", 1) == node.attributes.get_int("axis", 1)
    scale = editing.constant(quantise_settings[0])
    per_tensor = scale is not None and scale.size == 1
    same_settings = all(map(_hold_the_same, quantise_settings, dequantise_settings))
    return source if same_settings and (per_tensor or same_axis) else None


def _scale_and_zero_point(node: ir.Node) -> list[ir.Value | None]:
    """Return those two inputs of a Q or DQ node, with None for a zero point that is left out."""
    settings = list(node.inputs[1:3])
    if len(settings) < 2:
        settings.append(None)
    return settings


def _hold_the_same(first: ir.Value | None, second: ir.Value | None) -> bool:
    """Return whether two scales, or two zero points, are sure to be equal."""
    first_values = _flat_values(first)
    second_values = _flat_values(second)
    if first is second:
        return True
    if first_values is None or second_values is None:
        return False
    lengths = (len(first_values), len(second_values))
    broadcast = lengths[0] == lengths[1] or 1 in lengths
    return broadcast and bool((first_values == second_values).all())


def _flat_values(value: ir.Value | None) -> np.ndarray | None:
    """Return a constant's values as a vector, or None if it is computed. An absent one is 0."""
    tensor = ir.tensor(0) if value is None else editing.constant(value)
    return None if tensor is None else np.ravel(tensor.numpy())
