"""Reads the paths through PyTorch's code in a child process, since that patches PyTorch."""

import os
import pickle

import numpy as np

from qualify.memory import long_lived
from qualify.portable.children import Bounds, Child
from qualify.reference.facts import probe_batch
from qualify.reference.loading import load
from qualify.reference.python_child import relay_log, start_module, take_job
from qualify.reference.quiet import quiet
from qualify.reference.reference import Reference
from qualify.regimes.expressions import Grid
from qualify.regimes.reading import Reading
from qualify.regimes.torch_side import read_model

BOUNDS = Bounds(seconds=1800)


def read_paths(reference: Reference, grid: Grid, allowed: np.ndarray) -> Reading:
    """Raises `ChildFailure` if the child dies or hangs: part of a reading would pass for all."""
    checkpoint = reference.model.checkpoint
    with Child("The search for paths through the model", BOUNDS) as child:
        result = child.folder / "reading.pickle"
        start_module(child, __name__, reference.entry, checkpoint, grid.sizes, allowed, result)
        child.wait()
        relay_log(child)
        checkpoint.require_unchanged()
        return Reading("PyTorch", *pickle.loads(result.read_bytes()))


def _main() -> None:
    entry, checkpoint, sizes, allowed, result = take_job()
    with long_lived():
        task, model = load(entry, checkpoint)
    with quiet():
        found = read_model(task, model, probe_batch(task).inputs, Grid(sizes), allowed)
    result.write_bytes(pickle.dumps((found.conditions, found.gaps)))
    os._exit(0)  # Tearing PyTorch down takes a second.


if __name__ == "__main__":
    _main()
