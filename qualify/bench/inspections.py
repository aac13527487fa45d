"""Checks that take more than one run, or more than the values of one."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from qualify.bench.bench import Bench
from qualify.bench.trial import Trial
from qualify.calls import has_batch
from qualify.cases.case import Case
from qualify.portable.arrays import Arrays, describe_shape
from qualify.portable.judge.compare import compare
from qualify.portable.judge.constants import FP32_RTOL, FP32_STEP, WINDOW_STEP
from qualify.portable.judge.limit import limit_for
from qualify.portable.judge.policy import FP32
from qualify.portable.judge.result import Result
from qualify.portable.judge.rule import Expectation, Rule


def false_declarations(bench: Bench, trial: Trial) -> Iterator[tuple[str, bool]]:
    """Each with whether it is harmless."""
    where, script = describe_shape(trial.batch.shape), trial.question.script
    for called in islice(trial.question.calls(trial.batch), len(script.bindings)):
        part, used = bench.candidate.parts[called.binding.part], called.binding
        names = (*used.outputs.values(), *used.carried.values())
        arrays = called.feed | {name: called.fetched[name] for name in names}
        for text, harmless in part.signature.false_shapes({n: a.shape for n, a in arrays.items()}):
            told = bench.candidate.about(part, text)
            yield told if harmless else f"at {where}: {told}", harmless


def window_steps(bench: Bench, windows: dict[str, int]) -> Iterator[str]:
    """Where the error jumps at the attention window's edge and stays up, though within its limit.

    In a small or lightly trained model, one position more or less can move the output that little.
    """
    results = [bench.result(case) for case in bench.plan.cases("shortest", "config")]
    results = [replace(r, deviations=r.unrounded or r.deviations, unrounded=[]) for r in results]
    results = [result for result in results if not bench.entry.sets_limit(result.worst.output)]
    for axis, edge in ((name, size // part) for name, size in windows.items() for part in (2, 1)):
        below = [result.worst for result in results if result.shape[axis] <= edge]
        above = [result for result in results if result.shape[axis] >= edge + 2]
        if len(below) <= 2 or len(above) < 2:
            continue
        calm = max(below, key=lambda deviation: deviation.ratio)
        usual = sorted(above, key=lambda result: result.worst.ratio)[(len(above) - 1) // 2]
        if usual.worst.ratio > WINDOW_STEP * max(calm.ratio, FP32_STEP / FP32_RTOL):
            yield f"up to {axis} {edge} the error is at most {calm.error:.3g}"
            yield f"at {axis} {usual.shape[axis]}, {usual.worst.summary}"
            yield f"the window is {windows[axis]}: check that it is applied, and its edge"
            return


def unoptimised_mismatches(bench: Bench, cases: list[Case]) -> Iterator[str]:
    runners = bench.candidate.form.open(optimise=False)
    for trial in (bench.trials[0].run(case, runners=runners) for case in cases):
        if trial.result.fault:
            yield f"at {describe_shape(trial.batch.shape)}: {trial.result.worst.summary}"


def run_to_run_changes(bench: Bench, first: Trial) -> Iterator[str]:
    if first.actual and first.result.worst.measured:
        question = first.question
        once = question.outputs(first.batch)
        again = question.outputs(first.batch, question.form.runners_again)
        change = compare(Expectation(once, first.expectation.valid), again, _strict(bench))
        if change.fault:
            shape = describe_shape(first.batch.shape)
            yield f"at {shape}: two runs of {change.worst.output} differ by {change.error:.3g}"


def moves_with_batch_mates(bench: Bench, trial: Trial) -> float:
    """How far the first row's outputs move when the other rows become copies of it.

    It is 0 if they stay within FP32's limits, or if PyTorch's move too.
    """
    batch, runs = trial.batch, bench.reference.runs
    facts = bench.reference.facts

    def copies_of_the_first(arrays: Arrays) -> Arrays:
        return {
            name: array[:1].repeat(len(array), 0) if has_batch(facts.inputs[name].axes) else array
            for name, array in arrays.items()
        }

    implied = batch.implied if facts.loop else copies_of_the_first(batch.implied)
    twins = replace(batch, inputs=copies_of_the_first(batch.inputs), implied=implied)
    rules = {
        n: rule for n, rule in _strict(bench).items() if facts.outputs[n].axes[:1] == ("batch",)
    }
    if len(batch.rows) < 2 or not rules:
        return 0.0

    def moved(before: Arrays, after: Arrays) -> Result:
        valid = {
            n: np.atleast_1d(batch.valid(facts.outputs[n].axes, before[n].shape))[:1] for n in rules
        }
        first, second = ({name: side[name][:1] for name in rules} for side in (before, after))
        return compare(Expectation(first, valid), second, rules)

    change = moved(*map(trial.question.outputs, (batch, twins)))
    truth = (runs.expect(side, whole=True).outputs for side in (batch, twins))
    return change.error if change.fault and not moved(*truth).fault else 0.0


def _strict(bench: Bench) -> dict[str, Rule]:
    """One session has no reason to differ from itself, so even FP16 and INT8 get FP32's limits."""
    fp32 = replace(bench.entry.amend(FP32), agreement=0)
    return {
        name: replace(rule, limit=limit_for(fp32, rule.sizes.typical))
        for name, rule in bench.rules.items()
    }
