"""Takes a case and gives its `Result`. It records nothing."""

from dataclasses import dataclass, replace

import numpy as np

from qualify.candidate.candidate import Candidate
from qualify.cases.case import Case, case_id
from qualify.comparison.case_run import CaseRun, CaseRunner
from qualify.comparison.evaluators import make_evaluators
from qualify.comparison.plan import Plan
from qualify.portable.judge.result import DRAWN, Result
from qualify.portable.judge.rule import Rule
from qualify.portable.judge.steps import located
from qualify.reference.reference import Reference
from qualify.run import computed_once

_KEPT_BYTES = 32 * 1024


@dataclass
class Outcome:
    result: Result
    whole: CaseRun  # Of the file as it is.
    worst: CaseRun  # Of its graph alone, if that is wrong.


class Comparator:
    def __init__(self, reference: Reference, candidate: Candidate, plan: Plan) -> None:
        self.reference, self.candidate, self.plan = reference, candidate, plan
        self.entry = reference.entry
        self.results: dict[str, Result] = {}
        self._small: dict[str, Outcome] = {}

    @computed_once
    def case_runners(self) -> list[CaseRunner]:
        """Of the file as it is, and then of its graph alone, if that is another run."""
        self.candidate.assert_names()
        self.candidate.assert_loads()
        asked = make_evaluators(self.reference, self.candidate, self.plan.group("samples"))
        picks = self.candidate.graph.picks and not self.candidate.script.loops
        profiles = {name: part.profile for name, part in self.candidate.parts.items()}
        return [
            CaseRunner(evaluator, self.reference, picks, profiles)
            for evaluator in asked
            if evaluator
        ]

    @property
    def rules(self) -> dict[str, Rule]:
        return self.case_runners[0].evaluator.rules

    def result(self, case: Case) -> Result:
        return self.results.get(case_id(case)) or self.outcome(case).result

    def outcome(self, case: Case) -> Outcome:
        """Large arrays do not stay in memory, so they are computed again."""
        name, sample = case_id(case), bool(self.plan.samples_of(case))
        if name in self._small:
            return self._small[name]
        drawn = self.plan.group_of(case) == DRAWN
        whole, *graph = (
            case_runners.run(case, sample, drawn=drawn) for case_runners in self.case_runners
        )
        batch = whole.batch
        nan = any(a.dtype.kind == "f" and np.isnan(a).any() for a in batch.inputs.values())
        # A depth map may have holes, so NaN is unusual only if the model's own inputs lack it.
        nan = nan and not (sample or (case.shape and case.content == "natural"))
        result = replace(
            whole.result,
            shape=batch.shape,
            id=name,
            sample=sample,
            inside=self.reference.space.holds(batch.shape) and not nan,
            unrounded=[deviation for case_run in graph for deviation in case_run.result.deviations],
        )
        if (script := whole.evaluator.script).loops:
            result = located(result, script.place)
        outcome = Outcome(result, whole, graph[0] if result.graph_is_wrong else whole)
        self.results.setdefault(name, result)
        if sum(array.nbytes for array in (batch.inputs | whole.actual).values()) <= _KEPT_BYTES:
            self._small[name] = outcome
        return outcome
