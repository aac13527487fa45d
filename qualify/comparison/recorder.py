"""Turns what the bench finds into the run's records. Each case is recorded once."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from qualify.cases.batches import Batch
from qualify.cases.case import Case, case_id, sample_id
from qualify.comparison.answering import SampleAnswer, answers_of, contexts
from qualify.comparison.bundled_cases import BundledCases, kind_of_group
from qualify.comparison.case_run import CaseRun
from qualify.comparison.comparator import Comparator
from qualify.comparison.criteria import caveats_on, criteria
from qualify.comparison.inputs import InputCounter
from qualify.comparison.shown_rows import ShownRows, shown_row
from qualify.evidence import Caveat, Criteria, Record
from qualify.portable.arrays import describe_shape
from qualify.portable.judge.constants import WIDEST_TIE
from qualify.portable.judge.result import DRAWN, Result
from qualify.portable.judge.rule import Expectation
from qualify.portable.replay.plan import SavedCase
from qualify.run import Run, computed_once


class Recorder:
    def __init__(self, comparator: Comparator, run: Run) -> None:
        self.comparator, self._run = comparator, run
        self.results: dict[str, Result] = {}
        self.answers: dict[
            str, list[list[SampleAnswer]]
        ] = {}  # By case: each side's, for each row.
        self._bundled, self._shown = BundledCases(), ShownRows()
        self.inputs = InputCounter(comparator.reference)

    def send(self, records: Iterable[Record]) -> None:
        for record in records:
            self._run.send(record)

    @computed_once
    def criteria(self) -> Criteria:
        found = criteria(self.comparator)
        self.send([found, *caveats_on(self.comparator)])
        return found

    def result(self, case: Case) -> Result:
        if known := self.results.get(case_id(case)):
            return known
        comparator, rules = self.comparator, self.criteria.plan.rules
        outcome, facts = comparator.outcome(case), comparator.reference.facts
        case_run, plan = outcome.whole, comparator.plan
        result = replace(outcome.result, group=plan.group_of(case), turns=plan.turned_by(case))
        if result.inside and result.judged:
            result = replace(result, new_inputs=self.inputs.add(case, case_run.batch))
        self.results[result.id] = result
        self.send([result, *_caveats(case, result, case_run)])
        both = [case_run.expectation.outputs, case_run.actual]
        wanted = [*self._shown.wanted(result), *self._shown.most_different(result, rules)]
        # Of several for one row, the last is kept, and those that are drawn come last.
        wanted.sort(
            key=lambda decision_check: {"apart": 1, "flip": 2}.get(decision_check.outcome, 0)
        )
        decision_checks = {decision_check.index[0]: decision_check for decision_check in wanted}
        self.send(
            shown_row(decision_check, case, case_run.batch, both, facts, rules)
            for decision_check in decision_checks.values()
        )
        if result.sample and case_run.result.worst.measured:
            sides = zip(both, (False, True))
            samples = plan.samples_of(case)
            self.answers[result.id] = [
                answers_of(comparator, samples, case_run.batch, *side) for side in sides
            ]
        if result.inside and result.judged and not result.fault:
            self.bundle(case, result.group, case_run.batch, case_run.expectation)
        return result

    def leave_to_device(self, case: Case) -> None:
        self.bundle(case, "device-only", *self.comparator.case_runners[0].expect(case))

    def bundle(self, case: Case, group: str, batch: Batch, expected: Expectation) -> None:
        """Offer a case to the replay."""
        plan, name = self.criteria.plan, case_id(case)
        if self._bundled.wants(name, group):
            taken = {key for binding in plan.script.bindings for key in binding.inputs}
            implied = {key: array for key, array in batch.implied.items() if key in taken}
            expected = self.comparator.case_runners[0].without_ties(batch, expected)
            samples = self.comparator.plan.samples_of(case)
            saved = SavedCase(
                f"cases/{group}-{name}.npz", group, batch.shape, bool(samples), expected.limits
            )
            if name in self.results:
                saved = replace(saved, new_inputs=self.results[name].new_inputs)
            if plan.kind is not None:
                ids = (sample_id(sample.value) for sample in samples)
                saved = replace(
                    saved, rows=list(map(list, zip(ids, contexts(self.comparator, samples))))
                )
            if blob := self._bundled.take(
                name, saved, batch.inputs | implied, expected, plan.rules
            ):
                self._run.send(saved, blob)
            elif group != DRAWN:  # Only a share of those is meant to go.
                kind = kind_of_group(group)
                text = f"Some {kind} are left out of the replay, to keep the bundle small."
                self._run.caveat("cases-left-out", text)


def _caveats(case: Case, result: Result, case_run: CaseRun) -> Iterator[Caveat]:
    shape, limits = describe_shape(result.shape), case_run.expectation.limits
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
        widened = any(limit.noise for limit in limits.values())
        if (
            widened
            and case_run.under({n: case_run.evaluator.limit(n) for n in limits}).result.fault
        ):
            yield Caveat(
                "noise",
                "On some cases PyTorch's own rounding noise is past the tolerance, so the limit "
                f"there is wider, by at most {WIDEST_TIE:.0%} of each value's scale.",
            )
