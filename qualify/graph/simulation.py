"""FP16 without a GPU: compute in FP32, and round every FP16 tensor as it is made.

onnxruntime's CPU provider runs FP16 graphs in FP32 from end to end, which hides overflow.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qualify.graph import editing
from qualify.graph.editing import FULL, HALF
from qualify.portable.arrays import HALF_MAX

EXACT = {
    *("Constant", "ConstantOfShape", "Identity", "Reshape", "Transpose", "Slice", "Split", "Neg"),
    *("Concat", "Squeeze", "Unsqueeze", "Gather", "Expand", "Flatten", "Where", "Relu", "Tile"),
}
_BEFORE_SOFTMAX = {"Add", "Sub", "Mul", "Div", "Cast", "Max", "Min", "Clip", *EXACT}

FIRST_SIZE_OPERAND = {
    **dict.fromkeys(("Range", "ConstantOfShape"), 0),
    **dict.fromkeys(
        ("Reshape", "Expand", "Resize", "Upsample", "Slice", "Tile", "TopK", "Split"), 1
    ),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), 1),
    "NonMaxSuppression": 2,
}

# x * x / x in FP16. It is inf for x = 300, and finite if the rounding has been dropped.
CANARY = """<ir_version: 8, opset_import: ["": 16]>
canary (float16[1] x) => (float16[1] y) { square = Mul(x, x) y = Div(square, x) }"""


@dataclass(frozen=True)
class Rounded:
    node: str
    unrounded: ir.Value
    is_mask: bool  # It feeds a softmax, where a hugely negative value only means "masked".


def size_arithmetic(model: ir.Model) -> set[ir.Value]:
    """What only works out sizes or quantisation steps. TensorRT does not narrow these."""
    operands = (
        value
        for node in model.graph.all_nodes()
        if node.op_type in FIRST_SIZE_OPERAND
        for value in node.inputs[FIRST_SIZE_OPERAND[node.op_type] :]
    )
    from_data = {value for value in model.graph.inputs if not value.is_initializer()}
    for node in model.graph.all_nodes():
        if node.op_type not in ("Shape", "Size") and from_data.intersection(node.inputs):
            from_data.update(node.outputs)
    return editing.feeding(value for value in operands if value and value not in from_data)


def simulate_half(model: ir.Model, any_layer: bool = False) -> list[Rounded]:
    """Rewrite in place. Returns the rounded tensors of the main graph, in order.

    `any_layer` is the worst that --fp16 may do: FP32 tensors and weights are rounded too.
    """
    _spell_out_sums_of_squares(model)
    kinds, masks = editing.element_types(model), mask_tensors(model.graph)
    nodes, rounded = list(model.graph.all_nodes()), []
    if any_layer:
        exact = {value.name for value in size_arithmetic(model)}
        kinds |= {name: HALF for name, kind in kinds.items() if kind == FULL and name not in exact}
    entering = [
        v for v in model.graph.inputs if kinds.get(v.name) == HALF and not v.is_initializer()
    ]
    _widen(model, kinds)
    for value in entering:
        editing.cast_for_readers(value, "rounded", HALF, FULL)
    for node in nodes:
        name = editing.place_of(node)
        for value in node.outputs:
            if kinds.get(value.name) == HALF and node.op_type not in EXACT:
                editing.cast_for_readers(value, "unrounded", HALF, FULL)
                rounded += [Rounded(name, value, value in masks)] * (node.graph is model.graph)
    return rounded


def _spell_out_sums_of_squares(model: ir.Model) -> None:
    """TensorRT's parser makes a layer of each step, and the square can overflow."""
    for node in list(model.graph.all_nodes()):
        source, name = node.inputs[0] if node.inputs else None, editing.name_of(node)
        if (
            source is None
            or node.op_type not in ("ReduceL2", "ReduceSumSquare")
            or source.graph is not node.graph
        ):
            continue
        node.replace_input_with(0, editing.derive(source, f"{name}/square", "Mul", source))
        if node.op_type == "ReduceL2":
            editing.append_step(node.outputs[0], f"{name}/sum", "Sqrt")
        node.op_type = "ReduceL1"  # A plain sum, with the same operands at every opset.


def _widen(model: ir.Model, kinds: dict[str | None, ir.DataType]) -> None:
    def wide(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        def values() -> ir.TensorProtocol:
            stored = tensor.numpy()
            if tensor.dtype == FULL:  # TensorRT clamps a finite weight that FP16 cannot hold.
                stored = np.where(np.isinf(stored), stored, stored.clip(-HALF_MAX, HALF_MAX))
            return ir.tensor(stored.astype(np.float16).astype(np.float32))

        # Lazy, so that the wide weights are never all in memory.
        return ir.LazyTensor(values, FULL, ir.Shape(tensor.shape.numpy()), name=tensor.name)

    for graph in model.graphs():
        for value in ir.convenience.create_value_mapping(graph).values():
            if value.const_value is not None and kinds.get(value.name) == HALF:
                value.const_value = wide(value.const_value)
            if value.dtype == HALF:
                value.dtype = FULL
        for node in graph:
            narrow = bool(node.outputs) and kinds.get(node.outputs[0].name) == HALF
            held = editing.constant(node.outputs[0]) if node.op_type == "Constant" else None
            if narrow and held is not None:
                node.attributes.clear()
                node.attributes["value"] = ir.AttrTensor("value", held)
            for name, item in list(node.attributes.items()):
                if item.type == ir.AttributeType.TENSOR and (narrow or item.value.dtype == HALF):
                    node.attributes[name] = ir.AttrTensor(name, wide(item.value))
                elif name in ("to", "dtype", "output_dtype") and item.value == HALF:
                    node.attributes[name] = ir.AttrInt64(name, FULL)


def mask_tensors(graph: ir.Graph) -> set[ir.Value]:
    """Those that feed a softmax. Raw scores, from a matrix product, hold no mask yet."""
    found: set[ir.Value | None] = set()
    for node in reversed(graph):
        leads_there = node.op_type in _BEFORE_SOFTMAX and found.intersection(node.outputs)
        if node.op_type == "Softmax" or leads_there:
            found.update(node.inputs)
    return {v for v in found if v and (maker := v.producer()) and maker.op_type in _BEFORE_SOFTMAX}
