"""Reads an ONNX file's structure, and holds it without the large weights.

`ModelFile` keeps the graph for the checks that walk through it, and sums it up in an `Outline`.
"""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from qualify.graph import editing
from qualify.graph.arithmetic import arithmetic, full_nodes
from qualify.graph.outline import Declared, Outline
from qualify.graph.qdq import QDQ
from qualify.graph.taps import pickers
from qualify.graph.unrounding import remove_pairs
from qualify.portable.judge.policy import Arithmetic
from qualify.portable.logs import giving_up

_RANDOM = re.compile(r"Random|Bernoulli|Multinomial")
# What may lie between an attention's softmax and its multiplication by the values.
_AFTER_SOFTMAX = ("Cast", "Identity", "Dropout", "Where", "Reshape", *QDQ)
_MOST_TABLE_ELEMENTS = 1 << 16  # A table up to this size is kept, since it may decide a path.
_MOST_PROBLEM_LETTERS = 600  # onnx.checker may quote a whole node.


class NotOnnx(Exception):
    """The file holds no graph that can be read. The text follows the file's name in a message."""

    def __init__(self, problem: str = "is not an ONNX model, or is cut short") -> None:
        super().__init__(problem)


class ModelFile:
    """One parsed ONNX file. Making it raises `NotOnnx` if the file cannot be read as a model.

    Attributes:
        model: The graph, with its functions expanded. Large weights have only a type and a shape.
        types: The element type of each tensor, by its name.
        has_functions: Whether the file itself has local functions.
        outline: The facts about the file, as plain data.
    """

    def __init__(self, path: Path) -> None:
        try:
            whole = editing.load(path)
        except (DecodeError, ir.serde.SerdeError):
            raise NotOnnx from None
        if not (whole.graph.outputs and whole.opset_imports):
            raise NotOnnx
        self.has_functions: bool = whole.meta["had_functions"]
        data_ends = _data_ends(whole)
        _drop_large_weights(whole)
        self.model = ir.from_proto(ir.to_proto(whole))  # A copy, so that the weights are freed.
        try:
            self.types = editing.element_types(self.model)
        except RuntimeError:  # onnx-ir cannot copy a graph that reads what no node has made.
            problems = checker_problems(path)
            if not problems:
                raise
            raise NotOnnx(f"is not valid ONNX: {problems[0].rstrip('.')}") from None
        self.outline = _outline(self.model, self.types, data_ends)


def checker_problems(path: Path) -> list[str]:
    """Return what onnx.checker's full check finds, apart from the order of the nodes.

    onnxruntime's own FP16 converter leaves them unsorted, and it and TensorRT both sort them.
    """
    problems = _run_checker(path)
    if not (problems and "topologically sorted" in problems[0]):
        return problems
    with tempfile.TemporaryDirectory() as scratch:
        sorted_copy = Path(scratch, path.name)
        editing.save(editing.load(path), sorted_copy, external=True)
        return _run_checker(sorted_copy)


def _run_checker(path: Path) -> list[str]:
    """Return onnx.checker's first complaint on one line, or an empty list if it has none."""
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return [" ".join(str(error).split())[:_MOST_PROBLEM_LETTERS]]
    return []


def _drop_large_weights(model: ir.Model) -> None:
    """Replace each large initializer by a stand-in without data, in place.

    Scales and zero points are read into memory whatever their size, since checks need their values.
    """
    for value in editing.weights(model):
        tensor = value.const_value
        if tensor is None:
            continue
        is_scale_or_zero_point = any(
            node.op_type in QDQ and index > 0 for node, index in value.uses()
        )
        if is_scale_or_zero_point:
            # Broken external data has its own check.
            with giving_up("reading a scale or zero point", OSError, ValueError):
                value.const_value = ir.tensor(tensor.numpy().copy(), tensor.dtype, tensor.name)
        elif tensor.size > _most_elements_kept(value):
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.ExternalTensor(
                "-", offset=0, length=0, dtype=tensor.dtype, shape=shape, name=str(value.name)
            )


def _most_elements_kept(weight: ir.Value) -> int:
    """Return the size up to which a weight's data is kept, which is larger for a lookup table."""
    is_table = any(
        node.op_type in ("Gather", "Slice") and index == 0 for node, index in weight.uses()
    )
    return _MOST_TABLE_ELEMENTS if is_table else editing.SMALL_TENSOR


