"""Runs one case for one question. A miss stands unless ties, noise or chance explain it."""

from dataclasses import dataclass, replace

from qualify.candidate.kept_results import Sessions
from qualify.cases.batches import Batch
from qualify.cases.case import Case
from qualify.comparison.evaluator import Evaluator
from qualify.errors import raise_if_the_machines_fault
from qualify.portable.arrays import Arrays
from qualify.portable.judge.compare import compare
from qualify.portable.judge.constants import MARGIN, NOISE_MARGIN, REDRAWS
from qualify.portable.judge.limit import Limit, Noise
from qualify.portable.judge.result import Deviation, Result
from qualify.portable.judge.rule import Expectation
from qualify.portable.runners.build import Profile
from qualify.portable.runners.runner import RuntimeFault
from qualify.reference.reference import Reference
from qualify.reference.thresholds import nearest

_NUDGES = 8  # Each way, and each half the size of the next.


@dataclass
class CaseRun:
    """A result, and the arrays behind it."""

    evaluator: Evaluator
    batch: Batch
    expectation: Expectation
    actual: Arrays
    result: Result

    @staticmethod
    def of(
        evaluator: Evaluator, batch: Batch, expectation: Expectation, actual: Arrays
    ) -> "CaseRun":
        result = compare(expectation, actual, evaluator.rules)
        return CaseRun(evaluator, batch, expectation, actual, result)

    def against(self, expectation: Expectation, actual: Arrays | None = None) -> "CaseRun":
        same_limits = replace(expectation, limits=self.expectation.limits)
        return CaseRun.of(self.evaluator, self.batch, same_limits, actual or self.actual)

    def under(self, limits: dict[str, Limit]) -> "CaseRun":
        changed = replace(self.expectation, limits=self.expectation.limits | limits)
        return CaseRun.of(self.evaluator, self.batch, changed, self.actual) if limits else self


