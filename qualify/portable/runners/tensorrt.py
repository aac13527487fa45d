"""Runs an engine on TensorRT 8.5 to 11, with nothing that JetPack does not ship.

A run casts the inputs to the engine's types, picks an optimisation profile that takes their
shapes, and copies them to the GPU. It then gives each output a buffer, executes the engine, and
copies the outputs back. A loop's state can instead stay on the GPU from one run to the next.

This has run against a test double only, never on hardware.
"""

from __future__ import annotations

import json
import math
from typing import Any, Collection

import numpy as np

from ..arrays import Arrays
from .build import Profile
from .cuda import Gpu, OnGpu
from .runner import MachineFault, RuntimeFault
from .shape_ranges import Range, fitting, refusal, shape_input_refusal, uncovered
from .tensorrt_builder import build_engine
from .tensorrt_module import explained, installed_version, load, require

__all__ = ["TensorRTRunner", "build_engine", "installed_version", "without_metadata"]

_ALIGNMENT = 256  # What TensorRT asks of any tensor's address.
_LENGTH_BYTES = 4  # Of the number that says how long an Ultralytics engine's metadata is.
# TensorRT's types as numpy's. TensorRT 8.5's own table, `nptype`, crashes with numpy 1.24.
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
    """A `Runner` for one serialised engine.

    Outputs have the engine's types, so on TensorRT 8 a file's INT64 comes back as INT32.
    """

    def __init__(self, engine: bytes, is_supplied: bool = False) -> None:
        """Load the engine. One that the user supplied may just be for another machine."""
        trt, logger = load()
        Gpu().close()  # Or else a missing GPU would be blamed on the engine.
        self.description = f"TensorRT {trt.__version__}"
        self._engine_bytes = len(engine)
        with explained(
            f"{self.description} cannot load the engine",
            "An engine suits one TensorRT version and one GPU model: build it on this device.",
            MachineFault if is_supplied else RuntimeFault,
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
            # TensorRT works these outputs out from shapes, and writes them from the CPU.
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
            self._gpu = Gpu()
            self._turn = 0  # Which of its two buffers each kept output was last written to.
            self._allocator = _output_allocator(trt, self._gpu)

    def tensors(self) -> list[Any]:
        """Return a description of every input and output, for an inference server's config."""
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
        """Return the least and the greatest shape of each input, in each optimisation profile."""
        return [
            {name: {"min": [*least], "max": [*most]} for name, (least, most) in ranges.items()}
            for ranges in self._profiles
        ]

    def gpu_bytes(self) -> int:
        """Return the GPU memory of the weights, the activations and the buffers so far."""
        is_recent = hasattr(self._engine, "device_memory_size_v2")  # From TensorRT 10.
        name = "device_memory_size_v2" if is_recent else "device_memory_size"
        return self._engine_bytes + getattr(self._engine, name) + self._gpu.reserved_bytes

    def uncovered(self, wanted: Profile) -> list[str]:
        """Return sentences on the wanted shapes that the engine does not take."""
        return uncovered(self._profiles, wanted)

    def run(self, feed: Arrays, kept: Collection[str] = ()) -> Arrays:
        """Return every output. Those in `kept` stay on the GPU, for the next run to be fed."""
        if self._context is None:
            raise RuntimeFault("The engine has been closed.")
        fix = "If the engine is your own, check that it was built from this file."
        with explained(f"{self.description} cannot run the engine", fix):
            missing = [name for name in self.inputs if name not in feed]
            if missing:
                raise RuntimeError(f"there is no value for its input {', '.join(missing)}")
            self._bind_inputs({name: self._cast(name, feed[name]) for name in self.inputs})
            buffers = self._next_output_buffers(kept)
            shapes = self._bind_outputs(buffers)
            started = self._context.execute_async_v3(self._gpu.stream)
            self._gpu.wait()
            if self._allocator.fault:
                raise self._allocator.fault
            require(started, "execute_async_v3")
            shapes.update(self._allocator.shapes)
            return {name: self._result(name, shapes[name], buffers[name]) for name in self.outputs}

    def close(self) -> None:
        """Free the engine and its GPU memory."""
        self._context = None
        self._engine = None
        self._gpu.close()

    def _dtype(self, name: str) -> np.dtype:
        """Return a tensor's dtype. Raise `RuntimeFault` if no plain array can stand for it."""
        type_name = self._engine.get_tensor_dtype(name).name
        if type_name not in _DTYPES or self._engine.get_tensor_vectorized_dim(name) >= 0:
            raise RuntimeFault(
                f"The engine's {name} ({type_name}) has a type or layout that numpy does not have. "
                "Build it with FP32 or FP16 inputs and outputs, in the default format."
            )
        if name in self.inputs and self._engine.is_shape_inference_io(name):
            raise RuntimeFault(shape_input_refusal(name))
        return np.dtype(_DTYPES[type_name])

    def _range(self, name: str, profile: int) -> Range:
        """Return the shapes that an input may have in the profile with this index."""
        shape = tuple(self._engine.get_tensor_shape(name))
        if -1 not in shape:
            return Range(shape, shape)
        least, _typical, most = self._engine.get_tensor_profile_shape(name, profile)
        return Range(tuple(least), tuple(most))

    def _cast(self, name: str, array: Any) -> Any:
        """Return an input in the engine's dtype. Raise `RuntimeFault` if an integer overflows."""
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
        """Choose a profile for the inputs, and tell the engine their shapes and GPU addresses."""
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
            address = array.address if isinstance(array, OnGpu) else self._gpu.upload(name, array)
            self._set_address(name, address)

    def _next_output_buffers(self, kept: Collection[str]) -> dict[str, str]:
        """Return the name of the GPU buffer that each output of this run goes to.

        A kept output goes to two buffers in turn, since the last run's is now an input.
        """
        self._turn = 1 - self._turn
        return {name: f"{name} {self._turn}" if name in kept else name for name in self.outputs}

    def _bind_outputs(self, buffers: dict[str, str]) -> dict[str, tuple[int, ...]]:
        """Give each output its memory, and return their shapes, with -1 where the data decides."""
        context = self._context
        self._allocator.shapes = {}
        self._allocator.fault = None
        self._allocator.buffers = buffers
        shapes = {name: tuple(context.get_tensor_shape(name)) for name in self.outputs}
        for name, shape in shapes.items():
            if -1 in shape:
                attached = context.set_output_allocator(name, self._allocator)
                require(attached, f"set_output_allocator({name})")
            elif name in self._on_host:
                self._on_host[name] = _aligned_empty(shape, self._dtypes[name])
                self._set_address(name, self._on_host[name].ctypes.data)
            else:
                size = math.prod(shape) * self._dtypes[name].itemsize
                self._set_address(name, self._gpu.reserve(buffers[name], size))
        return shapes

    def _set_address(self, name: str, address: int) -> None:
        require(self._context.set_tensor_address(name, address), f"set_tensor_address({name})")

    def _result(self, name: str, shape: tuple[int, ...], buffer: str) -> Any:
        """Return one output of the last run: as an array or, if it is kept, as an `OnGpu`."""
        if -1 in shape:
            raise RuntimeError(f"it gave no shape for {name}")
        if name in self._on_host:
            return self._on_host[name]
        on_gpu = OnGpu(self._gpu, buffer, shape, self._dtypes[name])
        is_kept = buffer != name
        return on_gpu if is_kept else np.asarray(on_gpu)


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialised array whose address TensorRT accepts."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT
    return np.ndarray(shape, dtype, memory.data, offset)


def _output_allocator(trt: Any, gpu: Gpu) -> Any:
    """Return the allocator that TensorRT calls in mid-run for outputs of data-dependent shape."""

    class Allocator(trt.IOutputAllocator):
        # The runner sets these before each run, and reads `shapes` and `fault` after it.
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
    """Return the engine without the JSON, and the JSON's length, that Ultralytics puts first."""
    end = _LENGTH_BYTES + int.from_bytes(engine[:_LENGTH_BYTES], "little")
    if engine[_LENGTH_BYTES : _LENGTH_BYTES + 1] != b"{" or end >= len(engine):
        return memoryview(engine)
    try:
        json.loads(engine[_LENGTH_BYTES:end])
    except ValueError:
        return memoryview(engine)  # It is a plain engine that happens to have a brace there.
    return memoryview(engine)[end:]
