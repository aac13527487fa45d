"""Every tensor's size at one input shape, worked out without running the model.

ONNX's own inference gives up at the first computed shape. So this steps through the nodes, and
evaluates just the small ones that do the shape arithmetic.
"""

import contextlib
import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from qualify.graph import editing
from qualify.graph.arithmetic import format_of
from qualify.graph.outline import Footprint, LargestTensor, Work
from qualify.portable.judge.policy import narrowest

_SMALL = 64
_PRODUCTS = (
    *("MatMul", "Gemm", "Conv", "ConvTranspose", "MatMulInteger", "ConvInteger"),
    *("Einsum", "LSTM", "GRU", "RNN"),
)


class _Walk:
    def __init__(self, model: ir.Model) -> None:
        self.opsets = dict(model.opset_imports)
        self.types: dict[str, onnx.TypeProto] = {}
        self.values: dict[str, np.ndarray] = {}
        self.nodes: list[onnx.NodeProto] = []

    def dims(self, name: str) -> list[int] | None:
        tensor = self.types[name].tensor_type if name in self.types else None
        if tensor is None or not tensor.HasField("shape"):
            return None
        known = all(dim.HasField("dim_value") for dim in tensor.shape.dim)
        return [dim.dim_value for dim in tensor.shape.dim] if known else None

    def element_type(self, name: str) -> ir.DataType | None:
        return ir.DataType(self.types[name].tensor_type.elem_type) if name in self.types else None

    def constant(self, value: ir.Value) -> None:
        if (tensor := editing.constant(value)) is not None:
            self.types[str(value.name)] = helper.make_tensor_type_proto(tensor.dtype, tensor.shape)
        if (small := editing.small_value(value)) is not None:
            self.values[str(value.name)] = small

    def graph(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            self.constant(value)
        for node in graph:
            step = ir.to_proto(node)
            if node.op_type == "Constant":
                self.constant(node.outputs[0])
            elif node.op_type == "If" and step.input[0] in self.values:
                taken = "then_branch" if self.values[step.input[0]].all() else "else_branch"
                self.graph(branch := node.attributes[taken].as_graph())
                for inner, outer in zip(branch.outputs, step.output):
                    self.step(helper.make_node("Identity", [inner.name], [outer]))
            else:
                for item in node.attributes.values():  # Either branch may run.
                    if item.type == ir.AttributeType.GRAPH:
                        self.graph(item.as_graph())
                self.step(step)

    def step(self, node: onnx.NodeProto) -> None:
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
                with np.errstate(all="ignore"):  # T5 takes log(0), and then masks it.
                    results = ReferenceEvaluator(graph, opsets=self.opsets).run(None, known)
                self.values |= dict(zip(node.output, map(np.asarray, results)))


def _walked(model: ir.Model, inputs: dict[str, list[int]]) -> _Walk:
    walk = _Walk(model)
    for value in model.graph.inputs:
        if value.name in inputs:
            walk.types[value.name] = helper.make_tensor_type_proto(value.dtype, inputs[value.name])
    walk.graph(model.graph)
    return walk


def output_dims(
    model: ir.Model, inputs: dict[str, list[int]]
) -> dict[str | None, list[int] | None]:
    """None where they cannot be worked out, as when they depend on values."""
    walk = _walked(model, inputs)
    return {value.name: walk.dims(str(value.name)) for value in model.graph.outputs}


def multiply_adds(model: ir.Model, inputs: dict[str, list[int]]) -> list[Work]:
    """Of each product and convolution. It is 0 where the sizes cannot be worked out."""
    walk, found = _walked(model, inputs), []
    dequantised = {
        node.output[0]: format_of(walk.element_type(node.input[0]))
        for node in walk.nodes
        if node.op_type == "DequantizeLinear"
    }
    for node in (node for node in walk.nodes if node.op_type in _PRODUCTS):
        operands = node.input[:2]
        if "Integer" in node.op_type or all(name in dequantised for name in operands):
            precision = narrowest(dequantised.get(name, "int8") for name in operands)
        else:
            precision = "fp16" if walk.element_type(operands[0]) == editing.HALF else "fp32"
        found.append(Work(node.name or node.output[0], _count(node, walk), precision))
    return found


def _count(node: onnx.NodeProto, walk: _Walk) -> int:
    shapes: list[list[int]] = [walk.dims(name) or [0] for name in node.input]
    data, weight, result = shapes[0], (*shapes, [1])[1], walk.dims(node.output[0]) or [0]
    if node.op_type == "Einsum":
        terms = node.attribute[0].s.decode().replace(" ", "").partition("->")[0].split(",")
        sizes: dict[str, int] = {}
        for term, dims in zip(terms, shapes):
            before, _, after = term.partition("...")
            middle = dims[len(before) : len(dims) - len(after)]
            sizes |= dict(zip([*before, *map(str, range(-len(middle), 0)), *after], dims))
        return math.prod(sizes.values())
    if node.op_type in ("LSTM", "GRU", "RNN"):
        return math.prod(data[:2]) * (math.prod(weight) + math.prod(shapes[2]))
    count = math.prod(data if node.op_type == "ConvTranspose" else result)
    return count * (math.prod(weight[1:]) if "Conv" in node.op_type else data[-1])


def footprint(model: ir.Model, inputs: dict[str, list[int]], at_shape: dict[str, int]) -> Footprint:
    walk = _walked(model, inputs)
    last_read = {name: at for at, node in enumerate(walk.nodes) for name in node.input}
    last_read |= {value.name: len(walk.nodes) for value in model.graph.outputs}
    live: dict[str, int] = {}
    largest: dict[str, LargestTensor] = {}
    top_k = {}
    peak = unknown = 0
    for at, node in enumerate(walk.nodes):
        label = f"{node.op_type} node '{node.name or node.output[0]}'"
        if node.op_type == "TopK" and len(node.input) > 1 and node.input[1] in walk.values:
            top_k[label] = int(walk.values[node.input[1]].max())
        for name in filter(None, node.output):
            shape = walk.dims(name)
            if shape is None:
                unknown += 1
                continue
            count, kind = math.prod(shape), walk.types[name].tensor_type.elem_type
            live[name] = count * helper.tensor_dtype_to_np_dtype(kind).itemsize
            group = "convolution" if node.op_type.startswith("Conv") else "other"
            if group not in largest or count > largest[group].elements:
                largest[group] = LargestTensor(label, shape, count)
        peak = max(peak, sum(live.values()))
        live = {name: size for name, size in live.items() if last_read.get(name, at) > at}
    stored = sum(tensor.nbytes for tensor in editing.tensors(model))
    return Footprint(stored, peak, largest, unknown, top_k, at_shape)
