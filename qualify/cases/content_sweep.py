"""The sweep over content: hypothesis draws new rows until the file has been judged on enough."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from qualify.cases.case import Case
from qualify.cases.drawing import affordable_sizes, draw_among, draw_between, run_examples
from qualify.cases.space import Space
from qualify.portable.judge.constants import WANTED_INPUTS
from qualify.portable.judge.result import Result

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_MOST_WORK = 1.3e12  # Multiply-adds, for all the inputs. That is 300 pictures for ResNet-50.
_TIMES_DEEPER = 4
_MOST_ROWS = 8  # In one case.
_MOST_ROUNDS = 8  # Draws can repeat a row, so one round may fall short.
_LEAST_EXAMPLES = 8  # In a round.
_SEEDS_IN_A_ROUND = 2**20
_ROUNDING = 1 / 8  # Of the limit. Steering by less would follow the last digits of PyTorch's sums.


def wanted_inputs(space: Space, depth: str, least: int) -> int:
    """How many distinct inputs to judge: 300 if the model is cheap, and never under `least`."""
    if depth == "smoke":
        return 0
    row_work = space.work(space.usual) / space.usual["batch"]
    affordable = min(WANTED_INPUTS, int(_MOST_WORK / max(row_work, 1)))
    return max(least, affordable) * (_TIMES_DEEPER if depth == "deep" else 1)


def find_failure(
    space: Space,
    contents: Sequence[str],
    seed: int,
    judge: Callable[[Case], Result],
    missing: Callable[[], int],
) -> Case | None:
    """Judge cases of these contents while inputs are `missing`, and return the first that fails.

    The later half of each round is steered toward the contents and sizes that came nearest to
    their limit.
    """
    import hypothesis

    failing: list[Case] = []

    def attempt(case: Case) -> None:
        if failing or missing() <= 0:
            return
        result = judge(case)
        if result.fault:
            failing.append(case)
        hypothesis.target(float(math.floor(math.log2(max(_share_of_limit(result), _ROUNDING)))))

    phases = hypothesis.Phase.generate, hypothesis.Phase.target
    rows = _largest_shape(space)["batch"]
    for number in range(_MOST_ROUNDS if contents else 0):
        before = missing()
        if before <= 0:
            break
        first_seed = ((seed + 1) * _MOST_ROUNDS + number) * _SEEDS_IN_A_ROUND
        examples = max(math.ceil(before / rows), _LEAST_EXAMPLES)
        run_examples(attempt, _cases(space, contents, first_seed), examples, first_seed, phases)
        if failing:
            return failing[0]
        if missing() == before:  # The task has no more rows to give.
            break
    return None


def _share_of_limit(result: Result) -> float:
    """For a quantised file it is that of the graph, since the samples judge its rounding."""
    return max(deviation.ratio for deviation in result.unrounded or result.deviations)


def _largest_shape(space: Space) -> dict[str, int]:
    return space.within(space.usual | {"batch": _MOST_ROWS}, space.allowance)


def _cases(space: Space, contents: Sequence[str], first_seed: int) -> SearchStrategy[Case]:
    from hypothesis import strategies as st

    largest = _largest_shape(space)

    @st.composite
    def one_case(draw: st.DrawFn) -> Case:
        content = draw_among(draw, contents, skew=4)  # Mostly the first, which is natural.
        shape = dict(largest)
        for name in space.row_axes:
            sizes = affordable_sizes(space, shape, name, space.tokens(largest))
            shape[name] = draw_among(draw, sizes, skew=2)
        seed = first_seed + draw_between(draw, 0, _SEEDS_IN_A_ROUND - 1)
        return Case(space.nearest(shape), content=content, seed=seed)

    return one_case()
