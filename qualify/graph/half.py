"""Converts an FP32 graph to FP16, leaving in FP32 the parts that FP16 is known to break.

Only nodes that compute on activations or weights are converted. Norms, long sums and the arithmetic
of positions and masks stay in FP32, with casts where the two precisions meet. A mask's hugely
negative constant would be minus infinity in FP16, so it is first replaced by one that fits.
"""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from qualify.graph import editing
from qualify.graph.editing import FLOAT16, FLOAT32
from qualify.graph.qdq import QDQ
from qualify.portable.arrays import HALF_MASK, HALF_MAX

_SMALLEST_HALF = 6e-8  # The least positive number that FP16 holds.
_MEANS_MASKED = -1e7  # A constant above this is a number, and must stay what it is.
_MEANS_NO_LIMIT = 1e30  # A constant from this on stands for infinity, as a Clip's bound does.
_LEAST_WEIGHT = 129  # Smaller constants, such as rotary frequencies, are not weights.
# These stay in FP32. TensorRT fuses the casts around a LayerNormalization into the norm's kernel.
_FULL_PRECISION = {
    *("LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization"),
    *("BatchNormalization", "LpNormalization", "ReduceL2", "ReduceSum", "ReduceMean", "CumSum"),
    *("Range", "Resize", "NonZero", "TopK", "Log", "If", "Loop", "Scan"),
}
_INSIDE_A_NORM = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Clip", "Max", "Expand", "Cast"),
    *("ReduceMean", "ReduceSum", "ReduceL2", "Unsqueeze", "Reshape"),
}
_LONGEST_NORM = 6  # The nodes of a decomposed norm, from a reduction to its division.


def to_half(model: ir.Model, kept: set[str]) -> None:
    """Convert the model in place, apart from the nodes named in `kept`.

    The graph's inputs and outputs stay FP32. Each tensor that is now computed in FP16 is noted by
    `meta["is_half"]`.
    """
    floats = editing.fp32_names(model)
    suffix = _unused_suffix(model)
    in_fp16: dict[ir.Value, ir.Value] = {}  # An FP32 tensor -> the same in FP16.
    for node in prepare(model, kept):
        for index, value in enumerate(node.inputs):
            if value and value.name in floats:
                if value not in in_fp16:
                    in_fp16[value] = _add_fp16_copy(model, value, f"{value.name}/{suffix}")
                node.replace_input_with(index, in_fp16[value])
        for value in node.outputs:
            if value.name not in floats:
                continue
            # Every reader gets a cast to FP32 for now. A converted reader then skips it, and a cast
            # that is left without readers is removed at the end.
            widened = editing.cast_for_readers(value, suffix, FLOAT32)
            in_fp16[widened] = value
            value.meta["is_half"] = True
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", FLOAT16)
    RemoveUnusedNodesPass()(model)


def prepare(model: ir.Model, kept: set[str]) -> list[ir.Node]:
    """Make the masks fit FP16, in place, and return the nodes to convert that are not in `kept`."""
    floats = editing.fp32_names(model)
    _make_masks_safe(model)
    nodes = _nodes_to_convert(model.graph, floats)
    opset = model.opset_imports[""]
    return [
        node
        for node in nodes
        if editing.name_of(node) not in kept and _takes_half(node, floats, opset)
    ]


def largest_constant(node: ir.Node) -> float:
    """Return the largest magnitude in the node's FP32 constants, or 0 if it has none.

    Values that only stand for "masked" or "no limit" are left out.
    """
    largest = 0.0
    for value in node.inputs:
        tensor = editing.constant(value)
        if tensor is not None and tensor.dtype == FLOAT32:
            values = tensor.numpy()
            is_a_number = (values > _MEANS_MASKED) & (values < _MEANS_NO_LIMIT)
            largest = max(largest, float(np.abs(values).max(initial=0, where=is_a_number)))
    return largest


def _unused_suffix(model: ir.Model) -> str:
    """Return a suffix for the FP16 tensors' names that no earlier conversion of the model used."""
    names = " ".join(str(value.name) for node in model.graph for value in node.inputs if value)
    suffix = "half"
    while f"/{suffix}" in names:
        suffix += "_"
    return suffix


def _add_fp16_copy(model: ir.Model, value: ir.Value, name: str) -> ir.Value:
    """Return `value` in FP16: a new initializer if it is a constant, and otherwise a new Cast."""
    tensor = editing.constant(value)
    if tensor is None:
        return editing.derive(value, name, "Cast", to=int(FLOAT16))
    copy = ir.val(name, const_value=_as_half(tensor, name))
    model.graph.register_initializer(copy)
    return copy


