"""Samples that are .npz files, with one array for each of the model's inputs."""

import os
import zipfile
from pathlib import Path

import numpy as np

from qualify.portable.arrays import Arrays

LABEL = "label"  # An array of this name is the sample's label, unless the model takes it.


def is_array_file(sample: object) -> bool:
    return isinstance(sample, str | os.PathLike) and os.fspath(sample).lower().endswith(".npz")


def read_arrays(path: str | Path) -> Arrays:
    """Return an .npz file's arrays by name. Raises `ValueError`, with a fix, for any other file."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {name: np.asarray(archive[name]) for name in archive}
    except (zipfile.BadZipFile, EOFError):
        raise ValueError("it is damaged, or is no .npz file. Save it with numpy.savez") from None
    except ValueError:
        raise ValueError("it holds Python objects. Save plain arrays of numbers") from None


def arrays_for(inputs: list[str], arrays: Arrays) -> Arrays:
    """Return the array for each of the model's `inputs`, from those that a file holds.

    `numpy.savez(file, a, b)` calls its arrays arr_0 and arr_1, so those are matched by their order.
    A model's only input takes a file's only array, whatever its name.
    """
    if all(name in arrays for name in inputs):
        return {name: arrays[name] for name in inputs}
    others = [name for name in arrays if name != LABEL]
    are_unnamed = others == [f"arr_{index}" for index in range(len(others))]
    if len(others) == len(inputs) and (are_unnamed or len(inputs) == 1):
        return {name: arrays[other] for name, other in zip(inputs, others)}
    raise ValueError(f"it holds {', '.join(arrays) or 'nothing'}, and needs {', '.join(inputs)}")


def rows_of(arrays: Arrays, row_ranks: dict[str, int]) -> list[Arrays]:
    """Split a file's arrays into rows. The file may hold one row, or a batch of them.

    `row_ranks` has the number of axes of each input in one row. An array with one more axis is a
    batch, and all rows share any other array.
    """
    batched = [name for name, array in arrays.items() if array.ndim == row_ranks[name] + 1]
    for name, array in arrays.items():
        if name not in batched and array.ndim != row_ranks[name]:
            has_shape = f"{name} has shape {list(array.shape)}"
            raise ValueError(f"{has_shape}, and one row of it has {row_ranks[name]} axes")
    counts = {len(arrays[name]) for name in batched} or {1}
    if len(counts) > 1:
        raise ValueError(f"{' and '.join(batched)} hold different numbers of rows")
    return [
        arrays | {name: np.asarray(arrays[name][row]) for name in batched}
        for row in range(counts.pop())
    ]
