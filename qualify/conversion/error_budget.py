"""Says how much of the error budget a trial conversion uses. A share over 1 is too much.

The suite will judge the converted file on other inputs than these, so each threshold here is well
inside the suite's own. The share grows about in proportion to the outputs' error, which lets the
search estimate how many blocks it must keep in high precision.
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

_SHARE_OF_LIMIT = 0.4  # How much of the suite's limit on an error an FP16 trial may use.
_SHARE_OF_CAP = 0.9  # How much of the suite's cap on an error an INT8 trial may use.
# The relative error that an INT8 output may have over all samples, by the output's decision.
_MOST_ERROR = {"cosine": 0.2}
_MOST_OTHER_ERROR = 0.1
_AMPLIFICATIONS = (-6, -3, 3, 6)  # Errors are multiplied by these to estimate the rate of flips.
_SHARE_OF_A_FAULT = 1.25  # A failure that has no size counts as a little over the budget.


def budget_share(calibration: Calibration, trials: list[TrialResult]) -> float:
    """Return the largest share of its budget that any check uses in these trials.

    It is infinite if some trial's error could not be measured, and 0 if there are no trials.
    """
    results = [trial.result for trial in trials]
    rules = calibration.rules
    if not all(result.worst.measured for result in results):
        return math.inf

    allowed_ratio = _SHARE_OF_CAP if calibration.quantised else _SHARE_OF_LIMIT
    shares = [result.worst.ratio / allowed_ratio for result in results]
    has_fault = any(result.fault for result in results)
    if has_fault or any(
        unmet.requirement.rejects for unmet in unmet_requirements(results, rules, 0)
    ):
        shares.append(_SHARE_OF_A_FAULT)

    samples = [trial for trial in trials if trial.result.sample]
    for output, rule in rules.items():
        if rule.policy.quantised:
            shares.extend(_value_shares(output, rule, samples))
    shares.extend(_flip_shares(calibration, samples))
    return max([0.0, *shares])


def _value_shares(output: str, rule: Rule, samples: list[TrialResult]) -> Iterator[float]:
    """Yield the shares that one output's gain and relative error use, over all the samples.

    The gain is how much too large or small the output is on the whole. It may use half its limit.
    """
    sums_by_trial = []
    for trial in samples:
        for deviation in trial.result.deviations:
            if deviation.output == output and deviation.sums:
                sums_by_trial.append(deviation.sums)
    if not sums_by_trial:
        return
    sums = Sums(sums_by_trial)
    if not sums.size:
        return
    yield 2 * abs(sums.gain - 1) / (rule.policy.gain or math.inf)
    if rule.policy.rtol:
        yield sums.error / sums.size / _MOST_ERROR.get(rule.decision, _MOST_OTHER_ERROR)


def _flip_shares(calibration: Calibration, samples: list[TrialResult]) -> Iterator[float]:
    """Yield, for each output whose decisions may flip, its rate of flips over the safe rate.

    A flip is a decision, such as a top class, that differs from the FP32 file's. A few samples flip
    or agree by luck. Larger errors flip many more of them, about in proportion, so amplifying the
    errors and dividing the count again tells the true rate much more steadily.
    """
    rules = calibration.rules
    rated = {
        output: rule
        for output, rule in rules.items()
        if rule.limit.flips_allowed and rule.decision != "cosine"
    }
    # The entries of a list do not keep their places, so their errors cannot be amplified.
    has_lists = any(
        rule.decider.index_outputs or rule.decider.needs_decision_checks for rule in rules.values()
    )
    if not rated:
        return
    factors = (1,) if has_lists else _AMPLIFICATIONS

    flips = dict.fromkeys(rated, 0)
    chances = dict.fromkeys(rated, 0)
    for trial in samples:
        for factor in factors:
            amplified = _amplified(trial.calibration_batch, trial.actual, factor)
            result = compare(trial.calibration_batch.expectation, amplified, rules)
            for deviation in result.deviations:
                if deviation.output not in rated:
                    continue
                was_amplified = trial.actual[deviation.output].dtype.kind == "f"
                weight = abs(factor) if was_amplified else 1
                flips[deviation.output] += deviation.agreement.flips
                chances[deviation.output] += deviation.agreement.total * weight

    for output, rule in rated.items():
        safe_rate = _safe_rate(1 - rule.policy.agreement, calibration.judged_samples)
        yield flips[output] / max(chances[output], 1) / safe_rate


def _amplified(calibration_batch: CalibrationBatch, actual: Arrays, factor: float) -> Arrays:
    """Return the actual outputs, with the error of each float output multiplied by `factor`."""
    amplified = dict(actual)
    if factor != 1:
        for name, expected in calibration_batch.expectation.outputs.items():
            if expected.dtype.kind == "f":
                amplified[name] = expected + factor * np.nan_to_num(actual[name] - expected)
    return amplified


def _safe_rate(most: float, samples: int) -> float:
    """Return the rate of flips that stays two standard errors under `most` on this many samples."""
    return float((math.sqrt(most + 1 / samples) - math.sqrt(1 / samples)) ** 2)
