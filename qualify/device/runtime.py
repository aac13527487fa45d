"""An onnxruntime session that is fed by the task's names, whatever the file calls them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from .rules import Arrays

CPU = "CPUExecutionProvider"
_DTYPES = {"float": "float32", "double": "float64"}


class RuntimeFault(Exception):
    """onnxruntime refused to load or run the file."""


@dataclass(frozen=True)
class Binding:
    """The task's tensor names, mapped to the file's."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    zeros: dict[str, str] = field(default_factory=dict)  # File input -> task input of its shape.


def session_options(threads: int = 0, optimise: bool = True) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    # Idle threads that spin would take cores from PyTorch.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


class Runner:
    def __init__(
        self, path: Path, binding: Binding, options: Any, providers: Sequence[Any] = (CPU,)
    ) -> None:
        import onnxruntime as ort

        self.binding = binding
        try:
            self.session = ort.InferenceSession(str(path), options, providers=list(providers))
        except Exception as error:
            raise RuntimeFault(_readable(error)) from None
        self.session.disable_fallback()
        kinds = {item.name: item.type[len("tensor(") : -1] for item in self.session.get_inputs()}
        self._dtypes = {name: _DTYPES.get(kind, kind) for name, kind in kinds.items()}

    def run(self, inputs: Arrays) -> Arrays:
        outputs = self.binding.outputs
        return dict(zip(outputs, self.fetch(inputs, list(outputs.values()))))

    def fetch(self, inputs: Arrays, tensors: list[str]) -> list[np.ndarray]:
        feed = {theirs: inputs[ours] for ours, theirs in self.binding.inputs.items()}
        feed.update(
            {name: np.zeros_like(inputs[like]) for name, like in self.binding.zeros.items()}
        )
        try:
            typed = {name: array.astype(self._dtypes[name]) for name, array in feed.items()}
            return self.session.run(tensors, typed)
        except Exception as error:
            raise RuntimeFault(_readable(error)) from None


def _readable(error: Exception) -> str:
    """The message without status codes and C++ signatures."""
    text = " ".join(str(error).split())
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
    text = re.sub(r"Load model from .*? failed:\s*", "", text)
    text = re.sub(r"\S+\.(?:h|cc):\d+ .*?::\w+\(.*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    text = re.sub(
        r"Non-zero status code returned while running (\w+) node\. Name:'(.*?)' Status Message:",
        r"\1 node '\2' crashed:",
        text,
    )
    return text.replace(" Please fix either the inputs/outputs or the model.", "")[:500]
