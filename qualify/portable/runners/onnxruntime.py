"""Runs a file with onnxruntime."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Collection, Sequence

import numpy as np

from ..arrays import Arrays
from .runner import RuntimeFault

CPU = "CPUExecutionProvider"
_DTYPES = {"float": "float32", "double": "float64"}


def session_options(threads: int = 0, optimise: bool = True) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    # Idle threads that spin would take cores from PyTorch.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if os.environ.get("OMP_WAIT_POLICY", "").upper() == "PASSIVE":  # One setting serves both.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Its integer kernels saturate on some x86 processors, which says nothing of a Jetson.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


class OnnxRuntimeRunner:
    def __init__(self, path: Path, options: Any, providers: Sequence[Any] = (CPU,)) -> None:
        import onnxruntime as ort

        try:
            self.session = ort.InferenceSession(str(path), options, providers=list(providers))
        except Exception as error:
            raise RuntimeFault(_readable(error)) from None
        self.session.disable_fallback()
        self.description = "onnxruntime's CPU provider" if providers[0] == CPU else "onnxruntime"
        # Where state is kept.
        self.device = "" if self.session.get_providers()[0] == CPU else "cuda"
        self._types = {item.name: item.type for item in self.session.get_inputs()}
        kinds = {name: kind[len("tensor(") : -1] for name, kind in self._types.items()}
        self._dtypes = {name: _DTYPES.get(kind, kind) for name, kind in kinds.items()}
        self._outputs = [item.name for item in self.session.get_outputs()]

    def run(self, feed: Arrays, kept: Collection[str] = ()) -> Arrays:
        try:
            if self.device and (kept or any(isinstance(value, _Held) for value in feed.values())):
                return self._run_bound(feed, kept)
            typed = {name: np.asarray(array, self._dtypes[name]) for name, array in feed.items()}
            return dict(zip(self._outputs, self.session.run(self._outputs, typed)))
        except Exception as error:
            raise RuntimeFault(_readable(error)) from None

    def _run_bound(self, feed: Arrays, kept: Collection[str]) -> dict[str, Any]:
        bound, arrays = self.session.io_binding(), {}
        for name, given in feed.items():
            if isinstance(given, _Held) and given.value.data_type() == self._types[name]:
                bound.bind_ortvalue_input(name, given.value)
            else:  # The binding holds only the array's address.
                arrays[name] = np.asarray(given, self._dtypes[name], order="C")
                bound.bind_cpu_input(name, arrays[name])
        for name in self._outputs:
            bound.bind_output(name, self.device if name in kept else "cpu")
        self.session.run_with_iobinding(bound)
        values = zip(self._outputs, bound.get_outputs())
        return {n: _Held(value, bound) if n in kept else value.numpy() for n, value in values}


class _Held:
    """An output that is still where the provider made it."""

    def __init__(self, value: Any, owner: object) -> None:
        self.value, self._owner = value, owner

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.value.numpy(), dtype)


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