class CaseRunner:
    def __init__(
        self, evaluator: Evaluator, reference: Reference, picks: bool, profiles: dict[str, Profile]
    ) -> None:
        """`picks` says whether the graph has a TopK or an ArgMax. `profiles` go by part."""
        self.evaluator, self._picks, self._profiles = evaluator, picks, profiles
        self._runs, self._facts = reference.runs, reference.facts
        policies = [rule.policy for rule in evaluator.rules.values()] + [evaluator.variant.policy]
        self._tie = max(policy.widest_tie for policy in policies)

    def expect(
        self, case: Case, sample: bool = False, drawn: bool = False
    ) -> tuple[Batch, Expectation]:
        batch, evaluator = self._runs.batch(case), self.evaluator
        # No calibration covers inputs beyond the processor's, or the rare ones among hundreds of
        # draws, so they show only the graph.
        wild = drawn or case.content.partition(":")[0] not in (
            *self._facts.space.contents,
            "tokens",
        )
        limits = {
            name: evaluator.limit(
                name,
                case.content != "natural",
                sample or (wild and not evaluator.on_samples),
                sample,
            )
            for name in evaluator.rules
        }
        return batch, replace(self._runs.expect(batch), limits=limits)

    def run(
        self, case: Case, sample: bool = False, runners: Sessions | None = None, drawn: bool = False
    ) -> CaseRun:
        case_run = self._once(case, sample, runners, drawn)
        if not case_run.result.worst.measured:
            return case_run
        case_run = self._allowing_noise(self._allowing_thresholds(case_run))
        return self._allowing_chance(case, case_run, runners)

    def _once(
        self, case: Case, sample: bool, runners: Sessions | None, drawn: bool = False
    ) -> CaseRun:
        evaluator, (batch, expectation) = self.evaluator, self.expect(case, sample, drawn)
        # The file decides what a loop's later calls are fed, so `axes` does not bound those.
        profiles = self._profiles if self._facts.space.holds(batch.shape) else None
        try:
            actual = evaluator.outputs(batch, runners, profiles)
            case_run = CaseRun.of(evaluator, batch, expectation, actual)
        except RuntimeFault as fault:
            raise_if_the_machines_fault(str(fault))
            # If PyTorch cannot run the batch either, this raises, and `axes` takes the blame.
            expectation = replace(self._runs.expect(batch, whole=True), limits=expectation.limits)
            return CaseRun(evaluator, batch, expectation, {}, Result.of_crash(str(fault)))
        if case_run.result.fault and self._runs.by_rows(batch):  # A shortcut never condemns a file.
            case_run = case_run.against(self._runs.expect(batch, whole=True))
        if self._picks and any(d.fault or d.misses for d in case_run.result.deviations):
            actual, picks = evaluator.outputs_and_picks(batch)
            case_run = case_run.against(self._runs.following(batch, picks, self._tie), actual)
        return case_run

    def without_ties(self, batch: Batch, expectation: Expectation) -> Expectation:
        """For another runtime, which may break ties in yet another way."""
        at_picks = self._runs.undecided(batch, self._tie) if self._picks else {}
        left: Arrays = {}
        for name, mask in (*self._at_thresholds(batch).items(), *at_picks.items()):
            # After suppression, a tie that goes the other way may change an output's length.
            if mask.shape == expectation.outputs[name].shape:
                left[name] = left.get(name, expectation.valid[name]) & ~mask
        valid = expectation.valid | left
        return (
            replace(expectation, valid=valid)
            if any(m.any() for m in valid.values())
            else expectation
        )

    def _at_thresholds(self, batch: Batch) -> Arrays:
        """Masks of the elements that depend on a comparison which rounding could turn."""
        if not self._facts.has_thresholds:
            return {}
        lower, higher = (self._runs.nudged(batch, sign * self._tie) for sign in (-1, 1))
        if lower is None or higher is None:
            return {}
        alike = (name for name in lower if lower[name].shape == higher[name].shape)
        return {name: lower[name] != higher[name] for name in alike}

    def _allowing_thresholds(self, case_run: CaseRun) -> CaseRun:
        """The file may give what PyTorch gives when a comparison that is a near tie turns."""
        if not case_run.result.fault:
            return case_run
        if not any(mask.any() for mask in self._at_thresholds(case_run.batch).values()):
            return case_run
        outputs = case_run.expectation.outputs
        for halvings in reversed(range(_NUDGES)):
            for sign in (-1, 1):
                nudged = self._runs.nudged(case_run.batch, sign * self._tie / 2**halvings)
                outputs = nearest(case_run.actual, outputs, nudged or outputs)
            excused = case_run.against(replace(case_run.expectation, outputs=outputs))
            if not excused.result.fault:
                return excused
        return case_run

    def _allowing_noise(self, case_run: CaseRun) -> CaseRun:
        """Some inputs make the model amplify rounding, as a constant does under a norm. No export
        can follow PyTorch more closely there than PyTorch follows itself.
        """
        # A case that is near its limit here could cross it on the device's processor.
        near = [d for d in case_run.result.deviations if d.fault or MARGIN * d.ratio > 1]
        noises = {d.output: noise for d in near if (noise := self._noise(d.output, case_run))}
        wider = case_run.under({n: self.evaluator.limit(n, noise=noises[n]) for n in noises})

        def settled(before: Deviation, after: Deviation) -> Deviation:
            name, noise = after.output, noises.get(after.output)
            if (
                not (after.fault and noise)
                or noise.ratio <= wider.expectation.limits[name].noise_multiple
            ):
                return after
            if before.ratio > 1 + noise.ratio or before.error > before.limit + noise.error:
                return after
            return Deviation(name, "", f"PyTorch's own {name} is too unsteady", judged=False)

        found = map(settled, case_run.result.deviations, wider.result.deviations)
        return replace(wider, result=Result(list(found)))

    def _noise(self, name: str, case_run: CaseRun) -> Noise | None:
        rule, expected = self.evaluator.rules[name], case_run.expectation
        if not rule.policy.allows_for_noise:
            return None

        def measure(seed: int) -> Noise | None:
            moved = self._runs.jittered(case_run.batch, rule.policy.noise / NOISE_MARGIN, seed)
            if moved is None:
                return None
            found = compare(expected, moved, {name: rule}).worst
            noise = Noise(NOISE_MARGIN * found.error, NOISE_MARGIN * found.ratio)
            return noise if found.measured else None

        first = measure(0)
        if not first or first.ratio <= self.evaluator.limit(name, noise=first).noise_multiple:
            return first
        # So much noise comes from rounding that turns a comparison, and one run turns only some.
        again = filter(None, map(measure, range(1, REDRAWS + 1)))
        return max([first, *again], key=lambda noise: noise.error)

    def _allowing_chance(self, case: Case, case_run: CaseRun, runners: Sessions | None) -> CaseRun:
        """INT8 throws a row far off now and then. A fault does so with other content too."""
        missed = {
            d.output: self._rows(d) for d in case_run.result.deviations if d.fault and d.by_row
        }
        missed = {name: rows for name, rows in missed.items() if rows and case.shape}
        for draw in range(REDRAWS):
            if any(missed.values()):
                again = self._once(replace(case, seed=case.seed + draw + 1), False, runners).result
                for deviation in again.deviations:
                    if deviation.measured and deviation.output in missed:
                        missed[deviation.output] &= self._rows(deviation)
        unusual, by_chance = case.content != "natural", (n for n in missed if not missed[n])
        return case_run.under(
            {name: self.evaluator.limit(name, unusual, True) for name in by_chance}
        )

    def _rows(self, deviation: Deviation) -> set[int]:
        """The entries of a flat list have no fixed places."""
        by_batch = self._facts.outputs[deviation.output].axes[:1] == ("batch",)
        return {row * by_batch for row in deviation.misses}
