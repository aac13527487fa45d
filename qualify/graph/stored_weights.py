"""Tells whether a graph holds given weights, under any name and in any layout."""

import numpy as np
import onnx_ir as ir

from qualify.graph import editing

# A copy is the same but for the last few bits of FP32.
_RTOL = 1e-6
_ATOL = 1e-7


def holds(model: ir.Model, weights: np.ndarray) -> bool:
    """Return whether some FP32 or FP16 tensor of the model has the values of `weights`.

    Exporters transpose and rename weights, so only their sorted values are compared.
    """
    wanted = np.sort(weights, axis=None)
    for tensor in editing.tensors(model):
        if tensor.size == wanted.size and tensor.dtype in (editing.FLOAT32, editing.FLOAT16):
            stored = np.sort(tensor.numpy(), axis=None)
            if np.allclose(stored, wanted.astype(stored.dtype), rtol=_RTOL, atol=_ATOL):
                return True
    return False
