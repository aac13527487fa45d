"""Converts an FP32 graph to FP16, leaving in FP32 the parts that FP16 breaks."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from qualify.graph import editing
from qualify.graph.editing import FULL, HALF
from qualify.graph.qdq import QDQ
from qualify.portable.arrays import HALF_MASK, HALF_MAX

_SMALLEST_HALF = 6e-8
_MEANS_MASKED = -1e7  # A constant above this is a number, and must stay what it is.
_LEAST_WEIGHT = 129  # Smaller constants, such as rotary frequencies, are not weights.
# TensorRT fuses the casts around a LayerNormalization into the norm's own kernel.
_FULL_PRECISION = {
    *("LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization"),
    *("BatchNormalization", "LpNormalization", "ReduceL2", "ReduceSum", "ReduceMean", "CumSum"),
    *("Range", "Resize", "NonZero", "TopK", "Log", "If", "Loop", "Scan"),
}
_INSIDE_A_NORM = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Clip", "Max", "Expand", "Cast"),
    *("ReduceMean", "ReduceSum", "ReduceL2", "Unsqueeze", "Reshape"),
}


def prepare(model: ir.Model, kept: set[str]) -> list[ir.Node]:
    """Make the masks fit FP16. Returns the nodes to convert, apart from those named in `kept`."""
    floats = {name for name, kind in editing.element_types(model).items() if kind == FULL}
    _make_masks_safe(model)
    nodes = _nodes_to_halve(model.graph, floats)
    opset = model.opset_imports[""]
    return [n for n in nodes if editing.name_of(n) not in kept and _takes_half(n, floats, opset)]


def largest_constant(node: ir.Node) -> float:
    """Apart from those that only stand for "masked" or "no limit"."""
    stored = (editing.constant(value) for value in node.inputs)
    arrays = (tensor.numpy() for tensor in stored if tensor is not None and tensor.dtype == FULL)
    return float(
        max(
            (np.abs(a).max(initial=0, where=(a > _MEANS_MASKED) & (a < 1e30)) for a in arrays),
            default=0,
        )
    )


def _takes_half(node: ir.Node, floats: set[str | None], opset: int) -> bool:
    """Whether the standard allows FP16 wherever the node has FP32."""
    if node.domain or not onnx.defs.has(node.op_type):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    return all(
        "tensor(float16)" in formals[min(at, len(formals) - 1)].types
        for values, formals in ((node.inputs, schema.inputs), (node.outputs, schema.outputs))
        for at, value in enumerate(values)
        if value and value.name in floats
    )


def to_half(model: ir.Model, kept: set[str]) -> None:
    """Convert in place. The graph's inputs and outputs stay FP32."""
    floats = {name for name, kind in editing.element_types(model).items() if kind == FULL}
    twins: dict[ir.Value, ir.Value] = {}  # An FP32 tensor -> the same in FP16.
    names = " ".join(str(value.name) for node in model.graph for value in node.inputs if value)
    suffix = "half"
    while f"/{suffix}" in names:  # Part of it was converted before.
        suffix += "_"

    def halved(value: ir.Value) -> ir.Value:
        name, tensor = f"{value.name}/{suffix}", editing.constant(value)
        if tensor is None:
            return editing.derive(value, name, "Cast", to=int(HALF))
        twin = ir.val(name, const_value=_as_half(tensor, name))
        model.graph.register_initializer(twin)
        return twin

    for node in prepare(model, kept):
        for at, value in enumerate(node.inputs):
            if value and value.name in floats:
                twins[value] = twins.get(value) or halved(value)
                node.replace_input_with(at, twins[value])
        for value in (value for value in node.outputs if value.name in floats):
            twins[editing.cast_for_readers(value, suffix, FULL)] = value
            value.meta["is_half"] = True
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", HALF)
    RemoveUnusedNodesPass()(model)


def _nodes_to_halve(graph: ir.Graph, floats: set[str | None]) -> list[ir.Node]:
    """Those that compute on activations. Positions and masks stay exact until they meet one."""
    carried, norms, found = set(graph.inputs), _norm_nodes(graph), []

    def is_activation(value: ir.Value) -> bool:
        tensor = editing.constant(value)
        return value in carried if tensor is None else tensor.size >= _LEAST_WEIGHT

    for node in graph:
        given = (value for value in filter(None, node.inputs) if value.name in floats)
        if node.op_type in QDQ or any(map(is_activation, given)):
            carried.update(node.outputs)
            passes_a_weight = node.op_type == "Identity" and editing.constant(node.inputs[0])
            if node not in norms and node.op_type not in _FULL_PRECISION and not passes_a_weight:
                found.append(node)
    return found


def _norm_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Decomposed norms and means, whole: one FP16 step among them undoes the rest."""
    kept: set[ir.Node] = set()
    for start in graph:
        if start.op_type not in ("ReduceMean", "ReduceSum", "ReduceL2"):
            continue
        kept.update(node for node in start.predecessors() if node.op_type in ("Pow", "Mul"))
        reached = [start]
        for _step in range(6):
            kept.update(reached)
            after = (
                node for step in reached if step.op_type != "Div" for node in step.successors()
            )
            reached = [node for node in after if node.op_type in _INSIDE_A_NORM]
    return kept


def _make_masks_safe(model: ir.Model) -> None:
    def safe(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype != FULL or tensor.size >= _LEAST_WEIGHT:
            return tensor
        values = tensor.numpy()
        return ir.tensor(np.where(values < _MEANS_MASKED, HALF_MASK, values), FULL, tensor.name)

    for value in model.graph.initializers.values():
        assert value.const_value is not None
        value.const_value = safe(value.const_value)
    for node in model.graph:
        if node.op_type == "Constant" and (tensor := editing.constant(node.outputs[0])) is not None:
            node.attributes.clear()
            node.attributes["value"] = ir.AttrTensor("value", safe(tensor))
        elif node.op_type == "ConstantOfShape" and "value" in node.attributes:
            node.attributes["value"] = ir.AttrTensor("value", safe(node.attributes["value"].value))


def _as_half(tensor: ir.TensorProtocol, name: str) -> ir.TensorProtocol:
    values = tensor.numpy()
    values = np.where(values < -HALF_MAX, HALF_MASK, np.minimum(values, HALF_MAX))
    if values.size == 1 and 0 < values.item() < _SMALLEST_HALF:  # An epsilon must not become 0.
        values = np.full_like(values, _SMALLEST_HALF)
    return ir.tensor(values.astype(np.float16), name=name)
