"""Lets a decoder's cache of keys and values stay in FP16 from call to call.

A converted file has FP32 inputs and outputs, so its cache would be cast up at the end of every
step, and down again at the start of the next. Passing it in FP16 saves both casts and halves its
memory. This is done only for a tensor that every part (file) computes in FP16, so no value changes.
"""

from collections.abc import Iterable

import onnx_ir as ir

from qualify.graph import editing
from qualify.graph.editing import FLOAT16, FLOAT32
from qualify.portable.runners.script import Script


def narrow_cache(models: dict[str, ir.Model], script: Script) -> None:
    """Make the cache's inputs and outputs FP16, in place.

    `models` are the converted parts by name, and `script` says which tensors they carry.
    """
    carried_names = {name for binding in script.steps for name in binding.carried}
    for carried in carried_names:
        # Each is a part, with the name that its file has for the tensor.
        writers = []
        readers = []
        for binding in script.steps:
            if carried in binding.carried:
                writers.append((binding.part, binding.carried[carried]))
            if carried in binding.inputs:
                readers.append((binding.part, binding.inputs[carried]))

        # Two kinds of call may use one file, which must be changed only once.
        outputs = [
            _named(models[part].graph.outputs, name) for part, name in dict.fromkeys(writers)
        ]
        if all(_is_widened(output) for output in outputs):
            for output in outputs:
                _narrow_output(output)
            for part, name in dict.fromkeys(readers):
                _narrow_input(_named(models[part].graph.inputs, name))


def _named(values: Iterable[ir.Value], name: str) -> ir.Value:
    return next(value for value in values if value.name == name)


def _is_widened(output: ir.Value) -> bool:
    """Return whether an output is only the FP32 copy of a tensor that the conversion made FP16."""
    node = output.producer()
    source = node.inputs[0] if node and node.op_type == "Cast" else None
    return bool(source and source.meta.get("is_half"))  # `graph.half.to_half` leaves this note.


def _narrow_output(wide: ir.Value) -> None:
    """Replace an FP32 output by the FP16 tensor that it is cast from, under the same name."""
    cast = wide.producer()
    assert cast and cast.graph and cast.inputs[0]
    graph = cast.graph
    narrow = cast.inputs[0]
    name = wide.name
    graph.outputs[list(graph.outputs).index(wide)] = narrow
    wide.name = f"{name}/full"
    narrow.name = name
    narrow.dtype = FLOAT16
    narrow.shape = wide.shape
    if not wide.uses():
        graph.remove(cast, safe=True)


def _narrow_input(value: ir.Value) -> None:
    """Make an FP32 input FP16. Its casts to FP16 go, and a reader that needs FP32 gets a cast."""
    for node in list(value.consumers()):
        if node.op_type == "Cast" and node.attributes.get_int("to") == FLOAT16 and node.graph:
            if node.outputs[0].is_graph_output():
                continue
            node.outputs[0].replace_all_uses_with(value)
            node.graph.remove(node, safe=True)
        elif node.op_type not in ("Cast", "Shape"):
            name = f"{value.name}/full/{editing.name_of(node)}"
            wide = editing.derive(value, name, "Cast", to=int(FLOAT32))
            indices = [index for index, operand in enumerate(node.inputs) if operand is value]
            for index in indices:
                node.replace_input_with(index, wide)
    value.dtype = FLOAT16
