"""Keeps onnxruntime's integer matrix multiplications exact when its optimiser is off.

On x86 without VNNI, the kernel for unsigned inputs and signed weights saturates. The optimiser
avoids that by making the weights unsigned, and so does this module. Adding 128 to both a weight and
its zero point changes no result.
"""

import numpy as np
import onnx_ir as ir

from qualify.graph import editing

# The indices of each operator's weight and of the weight's zero point, among its inputs.
_WEIGHT_INPUTS = {
    "MatMulInteger": (1, 3),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), (3, 5)),
}
_SIGN_BIT = 128  # Flipping it adds 128 to an INT8 whose bits are then read as a UINT8.


def make_weights_unsigned(model: ir.Model) -> None:
    """Turn into UINT8, in place, each stored INT8 weight that multiplies a UINT8 input."""
    nodes = [node for node in model.graph if node.op_type in _WEIGHT_INPUTS]
    dtypes = editing.element_types(model) if nodes else {}
    for node in nodes:
        signed = _signed_constants(node)
        if len(signed) != 2:  # The weight and its zero point must change together.
            continue
        data = node.inputs[0]
        if data is None or dtypes.get(data.name) != ir.DataType.UINT8:
            continue
        for index, tensor in signed.items():
            name = f"{node.outputs[0].name}/{index}"
            unsigned = np.asarray(tensor.numpy().view(np.uint8) ^ _SIGN_BIT, np.uint8)
            value = ir.val(name, const_value=ir.tensor(unsigned, name=name))
            model.graph.register_initializer(value)
            node.replace_input_with(index, value)


def _signed_constants(node: ir.Node) -> dict[int, ir.TensorProtocol]:
    """Return those of a node's weight and zero point that are stored as INT8, by their indices."""
    signed = {}
    for index, value in enumerate(node.inputs):
        tensor = editing.constant(value) if index in _WEIGHT_INPUTS[node.op_type] else None
        if tensor is not None and tensor.dtype == ir.DataType.INT8:
            signed[index] = tensor
    return signed
