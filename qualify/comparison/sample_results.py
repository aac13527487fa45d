"""The results on the entry's samples, and the checks that need many results together."""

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
    """Check the requirements on the results as a whole, such as their rate of agreement.

    Raise `Failure` for the first unmet one that rejects the file, or else `Unjudged` for any other.
    """
    unmet = list(criteria.unmet_requirements(results))
    for requirement, title, facts in unmet:
        if requirement.rejects:
            raise Failure(title, facts)
    if unmet:
        _, title, facts = unmet[0]
        raise Unjudged(title, facts)


def assert_case_agrees(rules: dict[str, Rule], result: Result) -> None:
    """Fail if, on this one case, too few of an output's decisions are PyTorch's."""
    for deviation in result.deviations:
        tally = deviation.agreement
        if not tally.total:
            continue
        least = rules[deviation.output].policy.agreement
        if tally.is_below(least):
            _, title, facts = disagreement(f"Decisions on {deviation.output}", tally, least)
            raise Failure(title, facts, cause=MISMATCH)


class SampleResults:
    """How the file and PyTorch compare on the entry's samples. `Export.compare_samples` gives it.

    Attributes:
        decisions: How many classes, tokens or objects were compared.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._comparator = recorder.comparator
        self._results = [recorder.result(case) for case in self._comparator.plan.group("samples")]
        self._agreement = Agreement.over(result.agreement for result in self._results)
        self._sample_count = recorder.criteria.plan.samples
        self.decisions = self._agreement.total
        recorder.send(self._records())
        self._scoring = Scoring(recorder)

    def assert_accuracy(self, least: float) -> None:
        """Check that the file gives enough of the samples their labels.

        Args:
            least: The share that must be right, from 0 to 1.

        Raises:
            Failure: If the file's accuracy is lower.
            Unjudged: If the samples have no labels that fit the model.
        """
        self._scoring.assert_meets("min_accuracy", least)

    def assert_metric(self, key: str, bound: float) -> None:
        """Check that the file meets a gate on a metric.

        Args:
            key: The gate's key in models.toml, such as "max_wer".
            bound: The worst figure that passes.

        Raises:
            Failure: If the file's figure is worse.
            Unjudged: If that metric does not fit the model's answers or the samples' labels.
        """
        self._scoring.assert_meets(key, bound)

    def assert_no_worse_than(self, bundle: Path, margin: float | None = None) -> None:
        """Check that the file keeps the metrics of an earlier release.

        Args:
            bundle: The folder of that release's bundle.
            margin: How far a metric that is a share may fall. By default, and for other metrics,
                it may fall as far as chance explains.

        Raises:
            Failure: If a gated metric, or else the task's usual one, has fallen further.
            Unjudged: If the bundle is not qualified, or shares too few labelled samples.
        """
        baseline.assert_keeps(self._comparator, self._scoring, bundle, margin)

    def assert_agreement(self) -> None:
        """Check that each output decides as PyTorch's does, and does better than a constant would.

        Raises:
            Failure: If it does not.
            Unjudged: If the samples are not enough to tell.
        """
        rules = self._comparator.rules
        for result in self._results:
            flipped = [
                deviation.output for deviation in result.deviations if deviation.agreement.flips
            ]
            # Where flips are allowed, only their rate over all the samples counts.
            if any(not rules[name].limit.flips_allowed for name in flipped):
                assert_case_agrees(rules, result)
        assert_right_together(self._recorder.criteria, self._results)

    def _records(self) -> Iterator[Record]:
        """Yield the count of the samples, and the caveats on what they can show."""
        comparator = self._comparator
        used = self._sample_count
        samples = comparator.reference.samples
        runs = comparator.reference.runs
        cut = sum(runs.batch(case).truncated for case in comparator.plan.group("samples"))
        yield SampleCount(
            samples.source,
            samples.found,
            used,
            cut,
            samples.columns,
            samples.skipped,
            samples.sha256,
        )
        if not used:
            yield Caveat("no-samples", "No real inputs were run: the task has none. Set `samples`.")
        if cut:
            text = f"{cut} of {used} samples were larger than `axes`, and were cut to fit."
            yield Caveat("samples-cut", text)
        for output, classes in self._agreement.classes.items():
            if len(classes) == 1:
                why = "PyTorch picks the same class for every sample"
                yield Caveat("one-class", f"The agreement check on {output} was weak: {why}.")
        if comparator.candidate.policy.quantised:
            yield from self._int8_caveats()

    def _int8_caveats(self) -> Iterator[Caveat]:
        comparator = self._comparator
        agreement = self._agreement
        count = self._sample_count
        name = comparator.candidate.precision.upper()
        least = self._recorder.criteria.plan.least_agreement
        low, high = agreement.interval(count)
        if agreement.total and low < least:
            yield Caveat(
                "int8-samples",
                f"{agreement.rate:.1%} of {name}'s decisions agree, but {count} samples show "
                f"only that the true rate is {low:.1%} to {high:.1%}. More would narrow that.",
            )
        if count and not comparator.entry.samples:
            text = f"{name} was judged on the task's built-in samples only. Set `samples` to yours."
            yield Caveat("int8-samples", text)
        # To see whether rows affect each other, it takes batches of several. The first case of
        # samples has only one row, so the next two are used, and the generated padded batches.
        cases = [*comparator.plan.group("samples")[1:3], *comparator.plan.group("ragged")]
        moved = max(
            moves_with_batch_mates(comparator, comparator.outcome(case).whole) for case in cases
        )
        if moved:
            yield Caveat(
                "batch-dependence",
                f"A row's outputs depend on the other rows in its batch: one moved by {moved:.2g}. "
                "Dynamic quantisation does this.",
            )
