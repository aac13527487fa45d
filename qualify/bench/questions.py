"""Sets up what is asked of a file: is its graph right, and is its rounding acceptable?

One run answers both for FP32 and FP16. An INT8 file is also run with its Q/DQ pairs taken out.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qualify.bench.question import Question
from qualify.candidate.candidate import Candidate
from qualify.candidate.form import Form
from qualify.cases.case import Case
from qualify.portable.judge.compare import compare
from qualify.portable.judge.constants import INT8_AGREEMENT
from qualify.portable.judge.limit import UsualError
from qualify.portable.judge.result import Deviation
from qualify.portable.judge.sums import Sums
from qualify.portable.runners.runner import RuntimeFault
from qualify.reference.reference import Reference
from qualify.reference.rules import knowing_samples, rules_for
from qualify.reference.runs import Runs


def questions(
    reference: Reference, candidate: Candidate, samples: list[Case]
) -> tuple[Question, Question | None]:
    """That of the file as it is, and that of its graph alone if the two can be parted."""
    facts, runs = reference.facts, reference.runs

    def of(form: Form) -> Question:
        rules = rules_for(facts.outputs, reference.entry, form.policies, form.unrounded)
        first = next(iter(rules))
        rules[first] = replace(rules[first], labels=facts.labels)
        for name in (
            name for name, rule in rules.items() if rule.limit.flips_allowed or rule.limit.row
        ):
            expected = (runs.expect(runs.batch(case)) for case in samples)
            rules[name] = knowing_samples(name, rules[name], expected)
        return Question(form, candidate.script, rules, {})

    whole = of(candidate.form)
    if candidate.unrounded and not facts.rounds:
        graph, probe = of(candidate.unrounded), facts.space.ragged(facts.space.example(2, 19))
        if _pairs_only_round(whole, graph, runs, [probe, *samples[:2]]):
            return whole, _measured_on(samples, graph, runs)
    return _measured_on(samples, whole, runs), None


def _deviations(question: Question, runs: Runs, cases: list[Case]) -> Iterator[Deviation]:
    for batch in map(runs.batch, cases):
        with contextlib.suppress(RuntimeFault):  # The test of that case reports it.
            result = compare(runs.expect(batch), question.outputs(batch), question.rules)
            yield from (deviation for deviation in result.deviations if deviation.measured)


def _pairs_only_round(whole: Question, graph: Question, runs: Runs, cases: list[Case]) -> bool:
    """Some quantisers drop a ReLU that a pair's range implies. The file then needs its pairs."""
    with_pairs, without = (
        sum(Sums([d.sums]).error for d in _deviations(question, runs, cases) if d.sums)
        for question in (whole, graph)
    )
    return without <= 2 * with_pairs


def _measured_on(samples: list[Case], question: Question, runs: Runs) -> Question:
    """Where rounding is left in the run that must show the graph right, the samples tell how much.

    The worst few do not count, so that a fault which shows on them does not excuse itself.
    """
    if not question.form.policy.quantised:
        return question
    rows: dict[str, list[list[list[float]]]] = {}
    for deviation in _deviations(question, runs, samples):
        if deviation.by_row and deviation.by_row[0]:
            rows.setdefault(deviation.output, []).append(deviation.by_row)
    found = {n: np.quantile(np.hstack(own), INT8_AGREEMENT, axis=1) for n, own in rows.items()}
    return question.with_errors({name: UsualError(*own.tolist()) for name, own in found.items()})
