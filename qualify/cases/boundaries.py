"""The cases that are always tried, in named groups."""

import math
from collections.abc import Iterable, Iterator, Sequence

from qualify.cases.case import Case
from qualify.cases.space import TOKEN_BUDGET, Space
from qualify.portable.arrays import describe_shape

LEAST_SHAPES = {"smoke": 0, "standard": 50, "deep": 200}
_LEAN_TOKENS = {"config": 0, "multiples-of-32": 130, "other-multiples": 48}
_CHEAP_ROW = 256  # Up to this many tokens, a second row costs little.


def plan(space: Space, depth: str, stress: bool, lean: bool = False) -> dict[str, list[Case]]:
    """`stress` adds content beyond what the processor yields, which only FP32 must serve.

    `lean` drops the costly guesses at special sizes, for a model whose regimes are all known.
    """
    corners = ("few-short", "many-short", "few-long", "many-long")
    groups = {
        "ragged": _ragged(space),
        **{name: _corner(space, name) for name in corners},
        "batch-sizes": _batch_sizes(space),
        "shortest": (case for name in space.row_axes for case in _shortest(space, name)),
        "config": (case for name in space.sized_axes for case in _config(space, name)),
        "multiples-of-32": (c for name in space.sized_axes for c in _multiples(space, name, depth)),
        "other-multiples": (c for name in space.sized_axes for c in _other_multiples(space, name)),
        "padding": _padding(space),
        "content": _content(space, stress),
    }
    cases = {name: list(group) for name, group in groups.items()}
    if lean:
        cases |= _lean(space, cases)
    if depth == "smoke":
        cases = {
            name: sorted(group, key=lambda case: space.tokens(dict(case.shape)))[:1]
            for name, group in cases.items()
        }
        cases["many-long"] = cases["few-long"]
    planned = {tuple(case.shape.values()) for group in cases.values() for case in group}
    return cases | {"spread": list(_spread(space, planned, LEAST_SHAPES[depth]))}


def _lean(space: Space, cases: dict[str, list[Case]]) -> dict[str, list[Case]]:
    def cost(case: Case) -> int:
        return space.tokens(dict(case.shape))

    cheap = {
        name: [case for case in cases[name] if cost(case) <= most]
        or sorted(cases[name], key=cost)[:1]
        for name, most in _LEAN_TOKENS.items()
    }
    windows = (_window(space, name, 0) for name in space.row_axes)
    return cheap | {"config": [case for edges in windows for case in edges] or cheap["config"]}


def gaps(space: Space) -> list[str]:
    """What the plan leaves out of the declared range, as caveats."""
    notes = []
    unbuildable = [describe_shape(c) for c in space.corners() if not space.buildable(c)]
    if unbuildable:
        corners = "; ".join(unbuildable)
        notes.append(f"These corners cannot be built, so the nearest shapes were run: {corners}.")
    return notes


def about_largest_corner(space: Space) -> str:
    """The caveat for a largest corner that is not run."""
    return (
        f"The largest corner ({describe_shape(space.largest)}) is past the budget of "
        f"{TOKEN_BUDGET:,} tokens, so each axis's maximum was tested separately."
    )


def _ragged(space: Space) -> Iterator[Case]:
    pair = "pair" if "pair" in space.contents else "natural"
    for batch, tokens, content in ((2, 19, "natural"), (3, 27, pair), (5, 38, "natural")):
        yield space.ragged(space.example(batch, tokens), content)


def _corner(space: Space, name: str) -> Iterator[Case]:
    batch = space.ranges["batch"][name.startswith("many")]
    for corner in space.corners():
        long = any(corner[key] > axis.low for key, axis in space.row_axes.items())
        if corner["batch"] == batch and long == name.endswith("long"):
            shape = space.nearest(corner)
            if space.over_budget(shape):
                shape = space.within(shape, TOKEN_BUDGET)
            yield space.ragged(shape)


def _batch_sizes(space: Space) -> Iterator[Case]:
    powers = [2**power + step for power in range(4, 10) for step in (0, 1)]
    for batch in sorted({*space.batch.sizes[:16], *powers}):
        if batch in space.batch.sizes:
            yield Case(space.example(batch, 6))


def _shortest(space: Space, name: str) -> Iterator[Case]:
    axis, first = space.axes[name], space.sizes(name)[0]
    steps = {*range(1, 9 if axis.stride == 1 and not axis.counts_calls else 2)}
    steps |= {count * axis.stride + step for count in (1, 2, 3) for step in (-1, 0)}
    for at, step in enumerate(sorted(steps - {0})):
        yield space.ragged(space.shape(1 + at % 2, {name: first + step * axis.step}))


