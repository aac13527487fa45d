"""Simulates FP16 without a GPU: it computes in FP32, and rounds every FP16 tensor as it is made.

onnxruntime's CPU provider runs FP16 graphs in FP32 from end to end, which hides overflow. So the
graph is rewritten to be FP32 throughout, with a Cast to FP16 and back after each node whose result
was FP16.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qualify.graph import editing
from qualify.graph.editing import FLOAT16, FLOAT32
from qualify.portable.arrays import HALF_MAX

# Operators that only move, pick or negate values, so that their results need no rounding.
EXACT_OPERATORS = {
    *("Constant", "ConstantOfShape", "Identity", "Reshape", "Transpose", "Slice", "Split", "Neg"),
    *("Concat", "Squeeze", "Unsqueeze", "Gather", "Expand", "Flatten", "Where", "Relu", "Tile"),
}
# Operators that may lie between an attention mask and its softmax.
_BEFORE_SOFTMAX = {"Add", "Sub", "Mul", "Div", "Cast", "Max", "Min", "Clip", *EXACT_OPERATORS}

# From this index on, an operator's inputs are sizes, scales or other settings, and not data.
FIRST_SIZE_OPERAND = {
    **dict.fromkeys(("Range", "ConstantOfShape"), 0),
    **dict.fromkeys(
        ("Reshape", "Expand", "Resize", "Upsample", "Slice", "Tile", "TopK", "Split"), 1
    ),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), 1),
    "NonMaxSuppression": 2,
}

# A graph that shows whether the simulation works. It computes x * x / x in FP16, which is inf for
# x = 300, and finite if the runtime has dropped the rounding.
CANARY = """<ir_version: 8, opset_import: ["": 16]>
canary (float16[1] x) => (float16[1] y) { square = Mul(x, x) y = Div(square, x) }"""


@dataclass(frozen=True)
class Rounded:
    """A tensor that the simulation rounds to FP16."""

    node: str  # Where it is made.
    without_qdq: ir.Value  # Its FP32 value, just before the rounding.
    is_mask: bool  # It feeds a softmax, where a hugely negative value only means "masked".


def size_arithmetic(model: ir.Model) -> set[ir.Value]:
    """Return the tensors that work out sizes or quantisation scales without reading any data.

    TensorRT does not narrow these to FP16.
    """
    from_data = {value for value in model.graph.inputs if not value.is_initializer()}
    for node in model.graph.all_nodes():
        if node.op_type not in ("Shape", "Size") and from_data.intersection(node.inputs):
            from_data.update(node.outputs)
    operands: list[ir.Value | None] = []
    for node in model.graph.all_nodes():
        if node.op_type in FIRST_SIZE_OPERAND:
            operands.extend(node.inputs[FIRST_SIZE_OPERAND[node.op_type] :])
    return editing.feeding(value for value in operands if value and value not in from_data)


def simulate_half(model: ir.Model, any_layer: bool = False) -> list[Rounded]:
    """Rewrite the model in place, and return the rounded tensors of its main graph, in order.

    With `any_layer`, FP32 tensors and weights are rounded too. That is the worst that TensorRT may
    do when it builds with --fp16.
    """
    _spell_out_sums_of_squares(model)
    dtypes = editing.element_types(model)
    masks = mask_tensors(model.graph)
    original_nodes = list(model.graph.all_nodes())
    if any_layer:
        never_narrowed = {value.name for value in size_arithmetic(model)}
        for name, dtype in list(dtypes.items()):
            if dtype == FLOAT32 and name not in never_narrowed:
                dtypes[name] = FLOAT16
    half_inputs = [
        value
        for value in model.graph.inputs
        if dtypes.get(value.name) == FLOAT16 and not value.is_initializer()
    ]

    _widen(model, dtypes)
    for value in half_inputs:
        editing.cast_for_readers(value, "rounded", FLOAT16, FLOAT32)
    rounded = []
    for node in original_nodes:
        place = editing.place_of(node)
        for value in node.outputs:
            if dtypes.get(value.name) == FLOAT16 and node.op_type not in EXACT_OPERATORS:
                editing.cast_for_readers(value, "unrounded", FLOAT16, FLOAT32)
                if node.graph is model.graph:
                    rounded.append(Rounded(place, value, value in masks))
    return rounded


def _spell_out_sums_of_squares(model: ir.Model) -> None:
    """Split each ReduceL2 and ReduceSumSquare into a square, a sum and, if need be, a root.

    TensorRT's parser makes a layer of each, and the square can overflow.
    """
    for node in list(model.graph.all_nodes()):
        name = editing.name_of(node)
        if node.op_type not in ("ReduceL2", "ReduceSumSquare"):
            continue
        source = node.inputs[0] if node.inputs else None
        if source is None or source.graph is not node.graph:
            continue
        node.replace_input_with(0, editing.derive(source, f"{name}/square", "Mul", source))
        if node.op_type == "ReduceL2":
            editing.append_node(node.outputs[0], f"{name}/sum", "Sqrt")
        node.op_type = "ReduceL1"  # A plain sum, with the same operands at every opset.


def _widen(model: ir.Model, dtypes: dict[str | None, ir.DataType]) -> None:
    """Make all of the model's FP16 into FP32. Constants that `dtypes` calls FP16 are rounded."""
    for graph in model.graphs():
        for value in ir.convenience.create_value_mapping(graph).values():
            if value.const_value is not None and dtypes.get(value.name) == FLOAT16:
                value.const_value = _rounded_in_fp32(value.const_value)
            if value.dtype == FLOAT16:
                value.dtype = FLOAT32
        for node in graph:
            gives_half = bool(node.outputs) and dtypes.get(node.outputs[0].name) == FLOAT16
            _widen_attributes(node, gives_half)


