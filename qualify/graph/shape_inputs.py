"""Finds the inputs whose values decide a shape. TensorRT needs a range for such values."""

import onnx_ir as ir

_SIZE_OPERANDS = {
    **dict.fromkeys(("Range", "ConstantOfShape"), slice(None)),
    **dict.fromkeys(
        ("Reshape", "Expand", "Slice", "Tile", "Split", "TopK", "CumSum"), slice(1, None)
    ),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), slice(None)),
    "Pad": slice(1, None, 2),
    "Resize": slice(3, 4),
}
# Past any other operator, TensorRT may instead find the size in mid-run.
_SIZE_ARITHMETIC = {
    *("Identity", "Cast", "Concat", "Squeeze", "Unsqueeze", "Reshape", "Gather", "Slice"),
    *("Add", "Sub", "Mul", "Div", "Min", "Max"),
}


def shape_inputs(graph: ir.Graph) -> list[str]:
    pending = [
        value
        for node in graph.all_nodes()
        for value in node.inputs[_SIZE_OPERANDS.get(node.op_type, slice(0))]
    ]
    sizes = set()
    while pending:
        if (value := pending.pop()) and value not in sizes:
            sizes.add(value)
            if (maker := value.producer()) and maker.op_type in _SIZE_ARITHMETIC:
                pending += maker.inputs
    return [str(v.name) for v in graph.inputs if v in sizes and not v.is_initializer()]
