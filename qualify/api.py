"""What a test gets from the `export` fixture. `Export` and `Comparison` are public."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from qualify.candidate.profiles import impossible_profile
from qualify.cases import content_sweep
from qualify.cases.batches import Batch
from qualify.cases.case import Case
from qualify.comparison import generation, inspections, loop_shapes
from qualify.comparison.case_run import CaseRun
from qualify.comparison.recorder import Recorder
from qualify.comparison.sample_results import (
    SampleResults,
    assert_case_agrees,
    assert_right_together,
)
from qualify.diagnosis.mismatch import Mismatch
from qualify.errors import MISMATCH, Unjudged, assert_none
from qualify.evidence import BundleFile, Caveat
from qualify.handoff.interface import interface
from qualify.handoff.known_answer import known_answer, known_case
from qualify.handoff.objects import known_objects, postprocessing
from qualify.handoff.recipe import recipe_of
from qualify.portable.files import INTERFACE
from qualify.portable.judge.predictions import predictions
from qualify.portable.judge.result import DRAWN, Result


class Comparison:
    """One batch, run through PyTorch and through the ONNX file."""

    def __init__(self, recorder: Recorder, case: Case) -> None:
        self._recorder, self._comparator, self._case = recorder, recorder.comparator, case
        self._result = recorder.result(case)

    @cached_property
    def _trial(self) -> CaseRun:
        return self._comparator.outcome(self._case).whole

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        return self._trial.batch.inputs

    @property
    def expected(self) -> dict[str, np.ndarray]:
        """PyTorch's outputs. Only positions in `valid` mean anything."""
        return self._trial.expectation.outputs

    @property
    def actual(self) -> dict[str, np.ndarray]:
        """The file's outputs."""
        return self._trial.actual

    @property
    def valid(self) -> dict[str, np.ndarray]:
        """For each output, True at the positions that are not padding."""
        masks = self._trial.expectation.valid
        return {name: np.broadcast_to(masks[name], a.shape) for name, a in self.expected.items()}

    @property
    def error(self) -> float:
        """The largest absolute error at a valid position."""
        return self._result.error if self._result.worst.measured else float("inf")

    def assert_parity(self) -> None:
        """Every output is finite and within the tolerance, at every valid position."""
        if self._result.fault:
            raise Mismatch(self._recorder, self._case)

    def assert_agreement(self) -> None:
        """The decisions are PyTorch's, apart from ties. Where there are none, the values count."""
        if not (self._result.worst.measured and self._result.agreement.total):
            self.assert_parity()
        assert_case_agrees(self._comparator.rules, self._result)

    def assert_repeats(self) -> None:
        """A second run gives the same outputs."""
        changes = inspections.run_to_run_changes(self._comparator, self._trial)
        assert_none("The file is not deterministic", changes)

    def assert_declared_shapes(self) -> None:
        """The outputs have the shapes that the file declares."""
        claims = dict(inspections.false_declarations(self._comparator, self._trial))
        self._recorder.send(
            Caveat("axis-name", text) for text, harmless in claims.items() if harmless
        )
        assert_none(
            "The file declares a false shape", (text for text in claims if not claims[text])
        )

    def _assert_measured(self) -> None:
        if not self._result.worst.measured:
            self.assert_parity()


