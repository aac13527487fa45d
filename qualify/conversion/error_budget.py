"""How near an attempt at a conversion comes to what the suite allows. Past 1 it is too near.

The suite's inputs are others, so each mark here is well inside the suite's. Strain grows about in
step with the outputs' error, which tells the search how much to spare.
"""

import math
from collections.abc import Iterator

import numpy as np

from qualify.conversion.calibration import Calibration, CalibrationBatch, TrialResult
from qualify.portable.arrays import Arrays
from qualify.portable.judge.compare import compare
from qualify.portable.judge.pooled import unmet_requirements
from qualify.portable.judge.rule import Rule
from qualify.portable.judge.sums import Sums

_SHARE_OF_LIMIT = 0.4
_SHARE_OF_CAP = 0.9
_MOST_ERROR = {"cosine": 0.2}
_MOST_OTHER_ERROR = 0.1
_AMPLIFIED = (-6, -3, 3, 6)
_OVER = 1.25  # For a miss that has no size.


def budget_share(calibration: Calibration, trials: list[TrialResult]) -> float:
    results, rules = [trial.result for trial in trials], calibration.rules
    if not all(result.worst.measured for result in results):
        return math.inf
    share = _SHARE_OF_CAP if calibration.quantised else _SHARE_OF_LIMIT
    found = [result.worst.ratio / share for result in results]
    missed = any(result.fault for result in results)
    if missed or any(short.requirement.rejects for short in unmet_requirements(results, rules, 0)):
        found.append(_OVER)
    samples = [trial for trial in trials if trial.result.sample]
    for name, rule in rules.items():
        if rule.policy.quantised:
            found += _of_values(name, rule, samples)
    return max([0.0, *found, *_of_decisions(calibration, samples)])


def _of_values(name: str, rule: Rule, samples: list[TrialResult]) -> Iterator[float]:
    own = (d for trial in samples for d in trial.result.deviations if d.output == name)
    if (parts := [d.sums for d in own if d.sums]) and (sums := Sums(parts)).size:
        yield 2 * abs(sums.gain - 1) / (rule.policy.gain or math.inf)
        if rule.policy.rtol:
            yield sums.error / sums.size / _MOST_ERROR.get(rule.decision, _MOST_OTHER_ERROR)


def _of_decisions(calibration: Calibration, samples: list[TrialResult]) -> Iterator[float]:
    """A few samples flip or agree by luck. Larger errors flip many more of them, about in
    proportion, and so tell the rate at the true size much more steadily.
    """
    rules = calibration.rules
    rated = {n: r for n, r in rules.items() if r.limit.flips_allowed and r.decision != "cosine"}
    # The entries of a list do not keep their places, so their errors cannot be scaled.
    listed = any(
        rule.decider.index_outputs or rule.decider.needs_decision_checks for rule in rules.values()
    )
    flips, chances = dict.fromkeys(rated, 0), dict.fromkeys(rated, 0)
    for trial in samples if rated else ():
        for by in (1,) if listed else _AMPLIFIED:
            wider = _amplified(trial.calibration_batch, trial.actual, by)
            for found in compare(trial.calibration_batch.expectation, wider, rules).deviations:
                if found.output in rated:
                    exact = trial.actual[found.output].dtype.kind != "f"
                    flips[found.output] += found.agreement.flips
                    chances[found.output] += found.agreement.total * (1 if exact else abs(by))
    for name, rule in rated.items():
        safe = _safe_rate(1 - rule.policy.agreement, calibration.judging)
        yield flips[name] / max(chances[name], 1) / safe


def _amplified(calibration_batch: CalibrationBatch, actual: Arrays, by: float) -> Arrays:
    floats = {
        n: a
        for n, a in calibration_batch.expectation.outputs.items()
        if a.dtype.kind == "f" and by != 1
    }
    return actual | {n: a + by * np.nan_to_num(actual[n] - a) for n, a in floats.items()}


def _safe_rate(most: float, samples: int) -> float:
    """The rate of flips that stays two standard errors under the most, on this many samples."""
    return float((math.sqrt(most + 1 / samples) - math.sqrt(1 / samples)) ** 2)
