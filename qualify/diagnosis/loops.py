"""Experiments on a model that fails only after its first step."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from qualify.bench.bench import Bench
from qualify.bench.trial import Trial
from qualify.portable.arrays import Arrays
from qualify.portable.judge.compare import compare
from qualify.portable.judge.rule import Expectation
from qualify.portable.runners.decoding import LOGITS, NEXT
from qualify.portable.runners.runner import RuntimeFault
from qualify.reference.unrolled import Unrolled

_STILL = 0.1  # Of the distance that PyTorch's state moves.


def loop_causes(bench: Bench, trial: Trial) -> Iterator[str]:
    yield from stalled_state(bench, trial)
    if not trial.question.script.decoding:
        return
    if _later_tokens_change_earlier_scores(bench, trial):
        yield (
            "in PyTorch itself, later tokens change the scores of earlier ones, which no cache "
            "can follow. If that starts at some length, as with LongRoPE, keep `axes` below it."
        )
    if trial.result.worst.first_step and _right_uncached(trial):
        yield (
            "the same tokens, given as one prompt, are right. So the cache is at fault, or the "
            "positions or the mask that go with it."
        )


def stalled_state(bench: Bench, trial: Trial) -> Iterator[str]:
    """Whether a carried value moves over the later steps in PyTorch, and hardly in the file."""
    model, task = bench.reference.model, trial.question.script.framed and bench.reference.model.task
    if not (isinstance(task, Unrolled) and trial.result.worst.measured):
        return
    ours: list[Arrays] = []

    def noting(given: dict[str, Any], forward: Any) -> Any:
        for named in task.steps(model.module, given):
            ours.append({name: named[out].numpy().copy() for name, out in task.carried.items()})
        return forward()

    model.forward(trial.batch.inputs, noting)
    calls = trial.question.calls(trial.batch)
    theirs = [{name: c.fetched[out] for name, out in c.binding.carried.items()} for c in calls]
    for name in task.carried:
        sides = [[side[len(side) // 2 - 1][name], side[-1][name]] for side in (ours, theirs)]
        if len({array.shape for side in sides for array in side}) == 1:
            wanted, got = (float(np.abs(b.astype(float) - a).mean()) for a, b in sides)
            if got < _STILL * wanted:
                fix = " FP16 rounds small updates away: keep the steps that add to it in FP32."
                yield (
                    f"{name} stalls: over the later half of the steps it moves by {got:.2g} in "
                    f"the file, and by {wanted:.2g} in PyTorch."
                ) + fix * trial.question.form.policy.half


def _later_tokens_change_earlier_scores(bench: Bench, trial: Trial) -> bool:
    """Whether PyTorch's scores after the prompt differ when no tokens follow it."""
    inputs = trial.batch.inputs
    alone = bench.reference.model.forward(inputs | {NEXT: inputs[NEXT][:, :0]})[LOGITS]
    wanted = trial.expectation
    first = Expectation(
        {LOGITS: wanted.outputs[LOGITS][:, :1]}, {LOGITS: wanted.valid[LOGITS][:, :1]}
    )
    return bool(compare(first, {LOGITS: alone}, {LOGITS: trial.question.rules[LOGITS]}).fault)


def _right_uncached(trial: Trial) -> bool:
    question, inputs, step = trial.question, trial.batch.inputs, trial.result.worst.first_step
    decoding = question.script.decoding
    assert decoding is not None
    longer = {decoding.prompt: np.hstack([inputs[decoding.prompt], inputs[NEXT][:, :step]])}
    if decoding.mask:
        longer[decoding.mask] = decoding.given(inputs, step)["mask_so_far"]
    try:
        actual = question.outputs(
            replace(trial.batch, inputs=inputs | longer | {NEXT: inputs[NEXT][:, :0]})
        )
    except RuntimeFault:
        return False
    wanted = trial.expectation
    at_step = [
        {LOGITS: side[LOGITS][:, step : step + 1]} for side in (wanted.outputs, wanted.valid)
    ]
    return not compare(Expectation(*at_step), actual, {LOGITS: question.rules[LOGITS]}).fault  # type: ignore[arg-type]
