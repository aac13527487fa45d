"""The cases that are always run, in named groups.

An export that is wrong at only some shapes is usually wrong at special ones, which a random sweep
seldom draws: the ends of each range, a batch of one, the edge of an attention window, or a
multiple of a block size. Each function here that yields cases covers one such group.

Sizes are counted in tokens, which stand for audio frames and a picture's patches too.
`space.example(2, 19)` is a shape of 2 rows of about 19 tokens, and `space.ragged(shape)` is a case
whose first row is full and whose others are padded. The exact sizes of examples matter little:
they are small, and differ from each other and from the shape at which the model is traced.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from qualify.cases.case import Case
from qualify.cases.space import TOKEN_BUDGET, Space
from qualify.portable.arrays import Shape, describe_shape

LEAST_SHAPES = {"smoke": 0, "standard": 50, "deep": 200}  # Distinct ones, at each depth.
# A lean plan keeps only the cases of these groups that cost at most so many tokens.
_LEAN_TOKENS = {"config": 0, "multiples-of-32": 130, "other-multiples": 48}
_CHEAP_ROW = 256  # Up to this many tokens, a second row costs little.
_CONFIG_TOKENS = 300  # A case of the group "config" has a second row only within this cost.
_SMALL_BATCHES = 16  # So many of the least batch sizes are all run.
_SHORTEST_SIZES = 8  # So many sizes after the least are all run, if each is another token.
_CHEAP_MULTIPLE = 130  # In tokens. One size serves several divisors only up to here.
# In audio samples: the usual hops, windows and rates.
_ROUND_SAMPLE_COUNTS = (100, 160, 256, 512, 1000, 1024, 4096, 8000, 16000)
_TOKENS_IN_A_ROW = 32  # Among more, one wrong embedding could be averaged away.
_SPREAD_SIZES = 256  # About so many sizes of each axis are candidates for the group "spread".


def plan(space: Space, depth: str, stress: bool, lean: bool = False) -> dict[str, list[Case]]:
    """Return the cases of each group, by the group's name.

    `stress` adds content beyond what the processor yields, which only FP32 must serve. `lean`
    drops the costly guesses at special sizes, for a model all of whose paths are known.
    """
    sized_axes = space.sized_axes
    groups = {
        "ragged": _ragged(space),
        "few-short": _corners(space, many_rows=False, long_rows=False),
        "many-short": _corners(space, many_rows=True, long_rows=False),
        "few-long": _corners(space, many_rows=False, long_rows=True),
        "many-long": _corners(space, many_rows=True, long_rows=True),
        "batch-sizes": _batch_sizes(space),
        "shortest": chain.from_iterable(_shortest(space, name) for name in space.row_axes),
        "config": chain.from_iterable(_config(space, name) for name in sized_axes),
        "multiples-of-32": chain.from_iterable(
            _multiples(space, name, depth) for name in sized_axes
        ),
        "other-multiples": chain.from_iterable(
            _other_multiples(space, name) for name in sized_axes
        ),
        "padding": _padding(space),
        "content": _content(space, stress),
    }
    cases = {name: list(group) for name, group in groups.items()}
    if lean:
        cases |= _lean(space, cases)
    if depth == "smoke":
        cases = {name: _cheapest(space, group) for name, group in cases.items()}
        cases["many-long"] = cases["few-long"]
    planned = {tuple(case.shape.values()) for group in cases.values() for case in group}
    return cases | {"spread": list(_spread(space, planned, LEAST_SHAPES[depth]))}


def _cost(space: Space, case: Case) -> int:
    return space.tokens(dict(case.shape))


def _cheapest(space: Space, group: list[Case]) -> list[Case]:
    """Return a list of the group's cheapest case. It is empty if the group is."""
    return sorted(group, key=lambda case: _cost(space, case))[:1]


def _lean(space: Space, cases: dict[str, list[Case]]) -> dict[str, list[Case]]:
    """Return cheaper versions of the groups that only guess at special sizes."""
    lean = {}
    for name, most in _LEAN_TOKENS.items():
        cheap = [case for case in cases[name] if _cost(space, case) <= most]
        lean[name] = cheap or _cheapest(space, cases[name])
    # An attention window is no guess, so its edges stay, with as few rows as can be.
    edges = [case for name in space.row_axes for case in _window_edges(space, name, tokens=0)]
    if edges:
        lean["config"] = edges
    return lean


def gaps(space: Space) -> list[str]:
    """Return a caveat's text for each part of the declared range that the plan leaves out."""
    unbuildable = [describe_shape(shape) for shape in space.corners() if not space.buildable(shape)]
    if not unbuildable:
        return []
    corners = "; ".join(unbuildable)
    return [f"These corners cannot be built, so the nearest shapes were run: {corners}."]


