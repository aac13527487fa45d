"""Finds one model's *regimes*: the sets of shapes at which its code and graph take one path.

PyTorch's code and the ONNX graph are each read for conditions on sizes, such as `sequence > 128`.
Each condition is an array of booleans over a grid of all the shapes that `axes` allows. Shapes
that answer every condition alike are one regime. The package `regimes` does the reading and the
grouping. This module feeds it, and caches what it finds.
"""

import math
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from qualify.cache.keys import about_file, own_code
from qualify.calls import without_batch
from qualify.candidate.candidate import Candidate
from qualify.cases.space import Space
from qualify.comparison.path_reader import read_paths
from qualify.portable.arrays import Arrays, Shape
from qualify.portable.runners.script import MODEL
from qualify.reference.reference import Reference
from qualify.regimes.expressions import Grid, Number, op
from qualify.regimes.partition import Regimes, partition
from qualify.regimes.reading import Condition, Reading

_LIVE = "live "  # Starts the name of an axis that is a row's size without its padding.


def _grid(space: Space) -> tuple[Grid, np.ndarray]:
    """Return the grid of all sizes, and a mask of its shapes that can be built."""
    grid = Grid({name: space.sizes(name) for name in space.axes})
    sizes_by_axis: dict[str, Any] = dict(grid.arrays)
    allowed = np.ones(grid.dims, bool)
    for name, sizes in sizes_by_axis.items():
        allowed &= sizes >= space.needed(name, sizes_by_axis)
    return grid, allowed


def torch_side(reference: Reference) -> Reading:
    """Return the conditions on sizes in PyTorch's code, and the gaps in what could be read."""

    def compute() -> tuple[Any, Arrays]:
        grid, allowed = _grid(reference.space)
        has_several_shapes = allowed.sum() > 1
        reading = read_paths(reference, grid, allowed) if has_several_shapes else Reading("PyTorch")
        truths = {str(index): holds for index, holds in enumerate(reading.conditions.values())}
        return [list(map(astuple, reading.conditions)), reading.gaps], truths

    (stored, gaps), truths = reference.memo.arrays(["paths", own_code("regimes")], compute)
    conditions = {Condition(*fields): holds for fields, holds in zip(stored, truths.values())}
    return Reading("PyTorch", conditions, gaps)


def regimes(reference: Reference, candidate: Candidate) -> Regimes:
    """Return the regimes that PyTorch's code and the file's graph make between them."""
    binding = candidate.signature.binding.inputs
    code = own_code("regimes", "comparison/analysis.py")
    key = about_file(candidate.artifact.hashes, "regimes", binding, code)
    return reference.memo.value(key, Regimes, lambda: _find_regimes(reference, candidate))


def conditions_between(
    reference: Reference, candidate: Candidate, shapes: tuple[Shape, Shape]
) -> list[Condition]:
    """Return the conditions, in the code or the graph, that hold at only one of two shapes."""
    grid, _ = _grid(reference.space)
    if reference.facts.space.is_loop:
        return []
    first = _index_on_grid(grid, shapes[0])
    second = _index_on_grid(grid, shapes[1])
    if first is None or second is None:
        return []
    differing = []
    for reading in (torch_side(reference), _graph_side(candidate, grid.axes, grid.axes)):
        for condition, holds in reading.conditions.items():
            on_grid = np.broadcast_to(holds, grid.dims)
            if on_grid[first] != on_grid[second]:
                differing.append(condition)
    return differing


def _index_on_grid(grid: Grid, shape: Shape) -> tuple[int, ...] | None:
    if not all(shape[axis] in sizes for axis, sizes in grid.sizes.items()):
        return None
    return tuple(sizes.index(shape[axis]) for axis, sizes in grid.sizes.items())


def _find_regimes(reference: Reference, candidate: Candidate) -> Regimes:
    space = reference.space
    grid, allowed = _grid(space)
    in_torch = torch_side(reference)
    in_graph = _graph_side(candidate, grid.axes, grid.axes)
    # Kernels and tracing both treat a size of 1 apart.
    sizes_of_one = {
        Condition("any model", f"{axis} == 1", "a size of 1 is broadcast"): sizes == 1
        for axis, sizes in grid.arrays.items()
    }
    by_shape = partition(grid, allowed, sizes_of_one | in_torch.conditions | in_graph.conditions)
    by_live_size = _regimes_of_padded_rows(space, candidate)

    gaps = [*in_torch.gaps.values(), *in_graph.gaps.values(), *by_shape.gaps]
    for name, sizes in grid.sizes.items():
        if sizes != space.sizes(name):  # The grid cuts off a range that is very large.
            gaps.append(f"the range is too large to enumerate above {name} {sizes[-1]:,}")
    shape_count = math.prod(len(space.sizes(name)) for name in space.axes)
    live_sizes = []
    for edge in by_live_size.edges:
        live_sizes.append({axis.removeprefix(_LIVE): size for axis, size in edge.items()})
    return replace(
        by_shape,
        shapes=shape_count - int((~allowed).sum()),
        conditions=by_shape.conditions + by_live_size.conditions,
        live_sizes=live_sizes,
        gaps=gaps,
    )


def _regimes_of_padded_rows(space: Space, candidate: Candidate) -> Regimes:
    """Return the graph's regimes over the unpadded sizes of rows in a batch of the longest shape.

    A graph can work those sizes out from its mask, and act on them.
    """
    if not space.row_axes:
        return Regimes()
    grid = Grid({_LIVE + name: space.sizes(name) for name in space.row_axes})
    live_sizes = {name: grid.axes[_LIVE + name] for name in space.row_axes}
    conditions = _graph_side(candidate, space.longest(2), live_sizes).conditions
    return partition(grid, np.ones(grid.dims, bool), conditions)


def _graph_side(
    candidate: Candidate, sizes: dict[str, Any], live_sizes: dict[str, Number]
) -> Reading:
    """Return the conditions on sizes in the ONNX graph, and the gaps in what could be read.

    `sizes` has the inputs' size along each axis, and `live_sizes` a row's size without its padding.
    Each is a number, or an axis of a grid.
    """
    from qualify.regimes.graph_side import read_graph
    from qualify.regimes.node_visit import Abstract

    signature = candidate.signature
    file = candidate.parts[MODEL].findings.file
    for axis, (other, times, plus) in candidate.derived_axes.items():
        sizes = sizes | {axis: op("Add", op("Mul", sizes[other], times), plus)}
    inputs = {}
    for task_name, file_name in signature.binding.inputs.items():
        tensor = signature.inputs[task_name]
        padded_axes = [axis for axis in without_batch(tensor.axes) if axis and axis in live_sizes]
        live = tuple((sizes[axis], live_sizes[axis]) for axis in padded_axes)
        value_range = (0, 1) if "mask" in task_name else None
        inputs[file_name] = Abstract(tuple(tensor.dims_at(sizes)), span=value_range, live=live)
    return read_graph(file.model, file.types, inputs)
