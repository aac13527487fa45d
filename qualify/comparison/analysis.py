"""One model's regimes: both sides are read once, and the memo keeps what they show."""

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


def _grid(space: Space) -> tuple[Grid, np.ndarray]:
    """The range, and which of its shapes can be built."""
    grid = Grid({name: space.sizes(name) for name in space.axes})
    allowed, arrays = np.ones(grid.dims, bool), dict[str, Any](grid.arrays)
    for name, sizes in arrays.items():
        allowed &= sizes >= space.needed(name, arrays)
    return grid, allowed


def torch_side(reference: Reference) -> Reading:
    def compute() -> tuple[Any, Arrays]:
        grid, allowed = _grid(reference.space)
        has_sizes = allowed.sum() > 1
        found = read_paths(reference, grid, allowed) if has_sizes else Reading("PyTorch")
        arrays = {str(at): holds for at, holds in enumerate(found.conditions.values())}
        return [list(map(astuple, found.conditions)), found.gaps], arrays

    (conditions, gaps), arrays = reference.memo.arrays(["paths", own_code("regimes")], compute)
    holding = {Condition(*condition): a for condition, a in zip(conditions, arrays.values())}
    return Reading("PyTorch", holding, gaps)


def regimes(reference: Reference, candidate: Candidate) -> Regimes:
    binding = candidate.signature.binding.inputs
    code = own_code("regimes", "comparison/analysis.py")
    key = about_file(candidate.artifact.hashes, "regimes", binding, code)
    return reference.memo.value(key, Regimes, lambda: _joined(reference, candidate))


def conditions_between(
    reference: Reference, candidate: Candidate, shapes: tuple[Shape, Shape]
) -> list[Condition]:
    """Those of either side that hold at only one of the two shapes."""
    grid, _ = _grid(reference.space)
    if reference.facts.space.is_loop or not all(
        shape[axis] in sizes for shape in shapes for axis, sizes in grid.sizes.items()
    ):
        return []
    first, second = (tuple(n.index(s[a]) for a, n in grid.sizes.items()) for s in shapes)
    sides = (torch_side(reference), _graph_side(candidate, grid.axes, grid.axes))
    every = (pair for side in sides for pair in side.conditions.items())
    truths = ((condition, np.broadcast_to(holds, grid.dims)) for condition, holds in every)
    return [condition for condition, holds in truths if holds[first] != holds[second]]


def _joined(reference: Reference, candidate: Candidate) -> Regimes:
    space, (grid, allowed) = reference.space, _grid(reference.space)
    sides = (torch_side(reference), _graph_side(candidate, grid.axes, grid.axes))
    # Kernels and tracing both treat a size of 1 apart.
    ones = {
        Condition("any model", f"{axis} == 1", "a size of 1 is broadcast"): sizes == 1
        for axis, sizes in grid.arrays.items()
    }
    found = partition(grid, allowed, ones | sides[0].conditions | sides[1].conditions)
    padded = _padded_rows(space, candidate)
    gaps = [*(text for side in sides for text in side.gaps.values()), *found.gaps]
    whole = math.prod(len(space.sizes(name)) for name in space.axes)
    for name, sizes in grid.sizes.items():
        if sizes != space.sizes(name):
            gaps.append(f"the range is too large to enumerate above {name} {sizes[-1]:,}")
    return replace(
        found,
        shapes=whole - int((~allowed).sum()),
        conditions=found.conditions + padded.conditions,
        live_sizes=[{a.removeprefix("live "): n for a, n in edge.items()} for edge in padded.edges],
        gaps=gaps,
    )


def _padded_rows(space: Space, candidate: Candidate) -> Regimes:
    """The same along the live sizes of rows that are padded to the largest shape."""
    if not space.row_axes:
        return Regimes()
    grid = Grid({f"live {name}": space.sizes(name) for name in space.row_axes})
    live = {name: grid.axes[f"live {name}"] for name in space.row_axes}
    conditions = _graph_side(candidate, space.longest(2), live).conditions
    return partition(grid, np.ones(grid.dims, bool), conditions)


def _graph_side(candidate: Candidate, sizes: dict[str, Any], live: dict[str, Number]) -> Reading:
    from qualify.regimes.graph_side import read_graph
    from qualify.regimes.node_visit import Abstract

    signature, file, inputs = candidate.signature, candidate.parts[MODEL].findings.file, {}
    for axis, (other, times, plus) in candidate.derived_axes.items():
        sizes = sizes | {axis: op("Add", op("Mul", sizes[other], times), plus)}
    for ours, theirs in signature.binding.inputs.items():
        tensor = signature.inputs[ours]
        row_axes = without_batch(tensor.axes)
        counts = tuple((sizes[axis], live[axis]) for axis in row_axes if axis in live)
        span = (0, 1) if "mask" in ours else None
        inputs[theirs] = Abstract(tuple(tensor.dims_at(sizes)), span=span, live=counts)
    return read_graph(file.model, file.types, inputs)
