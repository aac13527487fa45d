"""What reduced precision each output really passes through, in any tool's form."""

import re

import onnx_ir as ir

from qualify.graph import editing
from qualify.graph.qdq import int8_nodes
from qualify.graph.simulation import EXACT, size_arithmetic
from qualify.portable.judge.constants import LEAST_VALUES
from qualify.portable.judge.policy import Arithmetic, narrowest

_QUANTISING = re.compile(r"uantize|Integer|^Q(Linear|Attention|Gemm|Ordered|MoE)|NBits|Bnb4|Q4$")
# How many FP16 roundings one of these is worth. bfloat16 has three bits fewer.
_ROUNDINGS = {editing.HALF: 1, ir.DataType.BFLOAT16: 64}
_HOLDS_EXACTLY = (editing.HALF, ir.DataType.BOOL)
_LEAST_WEIGHT = LEAST_VALUES + 1  # Smaller constants are axes, factors and the like.


def is_quantising(node: ir.Node) -> bool:
    """By its name, or as a narrow weight that is widened and scaled by hand."""
    if _QUANTISING.search(node.op_type):
        return True
    stored = editing.constant(node.inputs[0]) if node.op_type == "Cast" else None
    if stored is None or stored.size < _LEAST_WEIGHT or stored.dtype == ir.DataType.BOOL:
        return False
    widens = ir.DataType(node.attributes.get_int("to", 0)).is_floating_point()
    return widens and stored.dtype.itemsize <= 1 and len(stored.shape) > 1


def format_of(kind: ir.DataType | None) -> str:
    """The name of the quantised format that this type stands for. Any other type gives "int8"."""
    name = kind.name if kind else ""
    if name.startswith("FLOAT4"):
        return "fp4"
    if name.startswith("FLOAT8") and name != "FLOAT8E8M0":  # That one only holds scales.
        return "fp8"
    return "int4" if name.endswith("INT4") else "int8"


def _formats(node: ir.Node, kinds: dict[str | None, ir.DataType]) -> set[str]:
    """Those of a quantising node. onnxruntime's own operators pack their weights into bytes."""
    if "Bnb4" in node.op_type:
        return {"fp4"}
    packs = "NBits" in node.op_type or "BlockQuantized" in node.op_type
    if node.op_type.endswith("Q4") or (packs and node.attributes.get_int("bits", 4) <= 4):
        return {"int4"}
    return {format_of(kinds.get(value.name)) for value in node.inputs if value}


def arithmetic(model: ir.Model, kinds: dict[str | None, ir.DataType]) -> dict[str, Arithmetic]:
    def roundings(value: ir.Value) -> int:
        node, stored = value.producer(), editing.constant(value)
        if stored is not None:
            is_weight = stored.size >= _LEAST_WEIGHT and (not node or node.op_type == "Constant")
            return _ROUNDINGS.get(stored.dtype, 0) * is_weight
        source = node and node.op_type == "Cast" and node.inputs[0]
        if (node and node.op_type in EXACT) or (
            source and kinds.get(source.name) in _HOLDS_EXACTLY
        ):
            return 0
        return _ROUNDINGS.get(kinds.get(value.name, editing.FULL), 0)

    found = {}
    for output in model.graph.outputs:
        live = editing.feeding([output])
        nodes = filter(None, (value.producer() for value in live))
        formats = {name for node in filter(is_quantising, nodes) for name in _formats(node, kinds)}
        floats = sum(kinds.get(value.name) == editing.FULL for value in live)
        found[str(output.name)] = Arithmetic(
            sum(map(roundings, live)), bool(formats), floats, _on_a_grid(output), narrowest(formats)
        )
    return found


def _on_a_grid(value: ir.Value | None) -> bool:
    node = value.producer() if value else None
    if node is None or editing.constant(node.inputs[0] if node.inputs else value) is not None:
        return False
    return node.op_type == "DequantizeLinear" or (
        node.op_type in {*EXACT, "Cast"} and _on_a_grid(node.inputs[0])
    )


def full_nodes(model: ir.Model, kinds: dict[str | None, ir.DataType]) -> list[str]:
    """Where a file has FP16: the layers that it keeps in FP32, as TensorRT's parser names them."""
    if editing.HALF not in kinds.values():
        return []
    sizes, fused = size_arithmetic(model), set(int8_nodes(model.graph))
    return [
        node.name or f"node_of_{node.outputs[0].name}"
        for node in model.graph.all_nodes()
        if all(kinds.get(out.name) == editing.FULL and out not in sizes for out in node.outputs)
        and editing.constant(node.outputs[0]) is None
        and node not in fused
    ]
