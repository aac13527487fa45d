"""Checks that take more than one run, or more than the values of one."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from qualify.calls import has_batch
from qualify.cases.case import Case
from qualify.comparison.case_run import CaseRun
from qualify.comparison.comparator import Comparator
from qualify.portable.arrays import Arrays, describe_shape
from qualify.portable.judge.compare import compare
from qualify.portable.judge.constants import FP32_EPSILON, FP32_RTOL, WINDOW_JUMP
from qualify.portable.judge.limit import limit_for
from qualify.portable.judge.policy import FP32
from qualify.portable.judge.result import Result
from qualify.portable.judge.rule import Expectation, Rule


def false_declarations(comparator: Comparator, case_run: CaseRun) -> Iterator[tuple[str, bool]]:
    """Each with whether it is harmless."""
    where, script = describe_shape(case_run.batch.shape), case_run.evaluator.script
    for called in islice(case_run.evaluator.calls(case_run.batch), len(script.bindings)):
        part, used = comparator.candidate.parts[called.binding.part], called.binding
        names = (*used.outputs.values(), *used.carried.values())
        arrays = called.feed | {name: called.fetched[name] for name in names}
        for text, harmless in part.signature.false_shapes({n: a.shape for n, a in arrays.items()}):
            told = comparator.candidate.about(part, text)
            yield told if harmless else f"at {where}: {told}", harmless


def window_steps(comparator: Comparator, windows: dict[str, int]) -> Iterator[str]:
    """Where the error jumps at the attention window's edge and stays up, though within its limit.

    In a small or lightly trained model, one position more or less can move the output that little.
    """
    results = [comparator.result(case) for case in comparator.plan.cases("shortest", "config")]
    results = [replace(r, deviations=r.unrounded or r.deviations, unrounded=[]) for r in results]
    results = [result for result in results if not comparator.entry.sets_limit(result.worst.output)]
    for axis, edge in ((name, size // part) for name, size in windows.items() for part in (2, 1)):
        below = [result.worst for result in results if result.shape[axis] <= edge]
        above = [result for result in results if result.shape[axis] >= edge + 2]
        if len(below) <= 2 or len(above) < 2:
            continue
        calm = max(below, key=lambda deviation: deviation.ratio)
        usual = sorted(above, key=lambda result: result.worst.ratio)[(len(above) - 1) // 2]
        if usual.worst.ratio > WINDOW_JUMP * max(calm.ratio, FP32_EPSILON / FP32_RTOL):
            yield f"up to {axis} {edge} the error is at most {calm.error:.3g}"
            yield f"at {axis} {usual.shape[axis]}, {usual.worst.summary}"
            yield f"the window is {windows[axis]}: check that it is applied, and its edge"
            return


def unoptimised_mismatches(comparator: Comparator, cases: list[Case]) -> Iterator[str]:
    runners = comparator.candidate.variant.open(optimise=False)
    for case_run in (comparator.case_runners[0].run(case, runners=runners) for case in cases):
        if case_run.result.fault:
            yield f"at {describe_shape(case_run.batch.shape)}: {case_run.result.worst.summary}"


def run_to_run_changes(comparator: Comparator, first: CaseRun) -> Iterator[str]:
    if first.actual and first.result.worst.measured:
        evaluator = first.evaluator
        once = evaluator.outputs(first.batch)
        again = evaluator.outputs(first.batch, evaluator.variant.runners_again)
        change = compare(Expectation(once, first.expectation.valid), again, _strict(comparator))
        if change.fault:
            shape = describe_shape(first.batch.shape)
            yield f"at {shape}: two runs of {change.worst.output} differ by {change.error:.3g}"


def moves_with_batch_mates(comparator: Comparator, case_run: CaseRun) -> float:
    """How far the first row's outputs move when the other rows become copies of it.

    It is 0 if they stay within FP32's limits, or if PyTorch's move too.
    """
    batch, runs = case_run.batch, comparator.reference.runs
    facts = comparator.reference.facts

    def copies_of_the_first(arrays: Arrays) -> Arrays:
        return {
            name: array[:1].repeat(len(array), 0) if has_batch(facts.inputs[name].axes) else array
            for name, array in arrays.items()
        }

    implied = batch.implied if facts.space.is_loop else copies_of_the_first(batch.implied)
    twins = replace(batch, inputs=copies_of_the_first(batch.inputs), implied=implied)
    rules = {
        n: rule
        for n, rule in _strict(comparator).items()
        if facts.outputs[n].axes[:1] == ("batch",)
    }
    if len(batch.rows) < 2 or not rules:
        return 0.0

    def moved(before: Arrays, after: Arrays) -> Result:
        valid = {
            n: np.atleast_1d(batch.valid(facts.outputs[n].axes, before[n].shape))[:1] for n in rules
        }
        first, second = ({name: side[name][:1] for name in rules} for side in (before, after))
        return compare(Expectation(first, valid), second, rules)

    change = moved(*map(case_run.evaluator.outputs, (batch, twins)))
    truth = (runs.expect(side, whole=True).outputs for side in (batch, twins))
    return change.error if change.fault and not moved(*truth).fault else 0.0


def _strict(comparator: Comparator) -> dict[str, Rule]:
    """One session has no reason to differ from itself, so even FP16 and INT8 get FP32's limits."""
    fp32 = replace(comparator.entry.amend(FP32), agreement=0)
    return {
        name: replace(rule, limit=limit_for(fp32, rule.sizes.typical))
        for name, rule in comparator.rules.items()
    }