def _outline(
    model: ir.Model, dtypes: dict[str | None, ir.DataType], data_ends: dict[str, int]
) -> Outline:
    graph = model.graph
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    reaching_an_output = editing.feeding(graph.outputs)
    has_qdq = any(node.op_type in QDQ for node in graph.all_nodes())
    without_qdq = _arithmetic_without_pairs(model) if has_qdq else {}
    attentions = [node for node in graph.all_nodes() if _is_attention(node)]
    return Outline(
        inputs={str(value.name): _declared(value) for value in inputs},
        outputs={str(value.name): _declared(value) for value in graph.outputs},
        opset=graph.opset_imports.get("") or graph.opset_imports.get("ai.onnx", 0),
        ir_version=model.ir_version,
        arithmetic=arithmetic(model, dtypes),
        without_qdq=without_qdq,
        picks=bool(pickers(model, dtypes)),
        attentions=len(attentions),
        dtypes=sorted({dtype.name for dtype in dtypes.values()}),
        full_nodes=full_nodes(model, dtypes),
        has_qdq=has_qdq,
        infinite_masks=any(map(_is_minus_infinity, editing.tensors(model))),
        data_ends=data_ends,
        training_nodes=list(_training_nodes(graph)),
        unread_inputs=[str(value.name) for value in inputs if value not in reaching_an_output],
    )


def _arithmetic_without_pairs(model: ir.Model) -> dict[str, Arithmetic]:
    """Return each output's reduced precision once the Q/DQ pairs are out, or {} if it has none."""
    copy = model.clone()
    if not remove_pairs(copy):
        return {}
    return arithmetic(copy, editing.element_types(copy))


def _is_attention(node: ir.Node) -> bool:
    """Return whether the node is a softmax that weighs other values, or a fused attention."""
    return "Attention" in node.op_type or (node.op_type == "Softmax" and _reaches_a_matmul(node))


def _reaches_a_matmul(node: ir.Node) -> bool:
    """Return whether the node's result goes into a matrix multiplication, little changed."""
    for reader in node.successors():
        if reader.op_type in ("MatMul", "Einsum"):
            return True
        if reader.op_type in _AFTER_SOFTMAX and _reaches_a_matmul(reader):
            return True
    return False


def _declared(value: ir.Value) -> Declared:
    """Return the type and shape that the file declares for an input or output."""
    is_tensor = isinstance(value.type, ir.TensorType)
    dtype = str(value.dtype.numpy()) if is_tensor and value.dtype else "not a tensor"
    if value.shape is None:
        return Declared(dtype, None)
    dims: list[int | str] = []
    for dim in value.shape:
        if isinstance(dim, int):
            dims.append(dim if dim >= 1 else "")  # Some tools write 0 or -1 for a dynamic axis.
        else:
            dims.append(dim.value or "")
    return Declared(dtype, dims)


def _is_minus_infinity(tensor: ir.TensorProtocol) -> bool:
    """Return whether a stored tensor is the single number minus infinity."""
    is_float = tensor.dtype in (editing.FLOAT32, editing.FLOAT16)
    readable = is_float and not isinstance(tensor, ir.ExternalTensor)
    return readable and tensor.size == 1 and bool(np.isneginf(tensor.numpy()).all())


def _data_ends(model: ir.Model) -> dict[str, int]:
    """Return how many bytes each external data file must have, by its location."""
    ends: dict[str, int] = {}
    for tensor in editing.tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            location = str(tensor.location)
            end = (tensor.offset or 0) + (tensor.length or tensor.nbytes)
            ends[location] = max(end, ends.get(location, 0))
    return ends


def _training_nodes(graph: ir.Graph) -> Iterator[str]:
    """Yield a sentence about each node that is in training mode, or draws random numbers.

    onnxruntime's optimiser removes some of these, which hides them from any comparison.
    """
    for node in graph.all_nodes():
        if node.op_type == "Dropout" and len(node.inputs) > 2 and node.inputs[2]:
            # It drops values unless its ratio or its `training_mode` is known to be 0.
            settings = map(editing.small_value, node.inputs[1:])
            if all(setting is None or setting.any() for setting in settings):
                yield f"{editing.label(node)} is in training mode"
        elif node.op_type == "BatchNormalization":
            if node.attributes.get_int("training_mode") or len(node.outputs) > 1:
                yield f"{editing.label(node)} is in training mode"
        elif _RANDOM.match(node.op_type):
            yield f"{editing.label(node)} draws random numbers"
