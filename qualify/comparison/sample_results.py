"""What the samples showed, and the checks on many results together."""

from collections.abc import Iterator
from pathlib import Path

from qualify.comparison import baseline
from qualify.comparison.inspections import moves_with_batch_mates
from qualify.comparison.recorder import Recorder
from qualify.comparison.scoring import Scoring
from qualify.errors import MISMATCH, Failure, Unjudged
from qualify.evidence import Caveat, Criteria, Record, SampleCount
from qualify.portable.judge.agreement import Agreement
from qualify.portable.judge.pooled import disagreement
from qualify.portable.judge.result import Result
from qualify.portable.judge.rule import Rule


def assert_right_together(criteria: Criteria, results: list[Result]) -> None:
    found = sorted(
        criteria.unmet_requirements(results), key=lambda item: not item.requirement.rejects
    )
    for requirement, title, facts in found:
        raise (Failure if requirement.rejects else Unjudged)(title, facts)


def assert_case_agrees(rules: dict[str, Rule], result: Result) -> None:
    for deviation in result.deviations:
        name, tally = deviation.output, deviation.agreement
        if tally.total and tally.is_below(least := rules[name].policy.agreement):
            _, title, facts = disagreement(f"Decisions on {name}", tally, least)
            raise Failure(title, facts, cause=MISMATCH)


class SampleResults:
    """What `Export.compare_samples` returns."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._comparator = recorder, recorder.comparator
        self._results = list(map(recorder.result, self._comparator.plan.group("samples")))
        self._agreement = Agreement.over(result.agreement for result in self._results)
        self._used, self.decisions = recorder.criteria.plan.samples, self._agreement.total
        recorder.send(self._records())
        self._scoring = Scoring(recorder)

    def assert_accuracy(self, least: float) -> None:
        """The file gives this share of the samples' labels."""
        self._scoring.assert_meets("min_accuracy", least)

    def assert_metric(self, key: str, bound: float) -> None:
        """The file meets a gate such as `max_wer`."""
        self._scoring.assert_meets(key, bound)

    def assert_no_worse_than(self, bundle: Path, margin: float | None = None) -> None:
        """No metric has fallen below that bundle's by more than the margin, or else chance."""
        baseline.assert_keeps(self._comparator, self._scoring, bundle, margin)

    def assert_agreement(self) -> None:
        """Each output decides as PyTorch's does, and does better than a constant would."""
        rules = self._comparator.rules
        for result in self._results:
            flipped = (d.output for d in result.deviations if d.agreement.flips)
            if not all(rules[name].limit.flips_allowed for name in flipped):
                assert_case_agrees(rules, result)
        assert_right_together(self._recorder.criteria, self._results)

    def _records(self) -> Iterator[Record]:
        comparator, used, agreement = self._comparator, self._used, self._agreement
        read, runs = comparator.reference.samples, comparator.reference.runs
        cut = sum(runs.batch(case).truncated for case in comparator.plan.group("samples"))
        yield SampleCount(
            read.source, read.found, used, cut, read.columns, read.skipped, read.sha256
        )
        if not used:
            yield Caveat("no-samples", "No real inputs were run: the task has none. Set `samples`.")
        if cut:
            yield Caveat(
                "samples-cut",
                f"{cut} of {used} samples were larger than `axes`, and were cut to fit.",
            )
        for output, classes in agreement.classes.items():
            if len(classes) == 1:
                weak = "PyTorch picks the same class for every sample"
                yield Caveat("one-class", f"The agreement check on {output} was weak: {weak}.")
        if comparator.candidate.policy.quantised:
            yield from self._about_int8()

    def _about_int8(self) -> Iterator[Caveat]:
        comparator, agreement = self._comparator, self._agreement
        name = comparator.candidate.precision.upper()
        least, (low, high) = (
            self._recorder.criteria.plan.least_agreement,
            agreement.interval(self._used),
        )
        if agreement.total and low < least:
            yield Caveat(
                "int8-samples",
                f"{agreement.rate:.1%} of {name}'s decisions agree, but {self._used} samples show "
                f"only that the true rate is {low:.1%} to {high:.1%}. More would narrow that.",
            )
        if self._used and not comparator.entry.samples:
            text = f"{name} was judged on the task's built-in samples only. Set `samples` to yours."
            yield Caveat("int8-samples", text)
        cases = [*comparator.plan.group("samples")[1:3], *comparator.plan.group("ragged")]
        case_runners = (comparator.outcome(case).whole for case in cases)
        if moved := max(moves_with_batch_mates(comparator, case_run) for case_run in case_runners):
            yield Caveat(
                "batch-dependence",
                f"A row's outputs depend on the other rows in its batch: one moved by {moved:.2g}. "
                "Dynamic quantisation does this.",
            )
