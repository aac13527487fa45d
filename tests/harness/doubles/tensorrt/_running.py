"""The runtime. Tensors reach it only through addresses in the stand-in for libcudart."""

import ctypes
import os
import tempfile
from pathlib import Path

import numpy as np
import tensorrt_plan

from ._basics import (
    MAJOR,
    Closed,
    Dims,
    TensorIOMode,
    TensorLocation,
    __version__,
    expectation_for,
    fail,
    refusable,
    register,
    switch,
)
from ._model import NUMPY, Model

_UPLOAD, _DOWNLOAD = 1, 2
_cudart = ctypes.CDLL(switch("cudart"))
_cudart.cudaMemcpy.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_cudart.cudaStreamSynchronize.argtypes = [ctypes.c_void_p]


class IOutputAllocator:
    _initialised = False  # A subclass must call __init__.

    def __init__(self):
        self._initialised = True


class Runtime(Closed):
    def __init__(self, logger):
        register(logger)

    @refusable(None)
    def deserialize_cuda_engine(self, serialized_engine):
        try:
            settings, files = tensorrt_plan.read(memoryview(serialized_engine))
        except ValueError as error:
            return fail(str(error), None)
        if settings["version"] != __version__:
            versions = f"expecting library version {__version__} got {settings['version']}"
            return fail(f"The engine plan file is not compatible: {versions}", None)
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            return ICudaEngine(Model(Path(folder, next(iter(files)))), settings)


class ICudaEngine(Closed):
    def __init__(self, model, settings):
        self._model, self._scale = model, settings["scale"]
        self._profiles = settings["profiles"] or [{}]
        self._tf32_override = settings["tf32_override"]

    num_io_tensors = property(lambda self: len(self._model.tensors))
    num_optimization_profiles = property(lambda self: len(self._profiles))
    if MAJOR < 11:
        device_memory_size = property(lambda self: int(switch("activation_bytes", 0)))
    if MAJOR >= 10:
        device_memory_size_v2 = property(lambda self: int(switch("activation_bytes", 0)))

    def get_tensor_name(self, index):
        return list(self._model.tensors)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._model.inputs else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return self._model.types[name]

    def get_tensor_shape(self, name):
        return Dims(self._model.shape(name))

    def get_tensor_vectorized_dim(self, name):
        return -1

    def is_shape_inference_io(self, name):
        return name in self._model.shape_tensors

    def get_tensor_location(self, name):
        return TensorLocation.HOST if name in self._model.shape_tensors else TensorLocation.DEVICE

    def get_tensor_profile_shape(self, name, profile_index):
        bounds = self._profiles[profile_index].get(name, {})
        return [Dims(bounds.get(bound)) for bound in ("min", "opt", "max")]

    @refusable(None)
    def create_execution_context(self):
        if self._tf32_override != os.environ.get("NVIDIA_TF32_OVERRIDE"):
            return fail("The engine was built under another NVIDIA_TF32_OVERRIDE", None)
        return IExecutionContext(self)


class IExecutionContext(Closed):
    def __init__(self, engine):
        self._engine, self._model, self._profile = engine, engine._model, 0
        self._shapes, self._addresses, self._allocators, self._inferred = {}, {}, {}, {}

    active_optimization_profile = property(lambda self: self._profile)

    @refusable(False)
    def set_optimization_profile_async(self, profile_index, stream_handle):
        if profile_index not in range(self._engine.num_optimization_profiles):
            raise RuntimeError("Error in set optimization profile async.")
        self._profile, self._shapes = profile_index, {}
        return True

    @refusable(False)
    def set_input_shape(self, name, shape):
        if name not in self._model.inputs:
            return fail(f"Given invalid tensor name: {name}")
        fixed = self._model.shape(name)
        bounds = self._engine._profiles[self._profile].get(name, {"min": fixed, "max": fixed})
        sizes = zip(bounds["min"], shape, bounds["max"])
        if len(shape) != len(fixed) or not all(low <= size <= high for low, size, high in sizes):
            return fail(f"{name}: {tuple(shape)} does not satisfy optimization profile {bounds}")
        self._shapes[name] = tuple(shape)
        return True

    def get_tensor_shape(self, name):
        shapes = self._input_shapes()
        if name in shapes or any(-1 in shape for shape in shapes.values()):
            return Dims(shapes.get(name, self._model.shape(name)))
        key = tuple(shapes.values())
        try:
            if key not in self._inferred:
                self._inferred[key] = self._model.output_shapes(self._probe(shapes))
        except Exception as error:
            return fail(f"Shape computation failed: {error}", Dims())
        return Dims(self._inferred[key][name])

    @refusable(False)
    def set_tensor_address(self, name, memory):
        expectation_for(memory, int)
        if name not in self._model.tensors or memory % 256:
            return fail(f"{name} is no tensor, or its address is not aligned to 256 bytes")
        self._addresses[name] = memory
        return True

    @refusable(False)
    def set_output_allocator(self, name, output_allocator):
        expectation_for(output_allocator, IOutputAllocator)
        if name not in self._model.outputs:
            return fail(f"Given invalid tensor name: {name}")
        self._allocators[name] = output_allocator
        return True

    @refusable(False)
    def execute_async_v3(self, stream_handle):
        expectation_for(stream_handle, int)
        try:
            if _cudart.cudaStreamSynchronize(stream_handle):
                raise ValueError("invalid stream")
            feed = {name: self._read(name, shape) for name, shape in self._input_shapes().items()}
            for name, array in self._model.run(feed).items():
                self._write(name, array, stream_handle)
        except Exception as error:
            return fail(f"enqueueV3: {error}")
        return True

    def _input_shapes(self):
        inputs = self._model.inputs
        return {name: self._shapes.get(name, tuple(self._model.shape(name))) for name in inputs}

    def _probe(self, shapes):
        """Shapes are found by a run. Made-up values can crash one, so real ones come first."""
        try:
            return {name: self._read(name, shape) for name, shape in shapes.items()}
        except ValueError:
            return {name: np.ones(shape) for name, shape in shapes.items()}

    def _read(self, name, shape):
        if -1 in shape or not self._addresses.get(name):
            raise ValueError(f"input {name} has no shape or no address")
        array = np.empty(shape, NUMPY[self._model.types[name]])
        _copy(array.ctypes.data, self._addresses[name], array.nbytes, _DOWNLOAD)
        return array

    def _write(self, name, array, stream):
        scaled = array * self._engine._scale if array.dtype.kind == "f" else array
        array = np.array(scaled, NUMPY[self._model.types[name]], order="C")
        address, allocator = self._addresses.get(name, 0), self._allocators.get(name)
        if allocator:
            request = (name, address, max(array.nbytes, 1), 256)
            if MAJOR > 8 and hasattr(allocator, "reallocate_output_async"):
                address = allocator.reallocate_output_async(*request, stream)
            else:
                address = allocator.reallocate_output(*request)
            allocator.notify_shape(name, Dims(array.shape))
        if not address:
            raise ValueError(f"output {name} has no address")
        if name not in self._model.shape_tensors:
            _copy(address, array.ctypes.data, array.nbytes, _UPLOAD)
        elif _cudart.cudaMemcpy(address, array.ctypes.data, array.nbytes, _UPLOAD):
            ctypes.memmove(address, array.ctypes.data, array.nbytes)  # It is no GPU address.
        else:
            raise ValueError(f"output {name} is on the host, and its address is on the GPU")


def _copy(target, source, size, kind):
    if _cudart.cudaMemcpy(target, source, size, kind):
        raise ValueError("an illegal memory access was encountered")
