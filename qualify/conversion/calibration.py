"""The inputs on which a conversion is measured, and what the FP32 export gives for them.

The calibration batches are the entry's real calibration samples, followed by generated inputs. A
trial runs one batch through a partly converted model, and compares its outputs with the FP32 ones.

A case that holds real samples has `inputs` and no `shape`. A generated case has a `shape`.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from qualify.calls import STEPS
from qualify.cases.batches import Batch
from qualify.cases.boundaries import token_cases
from qualify.cases.case import Case
from qualify.cases.space import TRACING_SEED, Space
from qualify.portable.arrays import Arrays
from qualify.portable.judge.compare import compare
from qualify.portable.judge.limit import limit_for
from qualify.portable.judge.policy import Policy
from qualify.portable.judge.result import Result
from qualify.portable.judge.rule import Expectation
from qualify.portable.logs import giving_up, log_giving_up
from qualify.portable.runners.runner import Runner, Runners, RuntimeFault
from qualify.portable.runners.script import Script
from qualify.reference.reference import Reference
from qualify.reference.rules import rules_for, with_sample_statistics

_LEAST_ROWS = 24  # Of natural content. Fewer do not show how large an error can get.
_MOST_TOKENS = 2048  # In one batch of real samples.
_FP16_SAMPLES = 32  # FP16 needs few, as its errors vary far less from input to input than INT8's.
_GENERATED = ((8, 5), (8, 14), (6, 60), (2, 150), (1, 400))  # Rows, and tokens in the longest.
_UNUSUAL_TOKENS = 47  # In the longest row of unusual content, which need not be long.


def calibration_cases(reference: Reference) -> list[Case]:
    """Return the real samples, and then generated cases for the sizes and contents they lack."""
    space = reference.space
    samples = [sample.value for sample in reference.calibration.used]
    runs_alone = reference.entry.unpadded_axes or reference.facts.runs_samples_alone
    rows = 1 if runs_alone else space.rows_of_samples(_MOST_TOKENS)
    real = [Case(inputs=samples[first : first + rows]) for first in range(0, len(samples), rows)]
    natural = _natural_cases(space, len(samples))

    unusual_rows = 2
    if not reference.entry.policy.quantised and space.affordable_rows < 2 * _LEAST_ROWS:
        # Each row is costly to run, and FP16 can do with few.
        real = _first_rows(real, space.affordable_rows // 2)
        natural = _first_rows(natural[::-1], space.affordable_rows // 2)
        unusual_rows = 1

    longest_loops = [Case(space.shape(1, {axis: space.largest[axis]})) for axis in space.loop_axes]
    unusual = [
        space.ragged(space.example(unusual_rows, _UNUSUAL_TOKENS), content)
        for content in space.contents[1:]  # The first content is the natural one.
    ]
    generated = [*natural, *longest_loops, *unusual, *token_cases(space, space.rare_tokens[::-1])]
    # Each has a seed of its own, or at one fixed shape they would all hold the same rows.
    seeded = [replace(case, seed=TRACING_SEED - 1 - index) for index, case in enumerate(generated)]
    return real + seeded


def _natural_cases(space: Space, real_rows: int) -> list[Case]:
    """Return generated cases of natural content, with more of them where real rows are few."""
    shapes = [space.example(rows, tokens) for rows, tokens in _GENERATED]
    if not space.is_loop:
        while real_rows + sum(shape["batch"] for shape in shapes) < _LEAST_ROWS:
            shapes.append(shapes[1])
    return [space.ragged(shape) for shape in shapes]


def _first_rows(cases: list[Case], most: int) -> list[Case]:
    """Return the first cases that hold at most `most` rows together, and at least one case."""
    rows_so_far = accumulate(len(case.inputs) or case.shape["batch"] for case in cases)
    fitting = [case for case, rows in zip(cases, rows_so_far) if rows <= most]
    return fitting or cases[:1]


@dataclass
class CalibrationBatch:
    """One case, its input arrays, and the outputs that the FP32 export gives for them."""

    case: Case
    batch: Batch
    expectation: Expectation

    @property
    def is_real(self) -> bool:
        """Whether it holds real samples, rather than generated inputs."""
        return not self.case.shape

    @property
    def is_natural(self) -> bool:
        """Whether its content is ordinary, rather than made to be extreme."""
        return self.case.content == "natural"

    @property
    def feed(self) -> Arrays:
        """The inputs, with the FP32 outputs, which stand in for an encoder that is not run."""
        return self.expectation.outputs | self.batch.inputs | self.batch.implied


class TrialResult(NamedTuple):
    """What a partly converted model gave for one batch, and how that compares with FP32."""

    calibration_batch: CalibrationBatch
    actual: Arrays
    result: Result


class Surroundings(NamedTuple):
    """The part (one file of the model) that is being converted, and what runs around it."""

    script: Script  # The calls that run a case on all the parts.
    part: str
    others: Runners  # The other parts, in FP32.


def calibration_batches(
    fp32_runners: Runners, script: Script, reference: Reference
) -> Iterator[CalibrationBatch]:
    """Run each calibration case on the FP32 export, and yield those that do not crash it."""
    for case in calibration_cases(reference):
        batch = reference.runs.batch(case)
        with giving_up("calibrating on a case", RuntimeFault):  # The suite explains a crash.
            outputs = script.run(fp32_runners, batch.inputs | batch.implied)
            yield CalibrationBatch(case, batch, reference.runs.masked(batch, outputs))


@dataclass
class _Switched:
    """A runner that adds to every call the inputs that switch blocks to low precision."""

    runner: Runner
    switches: Arrays
    description: str = ""

    def run(self, feed: Arrays, kept: Collection[str] = ()) -> Arrays:
        return self.runner.run(feed | self.switches)


class Calibration:
    """Runs the calibration batches through one part, and judges them for one precision.

    Attributes:
        state: For each input that a loop carries from step to step, the output that feeds it.
        space: The range of shapes that the model takes.
        batches: The calibration batches that this precision uses.
        quantised: Whether the precision is INT8.
        judged_samples: How many samples the suite will judge the file on, and at least 1.
        rules: How each output is judged.
    """

    def __init__(
        self,
        reference: Reference,
        batches: list[CalibrationBatch],
        around: Surroundings,
        policy: Policy,
    ) -> None:
        script = around.script
        self._part = around.part
        self._others = around.others
        # The batches hold what an encoder gives, so it runs again only while it is the part.
        part_is_encoder = any(binding.part == self._part for binding in script.opening)
        self._script = script if part_is_encoder else replace(script, opening=[])
        self.state = _carried_state(script, self._part)
        self.space = reference.space
        self.batches = batches if policy.quantised else _with_fewer_samples(batches)
        self.quantised = policy.quantised
        self.judged_samples = len(reference.samples.used) or 1

        outputs = reference.facts.outputs
        entry = reference.entry
        # On the way to INT8, a rate of flips that the entry allows is no excuse for FP16.
        on_the_way_to_int8 = policy != entry.policy
        rules = rules_for(outputs, entry, dict.fromkeys(outputs, policy), on_the_way_to_int8)
        samples = [batch.expectation for batch in self.batches if batch.is_real]
        self.rules = {
            name: with_sample_statistics(name, rule, samples) for name, rule in rules.items()
        }

    @property
    def natural(self) -> list[CalibrationBatch]:
        """The batches of ordinary content, on which errors are measured.

        Unusual content can amplify any rounding, so it serves only to show the tensors' ranges.
        """
        return [batch for batch in self.batches if batch.is_natural]

    def calls(
        self, runner: Runner, calibration_batch: CalibrationBatch
    ) -> Iterator[tuple[Arrays, float]]:
        """Run a batch with `runner` as the part, and yield each of its calls' outputs and weight.

        The repeated call of a loop weighs 1 / steps, so that a long loop does not outweigh the
        rest. Any other call weighs 1.
        """
        steps = calibration_batch.batch.shape[STEPS] if self._script.loops else 1
        runners = {**self._others, self._part: runner}
        for call in self._script.calls(runners, calibration_batch.feed):
            if call.binding.part == self._part:
                repeats = call.binding is self._script.steps[-1]
                weight = 1 / steps if repeats else 1
                yield call.fetched, weight
            elif self._script.opening:  # The part is an encoder, and has had its call.
                return

    def trial(
        self, runner: Runner, calibration_batch: CalibrationBatch, switches: Arrays
    ) -> TrialResult:
        """Run a batch with `runner` as the part, and compare the outputs with the FP32 export's.

        `switches` are extra inputs for the runner. A crash gives a failed result.
        """
        runners = {**self._others, self._part: _Switched(runner, switches)}
        expectation = calibration_batch.expectation
        try:
            actual = expectation.outputs | self._script.run(runners, calibration_batch.feed)
        except RuntimeFault as fault:
            log_giving_up("a trial of a conversion", fault)
            return TrialResult(calibration_batch, {}, Result.of_crash(str(fault)))
        is_sample = calibration_batch.is_real
        limits = {
            name: limit_for(rule.policy, rule.sizes.typical, sample=is_sample)
            for name, rule in self.rules.items()
        }
        result = compare(replace(expectation, limits=limits), actual, self.rules)
        result = replace(result, shape=calibration_batch.batch.shape, sample=is_sample)
        return TrialResult(calibration_batch, actual, result)


def _carried_state(script: Script, part: str) -> dict[str, str]:
    """Return each input of a part that a loop carries, with the output that gives its next value.

    Both go by their names in the part's file.
    """
    state = {}
    for binding in script.steps:
        if binding.part != part:
            continue
        for name, output in binding.carried.items():
            if name in binding.inputs:
                state[binding.inputs[name]] = output
    return state


def _with_fewer_samples(batches: list[CalibrationBatch]) -> list[CalibrationBatch]:
    """Return as many of the real batches as FP16 needs, and then all the generated ones."""
    real = [batch for batch in batches if batch.is_real]
    generated = [batch for batch in batches if not batch.is_real]
    needed = len(_first_rows([batch.case for batch in real], _FP16_SAMPLES))
    return real[:needed] + generated
