"""How many distinct inputs judged a file, and what that many can show."""

import math

from qualify.evidence import Criteria, Evidence
from qualify.portable.judge.constants import CHANCE
from qualify.portable.replay.plan import SavedCase
from qualify.report.stored import StoredInputs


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
    """Rounded up, so that it claims no more than was shown."""
    return f"{math.ceil(round(1000 * share, 6)) / 10:g}%"
