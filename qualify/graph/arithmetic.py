"""Reads from a graph what reduced precision each output really passes through.

A file's name or its entry may say FP32 while part of it is FP16 or INT8, and each quantising tool
writes its own operators. So the nodes and types that lead to each output are looked at.
"""

import re

import onnx_ir as ir

from qualify.graph import editing
from qualify.graph.qdq import int8_nodes
from qualify.graph.simulation import EXACT_OPERATORS, size_arithmetic
from qualify.portable.judge.constants import LEAST_VALUES
from qualify.portable.judge.policy import Arithmetic, narrowest

# The names of the quantised operators of ONNX and of onnxruntime.
_QUANTISING = re.compile(r"uantize|Integer|^Q(Linear|Attention|Gemm|Ordered|MoE)|NBits|Bnb4|Q4$")
# How many FP16 roundings give as much error as one to each type. bfloat16 has three bits fewer,
# so 8 times the error. Errors add as a square root, which makes that 64 roundings.
_ROUNDINGS = {editing.FLOAT16: 1, ir.DataType.BFLOAT16: 64}
_HOLDS_EXACTLY = (editing.FLOAT16, ir.DataType.BOOL)  # A cast from one of these rounds nothing.
_LEAST_WEIGHT = LEAST_VALUES + 1  # Elements. A smaller constant is an axis or a factor.

_Dtypes = dict[str | None, ir.DataType]  # The element type of each tensor, by its name.


def arithmetic(model: ir.Model, dtypes: _Dtypes) -> dict[str, Arithmetic]:
    """Return the reduced precision on the way to each of the model's outputs, by its name."""
    by_output = {}
    for output in model.graph.outputs:
        tensors = editing.feeding([output])
        formats: set[str] = set()
        for tensor in tensors:
            node = tensor.producer()
            if node and _is_quantising(node):
                formats |= _formats(node, dtypes)
        fp32_tensors = [tensor for tensor in tensors if dtypes.get(tensor.name) == editing.FLOAT32]
        by_output[str(output.name)] = Arithmetic(
            roundings=sum(_roundings(tensor, dtypes) for tensor in tensors),
            quantised=bool(formats),
            floats=len(fp32_tensors),  # A build with --fp16 may round these too.
            on_a_grid=_is_dequantised(output),  # The output itself has only a few levels.
            quantised_to=narrowest(formats),
        )
    return by_output


def format_of(dtype: ir.DataType | None) -> str:
    """Return the name of the quantised format that a type stands for, which is "int8" for most."""
    name = dtype.name if dtype else ""
    if name.startswith("FLOAT4"):
        return "fp4"
    if name.startswith("FLOAT8") and name != "FLOAT8E8M0":  # That one only holds scales.
        return "fp8"
    return "int4" if name.endswith("INT4") else "int8"


def full_nodes(model: ir.Model, dtypes: _Dtypes) -> list[str]:
    """Return the layers that a file with FP16 keeps in FP32, as TensorRT's parser names them.

    The list is empty for a file that has no FP16. Constants, arithmetic on sizes and the nodes that
    TensorRT fuses into INT8 kernels are left out.
    """
    if editing.FLOAT16 not in dtypes.values():
        return []
    sizes = size_arithmetic(model)
    fused = set(int8_nodes(model.graph))
    names = []
    for node in model.graph.all_nodes():
        gives_fp32_data = all(
            dtypes.get(output.name) == editing.FLOAT32 and output not in sizes
            for output in node.outputs
        )
        if gives_fp32_data and editing.constant(node.outputs[0]) is None and node not in fused:
            names.append(node.name or f"node_of_{node.outputs[0].name}")
    return names


def _is_quantising(node: ir.Node) -> bool:
    """Return whether the node is a quantised operator, or widens a weight of 8 bits or fewer."""
    if _QUANTISING.search(node.op_type):
        return True
    stored = editing.constant(node.inputs[0]) if node.op_type == "Cast" else None
    if stored is None or stored.size < _LEAST_WEIGHT or stored.dtype == ir.DataType.BOOL:
        return False
    casts_to_float = ir.DataType(node.attributes.get_int("to", 0)).is_floating_point()
    return casts_to_float and stored.dtype.itemsize <= 1 and len(stored.shape) > 1


def _formats(node: ir.Node, dtypes: _Dtypes) -> set[str]:
    """Return the quantised formats that a quantising node uses."""
    # onnxruntime's own operators pack their weights into bytes, so the types do not tell.
    if "Bnb4" in node.op_type:
        return {"fp4"}
    packs = "NBits" in node.op_type or "BlockQuantized" in node.op_type
    if node.op_type.endswith("Q4") or (packs and node.attributes.get_int("bits", 4) <= 4):
        return {"int4"}
    return {format_of(dtypes.get(value.name)) for value in node.inputs if value}


def _roundings(value: ir.Value, dtypes: _Dtypes) -> int:
    """Return how many FP16 roundings this one tensor adds, by being computed or stored."""
    node = value.producer()
    stored = editing.constant(value)
    if stored is not None:
        is_original = node is None or node.op_type == "Constant"  # An Identity only repeats it.
        if is_original and stored.size >= _LEAST_WEIGHT:
            return _ROUNDINGS.get(stored.dtype, 0)
        return 0
    if node and node.op_type in EXACT_OPERATORS:
        return 0
    cast_from = node.inputs[0] if node and node.op_type == "Cast" else None
    if cast_from and dtypes.get(cast_from.name) in _HOLDS_EXACTLY:
        return 0
    return _ROUNDINGS.get(dtypes.get(value.name, editing.FLOAT32), 0)


def _is_dequantised(value: ir.Value | None) -> bool:
    """Return whether a tensor holds computed values that come unchanged from a DequantizeLinear."""
    node = value.producer() if value else None
    if node is None:
        return False
    source = node.inputs[0] if node.inputs else value
    if editing.constant(source) is not None:
        return False
    if node.op_type == "DequantizeLinear":
        return True
    keeps_values = node.op_type in EXACT_OPERATORS or node.op_type == "Cast"
    return keeps_values and _is_dequantised(node.inputs[0])
