"""How both sweeps use hypothesis, so that a seed gives the same cases everywhere.

hypothesis is imported late: under pytest that takes a second, which a narrowed run need not pay.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from qualify.cases.case import Case
from qualify.cases.space import Space
from qualify.portable.arrays import Shape

if TYPE_CHECKING:
    from hypothesis import Phase
    from hypothesis.strategies import DrawFn, SearchStrategy

T = TypeVar("T")


class CaseFails(Exception):
    """Raised by a test to have hypothesis shrink its case."""


@cache
def _fractions(bits: int) -> SearchStrategy[float]:
    """Return a strategy for numbers from 0 to just below 1, made of so many binary digits.

    Integer strategies mix in constants from whichever local modules are imported, which would
    change the cases under a fixed seed. Booleans do not.
    """
    from hypothesis import strategies as st

    def as_fraction(digits: tuple[bool, ...]) -> float:
        return sum(1 / 2**place for place, is_set in enumerate(digits, start=1) if is_set)

    booleans = [st.booleans()] * bits
    return st.tuples(*booleans).map(as_fraction)


def draw_between(draw: DrawFn, low: int, high: int, skew: int = 1) -> int:
    """Draw a whole number from `low` to `high`. A `skew` above 1 favours the low ones."""
    fraction = draw(_fractions((high - low).bit_length() + skew))
    return low + int((high - low + 1) * fraction**skew)


def draw_among(draw: DrawFn, choices: Sequence[T], skew: int = 1) -> T:
    """Draw one of the choices. A `skew` above 1 favours the first ones."""
    return choices[draw_between(draw, 0, len(choices) - 1, skew)]


def affordable_sizes(space: Space, shape: Shape, name: str, tokens: int) -> range:
    """Return the sizes along one axis that keep the shape within `tokens`, or else the least."""
    sizes = space.sizes(name)
    count = bisect(sizes, tokens, key=lambda size: space.tokens(shape | {name: size}))
    return sizes[: max(count, 1)]


def run_examples(
    test: Callable[[Case], None],
    cases: SearchStrategy[Case],
    examples: int,
    seed: int,
    phases: Sequence[Phase],
) -> None:
    """Have hypothesis call `test` on so many cases. Any error but `CaseFails` is raised."""
    import hypothesis

    errors: list[Exception] = []

    def run_case(case: Case) -> None:
        if errors:
            return
        try:
            test(case)
        except (CaseFails, hypothesis.errors.HypothesisException):
            raise
        except Exception as error:  # hypothesis would run the case again, and might call it flaky.
            errors.append(error)

    # Every setting is given, because a CI variable would otherwise swap the profile.
    settings = hypothesis.settings(
        max_examples=examples,
        derandomize=False,
        database=None,
        deadline=None,
        phases=phases,
        verbosity=hypothesis.Verbosity.quiet,
        print_blob=False,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        backend="hypothesis",
    )
    try:
        hypothesis_test = hypothesis.given(cases)(run_case)
        hypothesis_test = hypothesis.seed(seed)(settings(hypothesis_test))
        hypothesis_test()
    except CaseFails:
        pass  # hypothesis has done shrinking, and `test` has seen the smallest case.
    finally:
        if errors:
            raise errors[0] from None