def _widen_attributes(node: ir.Node, gives_half: bool) -> None:
    """Make FP32 the FP16 tensors that a node holds, and the FP16 type that it asks for."""
    constant = editing.constant(node.outputs[0]) if node.op_type == "Constant" else None
    if gives_half and constant is not None:
        # It may be written as `value_float`, which the loop below would miss.
        node.attributes.clear()
        node.attributes["value"] = ir.AttrTensor("value", constant)
    for name, attribute in list(node.attributes.items()):
        is_tensor = attribute.type == ir.AttributeType.TENSOR
        if is_tensor and (gives_half or attribute.value.dtype == FLOAT16):
            node.attributes[name] = ir.AttrTensor(name, _rounded_in_fp32(attribute.value))
        elif name in ("to", "dtype", "output_dtype") and attribute.value == FLOAT16:
            node.attributes[name] = ir.AttrInt64(name, FLOAT32)


def _rounded_in_fp32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Return an FP32 tensor that holds this one's values as FP16 would."""

    def compute() -> ir.TensorProtocol:
        stored = tensor.numpy()
        if tensor.dtype == FLOAT32:  # TensorRT clamps a finite weight that FP16 cannot hold.
            stored = np.where(np.isinf(stored), stored, stored.clip(-HALF_MAX, HALF_MAX))
        return ir.tensor(stored.astype(np.float16).astype(np.float32))

    # It is lazy, so that the widened weights are never all in memory.
    return ir.LazyTensor(compute, FLOAT32, ir.Shape(tensor.shape.numpy()), name=tensor.name)


def mask_tensors(graph: ir.Graph) -> set[ir.Value]:
    """Return the tensors on the way to a softmax that may hold an attention mask.

    Raw scores, straight from a matrix multiplication, hold no mask yet and are left out.
    """
    feeds_softmax: set[ir.Value | None] = set()
    for node in reversed(graph):
        leads_there = node.op_type in _BEFORE_SOFTMAX and feeds_softmax.intersection(node.outputs)
        if node.op_type == "Softmax" or leads_there:
            feeds_softmax.update(node.inputs)
    masks = set()
    for value in feeds_softmax:
        producer = value.producer() if value else None
        if value and producer and producer.op_type in _BEFORE_SOFTMAX:
            masks.add(value)
    return masks
