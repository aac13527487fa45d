"""The cases that are always tried, in named groups. No group is ever empty."""

import math
from collections.abc import Iterable, Iterator
from itertools import product

from qualify.cases.case import Case
from qualify.cases.space import TOKEN_BUDGET, Shape, Space
from qualify.device.rules import describe_shape

CORNERS = ("few-short", "many-short", "few-long", "many-long")
LENGTHS = ("shortest", "config", "multiples-of-32", "other-multiples", "spread")
LEAST_SHAPES = {"smoke": 0, "standard": 50, "deep": 200}
_CHEAP_ROW = 256  # Up to this many tokens, a second row costs little.


def plan(space: Space, depth: str, stress: bool) -> dict[str, list[Case]]:
    """`stress` adds content beyond what the processor yields, which only FP32 must serve."""
    groups = {
        "ragged": _ragged(space),
        **{name: _corner(space, name) for name in CORNERS},
        "batch-sizes": _batch_sizes(space),
        "shortest": _shortest(space),
        "config": _config(space),
        "multiples-of-32": _multiples_of_32(space, depth),
        "other-multiples": _other_multiples(space),
        "padding": _padding(space),
        "content": _content(space, stress),
    }
    fallback = [space.ragged(space.shape(2, space.length_of(12)))]
    cases = {name: list(group) or fallback for name, group in groups.items()}
    if depth == "smoke":
        cases = {
            name: [min(group, key=lambda c: space.tokens(dict(c.shape)))]
            for name, group in cases.items()
        }
        cases["many-long"] = cases["few-long"]
    planned = {tuple(case.shape.values()) for group in cases.values() for case in group}
    cases["spread"] = list(_spread(space, planned, LEAST_SHAPES[depth])) or fallback
    return cases


def gaps(space: Space) -> list[str]:
    """What the plan leaves out of the declared range, as caveats."""
    notes = []
    unbuildable = [describe_shape(c) for c in space.corners() if not space.buildable(c)]
    if unbuildable:
        corners = "; ".join(unbuildable)
        notes.append(f"These corners cannot be built, so the nearest shapes were run: {corners}.")
    largest = list(space.corners())[-1]
    if space.over_budget(largest):
        notes.append(
            f"The largest corner ({describe_shape(largest)}) is past the budget of "
            f"{TOKEN_BUDGET:,} tokens, so each axis's maximum was tested separately."
        )
    return notes