def about_largest_corner(space: Space) -> str:
    """Return the caveat's text for a largest corner that is too costly to run."""
    return (
        f"The largest corner ({describe_shape(space.largest)}) is past the budget of "
        f"{TOKEN_BUDGET:,} tokens, so each axis's maximum was tested separately."
    )


def _ragged(space: Space) -> Iterator[Case]:
    """Yield three small, ordinary batches whose rows differ in length."""
    pair = "pair" if "pair" in space.contents else "natural"
    for batch, tokens, content in ((2, 19, "natural"), (3, 27, pair), (5, 38, "natural")):
        yield space.ragged(space.example(batch, tokens), content)


def _corners(space: Space, many_rows: bool, long_rows: bool) -> Iterator[Case]:
    """Yield the corners of the range that have the most or fewest rows, long or short.

    A row is long if any of its axes is at its greatest. A costly corner gets fewer rows.
    """
    fewest, most = space.ranges["batch"]
    batch = most if many_rows else fewest
    for corner in space.corners():
        is_long = any(corner[name] > axis.low for name, axis in space.row_axes.items())
        if corner["batch"] == batch and is_long == long_rows:
            shape = space.nearest(corner)
            if space.over_budget(shape):
                shape = space.within(shape, TOKEN_BUDGET)
            yield space.ragged(shape)


def _batch_sizes(space: Space) -> Iterator[Case]:
    """Yield short rows at each small batch size, and at 16, 17, 32, 33 and so on up to 513."""
    batches = set(space.batch.sizes[:_SMALL_BATCHES])
    for exponent in range(4, 10):
        batches |= {2**exponent, 2**exponent + 1}
    for batch in sorted(batches):
        if batch in space.batch.sizes:
            yield Case(space.example(batch, 6))


def _shortest(space: Space, name: str) -> Iterator[Case]:
    """Yield the sizes just above an axis's least, in batches of one and two rows by turns."""
    axis = space.axes[name]
    least = space.sizes(name)[0]
    offsets = {1}
    if axis.stride == 1 and not axis.counts_calls:
        offsets.update(range(1, _SHORTEST_SIZES + 1))
    for frames in (1, 2, 3):  # Both sides of the size at which the model gains a frame.
        offsets |= {frames * axis.stride - 1, frames * axis.stride}
    for index, offset in enumerate(sorted(offsets - {0})):
        yield space.ragged(space.shape(1 + index % 2, {name: least + offset * axis.step}))


def _config(space: Space, name: str) -> Iterator[Case]:
    """Yield the sizes that the model's config makes special: its window, and its last but one."""
    yield from _window_edges(space, name, _CONFIG_TOKENS)
    sizes = space.sizes(name)
    if len(sizes) > 1:
        yield _case_of_size(space, name, sizes[-2], _CONFIG_TOKENS)


