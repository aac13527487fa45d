"""Finds the inputs whose values decide a shape. TensorRT needs a range for such values."""

import onnx_ir as ir

_EVERY_INPUT = slice(None)
_ALL_BUT_THE_FIRST = slice(1, None)
# Which of an operator's inputs TensorRT must know before it runs.
_SIZE_OPERANDS = {
    **dict.fromkeys(("Range", "ConstantOfShape"), _EVERY_INPUT),
    **dict.fromkeys(
        ("Reshape", "Expand", "Slice", "Tile", "Split", "TopK", "CumSum"), _ALL_BUT_THE_FIRST
    ),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), _EVERY_INPUT),
    "Pad": slice(1, None, 2),  # `pads` and `axes`.
    "Resize": slice(3, 4),  # `sizes`.
}
# A size is followed back through these. Past any other, TensorRT may instead find it in mid-run.
_SIZE_ARITHMETIC = {
    *("Identity", "Cast", "Concat", "Squeeze", "Unsqueeze", "Reshape", "Gather", "Slice"),
    *("Add", "Sub", "Mul", "Div", "Min", "Max"),
}


def shape_inputs(graph: ir.Graph) -> list[str]:
    """Return the names of the graph's inputs whose values, and not only shapes, give a size."""
    pending: list[ir.Value | None] = []
    for node in graph.all_nodes():
        if node.op_type in _SIZE_OPERANDS:
            pending += node.inputs[_SIZE_OPERANDS[node.op_type]]
    sizes = set()
    while pending:
        value = pending.pop()
        if value is None or value in sizes:
            continue
        sizes.add(value)
        producer = value.producer()
        if producer and producer.op_type in _SIZE_ARITHMETIC:
            pending += producer.inputs
    return [
        str(value.name) for value in graph.inputs if value in sizes and not value.is_initializer()
    ]
