"""The sweep over content: hypothesis draws new rows until the file has been judged on enough.

The other cases vary the shape, and reuse a few rows so as to stay cheap. A fault that depends on
the values needs many different rows. Here the shapes stay small, and the seeds vary.
"""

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
_TIMES_DEEPER = 4  # How many times more inputs the depth "deep" judges.
_MOST_ROWS = 8  # In one case.
_MOST_ROUNDS = 8  # Draws can repeat a row, so one round may fall short.
_LEAST_EXAMPLES = 8  # In a round.
_SEEDS_IN_A_ROUND = 2**20
# Steering by errors below this share of the limit would follow the last digits of PyTorch's sums.
_LEAST_STEERING_SHARE = 1 / 8


def wanted_inputs(space: Space, depth: str, least: int) -> int:
    """Return how many distinct inputs to judge: fewer if each is costly, but at least `least`."""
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
    """Judge cases of these contents until no inputs are missing, and return the first that fails.

    `missing` returns how many more distinct inputs are wanted. The later half of each round is
    steered toward the contents and sizes that came nearest to their limit.
    """
    import hypothesis

    failing: list[Case] = []

    def run_case(case: Case) -> None:
        if failing or missing() <= 0:
            return
        result = judge(case)
        if result.fault:
            failing.append(case)
        share = max(_share_of_limit(result), _LEAST_STEERING_SHARE)
        # Only whole doublings count, so that the steering is the same on every machine.
        hypothesis.target(float(math.floor(math.log2(share))))

    phases = hypothesis.Phase.generate, hypothesis.Phase.target
    rows = _largest_shape(space)["batch"]
    if not contents:
        return None
    for round_number in range(_MOST_ROUNDS):
        missing_before = missing()
        if missing_before <= 0:
            break
        first_seed = ((seed + 1) * _MOST_ROUNDS + round_number) * _SEEDS_IN_A_ROUND
        examples = max(math.ceil(missing_before / rows), _LEAST_EXAMPLES)
        strategy = _cases(space, contents, first_seed)
        run_examples(run_case, strategy, examples, first_seed, phases)
        if failing:
            return failing[0]
        if missing() == missing_before:  # The task has no more rows to give.
            break
    return None


def _share_of_limit(result: Result) -> float:
    """Return the result's largest error, as a share of its limit.

    A quantised file's is taken without its Q/DQ pairs, since the samples judge its rounding.
    """
    return max(deviation.ratio for deviation in result.without_qdq or result.deviations)


def _largest_shape(space: Space) -> dict[str, int]:
    """Return the most rows of the usual size that one case may have."""
    return space.within(space.usual | {"batch": _MOST_ROWS}, space.allowance)


def _cases(space: Space, contents: Sequence[str], first_seed: int) -> SearchStrategy[Case]:
    """Return the strategy for one round, whose cases have seeds from `first_seed` on."""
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
