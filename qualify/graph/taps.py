"""Adds outputs that summarise a graph's inner tensors, small enough to fetch all at once."""

import numpy as np
import onnx_ir as ir

from qualify.graph.editing import FULL, derive, element_types

SAMPLED_VALUES = 8192


def _expose(model: ir.Model, value: ir.Value, kind: ir.DataType) -> str:
    value.dtype = kind
    model.graph.outputs.append(value)
    return str(value.name)


def tap_extremes(model: ir.Model, values: list[ir.Value]) -> list[str]:
    """Outputs for each tensor's maximum, minimum and sum. The sum shows a NaN."""
    return [
        _expose(model, derive(value, f"{value.name}/{op}", op, keepdims=0), FULL)
        for value in values
        for op in ("ReduceMax", "ReduceMin", "ReduceSum")
    ]


def pickers(model: ir.Model, kinds: dict[str | None, ir.DataType]) -> list[ir.Node]:
    """The nodes whose ties may be broken in another way than PyTorch's."""
    nodes = (node for node in model.graph if node.op_type in ("TopK", "ArgMax", "ArgMin"))
    taken = ((node, kinds.get(node.inputs[0].name, FULL)) for node in nodes if node.inputs[0])
    return [node for node, kind in taken if kind.is_floating_point() or node.op_type == "TopK"]


def tap_picks(model: ir.Model) -> list[str]:
    """Outputs for the indices that those nodes pick."""
    picked = (node.outputs[-1] for node in pickers(model, element_types(model)))
    copies = (derive(value, f"{value.name}/picked", "Identity") for value in picked)
    return [_expose(model, value, ir.DataType.INT64) for value in copies]


def sampled(values: np.ndarray) -> np.ndarray:
    """The elements that `tap_samples` would keep."""
    return values.reshape(-1)[:: values.size // SAMPLED_VALUES * 2 + 1]


def tap_samples(model: ir.Model) -> list[str]:
    """Outputs for each float tensor's size and an even sample of its values."""
    kinds, names = element_types(model), []
    made = [value for node in model.graph if node.op_type != "Constant" for value in node.outputs]
    flat, zero, one, two, end, quota = constants = [
        ir.val(f"tap/{number}", const_value=ir.tensor([number]))
        for number in (-1, 0, 1, 2, 2**62, SAMPLED_VALUES)
    ]
    for value in constants:
        model.graph.register_initializer(value)
    for value in (value for value in made if kinds.get(value.name) == FULL):
        line = derive(value, f"{value.name}/flat", "Reshape", flat)
        size = step = derive(line, f"{value.name}/size", "Shape")
        for op, operand in (("Div", quota), ("Mul", two), ("Add", one)):
            step = derive(step, f"{value.name}/step/{op}", op, operand)
        sample = derive(line, f"{value.name}/sample", "Slice", zero, end, zero, step)
        names += [_expose(model, size, ir.DataType.INT64), _expose(model, sample, FULL)]
    model.graph.sort()
    return names
