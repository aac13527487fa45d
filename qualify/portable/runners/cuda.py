"""GPU memory through libcudart and ctypes, since JetPack ships no CUDA module for Python.

This has run against a stand-in library only, never on hardware.
"""

from __future__ import annotations

import ctypes
import glob
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np

from .runner import MachineFault, RuntimeFault

_NAMES = ("libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0", "libcudart.so")
_TOOLKIT = "/usr/local/cuda/lib64/libcudart.so*"
_UPLOAD, _DOWNLOAD = 1, 2
# Without these, ctypes would cut addresses to 32 bits.
_ARGUMENTS: dict[str, list[Any]] = {
    "cudaMalloc": [POINTER(c_void_p), c_size_t],
    "cudaFree": [c_void_p],
    "cudaMemcpy": [c_void_p, c_void_p, c_size_t, c_int],
    "cudaStreamCreate": [POINTER(c_void_p)],
    "cudaStreamSynchronize": [c_void_p],
    "cudaStreamDestroy": [c_void_p],
    "cudaGetErrorString": [c_int],
}


class Gpu:
    """One stream, and one buffer for each tensor name, which is reused while it is big enough."""

    def __init__(self) -> None:
        self._library = _load()
        self._buffers: dict[str, tuple[int, int]] = {}  # Name -> address and size.
        advice = " Check that this user or container may use the GPU."
        stream = c_void_p()
        self._call("cudaStreamCreate", byref(stream), advice=advice, kind=MachineFault)
        self.stream = stream.value or 0

    @property
    def reserved_bytes(self) -> int:
        return sum(size for _, size in self._buffers.values())

    def reserve(self, name: str, size: int) -> int:
        size = max(size, 1)  # TensorRT wants an address even for an empty tensor.
        if name in self._buffers and self._buffers[name][1] < size:
            size = max(size, self._buffers[name][1] * 5 // 4)  # A cache grows at every step.
            self._free(name)
        if name not in self._buffers:
            address = c_void_p()
            advice = f" {name} needs {size:,} bytes: free some memory, or narrow axes."
            self._call("cudaMalloc", byref(address), size, advice=advice)
            self._buffers[name] = (address.value or 0, size)
        return self._buffers[name][0]

    def upload(self, name: str, array: np.ndarray) -> int:
        array = np.ascontiguousarray(array)
        address = self.reserve(name, array.nbytes)
        if array.size:
            self._call("cudaMemcpy", address, array.ctypes.data, array.nbytes, _UPLOAD)
        return address

    def download(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        array = np.empty(shape, dtype)
        if array.size:
            address = self._buffers[name][0]
            self._call("cudaMemcpy", array.ctypes.data, address, array.nbytes, _DOWNLOAD)
        return array

    def wait(self) -> None:
        self._call("cudaStreamSynchronize", self.stream)

    def close(self) -> None:
        for name in list(self._buffers):
            self._free(name)
        stream, self.stream = self.stream, 0
        if stream:
            self._call("cudaStreamDestroy", stream)

    def _free(self, name: str) -> None:
        self._call("cudaFree", self._buffers.pop(name)[0])

    def _call(
        self,
        function: str,
        *arguments: Any,
        advice: str = "",
        kind: type[RuntimeFault] = RuntimeFault,
    ) -> None:
        status = getattr(self._library, function)(*arguments)
        if status:
            cause = self._library.cudaGetErrorString(status).decode(errors="replace")
            raise kind(f"{function} failed with CUDA error {status}: {cause}.{advice}")


class OnGpu:
    """A tensor in one of the buffers. It lasts until that buffer is written again."""

    def __init__(self, gpu: Gpu, buffer: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._gpu, self._buffer, self.shape, self.dtype = gpu, buffer, shape, dtype
        self.address = gpu.reserve(buffer, 0)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self._gpu.download(self._buffer, self.shape, self.dtype), dtype)


def _load() -> ctypes.CDLL:
    for name in (*_NAMES, *sorted(glob.glob(_TOOLKIT))):
        try:
            library = ctypes.CDLL(name)
            for function, arguments in _ARGUMENTS.items():
                getattr(library, function).argtypes = arguments
        except (OSError, AttributeError):
            continue
        library.cudaGetErrorString.restype = c_char_p
        return library
    raise MachineFault(
        f"libcudart cannot be loaded; tried {', '.join(_NAMES)} and {_TOOLKIT}. Install CUDA "
        "(sudo apt install nvidia-jetpack), or add its lib64 folder to LD_LIBRARY_PATH."
    )
