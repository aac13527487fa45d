"""The cases that stand for the regimes."""

from collections.abc import Callable, Iterator

from qualify.cases.case import Case
from qualify.cases.space import TOKEN_BUDGET, Space
from qualify.portable.arrays import Shape
from qualify.regimes.partition import Regimes

_MOST_SIZES = 1024  # That are run one by one where the paths are not known.
_MOST_WORK = 2e11  # In multiply-adds, for all of those.


def regime_cases(
    space: Space, found: Regimes, masked: bool, affordable: Callable[[Shape], bool]
) -> Iterator[Case]:
    """A mask may be wrong in only one regime, so each is run both full and padded."""
    for shape in filter(affordable, (regime.cheapest for regime in found.regimes)):
        yield Case(shape)
        if shape["batch"] > 1:
            yield space.ragged(shape)
        elif masked:
            yield space.case(shape, {name: [shape[name] // 2] for name in space.row_axes})
    yield from map(space.ragged, filter(affordable, found.edges))
    for live in found.live_sizes:
        shape = space.within(space.longest(2), TOKEN_BUDGET)
        yield space.case(shape, {name: [size] * shape["batch"] for name, size in live.items()})


def every_size(space: Space) -> Iterator[Case]:
    """Each size of each axis that has few and cheap ones, for code that could not be read."""
    for name in space.sized_axes:
        sizes = space.sizes(name)
        if len(sizes) <= _MOST_SIZES:
            shapes = [space.shape(1, {name: size}) for size in sizes]
            if sum(map(space.work, shapes)) <= _MOST_WORK:
                yield from map(Case, shapes)
