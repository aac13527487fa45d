"""Gets the answer that PyTorch, and the ONNX file, each give for a sample.

An answer is what a user takes from the outputs, such as a class, a text or a list of boxes, in the
form in which a metric compares it with the sample's label.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qualify.cache.digest import digest
from qualify.cache.keys import about_file, own_code
from qualify.cases.batches import Batch
from qualify.cases.case import Case, case_id
from qualify.comparison import generation
from qualify.comparison.comparator import Comparator
from qualify.comparison.contexts import context_of
from qualify.comparison.plan import text_length
from qualify.config.samples import Sample
from qualify.errors import Failure, raise_if_the_machines_fault
from qualify.evidence import Caveat
from qualify.portable import answers
from qualify.portable.arrays import Arrays
from qualify.portable.judge.predictions import first_decisions
from qualify.portable.runners.runner import RuntimeFault
from qualify.reference.answer_kinds import AnswerKind, kind_named, kind_of_output
from qualify.reference.samples import encoded

_CACHED_TOGETHER = 512  # The answers for this many samples are one result in the cache.
_STRETCHED_CAVEAT = (
    "How `encode` places a picture could not be measured, so it was taken to be stretched to fill "
    "the input. If it is cropped or padded, define `box_placement`."
)


class SampleAnswer(NamedTuple):
    """What one side, PyTorch or the file, says for one sample."""

    # The decision as text. None for a score, a vector or a map, which never repeat to the letter.
    words: str | None
    answer: Any  # As a metric takes it. None if the sample has no label.


def kind_of(comparator: Comparator) -> type[AnswerKind]:
    """Return the kind of answer that the model's first output gives."""
    facts = comparator.reference.facts
    if facts.decoding:
        return kind_named("text")
    name, rule = next(iter(comparator.rules.items()))
    return kind_of_output(rule, len(facts.outputs[name].axes))


def contexts(comparator: Comparator, samples: Sequence[Sample]) -> list[Any]:
    """Return, for each sample, what it takes to put its outputs in the terms of its label.

    For a picture, that is how it was resized. It is None where nothing is needed.
    """
    reference = comparator.reference
    answer_kind = kind_of(comparator)
    if not any(sample.truth for sample in samples):
        return [None] * len(samples)

    def compute() -> list[Any]:
        return [context_of(comparator, answer_kind, sample) for sample in samples]

    key = ["contexts", _identity(samples), reference.samples.may_abstain, own_code("comparison")]
    sample_contexts = reference.memo.value(key, list[Any], compute)
    if any(context and context.get("is_assumed") for context in sample_contexts):
        reference.run.send(Caveat("labels", _STRETCHED_CAVEAT, urgent=True))
    return sample_contexts


def _identity(samples: Sequence[Sample]) -> list[str]:
    """Return hashes of the samples' inputs, and of all in their labels that can change answers."""
    label_forms = []
    for sample in samples:
        truth_without_value = replace(sample.truth, value=None) if sample.truth else None
        label_forms.append((sample.label is None, truth_without_value))
    inputs = Case(inputs=[sample.value for sample in samples])
    return [case_id(inputs), digest(repr(label_forms))]


def answers_of(
    comparator: Comparator,
    samples: Sequence[Sample],
    batch: Batch,
    outputs: Arrays | None,
    by_file: bool,
) -> list[SampleAnswer]:
    """Return the file's answers if `by_file` is set, or else PyTorch's, for a batch of samples.

    `outputs` are that side's outputs for the batch. If they are None, it is run.
    """
    reference = comparator.reference
    answer_kind = kind_of(comparator)
    count = len(samples)  # The batch may have more rows, to reach the least size in `axes`.
    if reference.facts.decoding:
        if by_file:
            tokens = generation.file_tokens(comparator, batch)
        else:
            tokens = generation.pytorch_tokens(batch)
        return [SampleAnswer(text, text) for text in reference.text_of(tokens[:count])]
    if outputs is None:
        if by_file:
            outputs = comparator.case_runners[0].evaluator.outputs(batch)
        else:
            outputs = reference.model.forward(batch.inputs)
    rules = comparator.rules
    valid = reference.runs.masked(batch, outputs).valid
    words = first_decisions(rules, reference.facts.labels, outputs, valid, len(batch.rows))[:count]
    can_be_scored = reference.samples.has_labels and (answer_kind.name or comparator.entry.metric)
    if not can_be_scored:
        return [SampleAnswer(text, None) for text in words]
    with np.errstate(all="ignore"):
        sample_contexts = contexts(comparator, samples)
        for_metrics = answers.read(answer_kind.name, rules, outputs, valid, sample_contexts)
    return [SampleAnswer(text, answer) for text, answer in zip(words, for_metrics)]


def answers_of_both_sides(
    comparator: Comparator, samples: list[Sample]
) -> list[tuple[SampleAnswer, SampleAnswer]]:
    """Return PyTorch's answer and the file's for each sample, without comparing their outputs.

    Both are cached. Every precision of one checkpoint shares PyTorch's.
    """
    memo = comparator.reference.memo
    show_progress = comparator.reference.run.heartbeat()
    # Samples of like length go together, so that batches hold little padding.
    order = sorted(range(len(samples)), key=lambda index: text_length(samples[index]))
    file_key = digest(about_file(comparator.candidate.artifact.hashes, comparator.entry.as_written))
    pytorch_answers: list[SampleAnswer] = []
    file_answers: list[SampleAnswer] = []
    for start in range(0, len(samples), _CACHED_TOGETHER):
        show_progress(f"scored {start:,} of {len(samples):,} more rows")
        chunk = [samples[index] for index in order[start : start + _CACHED_TOGETHER]]
        has_own_metric = bool(comparator.entry.metric)
        key = ["said", _identity(chunk), has_own_metric, own_code("comparison", "portable")]
        run_pytorch = partial(_run_for_answers, comparator, chunk, by_file=False)
        run_file = partial(_run_for_answers, comparator, chunk, by_file=True)
        pytorch_answers += memo.value([*key, False], list[SampleAnswer], run_pytorch)
        file_answers += memo.value([*key, file_key], list[SampleAnswer], run_file)
    by_index = dict(zip(order, zip(pytorch_answers, file_answers)))
    return [by_index[index] for index in sorted(by_index)]


def _run_for_answers(
    comparator: Comparator, samples: list[Sample], by_file: bool
) -> list[SampleAnswer]:
    """Run one side on the samples, a batch at a time, and return its answers."""
    batch_size = comparator.reference.samples_in_a_batch
    sample_answers = []
    for start in range(0, len(samples), batch_size):
        batch_samples = samples[start : start + batch_size]
        try:
            batch = encoded(comparator.reference.model, batch_samples)
            sample_answers += answers_of(comparator, batch_samples, batch, None, by_file)
        except RuntimeFault as fault:
            raise_if_the_machines_fault(str(fault))
            title = f"The file crashes on the batch that starts with {batch_samples[0].place}"
            raise Failure(title, [str(fault)], cause="crash") from None
    return sample_answers
