"""Reads an ONNX file's structure, and holds it without the weights."""

import contextlib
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

_RANDOM = re.compile(r"Random|Bernoulli|Multinomial")
_AFTER_SOFTMAX = ("Cast", "Identity", "Dropout", "Where", "Reshape", *QDQ)


class NotOnnx(Exception):
    """The file holds no graph that can be read. The text follows the file's name in a message."""

    def __init__(self, problem: str = "is not an ONNX model, or is cut short") -> None:
        super().__init__(problem)


class ModelFile:
    def __init__(self, path: Path) -> None:
        try:
            whole = editing.load(path)
        except (DecodeError, ir.serde.SerdeError):
            raise NotOnnx from None
        if not (whole.graph.outputs and whole.opset_imports):
            raise NotOnnx
        self.has_functions: bool = whole.meta["had_functions"]
        data_ends = _data_ends(whole)
        for value in editing.weights(whole):
            tensor = value.const_value
            if tensor is not None and any(node.op_type in QDQ and at for node, at in value.uses()):
                with contextlib.suppress(OSError, ValueError):  # Broken data has its own check.
                    value.const_value = ir.tensor(tensor.numpy().copy(), tensor.dtype, tensor.name)
            elif tensor is not None and tensor.size > _most_kept(value):
                shape, name = ir.Shape(tensor.shape.numpy()), str(value.name)
                value.const_value = ir.ExternalTensor(
                    "-", 0, 0, tensor.dtype, shape=shape, name=name
                )
        self.model = ir.from_proto(ir.to_proto(whole))  # A copy, so that the weights are freed.
        try:
            graph, self.types = self.model.graph, editing.element_types(self.model)
        except RuntimeError:  # onnx-ir cannot copy a graph that reads what no node has made.
            problems = checker_problems(path)
            if not problems:
                raise
            raise NotOnnx(f"is not valid ONNX: {problems[0].rstrip('.')}") from None
        inputs = [value for value in graph.inputs if not value.is_initializer()]
        read = editing.feeding(graph.outputs)
        has_qdq = any(node.op_type in QDQ for node in graph.all_nodes())
        pairs = has_qdq and remove_pairs(bare := self.model.clone())
        self.outline = Outline(
            inputs={str(value.name): _declared(value) for value in inputs},
            outputs={str(value.name): _declared(value) for value in graph.outputs},
            opset=graph.opset_imports.get("") or graph.opset_imports.get("ai.onnx", 0),
            ir_version=self.model.ir_version,
            arithmetic=arithmetic(self.model, self.types),
            unrounded=arithmetic(bare, editing.element_types(bare)) if pairs else {},
            picks=bool(pickers(self.model, self.types)),
            attentions=sum(map(_is_attention, graph.all_nodes())),
            dtypes=sorted({kind.name for kind in self.types.values()}),
            full_nodes=full_nodes(self.model, self.types),
            has_qdq=has_qdq,
            infinite_masks=any(map(_is_minus_infinity, editing.tensors(self.model))),
            data_ends=data_ends,
            training_nodes=list(_training_nodes(graph)),
            unread_inputs=[str(value.name) for value in inputs if value not in read],
        )


def checker_problems(path: Path) -> list[str]:
    """What onnx.checker's full check finds, apart from the order of the nodes.

    onnxruntime's own FP16 converter leaves them unsorted, and it and TensorRT both sort them.
    """
    problems = _checked(path)
    if not (problems and "topologically sorted" in problems[0]):
        return problems
    with tempfile.TemporaryDirectory() as scratch:
        editing.save(editing.load(path), in_order := Path(scratch, path.name), external=True)
        return _checked(in_order)


def _checked(path: Path) -> list[str]:
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return [" ".join(str(error).split())[:600]]
    return []


def _is_attention(node: ir.Node) -> bool:
    """A softmax whose result weighs other values, or the operator that does it all."""

    def reaches_a_product(step: ir.Node) -> bool:
        return any(
            reader.op_type in ("MatMul", "Einsum")
            or (reader.op_type in _AFTER_SOFTMAX and reaches_a_product(reader))
            for reader in step.successors()
        )

    return "Attention" in node.op_type or (node.op_type == "Softmax" and reaches_a_product(node))


def _most_kept(weight: ir.Value) -> int:
    """A table that is looked up may decide a path."""
    is_table = any(node.op_type in ("Gather", "Slice") and not at for node, at in weight.uses())
    return 1 << 16 if is_table else editing.SMALL_TENSOR


def _declared(value: ir.Value) -> Declared:
    is_tensor = isinstance(value.type, ir.TensorType)
    dtype = str(value.dtype.numpy()) if is_tensor and value.dtype else "not a tensor"
    if value.shape is None:
        return Declared(dtype, None)
    dims = [dim if isinstance(dim, int) else dim.value or "" for dim in value.shape]
    return Declared(dtype, ["" if isinstance(dim, int) and dim < 1 else dim for dim in dims])


def _is_minus_infinity(tensor: ir.TensorProtocol) -> bool:
    is_float = tensor.dtype in (editing.FULL, editing.HALF)
    readable = is_float and not isinstance(tensor, ir.ExternalTensor)
    return readable and tensor.size == 1 and bool(np.isneginf(tensor.numpy()).all())


def _data_ends(model: ir.Model) -> dict[str, int]:
    ends: dict[str, int] = {}
    for tensor in editing.tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            end = (tensor.offset or 0) + (tensor.length or tensor.nbytes)
            ends[str(tensor.location)] = max(end, ends.get(str(tensor.location), 0))
    return ends


def _training_nodes(graph: ir.Graph) -> Iterator[str]:
    """onnxruntime's optimiser removes some of these, which hides them from any comparison."""
    for node in graph.all_nodes():
        if node.op_type == "Dropout" and len(node.inputs) > 2 and node.inputs[2]:
            settings = map(editing.small_value, node.inputs[1:])
            if all(value is None or value.any() for value in settings):
                yield f"{editing.label(node)} is in training mode"
        elif node.op_type == "BatchNormalization":
            if node.attributes.get_int("training_mode") or len(node.outputs) > 1:
                yield f"{editing.label(node)} is in training mode"
        elif _RANDOM.match(node.op_type):
            yield f"{editing.label(node)} draws random numbers"
