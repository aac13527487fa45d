"""Lets a decoder's cache of keys and values stay in FP16 from call to call.

That halves its memory and saves two casts of it at every step. It is done only for a tensor that
every part computes in FP16, so no value changes.
"""

from collections.abc import Iterable

import onnx_ir as ir

from qualify.graph import editing
from qualify.graph.editing import FULL, HALF
from qualify.portable.runners.script import Script


def narrow_cache(models: dict[str, ir.Model], script: Script) -> None:
    """Change the parts' inputs and outputs in place. `models` are the converted parts, by name."""
    for state in {name for binding in script.steps for name in binding.carried}:
        made = [(own.part, own.carried[state]) for own in script.steps if state in own.carried]
        read = [(own.part, own.inputs[state]) for own in script.steps if state in own.inputs]
        outputs = [_named(models[part].graph.outputs, name) for part, name in dict.fromkeys(made)]
        if all(map(_is_widened, outputs)):
            for value in outputs:
                _narrow_output(value)
            for part, name in dict.fromkeys(read):
                _narrow_input(_named(models[part].graph.inputs, name))


def _named(values: Iterable[ir.Value], name: str) -> ir.Value:
    return next(value for value in values if value.name == name)


def _is_widened(output: ir.Value) -> bool:
    """Whether it is only the FP32 copy of a tensor that the conversion made FP16."""
    node = output.producer()
    source = node.inputs[0] if node and node.op_type == "Cast" else None
    return bool(source and source.meta.get("is_half"))


def _narrow_output(wide: ir.Value) -> None:
    cast, name = wide.producer(), wide.name
    assert cast and cast.graph and cast.inputs[0]
    graph, narrow = cast.graph, cast.inputs[0]
    graph.outputs[list(graph.outputs).index(wide)] = narrow
    wide.name = f"{name}/full"
    narrow.name, narrow.dtype, narrow.shape = name, HALF, wide.shape
    if not wide.uses():
        graph.remove(cast, safe=True)


def _narrow_input(value: ir.Value) -> None:
    for node in list(value.consumers()):
        if node.op_type == "Cast" and node.attributes.get_int("to") == HALF and node.graph:
            if node.outputs[0].is_graph_output():
                continue
            node.outputs[0].replace_all_uses_with(value)
            node.graph.remove(node, safe=True)
        elif node.op_type not in ("Cast", "Shape"):
            name = f"{value.name}/full/{editing.name_of(node)}"
            wide = editing.derive(value, name, "Cast", to=int(FULL))
            for at in [at for at, own in enumerate(node.inputs) if own is value]:
                node.replace_input_with(at, wide)
    value.dtype = HALF
