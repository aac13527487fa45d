"""Makes a graph's few bfloat16 operations runnable on a CPU, with the same rounding."""

import onnx_ir as ir

_BFLOAT16 = ir.DataType.BFLOAT16
_FLOAT = ir.DataType.FLOAT
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg")


def compute_in_float(model: ir.Model) -> None:
    """Rewrite bfloat16 arithmetic to run in FP32 and round each result, as PyTorch does on a CPU.

    onnxruntime can cast and move bfloat16 values, but has no kernels that compute with them.
    """
    for node in list(model.graph):
        if node.op_type not in _ARITHMETIC or node.outputs[0].dtype != _BFLOAT16:
            continue
        result = node.outputs[0]
        name = result.name
        casts = [
            _cast(value, f"{name}/input{index}", _FLOAT) for index, value in enumerate(node.inputs)
        ]
        exact = ir.val(f"{name}/exact")
        operands = [cast.outputs[0] for cast in casts]
        computed = ir.node(node.op_type, operands, outputs=[exact], name=node.name)
        rounded = _cast(exact, f"{name}/rounded", _BFLOAT16)
        ir.convenience.replace_nodes_and_values(
            model.graph, node, [node], [*casts, computed, rounded], [result], rounded.outputs
        )


def _cast(value: ir.Value | None, name: str, dtype: ir.DataType) -> ir.Node:
    """Return a Cast node that is in no graph yet, and whose output is called `name`."""
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[ir.val(name)], name=f"{name}/Cast")
