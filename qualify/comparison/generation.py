"""Lets an exported decoder run free, and compares its text with that of PyTorch's `generate()`.

In every other check the file is fed PyTorch's tokens, so that one difference cannot grow. Here it
is fed its own, as it will be on the device.
"""

import numpy as np

from qualify.cache.digest import digest
from qualify.cache.keys import about_file
from qualify.calls import STEPS
from qualify.cases.batches import Batch
from qualify.cases.case import Case
from qualify.comparison.comparator import Comparator
from qualify.errors import Failure
from qualify.evidence import Texts
from qualify.portable.runners.decoding import LOGITS, NEXT
from qualify.portable.runners.runner import RuntimeFault


def pytorch_tokens(batch: Batch) -> list[list[int]]:
    """Return the tokens that `generate()` gives for each row of a batch of samples.

    The batch already holds them, since a sample is encoded together with its generated tokens.
    """
    return [ids[: sizes[STEPS]].tolist() for ids, sizes in zip(batch.inputs[NEXT], batch.rows)]


def file_tokens(comparator: Comparator, batch: Batch) -> list[list[int]]:
    """Return the tokens that the file gives for each row when it is fed its own."""
    evaluator = comparator.case_runners[0].evaluator

    def compute() -> list[list[int]]:
        inputs = batch.inputs | batch.implied
        try:
            return evaluator.script.generate(evaluator.variant.runners, inputs)
        except RuntimeFault as fault:
            title = "The file crashes when it runs free"
            raise Failure(title, [str(fault)], cause="crash") from None

    key = about_file(
        comparator.candidate.artifact.hashes, comparator.entry.as_written, digest(batch.inputs)
    )
    return comparator.reference.memo.value(key, list[list[int]], compute)


def compare_texts(comparator: Comparator) -> tuple[Texts, list[str]]:
    """Return a tally of the samples' texts, and a line for each that differs but not at a tie."""
    total = 0
    identical = 0
    differences = []
    for case, samples in comparator.plan.sample_batches:
        batch = comparator.reference.runs.batch(case)
        rows = zip(samples, pytorch_tokens(batch), file_tokens(comparator, batch))
        for row, (sample, expected, actual) in enumerate(rows):
            total += 1
            if expected == actual:
                identical += 1
            step = _first_difference(expected, actual)
            if step is None:
                continue
            margin = _margin(comparator, case, row, step, expected[step], actual[step])
            if margin:
                scores = f"PyTorch's scores for the two are {margin:.3g} apart"
                line = f"{sample.place}: the token at step {step} differs, and {scores}"
                differences.append(line)
    tally = Texts(total, identical, tied=total - identical - len(differences))
    # INT8 has a rate of agreement to meet at each step, and any flip changes all that follows.
    if comparator.rules[LOGITS].limit.flips_allowed:
        return tally, []
    return tally, differences


def _first_difference(expected: list[int], actual: list[int]) -> int | None:
    """Return the first step at which both have a token and the two differ, or None."""
    for step, (expected_token, actual_token) in enumerate(zip(expected, actual)):
        if expected_token != actual_token:
            return step
    return None


def _margin(
    comparator: Comparator, case: Case, row: int, step: int, pytorch_token: int, file_token: int
) -> float:
    """Return how far apart PyTorch's scores for the two tokens are, or 0 if they nearly tie.

    Up to this step both sides had the same tokens, so the logits of the ordinary case apply.
    """
    expected = comparator.outcome(case).whole.expectation
    logits = expected.outputs[LOGITS][row, step]
    as_batch = logits[None, None]
    scales = comparator.rules[LOGITS].sizes.scales(as_batch, ~np.isnan(as_batch))[0, 0]
    decoding = comparator.reference.facts.decoding
    assert decoding is not None
    batch = comparator.reference.runs.batch(case)
    # The case's logits have had their maximum taken off. A repetition penalty multiplies, so it
    # needs that offset back. The file's own maximum is near enough.
    calls = comparator.case_runners[0].evaluator.calls(batch)
    called = next(call for call in calls if call.step == step)
    offset = called.outputs[LOGITS][row, -1].max()
    scores = decoding.scores(logits + offset, step, decoding.so_far(batch.inputs, row, step))
    margin = abs(float(scores[pytorch_token] - scores[file_token]))
    penalty_gain = max(decoding.repetition_penalty, 1 / decoding.repetition_penalty)
    tolerance = penalty_gain * expected.limits[LOGITS].tolerance(scales)[pytorch_token]
    return margin if margin > tolerance else 0.0
