"""Turns what the bench finds into the run's records. Each case is recorded once."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from qualify.bench.answering import Said, contexts, said
from qualify.bench.bench import Bench
from qualify.bench.bundled_cases import BundledCases, kind_of_group
from qualify.bench.criteria import caveats_on, criteria
from qualify.bench.inputs import InputCounter
from qualify.bench.shown_rows import ShownRows, shown_row
from qualify.bench.trial import Trial
from qualify.cases.batches import Batch
from qualify.cases.case import Case, case_id, sample_id
from qualify.evidence import Caveat, Criteria, Record
from qualify.portable.arrays import describe_shape
from qualify.portable.judge.constants import WIDEST_TIE
from qualify.portable.judge.result import DRAWN, Result
from qualify.portable.judge.rule import Expectation
from qualify.portable.replay.plan import SavedCase
from qualify.run import Run, step


class Recorder:
    def __init__(self, bench: Bench, run: Run) -> None:
        self.bench, self._run = bench, run
        self.results: dict[str, Result] = {}
        self.answers: dict[str, list[list[Said]]] = {}  # By case: each side's, for each row.
        self._bundled, self._shown = BundledCases(), ShownRows()
        self.inputs = InputCounter(bench.reference)

    def send(self, records: Iterable[Record]) -> None:
        for record in records:
            self._run.send(record)

    @step
    def criteria(self) -> Criteria:
        found = criteria(self.bench)
        self.send([found, *caveats_on(self.bench)])
        return found

    def result(self, case: Case) -> Result:
        if known := self.results.get(case_id(case)):
            return known
        bench, rules = self.bench, self.criteria.plan.rules
        outcome, facts = bench.outcome(case), bench.reference.facts
        trial, plan = outcome.whole, bench.plan
        result = replace(outcome.result, group=plan.group_of(case), turns=plan.turned_by(case))
        if result.inside and result.judged:
            result = replace(result, new_inputs=self.inputs.add(case, trial.batch))
        self.results[result.id] = result
        self.send([result, *_caveats(case, result, trial)])
        both = [trial.expectation.outputs, trial.actual]
        wanted = [*self._shown.wanted(result), *self._shown.most_different(result, rules)]
        # Of several for one row, the last is kept, and those that are drawn come last.
        wanted.sort(key=lambda ruling: {"apart": 1, "flip": 2}.get(ruling.outcome, 0))
        rulings = {ruling.index[0]: ruling for ruling in wanted}
        self.send(
            shown_row(ruling, case, trial.batch, both, facts, rules) for ruling in rulings.values()
        )
        if result.sample and trial.result.worst.measured:
            sides = zip(both, (False, True))
            samples = plan.samples_of(case)
            self.answers[result.id] = [said(bench, samples, trial.batch, *side) for side in sides]
        if result.inside and result.judged and not result.fault:
            self.bundle(case, result.group, trial.batch, trial.expectation)
        return result

    def leave_to_device(self, case: Case) -> None:
        self.bundle(case, "device-only", *self.bench.trials[0].expect(case))

    def bundle(self, case: Case, group: str, batch: Batch, expected: Expectation) -> None:
        """Offer a case to the replay."""
        plan, name = self.criteria.plan, case_id(case)
        if self._bundled.wants(name, group):
            taken = {key for binding in plan.script.bindings for key in binding.inputs}
            implied = {key: array for key, array in batch.implied.items() if key in taken}
            expected = self.bench.trials[0].without_ties(batch, expected)
            samples = self.bench.plan.samples_of(case)
            saved = SavedCase(
                f"cases/{group}-{name}.npz", group, batch.shape, bool(samples), expected.limits
            )
            if name in self.results:
                saved = replace(saved, new_inputs=self.results[name].new_inputs)
            if plan.kind is not None:
                ids = (sample_id(sample.value) for sample in samples)
                saved = replace(
                    saved, rows=list(map(list, zip(ids, contexts(self.bench, samples))))
                )
            if blob := self._bundled.take(
                name, saved, batch.inputs | implied, expected, plan.rules
            ):
                self._run.send(saved, blob)
            elif group != DRAWN:  # Only a share of those is meant to go.
                kind = kind_of_group(group)
                text = f"Some {kind} are left out of the replay, to keep the bundle small."
                self._run.caveat("cases-left-out", text)


def _caveats(case: Case, result: Result, trial: Trial) -> Iterator[Caveat]:
    shape, limits = describe_shape(result.shape), trial.expectation.limits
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
        if widened and trial.under({n: trial.question.limit(n) for n in limits}).result.fault:
            yield Caveat(
                "noise",
                "On some cases PyTorch's own rounding noise is past the tolerance, so the limit "
                f"there is wider, by at most {WIDEST_TIE:.0%} of each value's scale.",
            )
