"""The inputs that a search learns from, and what the FP32 file gives for them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from qualify.cases.batches import Batch
from qualify.cases.boundaries import token_cases
from qualify.cases.case import Case
from qualify.portable.arrays import Arrays
from qualify.portable.judge.agreement import Agreement
from qualify.portable.judge.compare import compare
from qualify.portable.judge.result import Result
from qualify.portable.judge.rule import Expectation, Rule
from qualify.portable.runners.runner import Runner, RuntimeFault
from qualify.reference.reference import Reference
from qualify.reference.rules import knowing_samples

_SEED = -1  # No sweep or boundary has it, so these rows are never judged.
_MOST_TOKENS = 2048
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


class Calibration:
    def __init__(
        self, reference: Reference, rules: dict[str, Rule], full: Runner, taken: set[str | None]
    ) -> None:
        self.space = reference.space
        self.lessons: list[Lesson] = []
        for case in calibration_cases(reference):
            batch = reference.runs.batch(case)
            # The exporter drops an input that has no effect.
            batch = replace(batch, inputs={n: a for n, a in batch.inputs.items() if n in taken})
            with contextlib.suppress(RuntimeFault):  # The suite explains a crash.
                outputs = full.run(batch.inputs)
                axes = {name: tensor.axes for name, tensor in reference.facts.outputs.items()}
                valid = {name: batch.valid(axes[name], outputs[name].shape) for name in axes}
                self.lessons.append(Lesson(case, batch, Expectation(outputs, valid)))
        real = [lesson.expectation for lesson in self.lessons if not lesson.case.shape]
        self.rules = {name: knowing_samples(name, rule, real) for name, rule in rules.items()}

    @property
    def natural(self) -> list[Lesson]:
        """Unusual content can amplify any rounding, so it shows ranges and not errors."""
        return [lesson for lesson in self.lessons if lesson.case.content == "natural"]

    def results(self, runner: Runner, lessons: list[Lesson], more: Arrays) -> Iterator[Result]:
        for lesson in lessons:
            try:
                actual = runner.run(lesson.batch.inputs | more)
            except RuntimeFault as fault:
                yield Result.of_crash(str(fault))
                continue
            sample = not lesson.case.shape
            result = compare(lesson.expectation, actual, self.rules)
            if result.worst.measured and sample:
                result = self._with_wider_errors(result, lesson.expectation, actual)
            yield replace(result, shape=lesson.batch.shape, sample=sample)

    def _with_wider_errors(self, result: Result, expected: Expectation, actual: Arrays) -> Result:
        """A few samples can agree by luck, so flips are counted at twice the error, either way."""
        if any(r.decider.index_outputs or r.decider.needs_calls for r in self.rules.values()):
            return result  # The entries of such a list do not keep their places.
        rated = {name: rule for name, rule in self.rules.items() if rule.limit.flips_allowed}
        floats = {name: a for name, a in expected.outputs.items() if a.dtype.kind == "f"}
        errors = {name: np.nan_to_num(actual[name] - floats[name]) for name in floats}
        wider = (actual | {n: floats[n] + by * errors[n] for n in floats} for by in (2, -2))
        found = [
            d for side in wider if rated for d in compare(expected, side, self.rules).deviations
        ]
        tallies = {n: Agreement.over(d.agreement for d in found if d.output == n) for n in rated}
        return Result(
            [replace(d, agreement=tallies.get(d.output, d.agreement)) for d in result.deviations]
        )
