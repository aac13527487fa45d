"""Experiments on a model that fails only after its first step."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from qualify.comparison.case_run import CaseRun
from qualify.comparison.comparator import Comparator
from qualify.portable.arrays import Arrays
from qualify.portable.judge.compare import compare
from qualify.portable.judge.rule import Expectation
from qualify.portable.logs import log_giving_up
from qualify.portable.runners.decoding import LOGITS, NEXT
from qualify.portable.runners.runner import RuntimeFault
from qualify.reference.unrolled import Unrolled

_STILL = 0.1  # Of the distance that PyTorch's state moves.


def loop_causes(comparator: Comparator, case_run: CaseRun) -> Iterator[str]:
    """Yield a sentence for each cause that an experiment on the loop confirms."""
    yield from stalled_state(comparator, case_run)
    if not case_run.evaluator.script.decoding:
        return
    if _later_tokens_change_earlier_scores(comparator, case_run):
        yield (
            "in PyTorch itself, later tokens change the scores of earlier ones, which no cache "
            "can follow. If that starts at some length, as with LongRoPE, keep `axes` below it."
        )
    if case_run.result.worst.first_step and _right_uncached(case_run):
        yield (
            "the same tokens, given as one prompt, are right. So the cache is at fault, or the "
            "positions or the mask that go with it."
        )


def stalled_state(comparator: Comparator, case_run: CaseRun) -> Iterator[str]:
    """Yield a sentence for each carried value that moves in PyTorch, and hardly in the file."""
    if not (case_run.evaluator.script.framed and case_run.result.worst.measured):
        return
    model = comparator.reference.model
    task = model.task
    if not isinstance(task, Unrolled):
        return
    in_pytorch: list[Arrays] = []

    def noting_states(inputs: dict[str, Any], forward: Any) -> Any:
        for outputs in task.steps(model.module, inputs):
            state = {name: outputs[output] for name, output in task.carried.items()}
            in_pytorch.append({name: tensor.numpy().copy() for name, tensor in state.items()})
        return forward()

    model.forward(case_run.batch.inputs, noting_states)
    in_file = [
        {name: call.fetched[output] for name, output in call.binding.carried.items()}
        for call in case_run.evaluator.calls(case_run.batch)
    ]
    for name in task.carried:
        halves = [_later_half(states, name) for states in (in_pytorch, in_file)]
        if len({array.shape for half in halves for array in half}) > 1:
            continue  # A state that grows cannot be subtracted from itself.
        wanted, got = (float(np.abs(end.astype(float) - start).mean()) for start, end in halves)
        if got < _STILL * wanted:
            text = (
                f"{name} stalls: over the later half of the steps it moves by {got:.2g} in "
                f"the file, and by {wanted:.2g} in PyTorch."
            )
            if case_run.evaluator.variant.policy.half:
                text += " FP16 rounds small updates away: keep the steps that add to it in FP32."
            yield text


def _later_half(states: list[Arrays], name: str) -> tuple[np.ndarray, np.ndarray]:
    """One carried value halfway through the steps, and at their end."""
    return states[len(states) // 2 - 1][name], states[-1][name]


def _later_tokens_change_earlier_scores(comparator: Comparator, case_run: CaseRun) -> bool:
    """Whether PyTorch's scores after the prompt differ when no tokens follow it."""
    inputs = case_run.batch.inputs
    alone = comparator.reference.model.forward(inputs | {NEXT: inputs[NEXT][:, :0]})[LOGITS]
    wanted = case_run.expectation
    first = Expectation(
        {LOGITS: wanted.outputs[LOGITS][:, :1]}, {LOGITS: wanted.valid[LOGITS][:, :1]}
    )
    return bool(compare(first, {LOGITS: alone}, {LOGITS: case_run.evaluator.rules[LOGITS]}).fault)


def _right_uncached(case_run: CaseRun) -> bool:
    """Whether the first failing step is right when all its tokens are given as one prompt."""
    evaluator, inputs, step = (
        case_run.evaluator,
        case_run.batch.inputs,
        case_run.result.worst.first_step,
    )
    decoding = evaluator.script.decoding
    assert decoding is not None
    longer = {decoding.prompt: np.hstack([inputs[decoding.prompt], inputs[NEXT][:, :step]])}
    if decoding.mask:
        longer[decoding.mask] = decoding.given(inputs, step)["mask_so_far"]
    try:
        actual = evaluator.outputs(
            replace(case_run.batch, inputs=inputs | longer | {NEXT: inputs[NEXT][:, :0]})
        )
    except RuntimeFault as fault:
        log_giving_up("an experiment on the file", fault)
        return False
    wanted = case_run.expectation
    at_step = [
        {LOGITS: side[LOGITS][:, step : step + 1]} for side in (wanted.outputs, wanted.valid)
    ]
    return not compare(Expectation(*at_step), actual, {LOGITS: evaluator.rules[LOGITS]}).fault  # type: ignore[arg-type]
