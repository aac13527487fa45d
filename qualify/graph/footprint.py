"""Works out every tensor's size at one input shape, without running the model.

ONNX's own inference gives up at the first computed shape. So this walks through the nodes in order,
infers each one's outputs by itself, and evaluates just the small ones that do the shape arithmetic.
From the sizes follow the outputs' shapes, the multiply-adds and the memory.

Each public function takes `inputs`, which gives the dimensions of each input of the graph by name.
"""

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
from qualify.portable.logs import giving_up

_MOST_EVALUATED = 64  # Elements of a result. Anything larger is data, and not shape arithmetic.
_RECURRENT = ("LSTM", "GRU", "RNN")
_WITH_MULTIPLY_ADDS = (
    *("MatMul", "Gemm", "Conv", "ConvTranspose", "MatMulInteger", "ConvInteger", "Einsum"),
    *_RECURRENT,
)


class _Walk:
    """What is learnt by walking through a graph at one input shape. Tensors go by name."""

    def __init__(self, model: ir.Model) -> None:
        self.opsets = dict(model.opset_imports)
        self.types: dict[str, onnx.TypeProto] = {}  # Element types, with shapes.
        self.values: dict[str, np.ndarray] = {}  # Of the small tensors that could be evaluated.
        self.nodes: list[onnx.NodeProto] = []  # Those that may run, in order, subgraphs' included.

    def dims(self, name: str) -> list[int] | None:
        """Return a tensor's dimensions, or None unless all of them are known."""
        if name not in self.types:
            return None
        tensor = self.types[name].tensor_type
        if not tensor.HasField("shape"):
            return None
        all_known = all(dim.HasField("dim_value") for dim in tensor.shape.dim)
        return [dim.dim_value for dim in tensor.shape.dim] if all_known else None

    def element_type(self, name: str) -> ir.DataType | None:
        return ir.DataType(self.types[name].tensor_type.elem_type) if name in self.types else None

    def visit_graph(self, graph: ir.Graph) -> None:
        """Learn what can be learnt of all the tensors of a graph or subgraph."""
        for value in graph.initializers.values():
            self._visit_constant(value)
        for node in graph:
            proto = ir.to_proto(node)
            if node.op_type == "Constant":
                self._visit_constant(node.outputs[0])
            elif node.op_type == "If" and proto.input[0] in self.values:
                condition = self.values[proto.input[0]].all()
                branch = node.attributes["then_branch" if condition else "else_branch"].as_graph()
                self.visit_graph(branch)
                for inner, outer in zip(branch.outputs, proto.output):
                    self._visit_node(helper.make_node("Identity", [inner.name], [outer]))
            else:
                for subgraph in editing.subgraphs(node):  # Either branch may run.
                    self.visit_graph(subgraph)
                self._visit_node(proto)

    def _visit_constant(self, value: ir.Value) -> None:
        tensor = editing.constant(value)
        if tensor is not None:
            self.types[str(value.name)] = helper.make_tensor_type_proto(tensor.dtype, tensor.shape)
        small = editing.small_value(value)
        if small is not None:
            self.values[str(value.name)] = small

    def _visit_node(self, node: onnx.NodeProto) -> None:
        """Infer the types and shapes of a node's outputs, and their values if they are small."""
        self.nodes.append(node)
        inputs = [name for name in node.input if name]
        # A node that cannot be inferred leaves its outputs unknown, and the result counts those.
        with giving_up(f"working out the outputs of a {node.op_type} node", Exception):
            schema = onnx.defs.get_schema(node.op_type, self.opsets[node.domain], node.domain)
            known = {name: self.values[name] for name in inputs if name in self.values}
            data = {name: numpy_helper.from_array(value) for name, value in known.items()}
            types = {name: self.types[name] for name in inputs}
            self.types |= onnx.shape_inference.infer_node_outputs(schema, node, types, data)

            input_dims = self.dims(inputs[0]) if node.op_type in ("Shape", "Size") else None
            if input_dims is not None:
                # These read only the shape, so a stand-in that takes no memory will do.
                known = {inputs[0]: np.broadcast_to(np.int8(0), input_dims)}
            if all(map(self._is_small, node.output)) and set(inputs) == set(known):
                self._evaluate(node, known)

    def _is_small(self, name: str) -> bool:
        dims = self.dims(name)
        return dims is not None and math.prod(dims) <= _MOST_EVALUATED

    def _evaluate(self, node: onnx.NodeProto, feed: dict[str, np.ndarray]) -> None:
        """Run one node with ONNX's reference evaluator, and record its outputs' values."""
        # It is wrapped in a graph, because a lone node is evaluated at the newest opset.
        inputs = [helper.make_empty_tensor_value_info(name) for name in feed]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
        graph = helper.make_graph([node], "one_node", inputs, outputs)
        with np.errstate(all="ignore"):  # T5 takes log(0), and then masks it.
            results = ReferenceEvaluator(graph, opsets=self.opsets).run(None, feed)
        self.values |= {name: np.asarray(result) for name, result in zip(node.output, results)}


