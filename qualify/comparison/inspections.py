"""Checks that take more than one run of the file, or more than the values of one run."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from qualify.calls import has_batch
from qualify.cases.batches import Batch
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
from qualify.reference.facts import Facts

# With fewer results on either side of a window's edge, a jump may be chance.
_LEAST_BELOW_EDGE = 3
_LEAST_ABOVE_EDGE = 2
_ONE_ROUNDING = FP32_EPSILON / FP32_RTOL  # As a multiple of FP32's limit.


def false_declarations(comparator: Comparator, case_run: CaseRun) -> Iterator[tuple[str, bool]]:
    """Yield a line for each shape that the file declares wrongly, and whether that is harmless."""
    where = describe_shape(case_run.batch.shape)
    evaluator = case_run.evaluator
    one_call_of_each_kind = islice(evaluator.calls(case_run.batch), len(evaluator.script.bindings))
    for called in one_call_of_each_kind:
        binding = called.binding
        part = comparator.candidate.parts[binding.part]
        output_names = (*binding.outputs.values(), *binding.carried.values())
        arrays = called.feed | {name: called.fetched[name] for name in output_names}
        shapes = {name: array.shape for name, array in arrays.items()}
        for text, harmless in part.signature.false_shapes(shapes):
            line = comparator.candidate.about(part, text)
            if not harmless:
                line = f"at {where}: {line}"
            yield line, harmless


def jumps_at_windows(comparator: Comparator, windows: dict[str, int]) -> Iterator[str]:
    """Yield lines on the first edge of an attention window at which the error jumps and stays up.

    `windows` has the window's size along each axis. The error may be within its limit: in a small
    or lightly trained model, one position more or less can move the output that little.
    """
    results = []
    for case in comparator.plan.cases("shortest", "config"):
        result = comparator.result(case)
        # INT8's rounding would hide the jump, so the run without it counts, if there is one.
        result = replace(result, deviations=result.without_qdq or result.deviations, without_qdq=[])
        if not comparator.entry.sets_limit(result.worst.output):
            results.append(result)
    for axis, window in windows.items():
        for edge in (window // 2, window):  # A window may reach half its size to either side.
            if lines := _jump_at(results, axis, edge):
                yield from lines
                yield f"the window is {window}: check that it is applied, and its edge"
                return


def _jump_at(results: list[Result], axis: str, edge: int) -> list[str]:
    """Return two lines if the median error past `edge` is far above every error up to it."""
    below = [result.worst for result in results if result.shape[axis] <= edge]
    # One past the edge may be on either side, as the window counts its own position or not.
    above = [result for result in results if result.shape[axis] >= edge + 2]
    if len(below) < _LEAST_BELOW_EDGE or len(above) < _LEAST_ABOVE_EDGE:
        return []
    worst_below = max(below, key=lambda deviation: deviation.ratio)
    above.sort(key=lambda result: result.worst.ratio)
    median_above = above[(len(above) - 1) // 2]
    if median_above.worst.ratio > WINDOW_JUMP * max(worst_below.ratio, _ONE_ROUNDING):
        return [
            f"up to {axis} {edge} the error is at most {worst_below.error:.3g}",
            f"at {axis} {median_above.shape[axis]}, {median_above.worst.summary}",
        ]
    return []


def unoptimised_mismatches(comparator: Comparator, cases: list[Case]) -> Iterator[str]:
    """Yield a line for each case that fails when ONNX Runtime's graph optimisations are off."""
    runners = comparator.candidate.variant.open(optimise=False)
    for case in cases:
        case_run = comparator.case_runners[0].run(case, runners=runners)
        if case_run.result.fault:
            yield f"at {describe_shape(case_run.batch.shape)}: {case_run.result.worst.summary}"


def run_to_run_changes(comparator: Comparator, first: CaseRun) -> Iterator[str]:
    """Yield a line if the file gives other outputs when a case's batch is run again."""
    if not (first.actual and first.result.worst.measured):
        return
    evaluator = first.evaluator
    once = evaluator.outputs(first.batch)
    again = evaluator.outputs(first.batch, evaluator.variant.runners_again)
    change = compare(Expectation(once, first.expectation.valid), again, _fp32_rules(comparator))
    if change.fault:
        shape = describe_shape(first.batch.shape)
        yield f"at {shape}: two runs of {change.worst.output} differ by {change.error:.3g}"


def moves_with_batch_mates(comparator: Comparator, case_run: CaseRun) -> float:
    """Return how far the first row's outputs move when the other rows become copies of it.

    It is 0 if they stay within FP32's limits, or if PyTorch's move too.
    """
    batch = case_run.batch
    runs = comparator.reference.runs
    facts = comparator.reference.facts
    copies = _copies_of_first_row(batch, facts)
    rules = {
        name: rule
        for name, rule in _fp32_rules(comparator).items()
        if has_batch(facts.outputs[name].axes)
    }
    if len(batch.rows) < 2 or not rules:
        return 0.0

    def change_in_first_row(before: Arrays, after: Arrays) -> Result:
        valid = {}
        for name in rules:
            mask = batch.valid(facts.outputs[name].axes, before[name].shape)
            valid[name] = np.atleast_1d(mask)[:1]
        row_before = {name: before[name][:1] for name in rules}
        row_after = {name: after[name][:1] for name in rules}
        return compare(Expectation(row_before, valid), row_after, rules)

    evaluator = case_run.evaluator
    in_file = change_in_first_row(evaluator.outputs(batch), evaluator.outputs(copies))
    if not in_file.fault:
        return 0.0
    in_pytorch = change_in_first_row(
        runs.expectation_for(batch, whole=True).outputs,
        runs.expectation_for(copies, whole=True).outputs,
    )
    return 0.0 if in_pytorch.fault else in_file.error


def _copies_of_first_row(batch: Batch, facts: Facts) -> Batch:
    """Return the batch with each of its rows replaced by the first."""

    def repeated(arrays: Arrays) -> Arrays:
        return {
            name: array[:1].repeat(len(array), 0) if has_batch(facts.inputs[name].axes) else array
            for name, array in arrays.items()
        }

    # A loop's implied inputs are its initial state, whose first axis need not be the batch.
    implied = batch.implied if facts.space.is_loop else repeated(batch.implied)
    return replace(batch, inputs=repeated(batch.inputs), implied=implied)


def _fp32_rules(comparator: Comparator) -> dict[str, Rule]:
    """Return the file's rules with FP32's limits, for comparing the file with itself.

    Even in FP16 or INT8, a file has no reason to differ from itself by more.
    """
    fp32 = replace(comparator.entry.amend(FP32), agreement=0)
    return {
        name: replace(rule, limit=limit_for(fp32, rule.sizes.typical))
        for name, rule in comparator.rules.items()
    }
