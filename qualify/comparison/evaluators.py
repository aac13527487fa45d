"""Sets up the evaluators that answer two things: is the graph right, and is its rounding tolerable?

For FP32 and FP16, one run answers both. INT8's rounding is coarse enough to hide a wrong graph, so
an INT8 file is also run with its Q/DQ pairs taken out, under a tight limit.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qualify.candidate.candidate import Candidate
from qualify.candidate.variant import GraphVariant
from qualify.cases.case import Case
from qualify.comparison.evaluator import Evaluator
from qualify.portable.judge.compare import compare
from qualify.portable.judge.constants import INT8_AGREEMENT, MOST_ERROR_WITHOUT_PAIRS
from qualify.portable.judge.limit import UsualError
from qualify.portable.judge.result import Deviation
from qualify.portable.judge.sums import Sums
from qualify.portable.logs import giving_up
from qualify.portable.runners.runner import RuntimeFault
from qualify.reference.reference import Reference
from qualify.reference.rules import rules_for, with_sample_statistics
from qualify.reference.runs import Runs

# One small generated batch and a few of samples show whether the Q/DQ pairs can be taken out.
_PROBE_ROWS = 2
_PROBE_TOKENS = 19
_PROBE_SAMPLE_BATCHES = 2


def make_evaluators(
    reference: Reference, candidate: Candidate, samples: list[Case]
) -> tuple[Evaluator, Evaluator | None]:
    """Return the evaluator of the file as it is, and that of its graph without Q/DQ pairs.

    The second is None if there are no pairs, or if the graph or PyTorch's model needs them.
    """
    facts = reference.facts
    runs = reference.runs

    def evaluator_of(variant: GraphVariant) -> Evaluator:
        rules = rules_for(facts.outputs, reference.entry, variant.policies, variant.without_qdq)
        first = next(iter(rules))
        rules[first] = replace(rules[first], labels=facts.labels)
        for name, rule in rules.items():
            # Only limits that go by rates or by whole rows need to know the samples.
            if rule.limit.flips_allowed or rule.limit.row:
                expected = (runs.expectation_for(runs.batch(case)) for case in samples)
                rules[name] = with_sample_statistics(name, rule, expected)
        return Evaluator(variant, candidate.script, rules, {})

    as_it_is = evaluator_of(candidate.variant)
    if candidate.without_qdq and not facts.rounds:
        without_pairs = evaluator_of(candidate.without_qdq)
        probe = facts.space.ragged(facts.space.example(_PROBE_ROWS, _PROBE_TOKENS))
        cases = [probe, *samples[:_PROBE_SAMPLE_BATCHES]]
        if _pairs_only_round(as_it_is, without_pairs, runs, cases):
            return as_it_is, _with_limits_from_samples(without_pairs, runs, samples)
    return _with_limits_from_samples(as_it_is, runs, samples), None


def _deviations(evaluator: Evaluator, runs: Runs, cases: list[Case]) -> Iterator[Deviation]:
    """Yield how each output differs from PyTorch's on each case, where that can be measured."""
    for case in cases:
        batch = runs.batch(case)
        # The test of that case reports a crash.
        with giving_up("measuring the file's rounding on a case", RuntimeFault):
            result = compare(runs.expectation_for(batch), evaluator.outputs(batch), evaluator.rules)
            yield from (deviation for deviation in result.deviations if deviation.measured)


def _pairs_only_round(
    with_pairs: Evaluator, without_pairs: Evaluator, runs: Runs, cases: list[Case]
) -> bool:
    """Whether the graph still computes the model when its Q/DQ pairs are taken out.

    Some quantisers drop a ReLU that a pair's range implies. The file then needs its pairs.
    """

    def total_error(evaluator: Evaluator) -> float:
        deviations = _deviations(evaluator, runs, cases)
        return sum(Sums([deviation.sums]).error for deviation in deviations if deviation.sums)

    error_with_pairs = total_error(with_pairs)
    return total_error(without_pairs) <= MOST_ERROR_WITHOUT_PAIRS * error_with_pairs


def _with_limits_from_samples(evaluator: Evaluator, runs: Runs, samples: list[Case]) -> Evaluator:
    """Return the evaluator that must show the graph right, with limits for any rounding left in it.

    The samples tell how large that is. The worst few do not count, so that a fault which shows on
    them does not excuse itself.
    """
    if not evaluator.variant.policy.quantised:
        return evaluator
    # For each output and batch: the error of each row's worst element, and that of each whole row.
    errors: dict[str, list[list[list[float]]]] = {}
    for deviation in _deviations(evaluator, runs, samples):
        if deviation.by_row and deviation.by_row[0]:
            errors.setdefault(deviation.output, []).append(deviation.by_row)
    usual_errors = {}
    for name, by_batch in errors.items():
        of_element, of_row = np.quantile(np.hstack(by_batch), INT8_AGREEMENT, axis=1).tolist()
        usual_errors[name] = UsualError(of_element, of_row)
    return evaluator.with_errors(usual_errors)
