"""Chooses the cases to run so that every path through a model is tested.

A regime is a set of shapes on which PyTorch's code and the graph each keep to one path. A few
shapes can therefore stand for all of it: its cheapest, and those where it meets another regime.
"""

from collections.abc import Callable, Iterator

from qualify.cases.case import Case
from qualify.cases.space import TOKEN_BUDGET, Space
from qualify.portable.arrays import Shape
from qualify.regimes.partition import Regimes

# Where the paths are not known, an axis is run size by size if it is within both of these.
_MOST_SIZES = 1024
_MOST_WORK = 2e11  # Multiply-adds, for all of its sizes together.


def regime_cases(
    space: Space, regimes: Regimes, masked: bool, affordable: Callable[[Shape], bool]
) -> Iterator[Case]:
    """Yield cases for each regime's cheapest shape, and for the shapes at which regimes meet.

    A mask may be wrong in only one regime, so each is run both full and padded.

    Args:
        space: The range of shapes that the model takes.
        regimes: What the analysis of paths found.
        masked: Whether the model takes a mask, so that even a single row can be padded.
        affordable: Says whether a shape is cheap enough to run.
    """
    for regime in regimes.regimes:
        shape = regime.cheapest
        if not affordable(shape):
            continue
        yield Case(shape)
        if shape["batch"] > 1:
            yield space.ragged(shape)
        elif masked:
            yield space.case(shape, {axis: [shape[axis] // 2] for axis in space.row_axes})
    for shape in regimes.edges:
        if affordable(shape):
            yield space.ragged(shape)
    # A path may also depend on how much of a padded row is real, which its mask's sum tells.
    for live_sizes in regimes.live_sizes:
        shape = space.within(space.longest(2), TOKEN_BUDGET)
        rows = {axis: [size] * shape["batch"] for axis, size in live_sizes.items()}
        yield space.case(shape, rows)


def every_size(space: Space) -> Iterator[Case]:
    """Yield a case for each size of each axis that has few and cheap ones.

    This is the fallback for code whose paths could not be read.
    """
    for axis in space.sized_axes:
        sizes = space.sizes(axis)
        if len(sizes) > _MOST_SIZES:
            continue
        shapes = [space.shape(1, {axis: size}) for size in sizes]
        if sum(map(space.work, shapes)) <= _MOST_WORK:
            yield from map(Case, shapes)
