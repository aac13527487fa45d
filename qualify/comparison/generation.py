"""A decoder that runs free, fed its own tokens, beside PyTorch's `generate()`."""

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
    """A real input is encoded together with what `generate()` makes of it."""
    return [ids[: row[STEPS]].tolist() for ids, row in zip(batch.inputs[NEXT], batch.rows)]


def file_tokens(comparator: Comparator, batch: Batch) -> list[list[int]]:
    evaluator = comparator.case_runners[0].evaluator

    def compute() -> list[list[int]]:
        try:
            return evaluator.script.generate(
                evaluator.variant.runners, batch.inputs | batch.implied
            )
        except RuntimeFault as fault:
            raise Failure(
                "The file crashes when it runs free", [str(fault)], cause="crash"
            ) from None

    key = about_file(
        comparator.candidate.artifact.hashes, comparator.entry.as_written, digest(batch.inputs)
    )
    return comparator.reference.memo.value(key, list[list[int]], compute)


def compare_texts(comparator: Comparator) -> tuple[Texts, list[str]]:
    """The tally, and a line for each text that parts from PyTorch's other than at a tie."""
    total, same, partings = 0, 0, []
    for case, samples in comparator.plan.sample_batches:
        batch = comparator.reference.runs.batch(case)
        rows = zip(samples, pytorch_tokens(batch), file_tokens(comparator, batch))
        for row, (sample, ours, theirs) in enumerate(rows):
            total, same = total + 1, same + (ours == theirs)
            at = next((at for at, pair in enumerate(zip(ours, theirs)) if pair[0] != pair[1]), None)
            if at is not None and (
                margin := _margin(comparator, case, (row, at), ours[at], theirs[at])
            ):
                told = f"PyTorch's scores for the two are {margin:.3g} apart"
                partings.append(f"{sample.place}: the token at step {at} differs, and {told}")
    # INT8 has a rate of agreement to meet at each step, and any flip changes all that follows.
    rated = comparator.rules[LOGITS].limit.flips_allowed
    return Texts(total, same, total - same - len(partings)), [] if rated else partings


def _margin(
    comparator: Comparator, case: Case, place: tuple[int, int], ours: int, theirs: int
) -> float:
    """It is 0 for a tie. Up to here both sides had the same tokens, so the case's logits apply."""
    expected, rule = comparator.outcome(case).whole.expectation, comparator.rules[LOGITS]
    logits = expected.outputs[LOGITS][place]
    scale = rule.sizes.scales(logits[None, None], (logits == logits)[None, None])[0, 0]
    decoding, (row, step) = comparator.reference.facts.decoding, place
    assert decoding is not None
    batch = comparator.reference.runs.batch(case)
    # A penalty multiplies, so it needs the offset that was taken off. The file's is near enough.
    calls = comparator.case_runners[0].evaluator.calls(batch)
    offset = next(own for own in calls if own.step == step).outputs[LOGITS][row, -1].max()
    scores = decoding.scores(logits + offset, step, decoding.so_far(batch.inputs, row, step))
    margin = abs(float(scores[ours] - scores[theirs]))
    gain = max(decoding.repetition_penalty, 1 / decoding.repetition_penalty)
    return margin if margin > gain * expected.limits[LOGITS].tolerance(scale)[ours] else 0.0
