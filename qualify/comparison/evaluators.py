"""Sets up what is asked of a file: is its graph right, and is its rounding acceptable?

One run answers both for FP32 and FP16. An INT8 file is also run with its Q/DQ pairs taken out.
"""

import contextlib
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
from qualify.portable.runners.runner import RuntimeFault
from qualify.reference.reference import Reference
from qualify.reference.rules import knowing_samples, rules_for
from qualify.reference.runs import Runs


def make_evaluators(
    reference: Reference, candidate: Candidate, samples: list[Case]
) -> tuple[Evaluator, Evaluator | None]:
    """That of the file as it is, and that of its graph alone if the two can be parted."""
    facts, runs = reference.facts, reference.runs

    def of(variant: GraphVariant) -> Evaluator:
        rules = rules_for(facts.outputs, reference.entry, variant.policies, variant.unrounded)
        first = next(iter(rules))
        rules[first] = replace(rules[first], labels=facts.labels)
        for name in (
            name for name, rule in rules.items() if rule.limit.flips_allowed or rule.limit.row
        ):
            expected = (runs.expect(runs.batch(case)) for case in samples)
            rules[name] = knowing_samples(name, rules[name], expected)
        return Evaluator(variant, candidate.script, rules, {})

    whole = of(candidate.variant)
    if candidate.unrounded and not facts.rounds:
        graph, probe = of(candidate.unrounded), facts.space.ragged(facts.space.example(2, 19))
        if _pairs_only_round(whole, graph, runs, [probe, *samples[:2]]):
            return whole, _measured_on(samples, graph, runs)
    return _measured_on(samples, whole, runs), None


def _deviations(evaluator: Evaluator, runs: Runs, cases: list[Case]) -> Iterator[Deviation]:
    for batch in map(runs.batch, cases):
        with contextlib.suppress(RuntimeFault):  # The test of that case reports it.
            result = compare(runs.expect(batch), evaluator.outputs(batch), evaluator.rules)
            yield from (deviation for deviation in result.deviations if deviation.measured)


def _pairs_only_round(whole: Evaluator, graph: Evaluator, runs: Runs, cases: list[Case]) -> bool:
    """Some quantisers drop a ReLU that a pair's range implies. The file then needs its pairs."""
    with_pairs, without = (
        sum(Sums([d.sums]).error for d in _deviations(evaluator, runs, cases) if d.sums)
        for evaluator in (whole, graph)
    )
    return without <= MOST_ERROR_WITHOUT_PAIRS * with_pairs


def _measured_on(samples: list[Case], evaluator: Evaluator, runs: Runs) -> Evaluator:
    """Where rounding is left in the run that must show the graph right, the samples tell how much.

    The worst few do not count, so that a fault which shows on them does not excuse itself.
    """
    if not evaluator.variant.policy.quantised:
        return evaluator
    rows: dict[str, list[list[list[float]]]] = {}
    for deviation in _deviations(evaluator, runs, samples):
        if deviation.by_row and deviation.by_row[0]:
            rows.setdefault(deviation.output, []).append(deviation.by_row)
    found = {n: np.quantile(np.hstack(own), INT8_AGREEMENT, axis=1) for n, own in rows.items()}
    return evaluator.with_errors({name: UsualError(*own.tolist()) for name, own in found.items()})
