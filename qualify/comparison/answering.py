"""What PyTorch and the file say for each sample."""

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

_CACHED_TOGETHER = 512
_STRETCHED = (
    "How `encode` places a picture could not be measured, so it was taken to be stretched to fill "
    "the input. If it is cropped or padded, define `box_placement`."
)


class SampleAnswer(NamedTuple):
    words: str | None  # None for a score, a vector or a map, which never repeat to the letter.
    answer: Any  # For a metric. None if the sample has no label.


def kind_of(comparator: Comparator) -> type[AnswerKind]:
    """The kind of answer that the model's first output gives."""
    facts = comparator.reference.facts
    if facts.decoding:
        return kind_named("text")
    name, rule = next(iter(comparator.rules.items()))
    return kind_of_output(rule, len(facts.outputs[name].axes))


def contexts(comparator: Comparator, samples: Sequence[Sample]) -> list[Any]:
    """What it takes to put each sample's outputs in the terms of its label."""
    reference, kind = comparator.reference, kind_of(comparator)
    if not any(sample.truth for sample in samples):
        return [None] * len(samples)
    key = ["contexts", _identity(samples), reference.samples.may_abstain, own_code("comparison")]
    found = reference.memo.value(
        key, list[Any], lambda: [context_of(comparator, kind, sample) for sample in samples]
    )
    if any(own and own.get("is_assumed") for own in found):
        reference.run.send(Caveat("labels", _STRETCHED, urgent=True))
    return found


def _identity(samples: Sequence[Sample]) -> list[str]:
    """Of their inputs, and of all about their labels that can change an answer."""
    truths = [(s.label is None, s.truth and replace(s.truth, value=None)) for s in samples]
    return [case_id(Case(inputs=[sample.value for sample in samples])), digest(repr(truths))]


def answers_of(
    comparator: Comparator,
    samples: Sequence[Sample],
    batch: Batch,
    outputs: Arrays | None,
    by_file: bool,
) -> list[SampleAnswer]:
    """`outputs` are that side's, if they are at hand."""
    reference, kind, count = comparator.reference, kind_of(comparator), len(samples)
    if reference.facts.decoding:
        tokens = (
            generation.file_tokens(comparator, batch)
            if by_file
            else generation.pytorch_tokens(batch)
        )
        return [SampleAnswer(text, text) for text in reference.text_of(tokens[:count])]
    if outputs is None:
        outputs = (
            comparator.case_runners[0].evaluator.outputs(batch)
            if by_file
            else reference.model.forward(batch.inputs)
        )
    rules, labels, valid = (
        comparator.rules,
        reference.facts.labels,
        reference.runs.masked(batch, outputs).valid,
    )
    words = first_decisions(rules, labels, outputs, valid, len(batch.rows))[:count]
    if not (reference.samples.has_labels and (kind.name or comparator.entry.metric)):
        return [SampleAnswer(own, None) for own in words]
    with np.errstate(all="ignore"):
        found = answers.read(kind.name, rules, outputs, valid, contexts(comparator, samples))
    return list(map(SampleAnswer, words, found))


def answers_of_both_sides(
    comparator: Comparator, samples: list[Sample]
) -> list[tuple[SampleAnswer, SampleAnswer]]:
    """With nothing compared in depth. Every precision of one checkpoint shares PyTorch's side."""
    reference, beat = comparator.reference, comparator.reference.run.heartbeat()
    order = sorted(range(len(samples)), key=lambda at: text_length(samples[at]))
    sides: dict[bool, list[SampleAnswer]] = {False: [], True: []}
    file = digest(about_file(comparator.candidate.artifact.hashes, comparator.entry.as_written))
    for at in range(0, len(samples), _CACHED_TOGETHER):
        beat(f"scored {at:,} of {len(samples):,} more rows")
        some = [samples[place] for place in order[at : at + _CACHED_TOGETHER]]
        key = [
            "said",
            _identity(some),
            bool(comparator.entry.metric),
            own_code("comparison", "portable"),
        ]
        for by_file, found in sides.items():
            compute = partial(_run_for_answers, comparator, some, by_file)
            found += reference.memo.value([*key, by_file and file], list[SampleAnswer], compute)
    return [pair for _, pair in sorted(zip(order, zip(*sides.values())), key=lambda item: item[0])]


def _run_for_answers(
    comparator: Comparator, samples: list[Sample], by_file: bool
) -> list[SampleAnswer]:
    count, found = comparator.reference.samples_in_a_batch, []
    for some in (samples[at : at + count] for at in range(0, len(samples), count)):
        try:
            found += answers_of(
                comparator, some, encoded(comparator.reference.model, some), None, by_file
            )
        except RuntimeFault as fault:
            raise_if_the_machines_fault(str(fault))
            title = f"The file crashes on the batch that starts with {some[0].place}"
            raise Failure(title, [str(fault)], cause="crash") from None
    return found
