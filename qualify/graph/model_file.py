"""An ONNX file's structure, held without its weights."""

import re
from functools import cached_property
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, inliner

from qualify.device.files import stays_inside
from qualify.graph import editing

_QUANTISED = re.compile(r"Quantize|Dequantize|Integer|^QLinear|^QAttention|^QGemm|NBits")
_RANDOM = re.compile(r"Random|Bernoulli|Multinomial")


class NotOnnx(Exception):
    pass


def read_structure(path: Path) -> bytes:
    """The model without its weights, which takes seconds to read and little room to keep."""
    try:
        whole = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        raise NotOnnx from None
    if not (whole.graph.output and whole.opset_import):
        raise NotOnnx
    return editing.without_weights(whole).SerializeToString()


class ModelFile:
    def __init__(self, path: Path, structure: bytes = b"") -> None:
        self.path = path
        self.model = onnx.ModelProto.FromString(structure or read_structure(path))
        graph = self.model.graph
        weights = {tensor.name for tensor in graph.initializer}
        self.inputs = {item.name: item for item in graph.input if item.name not in weights}
        self.outputs = {item.name: item for item in graph.output}
        standard = [item for item in self.model.opset_import if item.domain in ("", "ai.onnx")]
        self.opset: int = standard[0].version if standard else 0
        self.ir_version: int = self.model.ir_version

    def load(self) -> onnx.ModelProto:
        """A private copy with its weights, and with functions expanded."""
        model = onnx.load(self.path, format="protobuf", load_external_data=False)
        if model.functions:
            model = inliner.inline_local_functions(model)
        onnx.load_external_data_for_model(model, str(self.path.parent))
        return model

    @cached_property
    def precision(self) -> str:
        nodes = list(editing.all_nodes(self.model))
        if any(_QUANTISED.search(node.op_type) for node in nodes):
            return "int8"
        kinds = {tensor.data_type for tensor in editing.all_tensors(self.model)}
        kinds |= {editing.attribute(node, "to", 0) for node in nodes if node.op_type == "Cast"}
        kinds |= {item.type.tensor_type.elem_type for item in self.inputs.values()}
        return "fp16" if TensorProto.FLOAT16 in kinds else "fp32"

    @cached_property
    def _data_ends(self) -> dict[str, int]:
        """How long each external data file must be."""
        ends: dict[str, int] = {}
        for tensor in editing.external_tensors(self.model):
            entry = {item.key: item.value for item in tensor.external_data}
            end = int(entry.get("offset", 0)) + int(
                entry.get("length", editing.tensor_bytes(tensor))
            )
            location = entry.get("location", "")
            ends[location] = max(end, ends.get(location, 0))
        return ends

    def _data_problem(self, location: str) -> str:
        folder, needed = self.path.parent, self._data_ends[location]
        file = folder / location
        if not stays_inside(location):
            return (
                "points outside the model's folder. Save the model again with its data beside it."
            )
        if not file.is_file():
            return f"is missing from {folder}. Copy it together with the model."
        if not file.resolve().is_relative_to(folder.resolve()):
            return "is a link out of the model's folder. Copy the files with `cp -L`."
        if (size := file.stat().st_size) < needed:
            return f"is cut short: {size:,} bytes of {needed:,}. Copy it again."
        return ""

    def data_problems(self) -> list[str]:
        return [f"{name} {why}" for name in self._data_ends if (why := self._data_problem(name))]

    def data_files(self) -> dict[str, Path]:
        sound = [name for name in self._data_ends if not self._data_problem(name)]
        return {Path(name).as_posix(): self.path.parent / name for name in sound}

    def checker_problems(self) -> list[str]:
        try:
            onnx.checker.check_model(self.path, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            return [" ".join(str(error).split())[:600]]
        return []

    def training_nodes(self) -> list[str]:
        """onnxruntime's optimiser removes some of these, which hides them from any comparison."""
        known = editing.constants(self.model)
        found = []
        for node in editing.all_nodes(self.model):
            if node.op_type == "Dropout" and len(node.input) > 2 and node.input[2]:
                ratio, training = (editing.small_value(known.get(name)) for name in node.input[1:])
                if all(value is None or value.any() for value in (ratio, training)):
                    found.append(f"{editing.label(node)} is in training mode")
            elif node.op_type == "BatchNormalization":
                if editing.attribute(node, "training_mode", 0) or len(node.output) > 1:
                    found.append(f"{editing.label(node)} is in training mode")
            elif _RANDOM.match(node.op_type):
                found.append(f"{editing.label(node)} draws random numbers")
        return found

    def unread_inputs(self) -> list[str]:
        """Inputs whose values reach no output."""
        read = editing.feeding(self.model.graph.node, self.outputs, shapes=False)
        return [name for name in self.inputs if name not in read]


def declared_dims(value: onnx.ValueInfoProto) -> list[int | str] | None:
    """A number for a fixed axis, a name or "" for a dynamic one. None if no shape is declared."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    dims = value.type.tensor_type.shape.dim
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in dims]


def declared_dtype(value: onnx.ValueInfoProto) -> str:
    kind = value.type.tensor_type.elem_type
    return str(onnx.helper.tensor_dtype_to_np_dtype(kind)) if kind else "not a tensor"
