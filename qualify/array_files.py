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
    """The file's arrays by name. Raises `ValueError` with a fix if it is not such a file."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {name: np.asarray(archive[name]) for name in archive}
    except (zipfile.BadZipFile, EOFError):
        raise ValueError("it is damaged, or is no .npz file. Save it with numpy.savez") from None
    except ValueError:
        raise ValueError("it holds Python objects. Save plain arrays of numbers") from None


def arrays_for(inputs: list[str], arrays: Arrays) -> Arrays:
    """Each input's array. `numpy.savez(file, a, b)` names none, so those go by their order."""
    if all(name in arrays for name in inputs):
        return {name: arrays[name] for name in inputs}
    others = [name for name in arrays if name != LABEL]
    are_unnamed = others == [f"arr_{at}" for at in range(len(others))]
    if len(others) == len(inputs) and (are_unnamed or len(inputs) == 1):
        return {name: arrays[other] for name, other in zip(inputs, others)}
    raise ValueError(f"it holds {', '.join(arrays) or 'nothing'}, and needs {', '.join(inputs)}")


def rows_of(arrays: Arrays, row_ranks: dict[str, int]) -> list[Arrays]:
    """The rows in a file, which may hold one, or a batch of them.

    `row_ranks` has the number of axes of each input in one row.
    """
    stacked = [name for name, array in arrays.items() if array.ndim == row_ranks[name] + 1]
    for name, array in arrays.items():
        if name not in stacked and array.ndim != row_ranks[name]:
            found = f"{name} has shape {list(array.shape)}"
            raise ValueError(f"{found}, and one row of it has {row_ranks[name]} axes")
    counts = {len(arrays[name]) for name in stacked} or {1}
    if len(counts) > 1:
        raise ValueError(f"{' and '.join(stacked)} hold different numbers of rows")
    return [
        arrays | {name: np.asarray(arrays[name][at]) for name in stacked}
        for at in range(counts.pop())
    ]