def _takes_half(node: ir.Node, floats: set[str | None], opset: int) -> bool:
    """Return whether the ONNX standard allows FP16 wherever the node has FP32."""
    if node.domain or not onnx.defs.has(node.op_type):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)

    def allow_half(
        values: Sequence[ir.Value | None], formals: Sequence[onnx.defs.OpSchema.FormalParameter]
    ) -> bool:
        for index, value in enumerate(values):
            if value and value.name in floats:
                formal = formals[min(index, len(formals) - 1)]  # The last may be variadic.
                if "tensor(float16)" not in formal.types:
                    return False
        return True

    return allow_half(node.inputs, schema.inputs) and allow_half(node.outputs, schema.outputs)


def _nodes_to_convert(graph: ir.Graph, floats: set[str | None]) -> list[ir.Node]:
    """Return the nodes that compute on activations or weights, apart from those that need FP32.

    Positions and masks are made of integers and small constants, so they stay exact until they
    meet an activation.
    """
    activations = set(graph.inputs)
    norm_nodes = _norm_nodes(graph)

    def is_activation_or_weight(value: ir.Value) -> bool:
        tensor = editing.constant(value)
        return value in activations if tensor is None else tensor.size >= _LEAST_WEIGHT

    nodes = []
    for node in graph:
        float_inputs = [value for value in node.inputs if value and value.name in floats]
        if node.op_type not in QDQ and not any(map(is_activation_or_weight, float_inputs)):
            continue
        activations.update(node.outputs)
        passes_a_weight = node.op_type == "Identity" and editing.constant(node.inputs[0])
        if node not in norm_nodes and node.op_type not in _FULL_PRECISION and not passes_a_weight:
            nodes.append(node)
    return nodes


def _norm_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Return all nodes of decomposed norms and means. One FP16 node among them undoes the rest.

    Such a norm is a reduction, the square before it, and the arithmetic after it up to a Div.
    """
    norm_nodes: set[ir.Node] = set()
    for reduction in graph:
        if reduction.op_type not in ("ReduceMean", "ReduceSum", "ReduceL2"):
            continue
        squares = [node for node in reduction.predecessors() if node.op_type in ("Pow", "Mul")]
        norm_nodes.update(squares)
        reached = [reduction]
        for _ in range(_LONGEST_NORM):
            norm_nodes.update(reached)
            readers: list[ir.Node] = []
            for node in reached:
                if node.op_type != "Div":
                    readers.extend(node.successors())
            reached = [node for node in readers if node.op_type in _INSIDE_A_NORM]
    return norm_nodes


def _make_masks_safe(model: ir.Model) -> None:
    """Apply `_with_safe_masks` to each constant of the main graph, in place."""
    for value in model.graph.initializers.values():
        assert value.const_value is not None
        value.const_value = _with_safe_masks(value.const_value)
    for node in model.graph:
        if node.op_type == "Constant":
            tensor = editing.constant(node.outputs[0])
            if tensor is not None:
                node.attributes.clear()
                node.attributes["value"] = ir.AttrTensor("value", _with_safe_masks(tensor))
        elif node.op_type == "ConstantOfShape" and "value" in node.attributes:
            fill = node.attributes["value"].value
            node.attributes["value"] = ir.AttrTensor("value", _with_safe_masks(fill))


def _with_safe_masks(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Return a small FP32 tensor with each value that means "masked" changed to fit FP16."""
    if tensor.dtype != FLOAT32 or tensor.size >= _LEAST_WEIGHT:
        return tensor
    values = tensor.numpy()
    return ir.tensor(np.where(values < _MEANS_MASKED, HALF_MASK, values), FLOAT32, tensor.name)


def _as_half(tensor: ir.TensorProtocol, name: str) -> ir.TensorProtocol:
    """Return the tensor in FP16, with no value turned into an infinity."""
    values = tensor.numpy()
    values = np.where(values < -HALF_MAX, HALF_MASK, np.minimum(values, HALF_MAX))
    if values.size == 1 and 0 < values.item() < _SMALLEST_HALF:  # An epsilon must not become 0.
        values = np.full_like(values, _SMALLEST_HALF)
    return ir.tensor(values.astype(np.float16), name=name)
