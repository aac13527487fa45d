"""Every tensor's size at one input shape, worked out without running the model.

ONNX's own inference gives up at the first computed shape. So this steps through the nodes, and
evaluates just the small ones that do the shape arithmetic.
"""

import contextlib
import math
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper

from qualify.graph import editing
from qualify.graph.model_file import ModelFile

_SMALL = 64


class _Walk:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.opsets = {item.domain: item.version for item in model.opset_import}
        self.types: dict[str, onnx.TypeProto] = {}
        self.values: dict[str, np.ndarray] = {}
        self.nodes: list[onnx.NodeProto] = []

    def dims(self, name: str) -> list[int] | None:
        tensor = self.types[name].tensor_type if name in self.types else None
        if tensor is None or not tensor.HasField("shape"):
            return None
        known = all(dim.HasField("dim_value") for dim in tensor.shape.dim)
        return [dim.dim_value for dim in tensor.shape.dim] if known else None

    def constant(self, name: str, tensor: onnx.TensorProto) -> None:
        self.types[name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        if (value := editing.small_value(tensor)) is not None:
            self.values[name] = value

    def graph(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            self.constant(tensor.name, tensor)
        for node in graph.node:
            if (tensor := editing.constant_of(node)) is not None:
                self.constant(node.output[0], tensor)
            elif node.op_type == "If" and node.input[0] in self.values:
                taken = "then_branch" if self.values[node.input[0]].all() else "else_branch"
                branch = next(item.g for item in node.attribute if item.name == taken)
                self.graph(branch)
                for inner, outer in zip(branch.output, node.output):
                    self.step(helper.make_node("Identity", [inner.name], [outer]))
            else:
                self.step(node)

    def step(self, node: onnx.NodeProto) -> None:
        from onnx.reference import ReferenceEvaluator

        self.nodes.append(node)
        inputs = [name for name in node.input if name]
        # A node that cannot be inferred leaves its outputs unknown, and the result counts those.
        with contextlib.suppress(Exception):
            schema = onnx.defs.get_schema(node.op_type, self.opsets[node.domain], node.domain)
            known = {name: self.values[name] for name in inputs if name in self.values}
            data = {name: numpy_helper.from_array(value) for name, value in known.items()}
            types = {name: self.types[name] for name in inputs}
            self.types |= onnx.shape_inference.infer_node_outputs(schema, node, types, data)
            if node.op_type in ("Shape", "Size") and (dims := self.dims(inputs[0])) is not None:
                known = {inputs[0]: np.broadcast_to(np.int8(0), dims)}
            sizes = [self.dims(name) for name in node.output]
            small = all(dims is not None and math.prod(dims) <= _SMALL for dims in sizes)
            if small and set(inputs) == set(known):
                # As a graph, because a lone node is evaluated at the newest opset.
                ends = [
                    list(map(helper.make_empty_tensor_value_info, n)) for n in (known, node.output)
                ]
                graph = helper.make_graph([node], "step", *ends)
                results = ReferenceEvaluator(graph, opsets=self.opsets).run(None, known)
                self.values |= dict(zip(node.output, map(np.asarray, results)))


def footprint(file: ModelFile, inputs: dict[str, list[int]]) -> dict[str, Any]:
    model = inliner.inline_local_functions(file.model) if file.model.functions else file.model
    walk = _Walk(model)
    for name, dims in inputs.items():
        kind = file.inputs[name].type.tensor_type.elem_type
        walk.types[name] = helper.make_tensor_type_proto(kind, dims)
    walk.graph(model.graph)

    last_read = {name: at for at, node in enumerate(walk.nodes) for name in editing.reads(node)}
    last_read |= dict.fromkeys(file.outputs, len(walk.nodes))
    live: dict[str, int] = {}
    largest: dict[str, dict[str, Any]] = {}
    peak = unknown = 0
    for at, node in enumerate(walk.nodes):
        for name in filter(None, node.output):
            shape = walk.dims(name)
            if shape is None:
                unknown += 1
                continue
            count = math.prod(shape)
            live[name] = count * editing.element_bytes(walk.types[name].tensor_type.elem_type)
            group = "convolution" if node.op_type.startswith("Conv") else "other"
            if count > largest.get(group, {}).get("elements", -1):
                largest[group] = {"node": editing.label(node), "dims": shape, "elements": count}
        peak = max(peak, sum(live.values()))
        live = {name: size for name, size in live.items() if last_read.get(name, at) > at}
    return {
        "weight_bytes": sum(map(editing.tensor_bytes, editing.all_tensors(model))),
        "activation_bytes": peak,
        "largest": largest,
        "unknown_tensors": unknown,
        "top_k": {
            editing.label(node): int(walk.values[node.input[1]].max())
            for node in walk.nodes
            if node.op_type == "TopK" and len(node.input) > 1 and node.input[1] in walk.values
        },
    }
