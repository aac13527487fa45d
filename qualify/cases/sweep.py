"""The sweep over shapes: hypothesis draws cases and shrinks a failing one."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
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
    from hypothesis.strategies import SearchStrategy

EXAMPLES = {"smoke": 3, "standard": 20, "deep": 150}
MOST_SHRINK_RUNS = 30
_TOKENS = {"smoke": 128, "standard": 1024, "deep": 4096}


def cases(space: Space, depth: str, seed: int) -> SearchStrategy[Case]:
    from hypothesis import strategies as st

    tokens = _TOKENS[depth] if depth == "deep" else min(_TOKENS[depth], space.allowance)

    @st.composite
    def one_case(draw: st.DrawFn) -> Case:
        between, among = partial(draw_between, draw), partial(draw_among, draw)

        def live_sizes(full: int, batch: int) -> list[int]:
            padding = [between(0, full - 1) for _ in range(min(batch, 16))]
            sizes = [full - padding[row % 16] for row in range(batch)]
            # The longest row is usually full, as after a tokenizer's own padding.
            spare = max(0, between(-full, full // 2))
            sizes[between(0, batch - 1)] = full - spare
            return sizes

        def middle() -> Shape:
            """Any number of rows, and any sizes that the allowance has room for beside them."""
            shape = space.shape(among(space.batch.sizes[: max(1, tokens // 64)]), {})
            for name in sorted(space.row_axes, key=lambda _: between(0, 7)):
                skew = 3 if name in space.loop_axes else 1  # Each step is a call.
                shape[name] = among(affordable_sizes(space, shape, name, tokens), skew)
            return space.nearest(shape)

        def small() -> Shape:
            given = {name: among(space.sizes(name), skew=4) for name in space.row_axes}
            return space.within(space.shape(among(space.batch.sizes), given), tokens // 4)

        shape = middle() if between(0, 4) >= 3 else small()
        rows = {name: live_sizes(shape[name], shape["batch"]) for name in space.row_axes}
        return space.case(shape, rows, space.contents[between(0, len(space.contents) - 1)], seed)

    return one_case()


def find_failure(space: Space, depth: str, seed: int, fails: Callable[[Case], bool]) -> Case | None:
    """The smallest failing case that hypothesis finds, if any."""
    import hypothesis

    verdicts: dict[str, bool] = {}
    failing: list[Case] = []
    shapes: set[tuple[int, ...]] = set()
    shrink_runs, most_shapes = 0, math.prod(len(space.sizes(name)) for name in space.axes) // 4

    def attempt(case: Case) -> None:
        nonlocal shrink_runs
        key, shape = case_id(case), tuple(case.shape.values())
        # hypothesis likes to vary an example a little, which would spend the runs on one shape.
        # After a failure it must be able to repeat itself.
        hypothesis.assume(failing or shape not in shapes or len(shapes) >= most_shapes)
        shapes.add(shape)
        # Verdicts are kept, or running out of runs would look to hypothesis like flakiness.
        if key not in verdicts:
            shrink_runs += bool(failing)
            verdicts[key] = shrink_runs <= MOST_SHRINK_RUNS and fails(case)
        if verdicts[key]:
            failing.append(case)
            raise CaseFails

    phases = hypothesis.Phase.generate, hypothesis.Phase.shrink
    run_examples(attempt, cases(space, depth, seed), EXAMPLES[depth], seed, phases)
    return failing[-1] if failing else None


def drawn(space: Space, depth: str, seed: int) -> list[Case]:
    """The cases that a sweep runs when none fails."""
    seen: list[Case] = []

    def note(case: Case) -> bool:
        seen.append(case)
        return False

    find_failure(space, depth, seed, note)
    return seen
