"""Small helpers for loading, querying and editing a graph, where onnx-ir needs several calls.

In onnx-ir a `Value` is a tensor that flows through the graph, and a `TensorProtocol` is stored
data. A node's input is None where an optional input is left out.
"""

import mmap
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, ShapeInferencePass

from qualify.portable.logs import giving_up

FLOAT16 = ir.DataType.FLOAT16
FLOAT32 = ir.DataType.FLOAT
# The most bytes of a tensor that is saved inside the model's file, and the most elements of one
# that is cheap enough to read freely.
SMALL_TENSOR = 1024


def load(path: Path) -> ir.Model:
    """Return the model with its nodes in order and its functions expanded.

    External data is read when it is used. `meta["had_functions"]` says whether it had functions.
    """
    model = ir.load(path, format="protobuf")
    if not all(_is_sorted(graph) for graph in model.graphs()):
        with giving_up("sorting a graph", ValueError):  # A cycle, which onnx.checker reports.
            model.graph.sort()
    model.meta["had_functions"] = bool(model.functions)
    # onnx.checker says what is wrong with functions that cannot be inlined.
    with giving_up("inlining a graph's functions", ir.passes.PassError):
        InlinePass()(model)
    return model


def _is_sorted(graph: ir.Graph) -> bool:
    """Return whether every node comes after those of the same graph whose outputs it reads."""
    positions = {node: position for position, node in enumerate(graph)}
    for node, position in positions.items():
        for source in node.predecessors():
            if source in positions and positions[source] >= position:
                return False
    return True


def mentions(path: Path, text: str) -> bool:
    """Return whether the file's bytes hold `text`, which is far cheaper than parsing its graph."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(text.encode()) >= 0


def save(model: ir.Model, path: Path, external: bool) -> None:
    """Save the model. If `external`, its large tensors go to `<name>.data` beside it."""
    data_file = f"{path.name}.data" if external else None
    # onnx-ir would read the small ones and close their file, which fails while an array views it.
    for value in weights(model):
        tensor = value.const_value
        if isinstance(tensor, ir.ExternalTensor) and tensor.nbytes <= SMALL_TENSOR:
            value.const_value = ir.tensor(tensor.numpy().copy(), tensor.dtype, tensor.name)
    ir.save(model, path, "protobuf", data_file, SMALL_TENSOR, convert_attributes=external)


def has_external_data(path: Path) -> bool:
    """Return whether a file that `save` wrote has a data file beside it."""
    return path.with_name(f"{path.name}.data").exists()


def weights(model: ir.Model) -> list[ir.Value]:
    """Return the initializers of the main graph and of all subgraphs."""
    return [value for graph in model.graphs() for value in graph.initializers.values()]


def tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Yield all stored data: the initializers, and then the tensors in nodes' attributes."""
    for value in weights(model):
        if value.const_value is not None:
            yield value.const_value
    for node in model.graph.all_nodes():
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.TENSOR:
                yield attribute.value


def constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the data of an initializer or a Constant, also behind Identity nodes, or else None."""
    while value and (node := value.producer()) and node.op_type == "Identity":
        value = node.inputs[0]
    if value is None:
        return None
    with giving_up("reading a sparse constant", ValueError):
        return ir.convenience.get_const_tensor(value)
    return None


def weight_of(node: ir.Node) -> np.ndarray | None:
    """Return a layer's second input, if it is a constant or the transpose of one, or else None."""
    operand = node.inputs[1] if len(node.inputs) > 1 else None
    producer = operand.producer() if operand else None
    if producer is not None and producer.op_type == "Transpose":
        tensor = constant(producer.inputs[0])
        if tensor is None:
            return None
        return tensor.numpy().transpose(producer.attributes.get_ints("perm"))
    tensor = constant(operand)
    return None if tensor is None else tensor.numpy()


def small_value(value: ir.Value | None) -> np.ndarray | None:
    """Return the values of a small constant that is stored inside the file, or else None."""
    tensor = constant(value)
    if tensor is None or isinstance(tensor, ir.ExternalTensor) or tensor.size > SMALL_TENSOR:
        return None
    return tensor.numpy()


def name_of(node: ir.Node) -> str:
    """Return the node's name or, if it has none, that of its first output."""
    return node.name or node.outputs[0].name or ""


def nodes_named(model: ir.Model, pattern: str, wrapped: bool = True) -> set[str]:
    """Return the names of the main graph's nodes that a glob pattern selects.

    It may match a node's operator, its name, or the end of the path of a PyTorch module that it
    came from. `wrapped` is as for `modules_of`.
    """

    def matches(node: ir.Node) -> bool:
        modules = modules_of(node, wrapped)
        # TorchScript numbers the later calls of a module that is used twice.
        unnumbered = [re.sub(r"_\d+$", "", path) for path in modules]
        by_module = any(fnmatchcase(f".{path}", f"*.{pattern}") for path in modules + unnumbered)
        return by_module or fnmatchcase(name_of(node), pattern) or node.op_type == pattern

    return {name_of(node) for node in model.graph if matches(node)}


def modules_of(node: ir.Node, wrapped: bool = True) -> list[str]:
    """Return the paths of the PyTorch modules that a node came from, outermost first.

    An example is ["encoder", "encoder.layers.0"]. `wrapped` says that qualify exported the model
    inside a wrapper module of its own, whose name is then left out.
    """
    # The dynamo exporter writes a list of the modules' paths, which ends with the node's own name.
    scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes")
    if scopes:
        paths = re.findall(r"'(.*?)'", scopes)[:-1]
        if wrapped:
            paths = [path.partition(".")[2] for path in paths]
        return [path for path in paths if path]

    # TorchScript names the node by its path, and writes the module `layers.0` as /layers/layers.0.
    without_lists = re.sub(r"/([^/]+)(?=/\1\.)", "", node.name or "")
    names = without_lists.split("/")[1:-1]
    if wrapped:
        names = names[1:]
    return [".".join(names[: depth + 1]) for depth in range(len(names))]


