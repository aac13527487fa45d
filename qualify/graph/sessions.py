"""Opens an onnxruntime session on a graph that was changed in memory."""

import tempfile
from pathlib import Path

import onnx_ir as ir

from qualify.graph import editing
from qualify.portable.runners.onnxruntime import OnnxRuntimeRunner, session_options
from qualify.portable.runners.runner import Runner


def open_copy(model: ir.Model, threads: int) -> Runner:
    """Return a runner for the model as it is now. Later changes to the model do not reach it.

    onnxruntime's optimiser is off, because it would undo changes such as a pair of casts.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        path = Path(scratch, "model.onnx")
        editing.save(model, path, external=True)
        return OnnxRuntimeRunner(path, session_options(threads, optimise=False))
