"""Turns conditions into regimes, and picks the shapes that stand for them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from itertools import combinations, groupby

import numpy as np

from qualify.portable.arrays import Shape
from qualify.regimes.expressions import Grid
from qualify.regimes.reading import Condition

MOST_REGIMES = 64
_MOST_CELLS = 800


@dataclass(frozen=True)
class Regime:
    shapes: int
    bounds: dict[str, tuple[int, int]]
    cheapest: Shape
    holds: list[int]  # The conditions that are true in it, by their place in the list.


@dataclass(frozen=True)
class Plane:
    """The regimes along two axes, with any others at their least size."""

    x: str
    y: str
    cells: list[tuple[int, int, int, int, int]]  # First and last x, first and last y, regime.


@dataclass(frozen=True)
class Regimes:
    shapes: int = 0  # In the declared range.
    conditions: list[Condition] = field(default_factory=list)
    regimes: list[Regime] = field(default_factory=list)
    edges: list[Shape] = field(default_factory=list)
    live_sizes: list[Shape] = field(default_factory=list)  # Of rows that are padded to the most.
    gaps: list[str] = field(default_factory=list)
    planes: list[Plane] = field(default_factory=list)


def partition(grid: Grid, allowed: np.ndarray, conditions: dict[Condition, np.ndarray]) -> Regimes:
    """A condition that would make too many regimes still gets its own edges."""
    cost = reduce(
        np.multiply,
        grid.arrays.values(),
        np.ones(grid.dims, np.float32),
    )
    labels, count = allowed.astype(np.int16), 1  # 0 is a shape that cannot be built.
    kept, loose = [], []
    for condition, holds in conditions.items():
        finer = (labels * 2 - holds) * allowed
        present = np.flatnonzero(np.bincount(finer.ravel())[1:]) + 1
        if len(present) > MOST_REGIMES:
            loose.append(condition)
        elif len(present) > count:
            renumbered = np.zeros(2 * MOST_REGIMES + 1, np.int16)
            renumbered[present] = np.arange(1, len(present) + 1)
            labels, count = renumbered[finer], len(present)
            kept.append(condition)
    loose.sort(key=lambda condition: min(share := conditions[condition].mean(), 1 - share))
    apart = ((1 + conditions[condition]) * allowed for condition in loose[:MOST_REGIMES])
    edges = {at for sides in (labels, *apart) for at in _edges(sides, cost)}
    firsts = {n: int(np.where(labels == n, cost, np.inf).argmin()) for n in range(1, count + 1)}
    order, regimes = sorted(firsts, key=lambda label: cost.flat[firsts[label]]), []
    for label in order:
        inside, at = labels == label, firsts[label]
        truths = (np.broadcast_to(conditions[condition], grid.dims).flat[at] for condition in kept)
        holds_here = [place for place, truth in enumerate(truths) if truth]
        regimes.append(
            Regime(int(inside.sum()), _bounds(grid, inside), grid.shape_at(at), holds_here)
        )
    numbered = np.argsort([0, *order])[labels] - 1
    too_many = f"there are over {MOST_REGIMES} regimes, so {len(loose)} conditions were tried apart"
    return Regimes(
        conditions=kept + loose[:MOST_REGIMES],
        regimes=regimes,
        edges=[grid.shape_at(at) for at in sorted(edges, key=lambda at: (cost.flat[at], at))],
        gaps=[too_many] * bool(loose),
        planes=list(_planes(grid, numbered)),
    )


def _edges(labels: np.ndarray, cost: np.ndarray) -> Iterator[int]:
    """For each two regimes that meet along an axis, the cheapest two neighbours."""
    flat, stride = labels.ravel().astype(np.int32), 1
    for axis in reversed(range(labels.ndim)):
        changes = np.diff(labels, axis=axis, append=labels.take([-1], axis)) != 0
        below = np.flatnonzero(changes)
        below = below[(flat[below] > 0) & (flat[below + stride] > 0)]
        below = below[np.argsort(cost.ravel()[below], kind="stable")]
        pairs = flat[below] * (MOST_REGIMES + 1) + flat[below + stride]
        for at in below[np.unique(pairs, return_index=True)[1]].tolist():
            yield from (at, at + stride)
        stride *= labels.shape[axis]


def _bounds(grid: Grid, inside: np.ndarray) -> dict[str, tuple[int, int]]:
    found = {}
    for axis, (name, sizes) in enumerate(grid.sizes.items()):
        others = tuple(other for other in range(inside.ndim) if other != axis)
        places = np.flatnonzero(inside.any(axis=others))
        found[name] = sizes[places[0]], sizes[places[-1]]
    return found


def _planes(grid: Grid, numbered: np.ndarray) -> Iterator[Plane]:
    for y, x in combinations(grid.sizes, 2):
        plane = numbered[tuple(slice(None) if name in (x, y) else 0 for name in grid.sizes)]
        across, cells = grid.sizes[x], []
        for _, alike in groupby(zip(grid.sizes[y], plane), key=lambda row: row[1].tobytes()):
            heights, (row, *_) = zip(*alike)
            starts = np.flatnonzero(np.diff(row, prepend=-2)).tolist()
            cells += [
                (across[start], across[end - 1], heights[0], heights[-1], int(row[start]))
                for start, end in zip(starts, [*starts[1:], len(row)])
                if row[start] >= 0
            ]
        if len(cells) <= _MOST_CELLS:
            yield Plane(x, y, cells)