def place_of(node: ir.Node) -> str:
    """Return the node's name, after that of its innermost module unless it is a path already."""
    name = name_of(node)
    if "/" in name:
        return name
    modules = modules_of(node)
    return f"{modules[-1]}/{name}" if modules else name


def label(node: ir.Node) -> str:
    """Return the words by which a message refers to a node."""
    return f"{node.op_type} node '{name_of(node)}'"


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """Return the branches of an If, or the body of a loop. Other nodes have none."""
    return [
        attribute.as_graph()
        for attribute in node.attributes.values()
        if attribute.type == ir.AttributeType.GRAPH
    ]


def reads(node: ir.Node) -> list[ir.Value]:
    """Return the node's inputs, and the results of its branches or body."""
    values = [value for value in node.inputs if value is not None]
    for graph in subgraphs(node):
        values.extend(graph.outputs)
    return values


def captured(node: ir.Node) -> list[ir.Value]:
    """Return the tensors of its own graph that a node reads, from inside its subgraphs too."""
    readers = [node]
    for graph in subgraphs(node):
        readers.extend(graph.all_nodes())
    inputs = [value for reader in readers for value in reader.inputs]
    return [value for value in inputs if value and value.graph is node.graph]


def feeding(wanted: Iterable[ir.Value]) -> set[ir.Value]:
    """Return these tensors, and all on whose values they depend. Taking a shape does not count."""
    reached = set()
    pending = list(wanted)
    while pending:
        value = pending.pop()
        if value in reached:
            continue
        reached.add(value)
        node = value.producer()
        if node and node.op_type not in ("Shape", "Size"):
            pending += reads(node)
    return reached


def with_inferred_shapes(model: ir.Model) -> ir.Model:
    """Return a copy of the model, with the types and shapes that ONNX's inference can find."""
    inference = ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)
    return inference(model.clone()).model


def element_types(model: ir.Model) -> dict[str | None, ir.DataType]:
    """Return the element type of each tensor by its name, for those whose type can be inferred."""
    inferred = with_inferred_shapes(model)
    # Inference stops at onnxruntime's own operators, which keep the float type that they take.
    for node in inferred.graph.all_nodes():
        if not node.outputs or node.outputs[0].dtype is not None:
            continue
        input_types = [value.dtype for value in node.inputs if value and value.dtype]
        float_types = [dtype for dtype in input_types if dtype.is_floating_point()]
        if node.op_type == "Cast":
            node.outputs[0].dtype = ir.DataType(node.attributes.get_int("to", 0))
        elif float_types and _keeps_float_type(node):
            node.outputs[0].dtype = float_types[0]
    values = ir.convenience.create_value_mapping(inferred.graph)
    return {name: value.dtype for name, value in values.items() if value.dtype}


def fp32_names(model: ir.Model) -> set[str | None]:
    """Return the names of the model's FP32 tensors."""
    return {name for name, dtype in element_types(model).items() if dtype == FLOAT32}


def _keeps_float_type(node: ir.Node) -> bool:
    """Return whether the node's first output has the type of one of its inputs."""
    if node.domain or not onnx.defs.has(node.op_type):
        return "Quantize" not in node.op_type
    schema = onnx.defs.get_schema(node.op_type)
    return any(formal.type_str == schema.outputs[0].type_str for formal in schema.inputs)


def add_constant(beside: ir.Value, name: str, values: np.ndarray) -> ir.Value:
    """Add an initializer to the graph of `beside`, and return it. A taken name is lengthened."""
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
    """Add the node `op(source, *others)`, and return its output, which is called `name`.

    The node goes straight after the one that makes `source`, so that both can be freed as usual.
    """
    node = ir.node(op, [source, *others], attributes, outputs=[ir.val(name)], name=f"{name}/{op}")
    graph = source.graph
    assert graph is not None
    producer = source.producer()
    if producer:
        graph.insert_after(producer, node)
    else:
        graph.insert_before(graph[0], node)
    return node.outputs[0]


def append_node(value: ir.Value, new_name: str, op: str, *others: ir.Value) -> None:
    """Add the node `op(value, *others)`, and make everything that read `value` read its result.

    The result takes over the name of `value`, which is renamed to `new_name`.
    """
    result = derive(value, new_name, op, *others)
    value.replace_all_uses_with(result, replace_graph_outputs=True)
    # That also made the new node read its own output.
    result.producer().replace_input_with(0, value)  # type: ignore[union-attr]
    result.name = value.name
    value.name = new_name
    result.type = value.type
    result.shape = value.shape


def cast_for_readers(value: ir.Value, suffix: str, *dtypes: ir.DataType) -> ir.Value:
    """Cast `value` to each type in turn for everything that reads it, and return the last result.

    If a node makes `value`, the result takes over its name and its place among the graph's outputs,
    and `value` is renamed to `<name>/<suffix>`. An input of the graph keeps its name.
    """
    name = value.name
    readers = list(value.uses())
    result = value
    for index, dtype in enumerate(dtypes):
        result = derive(result, f"{name}/{suffix}/{index}", "Cast", to=int(dtype))
    for node, index in readers:
        node.replace_input_with(index, result)
    if value.producer() and value.graph is not None:
        value.name = f"{name}/{suffix}"
        result.name = name
        result.type = ir.TensorType(dtypes[-1])
        result.shape = value.shape
        value.type = None
        value.shape = None
        for index, output in enumerate(value.graph.outputs):
            if output is value:
                value.graph.outputs[index] = result
    return result