def special_lengths(space: Space) -> list[int]:
    """Both sides of the attention window and of its half, and the top of the range."""
    window = space.traits.window or 0
    edges = [edge + step for edge in (window // 2, window) for step in (-1, 0, 1, 2) if window]
    return [length for length in (*edges, space.lengths[-1] - 1) if length in space.lengths]


def _at_lengths(space: Space, lengths: Iterable[int]) -> Iterator[Case]:
    for length in sorted(set(lengths)):
        if length in space.lengths:
            yield space.ragged(space.shape(1, length))


def _ragged(space: Space) -> Iterator[Case]:
    pair = "pair" if "pair" in space.traits.contents else "natural"
    for batch, tokens, content in ((2, 19, "natural"), (3, 27, pair), (5, 38, "natural")):
        yield space.ragged(space.shape(batch, space.length_of(tokens)), content)


def _corner(space: Space, name: str) -> Iterator[Case]:
    batch = space.axes["batch"][name.startswith("many")]
    axis = space.length_axis
    for corner in space.corners():
        if corner["batch"] == batch and (
            axis is None or corner[axis] == space.axes[axis][name.endswith("long")]
        ):
            shape = space.nearest(corner)
            if space.over_budget(shape):
                shape = space.within(shape, TOKEN_BUDGET)
            yield space.ragged(shape)


def _batch_sizes(space: Space) -> Iterator[Case]:
    low, high = space.axes["batch"]
    powers = [2**power + step for power in range(4, 10) for step in (0, 1)]
    for batch in sorted({*range(low, low + 16), *powers}):
        if low <= batch <= high:
            yield space.full(space.shape(batch, space.length_of(6)))


def _shortest(space: Space) -> Iterator[Case]:
    first = space.lengths[0]
    steps = {*range(1, 9 if space.traits.stride == 1 else 2)}
    steps |= {count * space.traits.stride + step for count in (1, 2, 3) for step in (-1, 0)}
    for at, step in enumerate(sorted(steps - {0})):
        yield space.ragged(space.shape(1 + at % 2, first + step))
    for axis, step in product(space.other_axes, range(4)):
        yield space.ragged(space.shape(2, first + 24, **{axis: space.axes[axis][0] + step}))


def _config(space: Space) -> Iterator[Case]:
    for length in special_lengths(space):
        shape = space.within(space.shape(1 + length % 2, length), 300)
        yield space.ragged(shape)


def _multiples_of_32(space: Space, depth: str) -> Iterator[Case]:
    every = [32 * count for count in range(1, 65 if depth == "deep" else 17)]
    powers = [2**power for power in range(4, 18)]
    edges = {*powers, *(power + 1 for power in powers), 31}
    # A mask may be wrong only at some lengths, so padding is spread over the range too.
    for tokens in sorted({*every, *edges, *(3 * power for power in powers)}):
        length = space.length_of(tokens)
        if length not in space.lengths:
            continue
        shape = space.shape(2 if tokens in powers and tokens <= _CHEAP_ROW else 1, length)
        if tokens in edges or shape["batch"] > 1:
            yield space.ragged(shape)
        else:  # Live up to the power of two below, whose reference is then reused.
            yield space.case(shape, [space.length_of(1 << (tokens.bit_length() - 1))])


def _other_multiples(space: Space) -> Iterator[Case]:
    """Lengths among which each number up to 64, and each round one, has a multiple."""
    lengths = _covering([*range(2, 65), 100], space.lengths, 130 * space.traits.stride)
    if space.traits.stride > 1:
        round_sizes = [space.traits.stride, 100, 160, 256, 512, 1000, 1024, 4096, 8000, 16000]
        lengths += _covering(round_sizes, space.lengths, 16000)
        lengths += map(space.length_of, _covering(range(2, 17), range(1, 100), 60))
    yield from _at_lengths(space, lengths)


def _covering(divisors: Iterable[int], allowed: range, cheap: int) -> list[int]:
    """Few, short lengths that hold a multiple of every divisor that has one."""
    left = sorted(divisors, reverse=True)
    chosen: list[int] = []
    for divisor in left:
        if any(length % divisor == 0 for length in chosen):
            continue
        step = divisor
        for other in left:
            shared = math.lcm(step, other)
            if shared <= min(cheap, allowed[-1]) and all(length % other for length in chosen):
                step = shared
        for candidate in (step, divisor):
            length = -(-allowed[0] // candidate) * candidate
            if length in allowed:
                chosen.append(length)
                break
    return chosen


def _padding(space: Space) -> Iterator[Case]:
    long = space.shape(2, space.length_of(200))
    length = space.length_in(long)
    if long["batch"] > 1:
        yield space.case(long, [1] * (long["batch"] - 1) + [length])
    else:
        yield space.case(long, [1])
    # Padding to a fixed length leaves no row full.
    shape = space.shape(1, space.length_of(40))
    yield space.case(shape, [space.length_of(17)] * shape["batch"])


def _content(space: Space, stress: bool) -> Iterator[Case]:
    traits = space.traits
    for content in [*traits.contents[1:], *(traits.stress_contents if stress else ())]:
        yield space.ragged(space.shape(2, space.length_of(47)), content)
        if traits.stride > 1:  # Padding would end the silence or the constant.
            yield space.full(space.shape(1, space.length_of(47)), content)
    yield from token_cases(space, traits.rare_tokens)


def token_cases(space: Space, tokens: list[int]) -> Iterator[Case]:
    """Rows that hold these tokens, few enough at a time that one wrong token shows."""
    frame = space.traits.length_for(5) + 4
    count = max(1, min(32, space.lengths[-1] - frame))
    for start in range(0, len(tokens), count):
        some = tokens[start : start + count]
        yield space.full(space.shape(1, len(some) + frame), f"tokens:{','.join(map(str, some))}")


def _spread(space: Space, planned: set[tuple[int, ...]], least: int) -> Iterator[Case]:
    """More shapes, cheap ones first, until there are `least` or the range has no more."""
    low, high = space.axes["batch"]
    some = space.lengths[:: max(1, len(space.lengths) // 256)]
    shapes: list[Shape] = [
        space.shape(batch, length) for batch in range(low, high + 1)[:least] for length in some
    ]
    for shape in sorted(shapes, key=space.tokens):
        if len(planned) >= least:
            return
        if tuple(shape.values()) not in planned and not space.over_budget(shape):
            planned.add(tuple(shape.values()))
            yield space.ragged(shape)
