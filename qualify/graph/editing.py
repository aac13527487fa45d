"""The few things that qualify asks of a graph and onnx-ir does not answer in one call."""

import contextlib
import mmap
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, ShapeInferencePass

HALF, FULL = ir.DataType.FLOAT16, ir.DataType.FLOAT
SMALL_TENSOR = 1024


def load(path: Path) -> ir.Model:
    """The model with its nodes in order and its functions expanded.

    External data is read when it is used.
    """
    model = ir.load(path, format="protobuf")
    if not all(map(_is_sorted, model.graphs())):
        with contextlib.suppress(ValueError):  # A cycle, which onnx.checker reports.
            model.graph.sort()
    model.meta["had_functions"] = bool(model.functions)
    with contextlib.suppress(ir.passes.PassError):  # onnx.checker says what is wrong with them.
        InlinePass()(model)
    return model


def _is_sorted(graph: ir.Graph) -> bool:
    places = {node: at for at, node in enumerate(graph)}
    return all(
        places.get(source, -1) < at for node, at in places.items() for source in node.predecessors()
    )


def mentions(path: Path, text: str) -> bool:
    """Whether the file's bytes hold this, which is far cheaper to learn than its graph."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(text.encode()) >= 0


def save(model: ir.Model, path: Path, external: bool) -> None:
    data = f"{path.name}.data" if external else None
    # onnx-ir would read the small ones and close their file, which fails while an array views it.
    for value in weights(model):
        tensor = value.const_value
        if isinstance(tensor, ir.ExternalTensor) and tensor.nbytes <= SMALL_TENSOR:
            value.const_value = ir.tensor(tensor.numpy().copy(), tensor.dtype, tensor.name)
    ir.save(model, path, "protobuf", data, SMALL_TENSOR, convert_attributes=external)


def has_external_data(path: Path) -> bool:
    """For a file that qualify saved."""
    return path.with_name(f"{path.name}.data").exists()


def weights(model: ir.Model) -> list[ir.Value]:
    return [value for graph in model.graphs() for value in graph.initializers.values()]


def tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """The initializers, and the tensors that nodes hold."""
    yield from (value.const_value for value in weights(model) if value.const_value is not None)
    for node in model.graph.all_nodes():
        held = (item for item in node.attributes.values() if item.type == ir.AttributeType.TENSOR)
        yield from (item.value for item in held)


def constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    while value and (node := value.producer()) and node.op_type == "Identity":
        value = node.inputs[0]
    with contextlib.suppress(ValueError):  # A sparse one.
        return ir.convenience.get_const_tensor(value) if value else None
    return None


def weight_of(node: ir.Node) -> np.ndarray | None:
    """A layer's second input, if it is a constant or the transpose of one."""
    given = node.inputs[1] if node.inputs[1:] else None
    source = given.producer() if given else None
    turned = source is not None and source.op_type == "Transpose"
    tensor = constant(source.inputs[0] if source and turned else given)
    if tensor is None or not (source and turned):
        return None if tensor is None else tensor.numpy()
    return tensor.numpy().transpose(source.attributes.get_ints("perm"))


def small_value(value: ir.Value | None) -> np.ndarray | None:
    tensor = constant(value)
    if tensor is None or isinstance(tensor, ir.ExternalTensor) or tensor.size > SMALL_TENSOR:
        return None
    return tensor.numpy()


def name_of(node: ir.Node) -> str:
    return node.name or node.outputs[0].name or ""


def nodes_named(model: ir.Model, pattern: str, wrapped: bool = True) -> set[str]:
    """The nodes that a pattern names by operator, by name, or by the end of a module's path."""

    def matches(node: ir.Node) -> bool:
        # TorchScript numbers the later calls of a module that is used twice.
        modules = modules_of(node, wrapped)
        paths = [*modules, *(re.sub(r"_\d+$", "", path) for path in modules)]
        by_module = any(fnmatchcase(f".{path}", f"*.{pattern}") for path in paths)
        return by_module or fnmatchcase(name_of(node), pattern) or node.op_type == pattern

    return {name_of(node) for node in model.graph if matches(node)}


def modules_of(node: ir.Node, wrapped: bool = True) -> list[str]:
    """The modules that it came from, outermost first, without qualify's own wrapper."""
    if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
        paths = re.findall(r"'(.*?)'", scopes)[:-1]
        return [*filter(None, (path.partition(".")[2] if wrapped else path for path in paths))]
    # TorchScript writes the module `layers.0` inside a list as /layers/layers.0.
    steps = re.sub(r"/([^/]+)(?=/\1\.)", "", node.name or "").split("/")[1 + wrapped : -1]
    return [".".join(steps[: depth + 1]) for depth in range(len(steps))]