def _window_edges(space: Space, name: str, tokens: int) -> Iterator[Case]:
    """Yield the sizes on both sides of an axis's attention window, and of half that window."""
    window = space.axes[name].window
    if not window:
        return
    for edge in (window // 2, window):
        for size in (edge - 1, edge, edge + 1, edge + 2):
            if size in space.sizes(name):
                yield _case_of_size(space, name, size, tokens)


def _case_of_size(space: Space, name: str, size: int, tokens: int) -> Case:
    """Return a case of this size along one axis. An odd size has two rows, if `tokens` allows."""
    shape = space.shape(1 + size % 2, {name: size})
    return space.ragged(space.within(shape, tokens))


def _multiples(space: Space, name: str, depth: str) -> Iterator[Case]:
    """Yield the sizes at which blocks of tokens fill up: multiples of 32, and powers of two."""
    axis = space.axes[name]
    last_multiple = 2048 if depth == "deep" else 512
    multiples = range(32, last_multiple + 1, 32)
    powers = [2**exponent for exponent in range(4, 18)]
    edges = {31, *powers, *(power + 1 for power in powers)}
    between_powers = [3 * power for power in powers]
    for tokens in sorted({*multiples, *edges, *between_powers}):
        size = axis.size_of(tokens)
        if size not in space.sizes(name):
            continue
        batch = 2 if tokens in powers and tokens <= _CHEAP_ROW else 1
        shape = space.shape(batch, {name: size})
        if tokens in edges or shape["batch"] > 1:
            yield space.ragged(shape)
            continue
        # A mask may be wrong only at some sizes, so the lone row is padded. It is live up to the
        # power of two below, for which PyTorch's outputs are known already.
        power_below = 1 << (tokens.bit_length() - 1)
        rows = {other: [shape[other]] for other in space.row_axes}
        rows[name] = [axis.size_of(power_below)]
        yield space.case(shape, rows)


def _other_multiples(space: Space, name: str) -> Iterator[Case]:
    """Yield sizes among which each number up to 64, and each round one, has a multiple.

    Code such as `if length % block: pad(...)` takes another path at those.
    """
    axis = space.axes[name]
    allowed = space.sizes(name)
    sizes = _covering([*range(2, 65), 100], allowed, cheap=_CHEAP_MULTIPLE * axis.stride)
    if axis.stride > 1:  # A divisor may then apply to the audio's samples, or to its frames.
        round_sizes = [axis.stride, *_ROUND_SAMPLE_COUNTS]
        sizes += _covering(round_sizes, allowed, cheap=max(_ROUND_SAMPLE_COUNTS))
        frame_counts = _covering(range(2, 17), allowed=range(1, 100), cheap=60)
        sizes += [axis.size_of(frames) for frames in frame_counts]
    for size in sorted(set(sizes)):
        if size in allowed:
            yield space.ragged(space.shape(1, {name: size}))


def _covering(divisors: Iterable[int], allowed: range, cheap: int) -> list[int]:
    """Return a few short lengths in `allowed`, among which each divisor has a multiple if it can.

    Divisors share a length where their common multiple is at most `cheap`: 60 serves 4, 5 and 6.
    """
    largest_first = sorted(divisors, reverse=True)
    lengths: list[int] = []

    def is_covered(divisor: int) -> bool:
        return any(length % divisor == 0 for length in lengths)

    for divisor in largest_first:
        if is_covered(divisor):
            continue
        common_multiple = divisor
        for other in largest_first:
            with_other = math.lcm(common_multiple, other)
            if with_other <= min(cheap, allowed[-1]) and not is_covered(other):
                common_multiple = with_other
        for factor in (common_multiple, divisor):
            first_multiple = allowed[0] + (-allowed[0]) % factor
            if first_multiple in allowed:
                lengths.append(first_multiple)
                break
    return lengths


def _padding(space: Space) -> Iterator[Case]:
    """Yield a batch whose first rows are nearly all padding, and one in which no row is full."""
    if not space.row_axes:
        return
    long = space.example(2, 200)
    fixed = space.example(1, 40)
    short_rows = [1] * max(1, long["batch"] - 1)
    yield space.case(long, {name: [*short_rows, long[name]] for name in space.row_axes})
    # A caller that pads to a fixed size sends such a batch.
    rows = {name: [axis.size_of(17)] * fixed["batch"] for name, axis in space.row_axes.items()}
    yield space.case(fixed, rows)


def _content(space: Space, stress: bool) -> Iterator[Case]:
    """Yield cases of each content but the natural one, such as silence, and of rare tokens."""
    contents = list(space.contents[1:])
    if stress:
        contents += space.stress_contents
    for content in contents:
        yield space.ragged(space.example(2, 47), content)
        if any(axis.stride > 1 for axis in space.axes.values()):
            yield Case(space.example(1, 47), content=content)  # Padding would end a silence.
    yield from token_cases(space, space.rare_tokens)


def token_cases(space: Space, tokens: Sequence[int]) -> Iterator[Case]:
    """Yield rows that hold these token ids, few enough at a time that one wrong token shows."""
    if not space.sized_axes:
        return
    name = space.sized_axes[0]  # Tokens run along the first input.
    # A row also has room for 5 of whatever else it holds, and for 4 special tokens.
    overhead = space.needed(name, dict.fromkeys(space.axes, 5)) + 4
    count = max(1, min(_TOKENS_IN_A_ROW, space.sizes(name)[-1] - overhead))
    for start in range(0, len(tokens), count):
        chunk = tokens[start : start + count]
        shape = space.shape(1, {name: len(chunk) + overhead})
        yield Case(shape, content=f"tokens:{','.join(map(str, chunk))}")


def _spread(space: Space, planned: set[tuple[int, ...]], least: int) -> Iterator[Case]:
    """Yield new shapes, cheap ones first, until `planned` has `least` or the range has no more."""
    row_sizes: list[Shape] = []
    for name in space.sized_axes:
        sizes = space.sizes(name)
        interval = max(1, len(sizes) // _SPREAD_SIZES)
        row_sizes += [{name: size} for size in sizes[::interval]]
    if not row_sizes:  # Only the batch varies.
        row_sizes = [{}]
    shapes = [space.shape(batch, row) for batch in space.batch.sizes[:least] for row in row_sizes]
    for shape in sorted(shapes, key=space.tokens):
        if len(planned) >= least:
            return
        if tuple(shape.values()) not in planned and not space.over_budget(shape):
            planned.add(tuple(shape.values()))
            yield space.ragged(shape)
