"""Splits a range of shapes into regimes, and picks the shapes that stand for them.

A regime is a set of shapes on which every condition, such as `length > 512`, has the same truth.
Each shape of the grid carries a label, which is the number of its regime. At first all have the
label 1. Each condition then splits every label in two, and the labels that no shape has are
dropped. The label 0 is kept for shapes that cannot be built.

An edge is a pair of neighbouring shapes in different regimes, which is where an off-by-one shows.
A shape's cost is the product of its sizes, and the cheapest shapes are the ones chosen.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from itertools import combinations, groupby

import numpy as np

from qualify.portable.arrays import Shape
from qualify.regimes.expressions import Grid
from qualify.regimes.reading import Condition

MOST_REGIMES = 64  # Each one costs a few runs of the model.
_MOST_CELLS = 800  # A plane with more rectangles is not worth drawing.

_Cell = tuple[int, int, int, int, int]  # First and last x, first and last y, and the regime.


@dataclass(frozen=True)
class Regime:
    """A set of shapes on which PyTorch's code and the graph each keep to one path."""

    shapes: int  # How many it has.
    bounds: dict[str, tuple[int, int]]  # The least and greatest size of each axis in it.
    cheapest: Shape
    holds: list[int]  # The conditions that are true in it, as indices into `Regimes.conditions`.


@dataclass(frozen=True)
class Plane:
    """A map of the regimes along two axes, with any others at their least size."""

    x: str
    y: str
    # Rectangles: the first and last x, the first and last y, and an index into `Regimes.regimes`.
    cells: list[tuple[int, int, int, int, int]]


@dataclass(frozen=True)
class Regimes:
    """All that the analysis of a model's paths found."""

    shapes: int = 0  # How many shapes the declared range has.
    conditions: list[Condition] = field(default_factory=list)
    regimes: list[Regime] = field(default_factory=list)  # The cheapest comes first.
    edges: list[Shape] = field(default_factory=list)  # The shapes on both sides of each edge.
    # The edges along the unpadded sizes of rows that are padded to the largest shape.
    live_sizes: list[Shape] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # A message about each thing not followed.
    planes: list[Plane] = field(default_factory=list)


def partition(grid: Grid, allowed: np.ndarray, conditions: dict[Condition, np.ndarray]) -> Regimes:
    """Return the regimes into which the conditions split the grid, with their edges and maps.

    `allowed` is true at the shapes that can be built, and each condition's array where it holds.
    A condition that would make too many regimes splits none, but still gets its own edges.
    """
    cost = reduce(np.multiply, grid.arrays.values(), np.ones(grid.dims, np.float32))
    labels, count, splitting, left_out = _label_shapes(allowed, conditions)
    # A condition that singles out few shapes is the least likely to be met by chance.
    left_out.sort(key=lambda condition: _smaller_share(conditions[condition]))
    tried_apart = left_out[:MOST_REGIMES]

    edges = set(_edges(labels, cost))
    for condition in tried_apart:
        two_labels = np.where(conditions[condition], 2, 1)
        edges.update(_edges(np.where(allowed, two_labels, 0), cost))

    # For each label, the flat index of its cheapest shape.
    cheapest = {
        label: int(np.where(labels == label, cost, np.inf).argmin())
        for label in range(1, count + 1)
    }
    labels_by_cost = sorted(cheapest, key=lambda label: cost.flat[cheapest[label]])
    truths = [conditions[condition] for condition in splitting]
    regimes = [_regime(grid, labels == label, cheapest[label], truths) for label in labels_by_cost]
    # For each shape, the index of its regime in that list, or -1 if it cannot be built.
    regime_indices = np.argsort([0, *labels_by_cost])[labels] - 1

    gaps = []
    if left_out:
        gaps.append(
            f"there are over {MOST_REGIMES} regimes, so {len(left_out)} conditions were tried apart"
        )
    edges_by_cost = sorted(edges, key=lambda index: (cost.flat[index], index))
    return Regimes(
        conditions=splitting + tried_apart,
        regimes=regimes,
        edges=[grid.shape_at(index) for index in edges_by_cost],
        gaps=gaps,
        planes=list(_planes(grid, regime_indices)),
    )


