"""Runs an ONNX file with onnxruntime, and turns its errors into a readable `RuntimeFault`."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Collection, Sequence

import numpy as np

from ..arrays import Arrays
from .runner import RuntimeFault

CPU = "CPUExecutionProvider"
_DTYPES = {"float": "float32", "double": "float64"}  # ONNX's other names are also numpy's.
_LOG_ONLY_FATAL = 4  # Every lesser error also arrives as an exception.
_MOST_LETTERS = 500  # Of an error's message.


def session_options(threads: int = 0, optimise: bool = True) -> Any:
    """Return the `SessionOptions` for a runner. With `threads` at 0, onnxruntime chooses."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = _LOG_ONLY_FATAL
    options.intra_op_num_threads = threads
    # Idle threads that spin would take cores from PyTorch.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # The variable that stops PyTorch's threads from spinning does so for these too.
    if os.environ.get("OMP_WAIT_POLICY", "").upper() == "PASSIVE":
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # The default integer kernels saturate on some x86 processors, which says nothing of a Jetson.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


class OnnxRuntimeRunner:
    """A `Runner` with one onnxruntime session, which never switches provider after an error."""

    def __init__(self, path: Path, options: Any, providers: Sequence[Any] = (CPU,)) -> None:
        import onnxruntime as ort

        try:
            self.session = ort.InferenceSession(str(path), options, providers=list(providers))
        except Exception as error:
            raise RuntimeFault(_readable(error)) from None
        self.session.disable_fallback()
        self.description = "onnxruntime's CPU provider" if providers[0] == CPU else "onnxruntime"
        # Where a loop's state is kept between calls. It is empty for ordinary memory.
        self.device = "" if self.session.get_providers()[0] == CPU else "cuda"
        self._onnx_types = {item.name: item.type for item in self.session.get_inputs()}
        self._dtypes = {name: _numpy_dtype(type_) for name, type_ in self._onnx_types.items()}
        self._outputs = [item.name for item in self.session.get_outputs()]

    def run(self, feed: Arrays, kept: Collection[str] = ()) -> Arrays:
        """Return every output. With a GPU provider, those in `kept` stay on the GPU."""
        try:
            is_fed_from_device = any(isinstance(value, _OnDevice) for value in feed.values())
            if self.device and (kept or is_fed_from_device):
                return self._run_with_io_binding(feed, kept)
            typed = {name: np.asarray(array, self._dtypes[name]) for name, array in feed.items()}
            return dict(zip(self._outputs, self.session.run(self._outputs, typed)))
        except Exception as error:
            raise RuntimeFault(_readable(error)) from None

    def _run_with_io_binding(self, feed: Arrays, kept: Collection[str]) -> dict[str, Any]:
        """Run so that state is not copied to and from the GPU between calls."""
        binding = self.session.io_binding()
        arrays = {}  # These must outlive the run, since the binding holds only their addresses.
        for name, value in feed.items():
            if isinstance(value, _OnDevice) and value.value.data_type() == self._onnx_types[name]:
                binding.bind_ortvalue_input(name, value.value)
            else:
                arrays[name] = np.asarray(value, self._dtypes[name], order="C")
                binding.bind_cpu_input(name, arrays[name])
        for name in self._outputs:
            binding.bind_output(name, self.device if name in kept else "cpu")
        self.session.run_with_iobinding(binding)
        return {
            name: _OnDevice(output, binding) if name in kept else output.numpy()
            for name, output in zip(self._outputs, binding.get_outputs())
        }


class _OnDevice:
    """An output that is still where the provider made it. `np.asarray` fetches it."""

    def __init__(self, value: Any, owner: object) -> None:
        self.value = value  # An OrtValue.
        self._owner = owner  # The binding, which must live as long as the value is used.

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.value.numpy(), dtype)


def _numpy_dtype(onnx_type: str) -> str:
    """Return numpy's name for a type such as "tensor(float)"."""
    element_type = onnx_type[len("tensor(") : -1]
    return _DTYPES.get(element_type, element_type)


def _readable(error: Exception) -> str:
    """Return onnxruntime's message without its status codes and C++ signatures."""
    text = " ".join(str(error).split())
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
    text = re.sub(r"Load model from .*? failed:\s*", "", text)
    text = re.sub(r"\S+\.(?:h|cc):\d+ .*?::\w+\(.*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    text = re.sub(
        r"Non-zero status code returned while running (\w+) node\. Name:'(.*?)' Status Message:",
        r"\1 node '\2' crashed:",
        text,
    )
    return text.replace(" Please fix either the inputs/outputs or the model.", "")[:_MOST_LETTERS]