def place_of(node: ir.Node) -> str:
    """Its name, after its module's where the name does not hold that."""
    return "/".join([*([] if "/" in name_of(node) else modules_of(node)[-1:]), name_of(node)])


def label(node: ir.Node) -> str:
    return f"{node.op_type} node '{name_of(node)}'"


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """Its branches or body."""
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the results of its branches or body."""
    graphs = subgraphs(node)
    return [*filter(None, node.inputs), *(value for graph in graphs for value in graph.outputs)]


def captured(node: ir.Node) -> list[ir.Value]:
    """The tensors of its own graph that a node reads, from inside its branches or body too."""
    graphs = subgraphs(node)
    inner = [node, *(part for graph in graphs for part in graph.all_nodes())]
    return [value for part in inner for value in part.inputs if value and value.graph is node.graph]


def feeding(wanted: Iterable[ir.Value]) -> set[ir.Value]:
    """These tensors, and all whose values they depend on."""
    found, pending = set(), list(wanted)
    while pending:
        value = pending.pop()
        node = None if value in found else value.producer()
        found.add(value)
        if node and node.op_type not in ("Shape", "Size"):
            pending += reads(node)
    return found


def element_types(model: ir.Model) -> dict[str | None, ir.DataType]:
    inferred = ShapeInferencePass(False, False, False)(model.clone()).model
    # Inference stops at onnxruntime's own operators, which keep the float type that they take.
    for node in inferred.graph.all_nodes():
        if node.outputs and node.outputs[0].dtype is None:
            taken = [v.dtype for v in node.inputs if v and v.dtype and v.dtype.is_floating_point()]
            if node.op_type == "Cast":
                node.outputs[0].dtype = ir.DataType(node.attributes.get_int("to", 0))
            elif taken and _keeps_float_type(node):
                node.outputs[0].dtype = taken[0]
    values = ir.convenience.create_value_mapping(inferred.graph)
    return {name: value.dtype for name, value in values.items() if value.dtype}


def _keeps_float_type(node: ir.Node) -> bool:
    if node.domain or not onnx.defs.has(node.op_type):
        return "Quantize" not in node.op_type
    schema = onnx.defs.get_schema(node.op_type)
    return any(item.type_str == schema.outputs[0].type_str for item in schema.inputs)


def add_constant(beside: ir.Value, name: str, values: np.ndarray) -> ir.Value:
    """A new initializer in the graph of `beside`."""
    graph = beside.graph
    assert graph is not None
    while name in graph.initializers:
        name += "_"
    value = ir.val(name, const_value=ir.tensor(values, name=name))
    graph.register_initializer(value)
    return value


def derive(
    source: ir.Value, name: str, op: str, *others: ir.Value | None, **attributes: int | float
) -> ir.Value:
    """A new tensor, made straight after `source` so that both can be freed as usual."""
    node = ir.node(op, [source, *others], attributes, outputs=[ir.val(name)], name=f"{name}/{op}")
    graph, producer = source.graph, source.producer()
    assert graph is not None
    if producer:
        graph.insert_after(producer, node)
    else:
        graph.insert_before(graph[0], node)
    return node.outputs[0]


def append_step(value: ir.Value, new_name: str, op: str, *others: ir.Value) -> None:
    """Whatever reads `value` gets it after one more step, under the same name."""
    result = derive(value, new_name, op, *others)
    value.replace_all_uses_with(result, replace_graph_outputs=True)
    result.producer().replace_input_with(0, value)  # type: ignore[union-attr]
    result.name, value.name = value.name, new_name
    result.type, result.shape = value.type, value.shape


def cast_for_readers(value: ir.Value, suffix: str, *kinds: ir.DataType) -> ir.Value:
    """Whatever reads `value` gets it cast to each kind in turn, under the same name."""
    name, readers, result = value.name, list(value.uses()), value
    for at, kind in enumerate(kinds):
        result = derive(result, f"{name}/{suffix}/{at}", "Cast", to=int(kind))
    for node, at in readers:
        node.replace_input_with(at, result)
    if value.producer() and value.graph is not None:
        value.name, result.name = f"{name}/{suffix}", name
        result.type, result.shape = ir.TensorType(kinds[-1]), value.shape
        value.type = value.shape = None
        for at, output in enumerate(value.graph.outputs):
            if output is value:
                value.graph.outputs[at] = result
    return result
