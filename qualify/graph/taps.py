"""Adds outputs that summarise a graph's inner tensors, small enough to fetch all at once."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from qualify.graph import editing

SAMPLED_VALUES = 8192


def _constant(graph: onnx.GraphProto, name: str, values: object, kind: type = np.int64) -> str:
    graph.initializer.append(numpy_helper.from_array(np.array(values, kind), f"tap/{name}"))
    return f"tap/{name}"


def _expose(graph: onnx.GraphProto, name: str, kind: int) -> str:
    graph.output.append(helper.make_tensor_value_info(name, kind, None))
    return name


def _insert(graph: onnx.GraphProto, taps: dict[str, list[onnx.NodeProto]]) -> None:
    """Each tap goes straight after its tensor, which can then be freed as usual."""
    nodes = []
    for node in graph.node:
        nodes += [node, *(tap for name in node.output for tap in taps.get(name, ()))]
    editing.replace_nodes(graph, nodes)


def tap_extremes(model: onnx.ModelProto, tensors: list[str]) -> list[str]:
    """Outputs for each tensor's maximum, minimum and sum. The sum shows a NaN."""
    taps, names = {}, []
    for tensor in tensors:
        taps[tensor] = [
            helper.make_node(op, [tensor], [f"{tensor}/{op}"], keepdims=0)
            for op in ("ReduceMax", "ReduceMin", "ReduceSum")
        ]
        names += [_expose(model.graph, tap.output[0], TensorProto.FLOAT) for tap in taps[tensor]]
    _insert(model.graph, taps)
    return names


def sampled(values: np.ndarray) -> np.ndarray:
    """The elements that `tap_samples` would keep."""
    return values.reshape(-1)[:: values.size // SAMPLED_VALUES * 2 + 1]


def tap_samples(model: onnx.ModelProto) -> list[str]:
    """Outputs for each float tensor's size and an even sample of its values."""
    graph, kinds = model.graph, editing.element_types(model)
    flat, zero, one, two, end, quota = (
        _constant(graph, name, [value])
        for name, value in zip("abcdef", (-1, 0, 1, 2, 2**62, SAMPLED_VALUES))
    )
    taps, names = {}, []
    for node in graph.node:
        for name in node.output:
            if kinds.get(name) != TensorProto.FLOAT or node.op_type == "Constant":
                continue
            steps = (
                ("Reshape", [name, flat], "flat"),
                ("Shape", [f"{name}/flat"], "size"),
                ("Div", [f"{name}/size", quota], "share"),
                ("Mul", [f"{name}/share", two], "even"),
                ("Add", [f"{name}/even", one], "step"),
                ("Slice", [f"{name}/flat", zero, end, zero, f"{name}/step"], "sample"),
            )
            taps[name] = [helper.make_node(op, ins, [f"{name}/{out}"]) for op, ins, out in steps]
            names.append(_expose(graph, f"{name}/size", TensorProto.INT64))
            names.append(_expose(graph, f"{name}/sample", TensorProto.FLOAT))
    _insert(graph, taps)
    return names
