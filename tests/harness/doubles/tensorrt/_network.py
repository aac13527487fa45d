"""The parser, and the network that it fills with one layer for each node."""

import weakref
from pathlib import Path

from ._basics import (
    MAJOR,
    Closed,
    DataType,
    Dims,
    ILogger,
    expectation_for,
    fail,
    log,
    register,
    switch,
)
from ._model import Model


class ITensor(Closed):
    def __init__(self, model, name):
        self._model, self._name = model, name

    name = property(lambda self: self._name)
    dtype = property(lambda self: self._model.types[self._name])
    shape = property(lambda self: Dims(self._model.shape(self._name)))
    is_shape_tensor = property(lambda self: self._name in self._model.shape_tensors)


class ILayer(Closed):
    def __init__(self, model, node):
        self._node, self._output_types = node, {}
        self._outputs = [ITensor(model, name) for name in node.outputs]

    name = property(lambda self: self._node.name)
    num_outputs = property(lambda self: len(self._outputs))

    def get_output(self, index):
        return self._outputs[index]

    if MAJOR < 11:
        precision = None

        def set_output_type(self, index, dtype):
            expectation_for(dtype, DataType)
            self._output_types[index] = dtype


class INetworkDefinition(Closed):
    def __init__(self, explicit_batch, strongly_typed):
        self._explicit_batch, self._strongly_typed = explicit_batch, strongly_typed
        self._inputs, self._layers, self._parser = [], [], lambda: None

    num_inputs = property(lambda self: len(self._inputs))
    num_layers = property(lambda self: len(self._layers))

    def __len__(self):
        return len(self._layers)

    def get_input(self, index):
        return self._inputs[index]

    def get_layer(self, index):
        return self._layers[index]


class _ParserError:
    def __init__(self, text):
        self._text = text

    def __str__(self):
        return f"In node 0 (parseGraph): UNSUPPORTED_NODE: {self._text}"


class OnnxParser(Closed):
    def __init__(self, network, logger):
        register(logger)
        self._network, self._errors = network, []

    num_errors = property(lambda self: len(self._errors))

    def get_error(self, index):
        return _ParserError(self._errors[index])

    def parse_from_file(self, model):
        expectation_for(model, str)
        network, path = self._network, Path(model)
        if not path.is_file():
            return fail(f"Failed to parse ONNX model from file: {model}")
        try:
            if switch("parser_error"):
                raise ValueError(switch("parser_error"))
            if not network._explicit_batch:
                raise ValueError("This parser only supports networks with an explicit batch.")
            parsed = Model(path)
        except Exception as error:
            self._errors.append(str(error))
            return False
        if MAJOR == 8:
            log(ILogger.WARNING, "TensorRT does not natively support INT64.")
        network._path, network._model, network._parser = path, parsed, weakref.ref(self)
        network._inputs = [ITensor(parsed, name) for name in parsed.inputs]
        network._layers = [ILayer(parsed, node) for node in parsed.nodes]
        return True
