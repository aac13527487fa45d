"""How many distinct inputs judged a file, and what that many can show."""

import math
from collections import Counter
from collections.abc import Iterator

from qualify.evidence import Criteria, Evidence
from qualify.portable.judge.constants import CHANCE
from qualify.portable.judge.result import Result
from qualify.portable.replay.plan import SavedCase
from qualify.report.stored import StoredInputs

BINS_IN_A_DECADE = 4
_DECADES = (-4, 2)  # Errors beyond these shares of the limit are counted in the end bins.


def count_inputs(evidence: Evidence) -> int:
    return sum(result.new_inputs for result in evidence.results)


def about_inputs(evidence: Evidence) -> StoredInputs:
    """The `inputs` key of the sign-off."""
    count, criteria = count_inputs(evidence), evidence.last(Criteria)
    # A fault on this share of the inputs escapes so many draws once in 20 runs.
    rarest = 1 - CHANCE ** (1 / count) if count else 1.0
    if criteria and not criteria.judges_every_row:
        rarest = max(rarest, 1 - criteria.plan.least_agreement)
    steps = ", counting each step" if criteria and criteria.plan.script.loops else ""
    return {
        "distinct": count,
        "from_samples": sum(result.new_inputs for result in evidence.results if result.sample),
        "for_device": sum(case.new_inputs for case in evidence.all(SavedCase)),
        "rarest_fault": rarest,
        "summary": (
            f"Judged on {count:,} distinct inputs{steps}: "
            f"a fault on {_percent(rarest)} of such inputs is seen 19 times in 20."
        ),
    }


def _percent(share: float) -> str:
    """The share as a percentage, rounded up so that it claims no more than was shown."""
    return f"{math.ceil(round(1000 * share, 6)) / 10:g}%"


def error_spread(results: list[Result]) -> list[list[float]]:
    """A histogram of the inputs' errors. Each bin is its least share of the limit, and a count."""
    lowest, highest = (decade * BINS_IN_A_DECADE for decade in _DECADES)
    counts: Counter[int] = Counter()
    for ratio in (ratio for result in results for ratio in _ratios_of_new_inputs(result)):
        place = math.log10(max(ratio, 10.0 ** _DECADES[0])) * BINS_IN_A_DECADE
        counts[min(max(math.ceil(min(place, highest)) - 1, lowest), highest - 1)] += 1
    return [[10 ** (at / BINS_IN_A_DECADE), counts[at]] for at in sorted(counts)]


def _ratios_of_new_inputs(result: Result) -> Iterator[float]:
    """Each row's worst error as a share of its limit. A case counts only as many as were new."""
    rows = result.shape["batch"]
    worst = [-math.inf] * rows
    for deviation in result.deviations:
        ratios = deviation.row_ratios
        if len(ratios) != rows:  # The output has no rows of its own, so all share its error.
            ratios = [deviation.ratio if deviation.measured else math.inf] * rows
        worst = list(map(max, worst, ratios))
    yield from sorted(worst, reverse=True)[: result.new_inputs]
