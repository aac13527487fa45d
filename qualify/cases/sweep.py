"""The sweep over shapes: hypothesis draws cases at random, and shrinks one that fails.

It looks for faults at the batch sizes, lengths and paddings that no fixed list foresees. Costs are
in tokens, as `Space.tokens` counts them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from qualify.cases.case import Case, case_id
from qualify.cases.drawing import (
    CaseFails,
    affordable_sizes,
    draw_among,
    draw_between,
    run_examples,
)
from qualify.cases.space import Space
from qualify.portable.arrays import Shape

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn, SearchStrategy

EXAMPLES = {"smoke": 3, "standard": 20, "deep": 150}  # How many cases each depth draws.
MOST_SHRINK_RUNS = 30
_TOKENS = {"smoke": 128, "standard": 1024, "deep": 4096}  # The most that one case may cost.
_TOKENS_FOR_EACH_ROW = 64  # A middling shape has only so many rows that each can be this long.
_MOST_PADDINGS = 16  # Further rows repeat these, since each draw makes shrinking slower.


def cases(space: Space, depth: str, seed: int) -> SearchStrategy[Case]:
    """Return the strategy that draws a shape, each row's padding, and a content."""
    from hypothesis import strategies as st

    tokens = _TOKENS[depth] if depth == "deep" else min(_TOKENS[depth], space.allowance)

    @st.composite
    def one_case(draw: DrawFn) -> Case:
        if draw_between(draw, 0, 4) >= 3:  # Two cases in five.
            shape = _draw_middling_shape(draw, space, tokens)
        else:
            shape = _draw_small_shape(draw, space, tokens)
        rows = {name: _draw_row_sizes(draw, shape[name], shape["batch"]) for name in space.row_axes}
        return space.case(shape, rows, draw_among(draw, space.contents), seed)

    return one_case()


def _draw_middling_shape(draw: DrawFn, space: Space, tokens: int) -> Shape:
    """Draw a number of rows, and then any sizes that `tokens` has room for beside them."""
    batches = space.batch.sizes[: max(1, tokens // _TOKENS_FOR_EACH_ROW)]
    shape = space.shape(draw_among(draw, batches), {})
    # The axis that is drawn first has the most room, so the order is drawn too.
    shuffled_axes = sorted(space.row_axes, key=lambda _: draw_between(draw, 0, 7))
    for name in shuffled_axes:
        skew = 3 if name in space.loop_axes else 1  # Each step is a call, so loops stay short.
        shape[name] = draw_among(draw, affordable_sizes(space, shape, name, tokens), skew)
    return space.nearest(shape)


def _draw_small_shape(draw: DrawFn, space: Space, tokens: int) -> Shape:
    """Draw mostly short rows, and then as many of them as fit in a quarter of `tokens`."""
    sizes = {name: draw_among(draw, space.sizes(name), skew=4) for name in space.row_axes}
    batch = draw_among(draw, space.batch.sizes)
    return space.within(space.shape(batch, sizes), tokens // 4)


def _draw_row_sizes(draw: DrawFn, full: int, batch: int) -> list[int]:
    """Draw each row's size without padding, along an axis of the size `full`."""
    paddings = [draw_between(draw, 0, full - 1) for _ in range(min(batch, _MOST_PADDINGS))]
    sizes = [full - paddings[row % _MOST_PADDINGS] for row in range(batch)]
    # One row is long, and two times in three it is full, as after a tokenizer's own padding.
    long_row_padding = max(0, draw_between(draw, -full, full // 2))
    long_row = draw_between(draw, 0, batch - 1)
    sizes[long_row] = full - long_row_padding
    return sizes


def find_failure(space: Space, depth: str, seed: int, fails: Callable[[Case], bool]) -> Case | None:
    """Return the smallest case that hypothesis finds for which `fails` is true, or None."""
    import hypothesis

    has_failed: dict[str, bool] = {}  # By the case's id.
    failing: list[Case] = []
    seen_shapes: set[tuple[int, ...]] = set()
    shrink_runs = 0
    # Once a quarter of all shapes have been seen, a new one would take too many draws.
    enough_shapes = math.prod(len(space.sizes(name)) for name in space.axes) // 4

    def run_case(case: Case) -> None:
        nonlocal shrink_runs
        key = case_id(case)
        shape = tuple(case.shape.values())
        # hypothesis likes to vary an example a little, which would spend the runs on one shape.
        # After a failure it must be able to repeat itself.
        hypothesis.assume(failing or shape not in seen_shapes or len(seen_shapes) >= enough_shapes)
        seen_shapes.add(shape)
        # Outcomes are kept, or running out of runs would look to hypothesis like flakiness.
        if key not in has_failed:
            if failing:
                shrink_runs += 1
            has_failed[key] = shrink_runs <= MOST_SHRINK_RUNS and fails(case)
        if has_failed[key]:
            failing.append(case)
            raise CaseFails

    phases = hypothesis.Phase.generate, hypothesis.Phase.shrink
    run_examples(run_case, cases(space, depth, seed), EXAMPLES[depth], seed, phases)
    return failing[-1] if failing else None


def drawn(space: Space, depth: str, seed: int) -> list[Case]:
    """Return the cases that a sweep runs when none fails."""
    seen: list[Case] = []

    def note(case: Case) -> bool:
        seen.append(case)
        return False

    find_failure(space, depth, seed, note)
    return seen
