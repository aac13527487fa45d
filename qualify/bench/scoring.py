"""Each side's decision on many samples, with nothing compared in depth and only the words kept."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from qualify.bench.bench import Bench
from qualify.bench.predictions import first_decisions
from qualify.cache.digest import digest
from qualify.cache.keys import about_file, own_code
from qualify.cases.batches import Batch
from qualify.cases.case import Case, case_id
from qualify.cases.space import TOKEN_BUDGET
from qualify.config.samples import Sample
from qualify.errors import Failure, raise_if_the_machines_fault
from qualify.portable.arrays import Arrays
from qualify.portable.runners.runner import RuntimeFault
from qualify.reference.samples import encoded

_CACHED_TOGETHER = 512
_SECONDS_BETWEEN_LINES = 10

Words = list[str | None]


def score(bench: Bench, samples: Sequence[Sample]) -> tuple[Words, Words]:
    """PyTorch's and the file's. Every precision of one checkpoint shares the first."""
    reference, told = bench.reference, time.monotonic()
    sides: dict[object, Callable[[Batch], Arrays]] = {
        "PyTorch": lambda batch: reference.model.forward(batch.inputs),
        digest(about_file(bench.candidate.artifact.hashes, bench.entry.as_written)): (
            bench.trials[0].question.outputs
        ),
    }
    words: tuple[Words, Words] = ([], [])
    for at in range(0, len(samples), _CACHED_TOGETHER):
        if time.monotonic() - told > _SECONDS_BETWEEN_LINES:
            reference.run.progress(f"accuracy: scored {at:,} of {len(samples):,} more rows")
            told = time.monotonic()
        some = samples[at : at + _CACHED_TOGETHER]
        rows = case_id(Case(inputs=[sample.value for sample in some]))
        for found, (side, run) in zip(words, sides.items()):
            key = ["decisions", side, rows, own_code("bench")]
            found += reference.memo.value(key, Words, partial(_decide, bench, some, run))
    return words


def _decide(bench: Bench, samples: Sequence[Sample], run: Callable[[Batch], Arrays]) -> Words:
    facts, words = bench.reference.facts, []
    count = facts.space.rows_of_samples(TOKEN_BUDGET)
    for some in (samples[at : at + count] for at in range(0, len(samples), count)):
        batch = encoded(bench.reference.model, some)
        try:
            outputs = run(batch)
        except RuntimeFault as fault:
            raise_if_the_machines_fault(str(fault))
            title = f"The file crashes on the batch that starts with {some[0].place}"
            raise Failure(title, [str(fault)], cause="crash") from None
        valid = {n: batch.valid(facts.outputs[n].axes, a.shape) for n, a in outputs.items()}
        words += first_decisions(bench.rules, facts.labels, outputs, valid, len(batch.rows))[
            : len(some)
        ]
    return words
