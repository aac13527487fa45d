"""An ONNX file as TensorRT would see it, read without the `onnx` package."""

from collections import defaultdict, namedtuple

import numpy as np
import onnxruntime as ort

from ._basics import MAJOR, DataType

Node = namedtuple("Node", "name operator outputs")
_INDEX = DataType.INT32 if MAJOR == 8 else DataType.INT64
# ONNX's name and number for a type, numpy's name, and what TensorRT makes of it.
_TYPES = [
    ("float", 1, "float32", DataType.FLOAT),
    ("uint8", 2, "uint8", DataType.UINT8),
    ("int8", 3, "int8", DataType.INT8),
    ("int32", 6, "int32", DataType.INT32),
    ("int64", 7, "int64", _INDEX),
    ("bool", 9, "bool", DataType.BOOL),
    ("float16", 10, "float16", DataType.HALF),
    ("double", 11, "float64", DataType.FLOAT),
]
_BY_NAME = {f"tensor({name})": (dtype, kind) for name, _, dtype, kind in _TYPES}
_BY_NUMBER = {number: kind for _, number, _, kind in _TYPES}
NUMPY = {kind: np.dtype(dtype) for _, _, dtype, kind in reversed(_TYPES)}
_WRITES = {
    **dict.fromkeys(["Shape", "Size", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression"], _INDEX),
    **dict.fromkeys(["Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"], DataType.BOOL),
    **dict.fromkeys(["IsNaN", "IsInf"], DataType.BOOL),
    "QuantizeLinear": DataType.INT8,
}


class Model:
    def __init__(self, path):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        self.inputs = {tensor.name: tensor for tensor in self._session.get_inputs()}
        self.outputs = {tensor.name: tensor for tensor in self._session.get_outputs()}
        self.tensors = {**self.inputs, **self.outputs}
        self.types = {name: _BY_NAME[tensor.type][1] for name, tensor in self.tensors.items()}
        self.nodes, self.shape_tensors = [], set()
        self._from_data = set()  # Tensors whose shape may depend on the values fed.
        self._read(_fields(_fields(memoryview(path.read_bytes()))[7][0]))

    def shape(self, name):
        return [size if isinstance(size, int) else -1 for size in self.tensors[name].shape]

    def run(self, feed):
        typed = {n: array.astype(_BY_NAME[self.inputs[n].type][0]) for n, array in feed.items()}
        return dict(zip(self.outputs, self._session.run(None, typed)))

    def output_shapes(self, feed):
        """What TensorRT knows from the shapes fed alone, with -1 for the rest."""
        given = {size for tensor in self.inputs.values() for size in tensor.shape if size}
        known = {name: list(array.shape) for name, array in self.run(feed).items()}
        for name in self._from_data & known.keys():
            for place, size in enumerate(self.outputs[name].shape):
                if not isinstance(size, int) and size not in given:
                    known[name][place] = -1
        return known

    def _read(self, graph):
        for weights in map(_fields, graph[5]):
            self.types[_text(weights[8][0])] = _BY_NUMBER.get(weights[2][0])
        for node in map(_fields, graph[1]):
            inputs, outputs = list(map(_text, node[1])), list(map(_text, node[2]))
            operator = _text(node[4][0])
            kind = self._type_written(operator, inputs, map(_fields, node[5]))
            for place, name in enumerate(outputs):
                self.types.setdefault(name, _INDEX if (operator, place) == ("TopK", 1) else kind)
            if operator in ("NonZero", "NonMaxSuppression") or self._from_data & set(inputs):
                self._from_data.update(outputs)
            if operator in ("Reshape", "Expand", "ConstantOfShape"):
                self.shape_tensors.add(inputs[-1])
            if operator == "Shape":
                self.shape_tensors.add(outputs[0])
            if operator != "Constant":
                name = "".join(map(_text, node[3])) or f"node_of_{outputs[0]}"
                self.nodes.append(Node(name, operator, outputs))

    def _type_written(self, operator, inputs, attributes):
        for attribute in attributes:
            if _text(attribute[1][0]) == "to":
                return _BY_NUMBER.get(attribute[3][0])
            if _text(attribute[1][0]) == "value":
                return _BY_NUMBER.get(_fields(attribute[5][0])[2][0])
        like = inputs[1:] if operator in ("Where", "DequantizeLinear") else inputs
        return _WRITES.get(operator, self.types.get(like[0]) if like else None)


def _text(data):
    return bytes(data).decode()


def _fields(message):
    """A protobuf message's values, by field number."""
    fields, at = defaultdict(list), 0
    while at < len(message):
        key, at = _varint(message, at)
        wire = key & 7
        value, at = _varint(message, at) if wire in (0, 2) else ({1: 8, 5: 4}[wire], at)
        if wire:
            value, at = message[at : at + value], at + value
        fields[key >> 3].append(value)
    return fields


def _varint(message, at):
    value = shift = 0
    while True:
        value |= (message[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if message[at - 1] < 0x80:
            return value, at
