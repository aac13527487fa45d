"""Adds outputs, called taps, that summarise a graph's inner tensors.

The tensors themselves would not all fit in memory, but the summaries can be fetched in one run.
Each `tap_` function changes the model in place, and returns the names of its new outputs.
"""

import numpy as np
import onnx_ir as ir

from qualify.graph.editing import FLOAT32, derive, element_types

SAMPLED_VALUES = 8192  # A sample of a tensor has at most this many values.
_PAST_ANY_END = 2**62


def _expose(model: ir.Model, value: ir.Value, dtype: ir.DataType) -> str:
    """Make a tensor an output of the model, and return its name."""
    value.dtype = dtype
    model.graph.outputs.append(value)
    return str(value.name)


def tap_extremes(model: ir.Model, values: list[ir.Value]) -> list[str]:
    """Add three outputs for each tensor: its maximum, its minimum, and its sum to show a NaN."""
    names = []
    for value in values:
        for op in ("ReduceMax", "ReduceMin", "ReduceSum"):
            reduced = derive(value, f"{value.name}/{op}", op, keepdims=0)
            names.append(_expose(model, reduced, FLOAT32))
    return names


def pickers(model: ir.Model, dtypes: dict[str | None, ir.DataType]) -> list[ir.Node]:
    """Return the nodes whose ties may be broken in another way than PyTorch's.

    Those are each TopK, and each ArgMax or ArgMin of floats.
    """
    nodes = []
    for node in model.graph:
        if node.op_type in ("TopK", "ArgMax", "ArgMin") and node.inputs[0]:
            takes_floats = dtypes.get(node.inputs[0].name, FLOAT32).is_floating_point()
            if takes_floats or node.op_type == "TopK":
                nodes.append(node)
    return nodes


def tap_picks(model: ir.Model) -> list[str]:
    """Add an output for the indices that each of the model's `pickers` picks."""
    names = []
    for node in pickers(model, element_types(model)):
        indices = node.outputs[-1]
        copy = derive(indices, f"{indices.name}/picked", "Identity")
        names.append(_expose(model, copy, ir.DataType.INT64))
    return names


def sampled(values: np.ndarray) -> np.ndarray:
    """Return the elements of an array that `tap_samples` would keep of a tensor of its size."""
    # The stride is odd, so that it does not keep to a few channels of a width such as 512.
    stride = values.size // SAMPLED_VALUES * 2 + 1
    return values.reshape(-1)[::stride]


def tap_samples(model: ir.Model) -> list[str]:
    """Add two outputs for each computed FP32 tensor: its size, and an even sample of its values."""
    dtypes = element_types(model)
    computed = [
        value for node in model.graph if node.op_type != "Constant" for value in node.outputs
    ]
    flat_shape = _add_number(model, -1)
    zero = _add_number(model, 0)
    one = _add_number(model, 1)
    two = _add_number(model, 2)
    end = _add_number(model, _PAST_ANY_END)
    quota = _add_number(model, SAMPLED_VALUES)

    names = []
    for value in computed:
        if dtypes.get(value.name) != FLOAT32:
            continue
        flat = derive(value, f"{value.name}/flat", "Reshape", flat_shape)
        size = derive(flat, f"{value.name}/size", "Shape")
        # The graph works out the same stride as `sampled` does.
        quotient = derive(size, f"{value.name}/step/Div", "Div", quota)
        doubled = derive(quotient, f"{value.name}/step/Mul", "Mul", two)
        stride = derive(doubled, f"{value.name}/step/Add", "Add", one)
        sample = derive(flat, f"{value.name}/sample", "Slice", zero, end, zero, stride)
        names.append(_expose(model, size, ir.DataType.INT64))
        names.append(_expose(model, sample, FLOAT32))
    model.graph.sort()
    return names


def _add_number(model: ir.Model, number: int) -> ir.Value:
    """Add an initializer that is a vector of one integer, and return it."""
    value = ir.val(f"tap/{number}", const_value=ir.tensor([number]))
    model.graph.register_initializer(value)
    return value
