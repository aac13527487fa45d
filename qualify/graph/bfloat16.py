"""Makes a graph's few bfloat16 operations runnable on a CPU, with the same rounding."""

import onnx_ir as ir

_BFLOAT16, _FLOAT = ir.DataType.BFLOAT16, ir.DataType.FLOAT
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg")


def compute_in_float(model: ir.Model) -> None:
    """Do bfloat16 arithmetic in FP32 and round each result, as PyTorch does on a CPU.

    onnxruntime can cast and move bfloat16 values, but has no kernels that compute with them.
    """
    for node in list(model.graph):
        if node.op_type not in _ARITHMETIC or node.outputs[0].dtype != _BFLOAT16:
            continue
        result, name = node.outputs[0], node.outputs[0].name
        casts = [_cast(value, f"{name}/input{at}", _FLOAT) for at, value in enumerate(node.inputs)]
        exact = ir.val(f"{name}/exact")
        operands = [cast.outputs[0] for cast in casts]
        computed = ir.node(node.op_type, operands, outputs=[exact], name=node.name)
        rounded = _cast(exact, f"{name}/rounded", _BFLOAT16)
        ir.convenience.replace_nodes_and_values(
            model.graph, node, [node], [*casts, computed, rounded], [result], rounded.outputs
        )


def _cast(value: ir.Value | None, name: str, dtype: ir.DataType) -> ir.Node:
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[ir.val(name)], name=f"{name}/Cast")