def _label_shapes(
    allowed: np.ndarray, conditions: dict[Condition, np.ndarray]
) -> tuple[np.ndarray, int, list[Condition], list[Condition]]:
    """Label each shape with its regime, from 1 up.

    Returns:
        The labels, the number of regimes, the conditions that split some regime, and those that
        were left out because they would have made too many.
    """
    labels = allowed.astype(np.int16)
    count = 1
    splitting = []
    left_out = []
    for condition, holds in conditions.items():
        # The label n becomes 2n - 1 where the condition holds, and 2n where it does not.
        finer = np.where(allowed, 2 * labels - holds.astype(np.int16), 0)
        shapes_by_label = np.bincount(finer.ravel())
        in_use = np.flatnonzero(shapes_by_label[1:]) + 1
        if len(in_use) > MOST_REGIMES:
            left_out.append(condition)
        elif len(in_use) > count:
            count = len(in_use)
            renumbered = np.zeros(2 * MOST_REGIMES + 1, np.int16)
            renumbered[in_use] = np.arange(1, count + 1)
            labels = renumbered[finer]
            splitting.append(condition)
    return labels, count, splitting, left_out


def _smaller_share(holds: np.ndarray) -> float:
    """Return the share of shapes at which a condition is true, or false if those are fewer."""
    share = holds.mean()
    return min(share, 1 - share)


def _regime(grid: Grid, inside: np.ndarray, cheapest: int, truths: list[np.ndarray]) -> Regime:
    """Describe the regime of the shapes `inside`, given the flat index of its cheapest shape."""
    holding = [
        index
        for index, truth in enumerate(truths)
        if np.broadcast_to(truth, grid.dims).flat[cheapest]
    ]
    return Regime(int(inside.sum()), _bounds(grid, inside), grid.shape_at(cheapest), holding)


def _edges(labels: np.ndarray, cost: np.ndarray) -> Iterator[int]:
    """Yield the flat indices of the cheapest two neighbours wherever two labels meet on an axis."""
    flat_labels = labels.ravel().astype(np.int32)
    stride = 1  # How far apart two neighbours along the axis are in the flattened grid.
    for axis in reversed(range(labels.ndim)):
        next_differs = np.diff(labels, axis=axis, append=labels.take([-1], axis)) != 0
        below = np.flatnonzero(next_differs)  # The lower shape of each such pair.
        both_allowed = (flat_labels[below] > 0) & (flat_labels[below + stride] > 0)
        below = below[both_allowed]
        below = below[np.argsort(cost.ravel()[below], kind="stable")]
        # Each pair of labels gets a number of its own, whose first occurrence is the cheapest.
        label_pairs = flat_labels[below] * (MOST_REGIMES + 1) + flat_labels[below + stride]
        _, first_occurrences = np.unique(label_pairs, return_index=True)
        for index in below[first_occurrences].tolist():
            yield index
            yield index + stride
        stride *= labels.shape[axis]


def _bounds(grid: Grid, inside: np.ndarray) -> dict[str, tuple[int, int]]:
    """Return the least and greatest size of each axis, over the shapes where `inside` is true."""
    bounds = {}
    for axis, (name, sizes) in enumerate(grid.sizes.items()):
        other_axes = tuple(other for other in range(inside.ndim) if other != axis)
        indices = np.flatnonzero(inside.any(axis=other_axes))
        bounds[name] = (sizes[indices[0]], sizes[indices[-1]])
    return bounds


def _planes(grid: Grid, regime_indices: np.ndarray) -> Iterator[Plane]:
    """Yield a map for each pair of axes, unless it would be too fine to draw."""
    for y, x in combinations(grid.sizes, 2):
        selection = tuple(slice(None) if name in (x, y) else 0 for name in grid.sizes)
        cells = list(_cells(regime_indices[selection], grid.sizes[x], grid.sizes[y]))
        if len(cells) <= _MOST_CELLS:
            yield Plane(x, y, cells)


def _cells(plane: np.ndarray, x_sizes: range, y_sizes: range) -> Iterator[_Cell]:
    """Cover a plane of regime indices, which has a row for each y, with rectangles of one regime.

    Equal neighbouring rows form a band, and each run of one regime along a band is a rectangle.
    """
    for _, equal_rows in groupby(range(len(plane)), key=lambda index: plane[index].tobytes()):
        band = list(equal_rows)
        first_y = y_sizes[band[0]]
        last_y = y_sizes[band[-1]]
        row = plane[band[0]]
        # No index is -2, so the first place always starts a run.
        starts = np.flatnonzero(np.diff(row, prepend=-2)).tolist()
        ends = [*starts[1:], len(row)]
        for start, end in zip(starts, ends):
            if row[start] >= 0:
                yield x_sizes[start], x_sizes[end - 1], first_y, last_y, int(row[start])
