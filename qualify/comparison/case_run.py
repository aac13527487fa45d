"""Runs one case through one evaluator, and decides whether a mismatch is the file's fault.

A healthy file can miss its limit in four ways, and each is ruled out before a miss stands:

1. A TopK or an ArgMax breaks a tie in another way than PyTorch does.
2. A value within rounding of a threshold falls on its other side.
3. The model amplifies rounding on this input, so that PyTorch's own outputs are unsteady.
4. INT8's rounding throws one row far off, by chance.

Each is tested by running PyTorch again: with the file's picks, with its thresholds moved a little,
or with noise added to its layers. For the last, the file is run again on other content.

A `Deviation` is the outcome for one output, and its `ratio` is the worst error over its limit.
"""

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

_NUDGE_SIZES = 8  # Each is tried in both directions, and each is half the size of the next.


@dataclass
class CaseRun:
    """The result of one case, and the arrays behind it."""

    evaluator: Evaluator
    batch: Batch
    expectation: Expectation  # PyTorch's outputs, and this case's limits.
    actual: Arrays  # The file's outputs. It is empty after a crash.
    result: Result

    @staticmethod
    def of(
        evaluator: Evaluator, batch: Batch, expectation: Expectation, actual: Arrays
    ) -> "CaseRun":
        """Compare the file's outputs with PyTorch's."""
        result = compare(expectation, actual, evaluator.rules)
        return CaseRun(evaluator, batch, expectation, actual, result)

    def against(self, expectation: Expectation, actual: Arrays | None = None) -> "CaseRun":
        """Return the run judged under the same limits, but with other outputs of either side."""
        same_limits = replace(expectation, limits=self.expectation.limits)
        return CaseRun.of(self.evaluator, self.batch, same_limits, actual or self.actual)

    def under(self, limits: dict[str, Limit]) -> "CaseRun":
        """Return the run judged with these limits in place of those outputs' present ones."""
        if not limits:
            return self
        changed = replace(self.expectation, limits=self.expectation.limits | limits)
        return CaseRun.of(self.evaluator, self.batch, changed, self.actual)


