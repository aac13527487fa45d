"""Tensors as raw files, which a C++ program reads with no library."""

from typing import Any

import numpy as np


def raw(array: np.ndarray) -> bytes:
    """The array's bytes, little-endian and in row-major order."""
    return array.astype(array.dtype.newbyteorder("<")).tobytes()


def stored(file: str, array: np.ndarray) -> dict[str, Any]:
    """The entry of interface.json for an array that is kept in `file`."""
    return {"file": file, "dtype": str(array.dtype), "shape": list(array.shape)}
