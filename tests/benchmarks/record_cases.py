"""A pytest plugin that saves each distinct batch that a run feeds to onnxruntime."""

from pathlib import Path

import numpy as np

from qualify.cache.digest import digest
from qualify.portable.runners.onnxruntime import OnnxRuntimeRunner

_run = OnnxRuntimeRunner.run


def _recording(self, inputs, *rest):
    Path("recorded").mkdir(exist_ok=True)
    np.savez(f"recorded/{digest(inputs)}.npz", **inputs)
    return _run(self, inputs, *rest)


OnnxRuntimeRunner.run = _recording
