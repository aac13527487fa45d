"""The inputs that a search learns from, and what the FP32 file gives for them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from qualify.cases.batches import Batch
from qualify.cases.boundaries import token_cases
from qualify.cases.case import Case
from qualify.portable.arrays import Arrays
from qualify.portable.judge.compare import compare
from qualify.portable.judge.policy import Policy
from qualify.portable.judge.result import Result
from qualify.portable.judge.rule import Expectation
from qualify.portable.runners.runner import Runner, RuntimeFault
from qualify.reference.reference import Reference
from qualify.reference.rules import knowing_samples, rules_for

_SEED = -1  # No sweep or boundary has it, so these rows are never judged.
_MOST_TOKENS = 2048
_FP16_SAMPLES = 32  # Its errors vary far less from input to input than INT8's.
_GENERATED = ((8, 5), (8, 14), (6, 60), (2, 150), (1, 400))  # Rows, and tokens in the longest.


def calibration_cases(reference: Reference) -> list[Case]:
    """Real inputs first. Then generated ones, for the sizes and contents that those lack."""
    space, values = reference.space, [sample.value for sample in reference.calibration.used]
    rows = space.rows_of_samples(_MOST_TOKENS)
    real = [Case(inputs=values[at : at + rows]) for at in range(0, len(values), rows)]
    natural = [space.example(*size) for size in _GENERATED]
    unusual = (space.ragged(space.example(2, 47), content) for content in space.contents[1:])
    generated = [
        *map(space.ragged, natural),
        *unusual,
        *token_cases(space, space.rare_tokens[::-1]),
    ]
    return [*real, *(replace(case, seed=_SEED) for case in generated)]


@dataclass
class Lesson:
    case: Case
    batch: Batch
    expectation: Expectation

    def calls(self, runner: Runner) -> Iterator[tuple[Arrays, float]]:
        """All that the runner gives for it, and the share of the lesson which that stands for."""
        yield runner.run(self.batch.inputs), 1.0


class Trial(NamedTuple):
    lesson: Lesson
    actual: Arrays
    result: Result


def lessons_from(full: Runner, reference: Reference, taken: set[str | None]) -> Iterator[Lesson]:
    """`taken` names the file's inputs: the exporter drops one that has no effect."""
    for case in calibration_cases(reference):
        batch = reference.runs.batch(case)
        batch = replace(batch, inputs={n: a for n, a in batch.inputs.items() if n in taken})
        with contextlib.suppress(RuntimeFault):  # The suite explains a crash.
            yield Lesson(case, batch, reference.runs.masked(batch, full.run(batch.inputs)))


class Calibration:
    """The lessons, and the rules of the precision that is being searched for."""

    def __init__(self, reference: Reference, lessons: list[Lesson], policy: Policy) -> None:
        if not policy.quantised:
            real = [lesson for lesson in lessons if not lesson.case.shape]
            rows = accumulate((len(lesson.case.inputs) for lesson in real), initial=0)
            lessons = [lesson for lesson, before in zip(real, rows) if before < _FP16_SAMPLES] + [
                lesson for lesson in lessons if lesson.case.shape
            ]
        self.space, self.lessons, self.quantised = reference.space, lessons, policy.quantised
        self.judging = len(reference.samples.used) or 1
        outputs, entry = reference.facts.outputs, reference.entry
        # On the way to INT8, a rate that the entry allows is no excuse for FP16.
        rules = rules_for(outputs, entry, dict.fromkeys(outputs, policy), policy != entry.policy)
        samples = [lesson.expectation for lesson in lessons if not lesson.case.shape]
        self.rules = {name: knowing_samples(name, rule, samples) for name, rule in rules.items()}

    @property
    def natural(self) -> list[Lesson]:
        """Unusual content can amplify any rounding, so it shows ranges and not errors."""
        return [lesson for lesson in self.lessons if lesson.case.content == "natural"]

    def trial(self, runner: Runner, lesson: Lesson, switches: Arrays) -> Trial:
        try:
            actual = runner.run(lesson.batch.inputs | switches)
        except RuntimeFault as fault:
            return Trial(lesson, {}, Result.of_crash(str(fault)))
        result = compare(lesson.expectation, actual, self.rules)
        sample = not lesson.case.shape
        return Trial(lesson, actual, replace(result, shape=lesson.batch.shape, sample=sample))
