"""Converts an FP32 graph to FP16, leaving in FP32 the parts that FP16 breaks."""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from qualify.graph.editing import HALF_MAX, constant_of, element_types, reads, replace_nodes

MASK_VALUE = -1e4  # Zero after softmax, with room to add scores and a second mask.
_SMALLEST_HALF = 6e-8
_LEAST_WEIGHT = 129  # Smaller constants, such as rotary frequencies, are not weights.
_FULL_PRECISION = {
    *("LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization"),
    *("BatchNormalization", "LpNormalization", "ReduceL2", "ReduceSum", "ReduceMean", "CumSum"),
    *("Range", "Resize", "NonZero", "TopK", "Log", "If", "Loop", "Scan"),
}
_INSIDE_A_NORM = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Clip", "Max", "Expand", "Cast"),
    *("ReduceMean", "ReduceSum", "ReduceL2", "Unsqueeze", "Reshape"),
}


def to_half(model: onnx.ModelProto) -> None:
    """Convert in place. The graph's inputs and outputs stay FP32."""
    graph = model.graph
    floats = {name for name, kind in element_types(model).items() if kind == TensorProto.FLOAT}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: t for n in graph.node if (t := constant_of(n)) is not None}
    halved = _nodes_to_halve(graph, floats, constants)
    in_half: set[str] = set()  # Tensors whose producer now writes `name/half` and not `name`.
    made: set[str] = set()
    nodes: list[onnx.NodeProto] = []

    def cast(source: str, target: str, kind: int) -> None:
        if target not in made:
            made.add(target)
            nodes.append(helper.make_node("Cast", [source], [target], f"{target}/Cast", to=kind))

    def widen(names: Iterable[str]) -> None:
        for name in names:
            if name in in_half:
                cast(f"{name}/half", name, TensorProto.FLOAT)

    for name in floats & constants.keys():
        _make_mask_safe(constants[name])
    for node in graph.node:
        if node.op_type == "ConstantOfShape" and node.attribute and node.output[0] in floats:
            _make_mask_safe(node.attribute[0].t)
    for at, node in enumerate(graph.node):
        if at not in halved:
            widen(reads(node))
        else:
            for place, name in enumerate(node.input):
                if name not in floats:
                    continue
                node.input[place] = half = f"{name}/half"
                if name in constants and half not in made:
                    made.add(half)
                    graph.initializer.append(_as_half(constants[name], half))
                elif name not in in_half:
                    cast(name, half, TensorProto.FLOAT16)
            for place, name in enumerate(node.output):
                if name in floats:
                    in_half.add(name)
                    node.output[place] = f"{name}/half"
            if node.op_type == "Cast" and node.output[0].removesuffix("/half") in floats:
                next(a for a in node.attribute if a.name == "to").i = TensorProto.FLOAT16
        nodes.append(node)
    widen(output.name for output in graph.output)
    replace_nodes(graph, nodes)
    del graph.value_info[:]


def _nodes_to_halve(
    graph: onnx.GraphProto, floats: set[str], constants: dict[str, TensorProto]
) -> set[int]:
    """Those that compute on activations. Positions and masks stay exact until they meet one."""
    carried = {name for name, tensor in constants.items() if np.prod(tensor.dims) >= _LEAST_WEIGHT}
    carried = (carried | {item.name for item in graph.input}) & floats
    norms = _norm_nodes(graph)
    halved = set()
    for at, node in enumerate(graph.node):
        if carried.intersection(node.input):
            carried |= floats.intersection(node.output)
            if at not in norms and node.op_type not in _FULL_PRECISION:
                halved.add(at)
    return halved


def _norm_nodes(graph: onnx.GraphProto) -> set[int]:
    """Decomposed norms and means, whole: one FP16 step among them undoes the rest."""
    nodes = list(graph.node)
    producer = {name: at for at, node in enumerate(nodes) for name in node.output}
    consumers: dict[str, list[int]] = {}
    for at, node in enumerate(nodes):
        for name in node.input:
            consumers.setdefault(name, []).append(at)
    kept: set[int] = set()
    for start, node in enumerate(nodes):
        if node.op_type not in ("ReduceMean", "ReduceSum", "ReduceL2"):
            continue
        before = producer.get(node.input[0])
        if before is not None and nodes[before].op_type in ("Pow", "Mul"):  # The square.
            kept.add(before)
        reached = [start]
        for _step in range(6):
            kept.update(reached)
            onward = [at for at in reached if nodes[at].op_type != "Div"]
            after = (at for step in onward for at in consumers.get(nodes[step].output[0], ()))
            reached = [at for at in after if nodes[at].op_type in _INSIDE_A_NORM]
    return kept


def _make_mask_safe(tensor: TensorProto) -> None:
    if np.prod(tensor.dims) < _LEAST_WEIGHT:
        values = numpy_helper.to_array(tensor)
        if (values < -HALF_MAX).any():
            safe = np.where(values < -HALF_MAX, MASK_VALUE, values).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(safe, tensor.name))


def _as_half(tensor: TensorProto, name: str) -> TensorProto:
    values = numpy_helper.to_array(tensor)
    values = np.where(values < -HALF_MAX, MASK_VALUE, np.minimum(values, HALF_MAX))
    if values.size == 1 and 0 < values.item() < _SMALLEST_HALF:  # An epsilon must not become 0.
        values = np.full_like(values, _SMALLEST_HALF)
    return numpy_helper.from_array(values.astype(np.float16), name)
