"""Small tools for walking and changing ONNX graphs."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

HALF_MAX = 65504.0
FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16)
_SMALL_TENSOR = 1024
_PROTOBUF_BYTES = 1_900_000_000


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """The node's branches and bodies, at every depth."""
    for attribute in node.attribute:
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield graph
            for inner in graph.node:
                yield from subgraphs(inner)


def all_graphs(model: ModelProto) -> Iterator[GraphProto]:
    yield model.graph
    for holder in (model.graph, *model.functions):
        for node in holder.node:
            yield from subgraphs(node)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    for holder in (*all_graphs(model), *model.functions):
        yield from holder.node


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    for graph in all_graphs(model):
        yield from graph.initializer
    for node in all_nodes(model):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def external_tensors(model: ModelProto) -> list[TensorProto]:
    return [tensor for tensor in all_tensors(model) if tensor.data_location == TensorProto.EXTERNAL]


def constant_of(node: NodeProto) -> TensorProto | None:
    if node.op_type != "Constant" or not node.attribute:
        return None
    value = onnx.helper.get_attribute_value(node.attribute[0])
    if isinstance(value, TensorProto):
        return value
    kind = {"value_float": np.float32, "value_int": np.int64}.get(
        node.attribute[0].name.rstrip("s")
    )
    return onnx.numpy_helper.from_array(np.array(value, kind)) if kind else None


def constants(model: ModelProto) -> dict[str, TensorProto]:
    found = {tensor.name: tensor for graph in all_graphs(model) for tensor in graph.initializer}
    for node in all_nodes(model):
        if (tensor := constant_of(node)) is not None:
            found[node.output[0]] = tensor
        elif node.op_type == "Identity" and node.input[0] in found:
            found[node.output[0]] = found[node.input[0]]
    return found


def small_value(tensor: TensorProto | None) -> np.ndarray | None:
    if tensor is None or tensor.data_location == TensorProto.EXTERNAL or _is_large(tensor):
        return None
    return onnx.numpy_helper.to_array(tensor)


def attribute(node: NodeProto, name: str, default: int) -> int:
    return next((item.i for item in node.attribute if item.name == name), default)


def label(node: NodeProto) -> str:
    return f"{node.op_type} node '{node.name or node.output[0]}'"


def reads(node: NodeProto) -> list[str]:
    """The node's inputs, and the tensors that its subgraphs take from outside."""
    inner = [name for graph in subgraphs(node) for step in graph.node for name in step.input]
    return [*node.input, *inner]


def feeding(nodes: Iterable[NodeProto], wanted: Iterable[str], shapes: bool = True) -> set[str]:
    """Every tensor that the wanted ones depend on; without `shapes`, by value only."""
    needed = set(wanted)
    for node in reversed(list(nodes)):
        if needed.intersection(node.output) and (shapes or node.op_type not in ("Shape", "Size")):
            needed.update(reads(node))
    return needed


def replace_nodes(graph: GraphProto, nodes: list[NodeProto]) -> None:
    """Set the graph's nodes, and drop the nodes and weights that no output needs."""
    needed = feeding(nodes, (output.name for output in graph.output))
    copies = [NodeProto.FromString(n.SerializeToString()) for n in nodes if needed & set(n.output)]
    del graph.node[:]
    graph.node.extend(copies)
    needed.update(item.name for item in graph.input)
    for at in reversed(range(len(graph.initializer))):
        if graph.initializer[at].name not in needed:
            del graph.initializer[at]


def _is_large(tensor: TensorProto) -> bool:
    return bool(np.prod(tensor.dims, dtype=np.float64) > _SMALL_TENSOR)


def without_weights(model: ModelProto) -> ModelProto:
    """A copy whose large initializers keep only their names, types and shapes."""
    graph = model.graph
    weights = [
        TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
        if _is_large(tensor) and tensor.data_location != TensorProto.EXTERNAL
        else tensor
        for tensor in graph.initializer
    ]
    parts = {
        part: getattr(graph, part) for part in ("name", "node", "input", "output", "value_info")
    }
    return ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=GraphProto(initializer=weights, **parts),
    )


def element_types(model: ModelProto) -> dict[str, int]:
    inferred = onnx.shape_inference.infer_shapes(without_weights(model))
    kinds: dict[str, int] = {}
    for graph in all_graphs(inferred):
        kinds |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        for value in (*graph.input, *graph.value_info, *graph.output):
            if value.type.tensor_type.elem_type:
                kinds[value.name] = value.type.tensor_type.elem_type
    # Inference stops at onnxruntime's own operators, which keep the float type that they take.
    for node in all_nodes(inferred):
        if node.output and node.output[0] not in kinds:
            taken = [kinds[name] for name in node.input if kinds.get(name) in FLOATS]
            if node.op_type == "Cast":
                kinds[node.output[0]] = attribute(node, "to", 0)
            elif taken and _keeps_float_type(node):
                kinds[node.output[0]] = taken[0]
    return kinds


def _keeps_float_type(node: NodeProto) -> bool:
    if node.domain or not onnx.defs.has(node.op_type):
        return "Quantize" not in node.op_type
    schema = onnx.defs.get_schema(node.op_type)
    return any(item.type_str == schema.outputs[0].type_str for item in schema.inputs)


def save_model(model: ModelProto, path: Path, external: bool = False) -> None:
    size = sum(tensor_bytes(tensor) for tensor in all_tensors(model))
    onnx.save(
        model,
        path,
        save_as_external_data=external or size > _PROTOBUF_BYTES,
        location=f"{path.name}.data",
    )


def element_bytes(kind: int) -> int:
    return int(onnx.helper.tensor_dtype_to_np_dtype(kind).itemsize)


def tensor_bytes(tensor: TensorProto) -> int:
    return int(np.prod(tensor.dims, dtype=np.int64)) * element_bytes(tensor.data_type)