def _walked(model: ir.Model, inputs: dict[str, list[int]]) -> _Walk:
    """Return a finished walk through the model."""
    walk = _Walk(model)
    for value in model.graph.inputs:
        if value.name in inputs:
            walk.types[value.name] = helper.make_tensor_type_proto(value.dtype, inputs[value.name])
    walk.visit_graph(model.graph)
    return walk


def output_dims(
    model: ir.Model, inputs: dict[str, list[int]]
) -> dict[str | None, list[int] | None]:
    """Return each output's dimensions, or None if they are unknown, as when data decides them."""
    walk = _walked(model, inputs)
    return {value.name: walk.dims(str(value.name)) for value in model.graph.outputs}


def multiply_adds(model: ir.Model, inputs: dict[str, list[int]]) -> list[Work]:
    """Return the work of each matrix multiplication, convolution and recurrent layer.

    A count is 0 where the sizes cannot be worked out.
    """
    walk = _walked(model, inputs)
    formats = {  # Of each dequantised tensor.
        node.output[0]: format_of(walk.element_type(node.input[0]))
        for node in walk.nodes
        if node.op_type == "DequantizeLinear"
    }
    work = []
    for node in walk.nodes:
        if node.op_type not in _WITH_MULTIPLY_ADDS:
            continue
        operands = node.input[:2]
        if "Integer" in node.op_type or all(name in formats for name in operands):
            precision = narrowest(formats.get(name, "int8") for name in operands)
        elif walk.element_type(operands[0]) == editing.FLOAT16:
            precision = "fp16"
        else:
            precision = "fp32"
        work.append(Work(node.name or node.output[0], _count_multiply_adds(node, walk), precision))
    return work


def _count_multiply_adds(node: onnx.NodeProto, walk: _Walk) -> int:
    # An unknown shape stands as [0], which makes the count 0.
    shapes: list[list[int]] = [walk.dims(name) or [0] for name in node.input]
    data = shapes[0]
    weight = shapes[1] if len(shapes) > 1 else [1]
    result = walk.dims(node.output[0]) or [0]
    if node.op_type == "Einsum":
        return _count_einsum(node.attribute[0].s.decode(), shapes)
    if node.op_type in _RECURRENT:
        # Each step of each row uses the input weights and the recurrent weights once.
        return math.prod(data[:2]) * (math.prod(weight) + math.prod(shapes[2]))
    if node.op_type == "ConvTranspose":
        return math.prod(data) * math.prod(weight[1:])
    if "Conv" in node.op_type:
        return math.prod(result) * math.prod(weight[1:])
    return math.prod(result) * data[-1]


def _count_einsum(equation: str, shapes: list[list[int]]) -> int:
    """Return the product of the sizes of all the different axes of an Einsum's operands."""
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    sizes: dict[str, int] = {}
    for term, dims in zip(terms, shapes):
        before, _, after = term.partition("...")
        # The axes under an ellipsis are numbered from its end, as broadcasting aligns them.
        ellipsis_rank = len(dims[len(before) : len(dims) - len(after)])
        ellipsis_axes = [str(number) for number in range(-ellipsis_rank, 0)]
        sizes.update(zip([*before, *ellipsis_axes, *after], dims))
    return math.prod(sizes.values())


def footprint(model: ir.Model, inputs: dict[str, list[int]], at_shape: dict[str, int]) -> Footprint:
    """Return the model's memory, largest tensors and TopK sizes for these inputs.

    `at_shape` gives the same sizes by the task's axes, and is only recorded. Each computed tensor
    is taken to be in memory from the node that makes it to the last one that reads it.
    """
    walk = _walked(model, inputs)
    last_read = {name: index for index, node in enumerate(walk.nodes) for name in node.input}
    last_read |= {value.name: len(walk.nodes) for value in model.graph.outputs}
    live_bytes: dict[str, int] = {}
    peak_bytes = 0
    largest: dict[str, LargestTensor] = {}
    top_k = {}
    unknown_tensors = 0
    for index, node in enumerate(walk.nodes):
        label = f"{node.op_type} node '{node.name or node.output[0]}'"
        if node.op_type == "TopK" and len(node.input) > 1 and node.input[1] in walk.values:
            top_k[label] = int(walk.values[node.input[1]].max())
        for name in filter(None, node.output):
            dims = walk.dims(name)
            if dims is None:
                unknown_tensors += 1
                continue
            elements = math.prod(dims)
            dtype = helper.tensor_dtype_to_np_dtype(walk.types[name].tensor_type.elem_type)
            live_bytes[name] = elements * dtype.itemsize
            group = "convolution" if node.op_type.startswith("Conv") else "other"
            if group not in largest or elements > largest[group].elements:
                largest[group] = LargestTensor(label, dims, elements)
        peak_bytes = max(peak_bytes, sum(live_bytes.values()))
        live_bytes = {
            name: size for name, size in live_bytes.items() if last_read.get(name, index) > index
        }
    weight_bytes = sum(tensor.nbytes for tensor in editing.tensors(model))
    return Footprint(weight_bytes, peak_bytes, largest, unknown_tensors, top_k, at_shape)
