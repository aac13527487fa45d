"""Reads the model's code for the sizes at which it changes its path, in a child process.

That reading patches PyTorch, which must not touch the model that gives the expected outputs.
`read_paths` runs in the parent, and `_main` in the child.
"""

import os
import pickle

import numpy as np

from qualify.candidate.exportable import use_dense_experts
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
    """Return the code's conditions on sizes, over the `allowed` shapes of the grid.

    Raise `ChildFailure` if the child dies or hangs, since part of a reading would pass for all.
    """
    checkpoint = reference.model.checkpoint
    with Child("The search for paths through the model", BOUNDS) as child:
        result_file = child.folder / "reading.pickle"
        start_module(child, __name__, reference.entry, checkpoint, grid.sizes, allowed, result_file)
        child.wait()
        relay_log(child)
        checkpoint.require_unchanged()
        conditions, gaps = pickle.loads(result_file.read_bytes())
        return Reading("PyTorch", conditions, gaps)


def _main() -> None:
    entry, checkpoint, sizes, allowed, result_file = take_job()
    with long_lived():
        task, model = load(entry, checkpoint)
    use_dense_experts(model)  # The usual form splits tokens by value, which symbols cannot follow.
    with quiet():
        reading = read_model(task, model, probe_batch(task).inputs, Grid(sizes), allowed)
    result_file.write_bytes(pickle.dumps((reading.conditions, reading.gaps)))
    os._exit(0)  # Tearing PyTorch down takes a second.


if __name__ == "__main__":
    _main()
