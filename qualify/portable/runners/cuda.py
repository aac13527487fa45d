"""Allocates GPU memory for the TensorRT runner, and copies arrays to and from it.

It calls libcudart through ctypes, since JetPack ships no CUDA module for Python.
This has run against a stand-in library only, never on hardware.
"""

from __future__ import annotations

import ctypes
import glob
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np

from ..logs import log_giving_up
from .runner import MachineFault, RuntimeFault

_NAMES = ("libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0", "libcudart.so")
_TOOLKIT = "/usr/local/cuda/lib64/libcudart.so*"
_UPLOAD = 1  # cudaMemcpyHostToDevice
_DOWNLOAD = 2  # cudaMemcpyDeviceToHost
# Without these argument types, ctypes would cut addresses to 32 bits.
_ARGUMENTS: dict[str, list[Any]] = {
    "cudaMalloc": [POINTER(c_void_p), c_size_t],
    "cudaFree": [c_void_p],
    "cudaMemcpy": [c_void_p, c_void_p, c_size_t, c_int],
    "cudaStreamCreate": [POINTER(c_void_p)],
    "cudaStreamSynchronize": [c_void_p],
    "cudaStreamDestroy": [c_void_p],
    "cudaGetErrorString": [c_int],
}


class _Buffer(NamedTuple):
    address: int
    size: int  # In bytes.


class Gpu:
    """A CUDA stream, and named buffers that are reused for as long as they are big enough."""

    def __init__(self) -> None:
        self._library = _load_libcudart()
        self._buffers: dict[str, _Buffer] = {}
        advice = " Check that this user or container may use the GPU."
        stream = c_void_p()
        self._call("cudaStreamCreate", byref(stream), advice=advice, fault_type=MachineFault)
        self.stream = stream.value or 0

    @property
    def reserved_bytes(self) -> int:
        return sum(buffer.size for buffer in self._buffers.values())

    def reserve(self, name: str, size: int) -> int:
        """Return the address of the buffer `name`. If it must grow to `size`, its data is lost."""
        size = max(size, 1)  # TensorRT wants an address even for an empty tensor.
        if name in self._buffers and self._buffers[name].size < size:
            # A decoder's cache grows at every step, so a buffer grows by at least a quarter.
            size = max(size, self._buffers[name].size * 5 // 4)
            self._free(name)
        if name not in self._buffers:
            address = c_void_p()
            advice = f" {name} needs {size:,} bytes: free some memory, or narrow axes."
            self._call("cudaMalloc", byref(address), size, advice=advice)
            self._buffers[name] = _Buffer(address.value or 0, size)
        return self._buffers[name].address

    def upload(self, name: str, array: np.ndarray) -> int:
        """Copy an array into the buffer `name`, and return the buffer's address."""
        array = np.ascontiguousarray(array)
        address = self.reserve(name, array.nbytes)
        if array.size:
            self._call("cudaMemcpy", address, array.ctypes.data, array.nbytes, _UPLOAD)
        return address

    def download(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Return a copy of the tensor in the buffer `name`."""
        array = np.empty(shape, dtype)
        if array.size:
            address = self._buffers[name].address
            self._call("cudaMemcpy", array.ctypes.data, address, array.nbytes, _DOWNLOAD)
        return array

    def wait(self) -> None:
        """Return when all the work on the stream is done."""
        self._call("cudaStreamSynchronize", self.stream)

    def close(self) -> None:
        """Free the buffers and the stream. It is safe to call this twice."""
        for name in list(self._buffers):
            self._free(name)
        stream = self.stream
        self.stream = 0
        if stream:
            self._call("cudaStreamDestroy", stream)

    def _free(self, name: str) -> None:
        self._call("cudaFree", self._buffers.pop(name).address)

    def _call(
        self,
        function: str,
        *arguments: Any,
        advice: str = "",
        fault_type: type[RuntimeFault] = RuntimeFault,
    ) -> None:
        """Call a CUDA function. If it fails, raise `fault_type` with the cause and `advice`."""
        status = getattr(self._library, function)(*arguments)
        if status:
            cause = self._library.cudaGetErrorString(status).decode(errors="replace")
            raise fault_type(f"{function} failed with CUDA error {status}: {cause}.{advice}")


class OnGpu:
    """A tensor in a buffer of a `Gpu`, until that is written again. `np.asarray` fetches it."""

    def __init__(self, gpu: Gpu, buffer: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._gpu = gpu
        self._buffer = buffer
        self.shape = shape
        self.dtype = dtype
        self.address = gpu.reserve(buffer, 0)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self._gpu.download(self._buffer, self.shape, self.dtype), dtype)


def _load_libcudart() -> ctypes.CDLL:
    """Return the first CUDA runtime library that loads, or raise `MachineFault`."""
    for name in (*_NAMES, *sorted(glob.glob(_TOOLKIT))):
        try:
            library = ctypes.CDLL(name)
            for function, arguments in _ARGUMENTS.items():
                getattr(library, function).argtypes = arguments
        except (OSError, AttributeError) as error:
            log_giving_up(f"loading {name}", error)
            continue
        library.cudaGetErrorString.restype = c_char_p
        return library
    raise MachineFault(
        f"libcudart cannot be loaded; tried {', '.join(_NAMES)} and {_TOOLKIT}. Install CUDA "
        "(sudo apt install nvidia-jetpack), or add its lib64 folder to LD_LIBRARY_PATH."
    )