class Export:
    """One entry of models.toml, exported."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._comparator = recorder, recorder.comparator
        self._name, self._path = self._comparator.entry.name, self._comparator.candidate.path
        self._samples: SampleResults | None = None

    def __repr__(self) -> str:
        return f"<Export {self.name}>"

    @property
    def name(self) -> str:
        return self._name

    @property
    def path(self) -> Path:
        """The ONNX file, or of several the one that the last step calls. Do not change it."""
        return self._path

    def compare(self, inputs: Case | Sequence[Any]) -> Comparison:
        """Run a `Case`, or a list of raw inputs as one batch. A crash fails the test."""
        case = inputs if isinstance(inputs, Case) else Case(inputs=_listed(inputs))
        if self._recorder.result(case).fault == "crash":
            self._require_room_for(len(case.inputs))
            raise Mismatch(self._recorder, case)
        return Comparison(self._recorder, case)

    def _require_room_for(self, rows: int) -> None:
        most = self._comparator.reference.space.batch.high
        if rows > most:
            key = self._comparator.entry.where("axes.batch")
            advice = "The file need not run that. Compare fewer rows at a time, or widen the range."
            raise Unjudged(f"The test gives {rows} rows, but {key} ends at {most}", [advice])

    def predict(self, inputs: Sequence[Any]) -> list[Any]:
        """The file's decision for each raw input. With several outputs, each is a dict."""
        rows, facts = _listed(inputs), self._comparator.reference.facts
        most = 1 if facts.runs_samples_alone else facts.space.batch.high
        decisions: list[Any] = []
        for chunk in (rows[at : at + most] for at in range(0, len(rows), most)):
            result = self.compare(chunk)
            result._assert_measured()
            if result._result.inside:  # It rejects the file anyway, so it is explained here.
                result.assert_parity()
            if self._comparator.reference.facts.decoding:
                decisions += self._texts(result._trial.batch)[: len(chunk)]
                continue
            rules, labels = self._comparator.rules, self._comparator.reference.facts.labels
            count = len(result._trial.batch.rows)
            columns = predictions(rules, labels, result.actual, result.valid, count)
            for row in list(zip(*columns.values()))[: len(chunk)]:
                decisions.append(row[0] if len(row) == 1 else dict(zip(columns, row)))
        return decisions

    def _texts(self, batch: Batch) -> list[str]:
        return self._comparator.reference.text_of(generation.file_tokens(self._comparator, batch))

    def assert_same_texts(self) -> bool:
        """Running free on the samples, it writes what `generate()` does. False if it cannot."""
        if decodes := self._comparator.reference.facts.decoding is not None:
            self.compare_samples()
            texts, partings = generation.compare_texts(self._comparator)
            self._recorder.send([texts])
            assert_none("The file writes another text than PyTorch", partings, cause=MISMATCH)
        return decodes

    def record_interface(self) -> None:
        """Put interface.json and a known answer in the bundle. The file must give that answer."""
        reference, candidate = self._comparator.reference, self._comparator.candidate
        case, files = known_case(reference)
        (result := self.compare(case)).assert_parity()
        recipe = recipe_of(reference, candidate.artifact)
        if recipe.problem:
            reference.run.caveat("no-recipe", recipe.note)
        answer, tensors = known_answer(self._comparator, result._trial)
        described = interface(reference, candidate, recipe) | {
            "known_answer": {"input": next(iter(files), None)} | answer
        }
        if steps := postprocessing(self._comparator):
            described["postprocessing"] = steps
            described["known_answer"] |= known_objects(self._comparator, case, result._trial)
        files |= tensors | recipe.files | {INTERFACE: json.dumps(described, indent=1).encode()}
        for name, blob in files.items():
            reference.run.send(BundleFile(name), blob)

    def fails(self, case: Case) -> bool:
        """Whether the case crashes or lacks parity."""
        return bool(self._recorder.result(case).fault)

    def sweep_content(self) -> Case | None:
        """Run new rows until enough distinct inputs have been judged. Returns a case that fails."""
        comparator, recorder = self._comparator, self._recorder
        facts, run = comparator.reference.facts, comparator.reference.run
        least = comparator.entry.amend(comparator.candidate.policy).min_inputs
        wanted, beat = content_sweep.wanted_inputs(facts.space, run.depth, least), run.heartbeat()

        def judge(case: Case) -> Result:
            beat(f"judged {recorder.inputs.count} of {wanted} distinct inputs")
            return recorder.result(*comparator.plan.named(DRAWN, [case]))

        def missing() -> int:
            return wanted - recorder.inputs.count

        return content_sweep.find_failure(
            facts.space, facts.varied_contents, run.seed, judge, missing
        )

    def assert_state_shapes(self, cases: list[Case]) -> bool:
        """On these cases, each carried value has PyTorch's shape. False if nothing is carried."""
        if not self._comparator.candidate.script.framed:
            return False
        for case in cases:
            self.compare(case)
            differences = loop_shapes.state_differences(self._comparator, case)
            assert_none("The file's state does not have PyTorch's shape", differences)
        return True

    def assert_profile_runs(self, case: Case) -> bool:
        """The least and greatest shapes of a loop's profiles can run. False without a loop."""
        if not self._comparator.candidate.script.loops:
            return False
        self.compare(case)
        if crashes := loop_shapes.corners_that_cannot_run(self._comparator, case):
            raise impossible_profile(self._comparator.reference, crashes)
        return True

    def leave_to_device(self, case: Case) -> None:
        """Put a case in the replay without running the file on it here."""
        self._recorder.leave_to_device(case)

    def compare_samples(self) -> SampleResults:
        """Run all the samples, and record their counts and accuracy."""
        for case in self._comparator.plan.group("samples"):
            self.compare(case)._assert_measured()
        self._samples = self._samples or SampleResults(self._recorder)
        return self._samples

    def assert_right_on_the_whole(self) -> None:
        """Over every case so far, each output follows its input, at the right size."""
        assert_right_together(self._recorder.criteria, list(self._recorder.results.values()))

    def assert_parity_unoptimised(self, cases: list[Case]) -> None:
        """These cases pass with onnxruntime's optimiser off, too."""
        mismatches = inspections.unoptimised_mismatches(self._comparator, cases)
        assert_none("The file is right only after onnxruntime has optimised it", mismatches)

    def assert_level_across_windows(self) -> bool:
        """The error does not jump at an attention window's edge. False if that cannot show."""
        comparator, axes = self._comparator, self._comparator.reference.space.axes
        windows = {name: axis.window for name, axis in axes.items() if axis.window}
        if applies := bool(windows) and comparator.case_runners[-1].evaluator.variant.policy.exact:
            steps = inspections.window_steps(comparator, windows)
            assert_none("The error jumps at the attention window", steps, cause=MISMATCH)
        return applies

    def measure_headroom(self) -> bool:
        """Record how near FP16 comes to overflowing. False for a file that has none."""
        if not self._comparator.candidate.policy.half:
            return False
        from qualify.comparison.headroom import headroom_of

        groups = ("samples", "ragged", "content", "padding", "few-long")
        most = min(8, self._comparator.reference.space.affordable_rows // 4)
        cases = [case for group in groups for case in self._comparator.plan.group(group)[:most]]
        for case in cases:
            self.compare(case)
        batches = list(map(self._comparator.reference.runs.batch, cases))
        self._recorder.send(headroom_of(self._comparator.case_runners[0].evaluator, batches))
        return True


def _listed(inputs: Any) -> list[Any]:
    single = isinstance(inputs, str | Path | dict) or getattr(inputs, "ndim", None) == 1
    return [inputs] if single else list(inputs)
