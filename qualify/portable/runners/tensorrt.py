"""Runs an engine on TensorRT 8.5 to 11, with nothing that JetPack does not ship.

This has run against a test double only, never on hardware.
"""

from __future__ import annotations

import contextlib
import json
import math
from typing import Any, Collection

import numpy as np

from ..arrays import Arrays
from .build import Profile
from .cuda import Gpu, OnGpu
from .runner import RuntimeFault
from .shape_ranges import Range, fitting, refusal, shape_input_refusal, uncovered
from .tensorrt_builder import build_engine
from .tensorrt_module import explained, installed_version, load, require

__all__ = ["TensorRTRunner", "build_engine", "installed_version", "without_metadata"]

_ALIGNMENT = 256  # What TensorRT asks of any tensor's address.
# 8.5's own table, `nptype`, crashes with numpy 1.24.
_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}


class TensorRTRunner:
    """Outputs have the engine's types, so on 8.x a file's INT64 comes back as INT32."""

    def __init__(self, engine: bytes) -> None:
        trt, logger = load()
        Gpu().close()  # Or else a missing GPU would be blamed on the engine.
        self.description, self._engine_bytes = f"TensorRT {trt.__version__}", len(engine)
        with explained(
            f"{self.description} cannot load the engine",
            "An engine suits one TensorRT version and one GPU model: build it on this device.",
        ):
            self._runtime = trt.Runtime(logger)  # It must outlive the engine.
            loaded = self._runtime.deserialize_cuda_engine(without_metadata(engine))
            self._engine = require(loaded, "deserialize_cuda_engine")
            names = list(map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)))
            self.inputs: list[str] = [
                name
                for name in names
                if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            ]
            self.outputs: list[str] = [name for name in names if name not in self.inputs]
            self._dtypes = {name: self._dtype(name) for name in names}
            # TensorRT works these out from shapes, and writes them from the CPU.
            self._on_host: Arrays = {
                name: np.empty(0)
                for name in self.outputs
                if self._engine.get_tensor_location(name).name == "HOST"
            }
            self._profiles = [
                {name: self._range(name, index) for name in self.inputs}
                for index in range(max(self._engine.num_optimization_profiles, 1))
            ]
        with explained(f"{self.description} cannot start the engine", "Free some memory."):
            context = self._engine.create_execution_context()
            self._context = require(context, "create_execution_context")
            self._gpu, self._turn = Gpu(), 0
            self._allocator = _output_allocator(trt, self._gpu)

    def tensors(self) -> list[Any]:
        """Every input and output as the engine has it, for a server's config."""
        return [
            {
                "name": name,
                "side": "input" if name in self.inputs else "output",
                "dtype": str(self._dtypes[name]),
                "shape": list(self._engine.get_tensor_shape(name)),
                "is_shape_tensor": bool(self._engine.is_shape_inference_io(name)),
            }
            for name in (*self.inputs, *self.outputs)
        ]

    def profiles(self) -> list[Profile]:
        """The least and the greatest shape of each input, in each optimisation profile."""
        return [
            {name: {"min": [*own.least], "max": [*own.most]} for name, own in ranges.items()}
            for ranges in self._profiles
        ]

    def gpu_bytes(self) -> int:
        """The weights, the activations, and the buffers of the runs so far."""
        is_recent = hasattr(self._engine, "device_memory_size_v2")  # From TensorRT 10.
        name = "device_memory_size_v2" if is_recent else "device_memory_size"
        return self._engine_bytes + getattr(self._engine, name) + self._gpu.reserved_bytes

    def uncovered(self, wanted: Profile) -> list[str]:
        """Sentences on the wanted shapes that the engine does not take."""
        return uncovered(self._profiles, wanted)

    def run(self, feed: Arrays, kept: Collection[str] = ()) -> Arrays:
        if self._context is None:
            raise RuntimeFault("The engine has been closed.")
        fix = "If the engine is your own, check that it was built from this file."
        with explained(f"{self.description} cannot run the engine", fix):
            missing = [name for name in self.inputs if name not in feed]
            if missing:
                raise RuntimeError(f"there is no value for its input {', '.join(missing)}")
            self._bind_inputs({name: self._cast(name, feed[name]) for name in self.inputs})
            # A kept output goes to two buffers in turn, since the last one is now an input.
            self._turn = 1 - self._turn
            buffers = {n: f"{n} {self._turn}" if n in kept else n for n in self.outputs}
            shapes = self._bind_outputs(buffers)
            started = self._context.execute_async_v3(self._gpu.stream)
            self._gpu.wait()
            if self._allocator.fault:
                raise self._allocator.fault
            require(started, "execute_async_v3")
            shapes.update(self._allocator.shapes)
            return {n: self._result(n, shapes[n], buffers[n]) for n in self.outputs}

    def close(self) -> None:
        self._context = self._engine = None
        self._gpu.close()

    def _dtype(self, name: str) -> np.dtype:
        """The type of a tensor, provided that a plain array on the GPU can stand for it."""
        kind = self._engine.get_tensor_dtype(name).name
        if kind not in _DTYPES or self._engine.get_tensor_vectorized_dim(name) >= 0:
            raise RuntimeFault(
                f"The engine's {name} ({kind}) has a type or layout that numpy does not have. "
                "Build it with FP32 or FP16 inputs and outputs, in the default format."
            )
        if name in self.inputs and self._engine.is_shape_inference_io(name):
            raise RuntimeFault(shape_input_refusal(name))
        return np.dtype(_DTYPES[kind])

    def _range(self, name: str, profile: int) -> Range:
        shape = tuple(self._engine.get_tensor_shape(name))
        if -1 not in shape:
            return Range(shape, shape)
        least, _typical, most = self._engine.get_tensor_profile_shape(name, profile)
        return Range(tuple(least), tuple(most))

    def _cast(self, name: str, array: Any) -> Any:
        if isinstance(array, OnGpu) and array.dtype == self._dtypes[name]:
            return array
        with np.errstate(all="ignore"):
            array = np.asarray(array)
            cast = array.astype(self._dtypes[name], copy=False)
        if cast.dtype.kind in "iu" and cast is not array and (cast != array).any():
            raise RuntimeFault(
                f"Input {name} holds {array[cast != array].flat[0]}, which does not fit the "
                f"engine's {cast.dtype}. Keep it in range; INT64 needs TensorRT 10 or later."
            )
        return cast

    def _bind_inputs(self, feed: dict[str, Any]) -> None:
        context = self._context
        shapes = {name: array.shape for name, array in feed.items()}
        index = fitting(self._profiles, shapes)
        if index is None:
            raise RuntimeFault(f"{refusal(self._profiles, shapes)} Build it for that shape.")
        if index != context.active_optimization_profile:
            chosen = context.set_optimization_profile_async(index, self._gpu.stream)
            require(chosen, "set_optimization_profile_async")
        for name, array in feed.items():
            require(context.set_input_shape(name, array.shape), f"set_input_shape({name})")
            is_there = isinstance(array, OnGpu)
            self._point(name, array.address if is_there else self._gpu.upload(name, array))

    def _bind_outputs(self, buffers: dict[str, str]) -> dict[str, tuple[int, ...]]:
        context = self._context
        self._allocator.shapes, self._allocator.fault = {}, None
        self._allocator.buffers = buffers
        shapes = {name: tuple(context.get_tensor_shape(name)) for name in self.outputs}
        for name, shape in shapes.items():
            if -1 in shape:
                attached = context.set_output_allocator(name, self._allocator)
                require(attached, f"set_output_allocator({name})")
            elif name in self._on_host:
                self._on_host[name] = _aligned(shape, self._dtypes[name])
                self._point(name, self._on_host[name].ctypes.data)
            else:
                size = math.prod(shape) * self._dtypes[name].itemsize
                self._point(name, self._gpu.reserve(buffers[name], size))
        return shapes

    def _point(self, name: str, address: int) -> None:
        require(self._context.set_tensor_address(name, address), f"set_tensor_address({name})")

    def _result(self, name: str, shape: tuple[int, ...], buffer: str) -> Any:
        if -1 in shape:
            raise RuntimeError(f"it gave no shape for {name}")
        if name in self._on_host:
            return self._on_host[name]
        held = OnGpu(self._gpu, buffer, shape, self._dtypes[name])
        return np.asarray(held) if buffer == name else held


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory.data, -memory.ctypes.data % _ALIGNMENT)


def _output_allocator(trt: Any, gpu: Gpu) -> Any:
    """TensorRT calls it in mid-run for each output whose shape depends on the data."""

    class Allocator(trt.IOutputAllocator):
        shapes: dict[str, tuple[int, ...]]
        buffers: dict[str, str]
        fault: RuntimeFault | None

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            try:
                # cudaMalloc's alignment suits any tensor.
                return gpu.reserve(self.buffers[name], size)
            except RuntimeFault as fault:
                self.fault = fault  # The bindings would swallow it.
                return 0

        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, stream: int
        ) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator()


def without_metadata(engine: bytes) -> memoryview:
    """Ultralytics puts a four-byte length and that much JSON before the engine."""
    end = 4 + int.from_bytes(engine[:4], "little")
    if engine[4:5] == b"{" and end < len(engine):
        with contextlib.suppress(ValueError):
            json.loads(engine[4:end])
            return memoryview(engine)[end:]
    return memoryview(engine)