class CaseRunner:
    """Runs cases through PyTorch and one evaluator, and judges them."""

    def __init__(
        self, evaluator: Evaluator, reference: Reference, picks: bool, profiles: dict[str, Profile]
    ) -> None:
        """`picks` says whether the graph has a TopK or an ArgMax.

        `profiles` has the engine's range of shapes for each of the model's files.
        """
        self.evaluator = evaluator
        self._graph_picks = picks
        self._profiles = profiles
        self._runs = reference.runs
        self._facts = reference.facts
        policies = [rule.policy for rule in evaluator.rules.values()] + [evaluator.variant.policy]
        # Values that are this close, as a share of their size, count as tied.
        self._tie_width = max(policy.widest_tie for policy in policies)

    def expectation_for(
        self, case: Case, sample: bool = False, drawn: bool = False
    ) -> tuple[Batch, Expectation]:
        """Return the case's batch, and PyTorch's outputs with the limits for this case.

        `sample` says that it holds real inputs, and `drawn` that it is one of many random ones.
        """
        batch = self._runs.batch(case)
        content_name = case.content.partition(":")[0]
        is_stress_content = content_name not in (*self._facts.space.contents, "tokens")
        # `by_rate` matters only for a quantised file. It lets a row miss its limit without failing
        # the case, as long as few rows do so in the whole run. Samples are always judged so. So
        # are inputs that calibration cannot have covered, provided that the run without Q/DQ pairs
        # checks the graph on them. If that is not possible, `on_samples` is set.
        beyond_calibration = drawn or is_stress_content
        by_rate = sample or (beyond_calibration and not self.evaluator.on_samples)
        unusual = case.content != "natural"
        limits = {
            name: self.evaluator.limit(name, unusual=unusual, by_rate=by_rate, sample=sample)
            for name in self.evaluator.rules
        }
        return batch, replace(self._runs.expectation_for(batch), limits=limits)

    def run(
        self, case: Case, sample: bool = False, runners: Sessions | None = None, drawn: bool = False
    ) -> CaseRun:
        """Run and judge a case, allowing for ties, noise and chance.

        `runners` take the place of the evaluator's own. `expectation_for` explains `sample`
        and `drawn`.
        """
        case_run = self._run_once(case, sample, runners, drawn)
        if not case_run.result.worst.measured:
            return case_run
        case_run = self._allowing_thresholds(case_run)
        case_run = self._allowing_noise(case_run)
        return self._allowing_chance(case, case_run, runners)

    def _run_once(
        self, case: Case, sample: bool, runners: Sessions | None, drawn: bool = False
    ) -> CaseRun:
        """Run and judge a case, allowing only for ties among picked indices."""
        evaluator = self.evaluator
        batch, expectation = self.expectation_for(case, sample, drawn)
        # For a case inside `axes`, each call of a loop must stay inside the engine's profile.
        profiles = self._profiles if self._facts.space.holds(batch.shape) else None
        try:
            actual = evaluator.outputs(batch, runners, profiles)
            case_run = CaseRun.of(evaluator, batch, expectation, actual)
        except RuntimeFault as fault:
            raise_if_the_machines_fault(str(fault))
            # If PyTorch cannot run the batch either, this raises, and `axes` takes the blame.
            expectation = replace(
                self._runs.expectation_for(batch, whole=True), limits=expectation.limits
            )
            return CaseRun(evaluator, batch, expectation, {}, Result.of_crash(str(fault)))
        # Running PyTorch row by row is only a shortcut, which must never condemn a file.
        if case_run.result.fault and self._runs.runs_row_by_row(batch):
            case_run = case_run.against(self._runs.expectation_for(batch, whole=True))
        deviations = case_run.result.deviations
        has_misses = any(deviation.fault or deviation.misses for deviation in deviations)
        if self._graph_picks and has_misses:
            actual, picks = evaluator.outputs_and_picks(batch)
            # PyTorch takes the file's picks wherever they tie with its own.
            with_the_files_picks = self._runs.following(batch, picks, self._tie_width)
            case_run = case_run.against(with_the_files_picks, actual)
        return case_run

    def without_ties(self, batch: Batch, expectation: Expectation) -> Expectation:
        """Return the expectation with every element that depends on a tie masked out.

        This is for the device, whose runtime may break ties in yet another way. If that would
        leave nothing to compare, nothing is masked.
        """
        at_picks = self._runs.undecided(batch, self._tie_width) if self._graph_picks else {}
        at_thresholds = self._at_thresholds(batch)
        narrowed: Arrays = {}
        for name, tied in (*at_thresholds.items(), *at_picks.items()):
            # After suppression, a tie that goes the other way may change an output's length.
            if tied.shape == expectation.outputs[name].shape:
                narrowed[name] = narrowed.get(name, expectation.valid[name]) & ~tied
        valid = expectation.valid | narrowed
        if not any(mask.any() for mask in valid.values()):
            return expectation
        return replace(expectation, valid=valid)

    def _at_thresholds(self, batch: Batch) -> Arrays:
        """Return masks of the elements that depend on a comparison which rounding could turn."""
        if not self._facts.has_thresholds:
            return {}
        lower = self._runs.nudged(batch, -self._tie_width)
        higher = self._runs.nudged(batch, self._tie_width)
        if lower is None or higher is None:
            return {}
        return {
            name: lower[name] != higher[name]
            for name in lower
            if lower[name].shape == higher[name].shape
        }

    def _allowing_thresholds(self, case_run: CaseRun) -> CaseRun:
        """Return a passing run if the file gives what PyTorch does when near ties turn.

        The values that PyTorch compares are nudged further and further. Each element of the file's
        may match any of the outputs so far. If none of that helps, the run is returned as it is.
        """
        if not case_run.result.fault:
            return case_run
        if not any(mask.any() for mask in self._at_thresholds(case_run.batch).values()):
            return case_run
        outputs = case_run.expectation.outputs
        for halvings in reversed(range(_NUDGE_SIZES)):
            for sign in (-1, 1):
                nudged = self._runs.nudged(case_run.batch, sign * self._tie_width / 2**halvings)
                outputs = nearest(case_run.actual, outputs, nudged or outputs)
            excused = case_run.against(replace(case_run.expectation, outputs=outputs))
            if not excused.result.fault:
                return excused
        return case_run

    def _allowing_noise(self, case_run: CaseRun) -> CaseRun:
        """Return the run judged under limits that are widened by PyTorch's own rounding noise.

        Some inputs make the model amplify rounding, as a constant does under a norm. No export
        can follow PyTorch more closely there than PyTorch follows itself.
        """
        noises = {}
        for deviation in case_run.result.deviations:
            # A case that uses over a quarter of its limit here could cross it on a Jetson.
            is_near_limit = MARGIN * deviation.ratio > 1
            if not (deviation.fault or is_near_limit):
                continue
            if noise := self._noise(deviation.output, case_run):
                noises[deviation.output] = noise
        wider_limits = {name: self.evaluator.limit(name, noise=noises[name]) for name in noises}
        widened = case_run.under(wider_limits)

        deviations = []
        for before, after in zip(case_run.result.deviations, widened.result.deviations):
            name = after.output
            still_fails = after.fault and name in noises
            if still_fails and _is_lost_in_noise(before, noises[name], wider_limits[name]):
                summary = f"PyTorch's own {name} is too unsteady"
                deviations.append(Deviation(name, "", summary, judged=False))
            else:
                deviations.append(after)
        return replace(widened, result=Result(deviations))

    def _noise(self, name: str, case_run: CaseRun) -> Noise | None:
        """Return how far other rounding moves PyTorch's output `name`, with a margin.

        It is None if the output's precision allows for no noise, or none can be measured.
        """
        rule = self.evaluator.rules[name]
        if not rule.policy.allows_for_noise:
            return None

        def measure(seed: int) -> Noise | None:
            """Run PyTorch with one rounding's worth of noise, and multiply up the change."""
            jittered = self._runs.jittered(case_run.batch, rule.policy.noise / NOISE_MARGIN, seed)
            if jittered is None:
                return None
            moved = compare(case_run.expectation, jittered, {name: rule}).worst
            if not moved.measured:
                return None
            return Noise(NOISE_MARGIN * moved.error, NOISE_MARGIN * moved.ratio)

        first = measure(0)
        if not first or first.ratio <= self.evaluator.limit(name, noise=first).noise_multiple:
            return first
        # That is more than a limit may be widened by. So much noise means that rounding flips
        # some comparison inside the model. One run flips only some, so the worst of several counts.
        noises = [first]
        for seed in range(1, REDRAWS + 1):
            if another := measure(seed):
                noises.append(another)
        return max(noises, key=lambda noise: noise.error)

    def _allowing_chance(self, case: Case, case_run: CaseRun, runners: Sessions | None) -> CaseRun:
        """Return the run with INT8's chance misses counted against a rate, and not as faults.

        INT8 throws a row far off now and then. A fault does so again, in the same row, when a
        generated case is drawn with other seeds.
        """
        always_missed: dict[str, set[int]] = {}  # By output: the rows that missed in every draw.
        for deviation in case_run.result.deviations:
            is_quantised_fault = (
                deviation.fault and deviation.by_row
            )  # Only INT8 is judged by rows.
            if is_quantised_fault and deviation.misses and case.shape:
                always_missed[deviation.output] = self._missed_rows(deviation)
        for draw in range(1, REDRAWS + 1):
            if not any(always_missed.values()):
                break
            redrawn = replace(case, seed=case.seed + draw)
            result = self._run_once(redrawn, sample=False, runners=runners).result
            for deviation in result.deviations:
                if deviation.measured and deviation.output in always_missed:
                    always_missed[deviation.output] &= self._missed_rows(deviation)
        unusual = case.content != "natural"
        by_chance = [name for name, rows in always_missed.items() if not rows]
        return case_run.under(
            {name: self.evaluator.limit(name, unusual, by_rate=True) for name in by_chance}
        )

    def _missed_rows(self, deviation: Deviation) -> set[int]:
        """Return the rows of the batch in which an output is past its limit."""
        if self._facts.outputs[deviation.output].axes[:1] == ("batch",):
            return set(deviation.misses)
        # The entries of a flat list have no fixed places, so they all count as row 0.
        return {0} if deviation.misses else set()


def _is_lost_in_noise(deviation: Deviation, noise: Noise, widened: Limit) -> bool:
    """Whether the noise is more than a limit may be widened by, and could explain the deviation.

    Nothing can then be said about the output. `deviation` is the one under the ordinary limit.
    """
    if noise.ratio <= widened.noise_multiple:
        return False
    is_past_the_noise = (
        deviation.ratio > 1 + noise.ratio or deviation.error > deviation.limit + noise.error
    )
    return not is_past_the_noise
