"""The inputs that a search learns from, and what the FP32 file gives for them."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from qualify.calls import STEPS
from qualify.cases.batches import Batch
from qualify.cases.boundaries import token_cases
from qualify.cases.case import Case
from qualify.cases.space import TRACING_SEED
from qualify.portable.arrays import Arrays
from qualify.portable.judge.compare import compare
from qualify.portable.judge.limit import limit_for
from qualify.portable.judge.policy import Policy
from qualify.portable.judge.result import Result
from qualify.portable.judge.rule import Expectation
from qualify.portable.runners.runner import Runner, Runners, RuntimeFault
from qualify.portable.runners.script import Script
from qualify.reference.reference import Reference
from qualify.reference.rules import knowing_samples, rules_for

_LEAST_ROWS = 24  # Of natural content. Fewer do not show how large an error can get.
_MOST_TOKENS = 2048
_FP16_SAMPLES = 32  # Its errors vary far less from input to input than INT8's.
_GENERATED = ((8, 5), (8, 14), (6, 60), (2, 150), (1, 400))  # Rows, and tokens in the longest.


def calibration_cases(reference: Reference) -> list[Case]:
    """Real inputs first. Then generated ones, for the sizes and contents that those lack."""
    space, values = reference.space, [sample.value for sample in reference.calibration.used]
    alone = reference.entry.unpadded_axes or reference.facts.runs_samples_alone
    rows = 1 if alone else space.rows_of_samples(_MOST_TOKENS)
    real = [Case(inputs=values[at : at + rows]) for at in range(0, len(values), rows)]
    natural = [space.example(*size) for size in _GENERATED]
    while not space.is_loop and len(values) + sum(s["batch"] for s in natural) < _LEAST_ROWS:
        natural.append(natural[1])
    made, unusual_rows = list(map(space.ragged, natural)), 2
    if not reference.entry.policy.quantised and space.affordable_rows < 2 * _LEAST_ROWS:
        real = _first_rows(real, space.affordable_rows // 2)
        made, unusual_rows = _first_rows(made[::-1], space.affordable_rows // 2), 1
    unusual = (space.ragged(space.example(unusual_rows, 47), own) for own in space.contents[1:])
    generated = [
        *made,
        *(Case(space.shape(1, {name: space.largest[name]})) for name in space.loop_axes),
        *unusual,
        *token_cases(space, space.rare_tokens[::-1]),
    ]
    # Each has a seed of its own, or at one fixed shape they would all hold the same rows.
    seeded = (replace(case, seed=TRACING_SEED - 1 - at) for at, case in enumerate(generated))
    return [*real, *seeded]


def _first_rows(cases: list[Case], most: int) -> list[Case]:
    """The first cases that hold at most this many rows together, and at least one case."""
    counts = accumulate(len(case.inputs) or case.shape["batch"] for case in cases)
    return [case for case, count in zip(cases, counts) if count <= most] or cases[:1]


@dataclass
class CalibrationBatch:
    case: Case
    batch: Batch
    expectation: Expectation


class TrialResult(NamedTuple):
    calibration_batch: CalibrationBatch
    actual: Arrays
    result: Result


class Surroundings(NamedTuple):
    """The part that is being converted, and what runs around it."""

    script: Script
    part: str
    others: Runners


def calibration_batches(
    full: Runners, script: Script, reference: Reference
) -> Iterator[CalibrationBatch]:
    for case in calibration_cases(reference):
        batch = reference.runs.batch(case)
        with contextlib.suppress(RuntimeFault):  # The suite explains a crash.
            outputs = script.run(full, batch.inputs | batch.implied)
            yield CalibrationBatch(case, batch, reference.runs.masked(batch, outputs))


@dataclass
class _Switched:
    runner: Runner
    switches: Arrays
    description: str = ""

    def run(self, feed: Arrays, kept: Collection[str] = ()) -> Arrays:
        return self.runner.run(feed | self.switches)


class Calibration:
    """The lessons, and the rules of the precision that is being searched for."""

    def __init__(
        self,
        reference: Reference,
        batches: list[CalibrationBatch],
        around: Surroundings,
        policy: Policy,
    ) -> None:
        script, self._part, self._others = around
        # The lessons hold what an encoder gives, so it runs again only while it is the part.
        opens = any(binding.part == self._part for binding in script.opening)
        self._script = script if opens else replace(script, opening=[])
        own = [binding for binding in script.steps if binding.part == self._part]
        self.state = {
            b.inputs[n]: out for b in own for n, out in b.carried.items() if n in b.inputs
        }
        if not policy.quantised:
            real = [
                calibration_batch
                for calibration_batch in batches
                if not calibration_batch.case.shape
            ]
            generated = [
                calibration_batch for calibration_batch in batches if calibration_batch.case.shape
            ]
            batches = (
                real[: len(_first_rows([own.case for own in real], _FP16_SAMPLES))] + generated
            )
        self.space, self.batches, self.quantised = reference.space, batches, policy.quantised
        self.judging = len(reference.samples.used) or 1
        outputs, entry = reference.facts.outputs, reference.entry
        # On the way to INT8, a rate that the entry allows is no excuse for FP16.
        rules = rules_for(outputs, entry, dict.fromkeys(outputs, policy), policy != entry.policy)
        samples = [
            calibration_batch.expectation
            for calibration_batch in batches
            if not calibration_batch.case.shape
        ]
        self.rules = {name: knowing_samples(name, rule, samples) for name, rule in rules.items()}

    @property
    def natural(self) -> list[CalibrationBatch]:
        """Unusual content can amplify any rounding, so it shows ranges and not errors."""
        return [
            calibration_batch
            for calibration_batch in self.batches
            if calibration_batch.case.content == "natural"
        ]

    def calls(
        self, runner: Runner, calibration_batch: CalibrationBatch
    ) -> Iterator[tuple[Arrays, float]]:
        """All that the part gives at each of its calls, and the share of them that each is."""
        steps = calibration_batch.batch.shape[STEPS] if self._script.loops else 1
        for called in self._script.calls(
            {**self._others, self._part: runner}, _given(calibration_batch)
        ):
            if called.binding.part == self._part:
                yield called.fetched, 1 / steps if called.binding is self._script.steps[-1] else 1
            elif self._script.opening:
                return

    def trial(
        self, runner: Runner, calibration_batch: CalibrationBatch, switches: Arrays
    ) -> TrialResult:
        runners = {**self._others, self._part: _Switched(runner, switches)}
        try:
            actual = calibration_batch.expectation.outputs | self._script.run(
                runners, _given(calibration_batch)
            )
        except RuntimeFault as fault:
            return TrialResult(calibration_batch, {}, Result.of_crash(str(fault)))
        sample = not calibration_batch.case.shape
        limits = {
            n: limit_for(r.policy, r.sizes.typical, sample=sample) for n, r in self.rules.items()
        }
        result = compare(replace(calibration_batch.expectation, limits=limits), actual, self.rules)
        return TrialResult(
            calibration_batch,
            actual,
            replace(result, shape=calibration_batch.batch.shape, sample=sample),
        )


def _given(calibration_batch: CalibrationBatch) -> Arrays:
    return (
        calibration_batch.expectation.outputs
        | calibration_batch.batch.inputs
        | calibration_batch.batch.implied
    )
