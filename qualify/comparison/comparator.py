"""`Comparator`, which runs a case through PyTorch and the ONNX file, and gives its `Result`.

It records nothing, so a diagnosis can run cases that never count towards the verdict.
"""

from dataclasses import dataclass, replace

import numpy as np

from qualify.candidate.candidate import Candidate
from qualify.cases.batches import Batch
from qualify.cases.case import Case, case_id
from qualify.comparison.case_run import CaseRun, CaseRunner
from qualify.comparison.evaluators import make_evaluators
from qualify.comparison.plan import Plan
from qualify.portable.judge.result import DRAWN, Result
from qualify.portable.judge.rule import Rule
from qualify.portable.judge.steps import located
from qualify.reference.reference import Reference
from qualify.run import computed_once

_MOST_KEPT_BYTES = 32 * 1024  # A case with larger arrays is run again when those are needed.


@dataclass
class Outcome:
    """A case's result, and the runs behind it."""

    result: Result
    whole: CaseRun  # The run of the file as it is.
    worst: CaseRun  # The run without Q/DQ pairs if that shows a wrong graph, or else `whole`.


class Comparator:
    """Compares one ONNX file with its PyTorch model. `results` has those so far, by case id."""

    def __init__(self, reference: Reference, candidate: Candidate, plan: Plan) -> None:
        self.reference = reference
        self.candidate = candidate
        self.plan = plan
        self.entry = reference.entry
        self.results: dict[str, Result] = {}
        self._small_outcomes: dict[str, Outcome] = {}

    @computed_once
    def case_runners(self) -> list[CaseRunner]:
        """A runner for the file as it is and then, for INT8, perhaps one without its Q/DQ pairs."""
        self.candidate.assert_names()
        self.candidate.assert_loads()
        evaluators = make_evaluators(self.reference, self.candidate, self.plan.group("samples"))
        picks = self.candidate.graph.picks and not self.candidate.script.loops
        profiles = {name: part.profile for name, part in self.candidate.parts.items()}
        return [
            CaseRunner(evaluator, self.reference, picks, profiles)
            for evaluator in evaluators
            if evaluator
        ]

    @property
    def rules(self) -> dict[str, Rule]:
        """The rule for each output of the file as it is."""
        return self.case_runners[0].evaluator.rules

    def result(self, case: Case) -> Result:
        """Return the case's result. The case is run only the first time."""
        return self.results.get(case_id(case)) or self.outcome(case).result

    def outcome(self, case: Case) -> Outcome:
        """Return the case's result with its arrays. A case with large ones is run each time."""
        id_of_case = case_id(case)
        is_sample = bool(self.plan.samples_of(case))
        if id_of_case in self._small_outcomes:
            return self._small_outcomes[id_of_case]
        is_drawn = self.plan.group_of(case) == DRAWN
        case_runs = [runner.run(case, is_sample, drawn=is_drawn) for runner in self.case_runners]
        whole = case_runs[0]
        without_pairs = case_runs[1] if len(case_runs) > 1 else None
        batch = whole.batch
        # A depth map may have holes, so NaN is out of bounds only if the usual inputs lack it.
        is_usual_input = is_sample or (case.shape and case.content == "natural")
        has_stray_nan = _has_nan(batch) and not is_usual_input
        result = replace(
            whole.result,
            shape=batch.shape,
            id=id_of_case,
            sample=is_sample,
            inside=self.reference.space.holds(batch.shape) and not has_stray_nan,
            without_qdq=list(without_pairs.result.deviations) if without_pairs else [],
        )
        script = whole.evaluator.script
        if script.loops:
            result = located(result, script.place)
        worst = without_pairs if without_pairs and result.graph_is_wrong else whole
        outcome = Outcome(result, whole, worst)
        self.results.setdefault(id_of_case, result)
        arrays = batch.inputs | whole.actual
        if sum(array.nbytes for array in arrays.values()) <= _MOST_KEPT_BYTES:
            self._small_outcomes[id_of_case] = outcome
        return outcome


def _has_nan(batch: Batch) -> bool:
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in batch.inputs.values())