def _config(space: Space, name: str) -> Iterator[Case]:
    yield from _window(space, name, 300)
    for size in space.sizes(name)[-2:-1]:
        yield space.ragged(space.within(space.shape(1 + size % 2, {name: size}), 300))


def _window(space: Space, name: str, tokens: int) -> Iterator[Case]:
    """Both sides of the attention window and of its half. Some have two rows, if those fit."""
    window = space.axes[name].window or 0
    for size in (edge + step for edge in (window // 2, window) for step in (-1, 0, 1, 2)):
        if window and size in space.sizes(name):
            yield space.ragged(space.within(space.shape(1 + size % 2, {name: size}), tokens))


def _multiples(space: Space, name: str, depth: str) -> Iterator[Case]:
    axis = space.axes[name]
    every = [32 * count for count in range(1, 65 if depth == "deep" else 17)]
    powers = [2**power for power in range(4, 18)]
    edges = {*powers, *(power + 1 for power in powers), 31}
    # A mask may be wrong only at some sizes, so padding is spread over the range too.
    for tokens in sorted({*every, *edges, *(3 * power for power in powers)}):
        if axis.size_of(tokens) not in space.sizes(name):
            continue
        batch = 2 if tokens in powers and tokens <= _CHEAP_ROW else 1
        shape = space.shape(batch, {name: axis.size_of(tokens)})
        if tokens in edges or shape["batch"] > 1:
            yield space.ragged(shape)
        else:  # Live up to the power of two below, whose reference is then reused.
            live = {name: [axis.size_of(1 << (tokens.bit_length() - 1))]}
            yield space.case(shape, {key: [shape[key]] for key in space.row_axes} | live)


def _other_multiples(space: Space, name: str) -> Iterator[Case]:
    """Sizes among which each number up to 64, and each round one, has a multiple."""
    axis, allowed = space.axes[name], space.sizes(name)
    sizes = _covering([*range(2, 65), 100], allowed, 130 * axis.stride)
    if axis.stride > 1:
        round_sizes = [axis.stride, 100, 160, 256, 512, 1000, 1024, 4096, 8000, 16000]
        sizes += _covering(round_sizes, allowed, 16000)
        sizes += map(axis.size_of, _covering(range(2, 17), range(1, 100), 60))
    for size in sorted(set(sizes)):
        if size in allowed:
            yield space.ragged(space.shape(1, {name: size}))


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
    if not space.row_axes:
        return
    long, fixed = space.example(2, 200), space.example(1, 40)
    short_rows = max(1, long["batch"] - 1)
    yield space.case(long, {name: [1] * short_rows + [long[name]] for name in space.row_axes})
    # Padding to a fixed size leaves no row full.
    rows = {name: [axis.size_of(17)] * fixed["batch"] for name, axis in space.row_axes.items()}
    yield space.case(fixed, rows)


def _content(space: Space, stress: bool) -> Iterator[Case]:
    for content in [*space.contents[1:], *(space.stress_contents if stress else ())]:
        yield space.ragged(space.example(2, 47), content)
        if any(axis.stride > 1 for axis in space.axes.values()):
            yield Case(space.example(1, 47), content=content)  # Padding would end a silence.
    yield from token_cases(space, space.rare_tokens)


def token_cases(space: Space, tokens: Sequence[int]) -> Iterator[Case]:
    """Rows that hold these tokens, few enough at a time that one wrong token shows."""
    for name in space.sized_axes[:1]:  # Tokens run along the first input.
        frame = space.needed(name, dict.fromkeys(space.axes, 5)) + 4
        count = max(1, min(32, space.sizes(name)[-1] - frame))
        for some in (tokens[start : start + count] for start in range(0, len(tokens), count)):
            shape = space.shape(1, {name: len(some) + frame})
            yield Case(shape, content=f"tokens:{','.join(map(str, some))}")


def _spread(space: Space, planned: set[tuple[int, ...]], least: int) -> Iterator[Case]:
    """More shapes, cheap ones first, until there are `least` or the range has no more."""
    along = {name: space.sizes(name) for name in space.sized_axes}
    rows = [{name: n} for name, sizes in along.items() for n in sizes[:: max(1, len(sizes) // 256)]]
    shapes = [
        space.shape(batch, row) for batch in space.batch.sizes[:least] for row in rows or [{}]
    ]
    for shape in sorted(shapes, key=space.tokens):
        if len(planned) >= least:
            return
        if tuple(shape.values()) not in planned and not space.over_budget(shape):
            planned.add(tuple(shape.values()))
            yield space.ragged(shape)
