"""A pytest plugin that saves each distinct batch that a run feeds to onnxruntime."""

from pathlib import Path

import numpy as np

from qualify.cases.case import digest
from qualify.device.runtime import Runner

_run = Runner.run


def _recording(self, inputs):
    Path("recorded").mkdir(exist_ok=True)
    np.savez(f"recorded/{digest(inputs)}.npz", **inputs)
    return _run(self, inputs)


Runner.run = _recording
