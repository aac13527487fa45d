"""Turns the comparator's results into the run's records, from which the verdict is drawn.

Each case is recorded once. A case that passes is also offered to the bundle, for the device.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from qualify.cases.batches import Batch
from qualify.cases.case import Case, case_id, sample_id
from qualify.comparison.answering import SampleAnswer, answers_of, contexts
from qualify.comparison.bundled_cases import BundledCases, category_of
from qualify.comparison.case_run import CaseRun
from qualify.comparison.comparator import Comparator
from qualify.comparison.criteria import caveats_on, criteria
from qualify.comparison.inputs import InputCounter
from qualify.comparison.shown_rows import ShownRows, shown_row
from qualify.evidence import Caveat, Criteria, Record
from qualify.portable.arrays import describe_shape
from qualify.portable.judge.constants import WIDEST_TIE
from qualify.portable.judge.result import DRAWN, Result
from qualify.portable.judge.rule import Expectation, Rule
from qualify.portable.replay.plan import SavedCase
from qualify.run import Run, computed_once

# Of several decision checks on one row, the page shows the one whose outcome ranks highest.
_RANK_OF_OUTCOME = {"apart": 1, "flip": 2}


class Recorder:
    """Runs one model's cases through its comparator, and sends what they show to the report.

    Attributes:
        results: The results that have been recorded, by case id.
        answers: PyTorch's answers and the file's for the rows of each case of samples, by case id.
        inputs: Counts the distinct inputs that have been judged.
    """

    def __init__(self, comparator: Comparator, run: Run) -> None:
        self.comparator = comparator
        self._run = run
        self.results: dict[str, Result] = {}
        self.answers: dict[str, list[list[SampleAnswer]]] = {}
        self._bundled = BundledCases()
        self._shown = ShownRows()
        self.inputs = InputCounter(comparator.reference)

    def send(self, records: Iterable[Record]) -> None:
        for record in records:
            self._run.send(record)

    @computed_once
    def criteria(self) -> Criteria:
        """What the file is held to. The first use records that, with its caveats."""
        record = criteria(self.comparator)
        self.send([record, *caveats_on(self.comparator)])
        return record

    def result(self, case: Case) -> Result:
        """Return the case's result. The first time, run the case and record it."""
        if recorded := self.results.get(case_id(case)):
            return recorded
        rules = self.criteria.plan.rules
        plan = self.comparator.plan
        outcome = self.comparator.outcome(case)
        case_run = outcome.whole
        result = replace(outcome.result, group=plan.group_of(case), turns=plan.turned_by(case))
        counts = result.inside and result.judged
        if counts:
            result = replace(result, new_inputs=self.inputs.add(case, case_run.batch))
        self.results[result.id] = result
        self.send([result, *_caveats(case, result, case_run)])
        self._send_shown_rows(case, result, case_run, rules)
        if result.sample and case_run.result.worst.measured:
            self.answers[result.id] = self._answers_of_both_sides(case, case_run)
        if counts and not result.fault:
            self.bundle(case, result.group, case_run.batch, case_run.expectation)
        return result

    def _send_shown_rows(
        self, case: Case, result: Result, case_run: CaseRun, rules: dict[str, Rule]
    ) -> None:
        """Record the rows of this case that the page may show, each at most once."""
        checks = [*self._shown.flipped_or_close(result), *self._shown.most_different(result, rules)]
        checks.sort(key=lambda check: _RANK_OF_OUTCOME.get(check.outcome, 0))
        last_check_by_row = {check.index[0]: check for check in checks}
        sides = [case_run.expectation.outputs, case_run.actual]
        facts = self.comparator.reference.facts
        for check in last_check_by_row.values():
            self._run.send(shown_row(check, case, case_run.batch, sides, facts, rules))

    def _answers_of_both_sides(self, case: Case, case_run: CaseRun) -> list[list[SampleAnswer]]:
        comparator = self.comparator
        samples = comparator.plan.samples_of(case)
        batch = case_run.batch
        return [
            answers_of(comparator, samples, batch, case_run.expectation.outputs, by_file=False),
            answers_of(comparator, samples, batch, case_run.actual, by_file=True),
        ]

    def leave_to_device(self, case: Case) -> None:
        """Put a case in the bundle with PyTorch's outputs, without running the file on the host."""
        batch, expected = self.comparator.case_runners[0].expectation_for(case)
        self.bundle(case, "device-only", batch, expected)

    def bundle(self, case: Case, group: str, batch: Batch, expected: Expectation) -> None:
        """Save a case for the device's replay, if the bundle has room for it."""
        replay_plan = self.criteria.plan
        id_of_case = case_id(case)
        if not self._bundled.wants(id_of_case, group):
            return
        bound_inputs = {name for binding in replay_plan.script.bindings for name in binding.inputs}
        implied = {name: array for name, array in batch.implied.items() if name in bound_inputs}
        expected = self.comparator.case_runners[0].without_ties(batch, expected)
        samples = self.comparator.plan.samples_of(case)
        path = f"cases/{group}-{id_of_case}.npz"
        saved = SavedCase(path, group, batch.shape, bool(samples), expected.limits)
        if id_of_case in self.results:
            saved = replace(saved, new_inputs=self.results[id_of_case].new_inputs)
        if replay_plan.kind is not None:  # The samples have labels, so the device scores them too.
            rows = [
                [sample_id(sample.value), context]
                for sample, context in zip(samples, contexts(self.comparator, samples))
            ]
            saved = replace(saved, rows=rows)
        inputs = batch.inputs | implied
        blob = self._bundled.take(id_of_case, saved, inputs, expected, replay_plan.rules)
        if blob:
            self._run.send(saved, blob)
        elif group != DRAWN:  # Only a share of those is meant to go.
            category = category_of(group)
            text = f"Some {category} are left out of the replay, to keep the bundle small."
            self._run.caveat("cases-left-out", text)


def _caveats(case: Case, result: Result, case_run: CaseRun) -> Iterator[Caveat]:
    """Yield caveats if the case does not count, or if it passed only by some allowance."""
    shape = describe_shape(result.shape)
    if not result.inside:  # TensorRT's profile would refuse it.
        yield Caveat("outside-axes", f"A case outside `axes` is not replayed: {shape}.")
    elif not result.judged:
        content = f" with {case.content} content" if case.shape else ""
        noise = f"PyTorch's own rounding noise is too large at {shape}{content}"
        yield Caveat("noise", f"Unable to judge: {noise}.")
    elif not result.fault:
        if any(deviation.misses for deviation in result.deviations):
            text = "Rounding threw a few rows past their limit, which `agreement` allows."
            yield Caveat("int8-rows", text)
        if _needs_its_noise_allowance(case_run):
            yield Caveat(
                "noise",
                "On some cases PyTorch's own rounding noise is past the tolerance, so the limit "
                f"there is wider, by at most {WIDEST_TIE:.0%} of each value's scale.",
            )


def _needs_its_noise_allowance(case_run: CaseRun) -> bool:
    """Whether a limit was widened for noise, and the case would fail under the ordinary ones."""
    limits = case_run.expectation.limits
    if not any(limit.noise for limit in limits.values()):
        return False
    ordinary_limits = {name: case_run.evaluator.limit(name) for name in limits}
    return bool(case_run.under(ordinary_limits).result.fault)
