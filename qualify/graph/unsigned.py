"""Keeps onnxruntime's integer products exact when its optimiser is off.

On x86 without VNNI, the kernel for unsigned inputs and signed weights saturates. The optimiser
avoids that by making the weights unsigned, which changes no value.
"""

import numpy as np
import onnx_ir as ir

from qualify.graph import editing

# The places of each operator's weight and of its zero point.
_WEIGHTS = {
    "MatMulInteger": (1, 3),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), (3, 5)),
}


def make_weights_unsigned(model: ir.Model) -> None:
    nodes = [node for node in model.graph if node.op_type in _WEIGHTS]
    kinds = editing.element_types(model) if nodes else {}
    for node in nodes:
        places = _WEIGHTS[node.op_type]
        given = [editing.constant(value) for at, value in enumerate(node.inputs) if at in places]
        signed = [
            tensor for tensor in given if tensor is not None and tensor.dtype == ir.DataType.INT8
        ]
        if (
            len(signed) == 2
            and node.inputs[0]
            and kinds.get(node.inputs[0].name) == ir.DataType.UINT8
        ):
            for at, tensor in zip(places, signed):
                name, values = f"{node.outputs[0].name}/{at}", tensor.numpy().view(np.uint8) ^ 128
                value = ir.val(name, const_value=ir.tensor(np.asarray(values, np.uint8), name=name))
                model.graph.register_initializer(value)
                node.replace_input_with(at, value)
