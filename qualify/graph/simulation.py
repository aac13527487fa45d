"""FP16 without a GPU: compute in FP32, and round every FP16 tensor as it is made.

onnxruntime's CPU provider runs FP16 graphs in FP32 from end to end, which hides overflow.
"""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from qualify.graph import editing

_HALF, _FULL = TensorProto.FLOAT16, TensorProto.FLOAT
_EXACT = {
    *("Constant", "ConstantOfShape", "Identity", "Reshape", "Transpose", "Slice", "Split", "Neg"),
    *("Concat", "Squeeze", "Unsqueeze", "Gather", "Expand", "Flatten", "Where", "Relu", "Tile"),
}
_BEFORE_SOFTMAX = {"Add", "Sub", "Mul", "Div", "Cast", "Max", "Min", "Clip", *_EXACT}


@dataclass(frozen=True)
class Rounded:
    node: str
    unrounded: str  # The tensor that holds the value before rounding.
    is_mask: bool  # It feeds a softmax, where a hugely negative value only means "masked".


def simulate_half(model: onnx.ModelProto) -> list[Rounded]:
    """Rewrite in place. Returns the rounded tensors of the main graph, in order."""
    halves = {name for name, kind in editing.element_types(model).items() if kind == _HALF}
    for tensor in editing.all_tensors(model):
        if tensor.data_type == _HALF:
            wide = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    weights = {tensor.name for tensor in model.graph.initializer}
    entering = [item.name for item in model.graph.input if item.name in halves - weights]
    for node in editing.all_nodes(model):
        node.input[:] = [f"{name}/rounded" if name in entering else name for name in node.input]
        for item in node.attribute:
            if item.name in ("to", "dtype") and item.i == _HALF:
                item.i = _FULL
    rounded: list[Rounded] = []
    # Inner graphs first, since rewriting a graph copies its nodes.
    for graph in reversed(list(editing.all_graphs(model))):
        rounded = _round_graph(graph, halves, entering if graph is model.graph else [])
    return rounded


def _rounding(source: str, target: str) -> list[onnx.NodeProto]:
    return [
        helper.make_node("Cast", [source], [f"{target}/narrow"], to=_HALF),
        helper.make_node("Cast", [f"{target}/narrow"], [target], to=_FULL),
    ]


def _round_graph(graph: onnx.GraphProto, halves: set[str], entering: list[str]) -> list[Rounded]:
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == _HALF:
            value.type.tensor_type.elem_type = _FULL
    masks: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type == "Softmax" or (
            node.op_type in _BEFORE_SOFTMAX and masks & {*node.output}
        ):
            masks.update(node.input)
    nodes = [node for name in entering for node in _rounding(name, f"{name}/rounded")]
    rounded = []
    for node in graph.node:
        nodes.append(node)
        for at, name in enumerate(node.output):
            if name in halves and node.op_type not in _EXACT:
                # Raw scores, from a matrix product, hold no mask yet.
                is_mask = name in masks and node.op_type in _BEFORE_SOFTMAX
                rounded.append(Rounded(node.name or name, f"{name}/unrounded", is_mask))
                node.output[at] = f"{name}/unrounded"
                nodes += _rounding(node.output[at], name)
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del graph.node[:]
    graph.node.extend(copies)
    return rounded


def canary() -> onnx.ModelProto:
    """x * x / x in FP16. It is inf for x = 300, and finite if the rounding has been dropped."""
    nodes = [
        helper.make_node("Mul", ["x", "x"], ["square"]),
        helper.make_node("Div", ["square", "x"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, _HALF, [1]) for name in "xy")
    graph = helper.make_graph(nodes, "canary", [x], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 16)], ir_version=8)
