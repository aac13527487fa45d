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

# FP16's headroom is measured on the first few cases of each of these groups of the plan.
_HEADROOM_GROUPS = ("samples", "ragged", "content", "padding", "few-long")
_MOST_HEADROOM_CASES = 8  # Of each group.
_ROWS_OF_A_HEADROOM_CASE = 4  # A rough figure, by which a costly model gets fewer cases.


class Comparison:
    """One batch, run through PyTorch and through the ONNX file. `Export.compare` returns it."""

    def __init__(self, recorder: Recorder, case: Case) -> None:
        self._recorder = recorder
        self._comparator = recorder.comparator
        self._case = case
        self._result = recorder.result(case)

    @cached_property
    def _case_run(self) -> CaseRun:
        """The arrays of both sides. The result alone, which most tests need, has only numbers."""
        return self._comparator.outcome(self._case).whole

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        """The padded arrays that both sides were fed, by name."""
        return self._case_run.batch.inputs

    @property
    def expected(self) -> dict[str, np.ndarray]:
        """PyTorch's outputs, by name. Only positions in `valid` mean anything."""
        return self._case_run.expectation.outputs

    @property
    def actual(self) -> dict[str, np.ndarray]:
        """The file's outputs, by name."""
        return self._case_run.actual

    @property
    def valid(self) -> dict[str, np.ndarray]:
        """For each output, an array of its shape that is True where there is no padding."""
        masks = self._case_run.expectation.valid
        return {
            name: np.broadcast_to(masks[name], output.shape)
            for name, output in self.expected.items()
        }

    @property
    def error(self) -> float:
        """The largest absolute error at a valid position, or inf if none could be measured."""
        return self._result.error if self._result.worst.measured else float("inf")

    def assert_parity(self) -> None:
        """Assert that every output is finite and within its limit, at every valid position.

        Raises:
            AssertionError: It is not. The run then shrinks the case and looks for the cause.
        """
        if self._result.fault:
            raise Mismatch(self._recorder, self._case)

    def assert_agreement(self) -> None:
        """Assert that the file's decisions are PyTorch's, apart from near ties.

        Raises:
            AssertionError: A decision differs, or there are no decisions and the values differ.
        """
        if not (self._result.worst.measured and self._result.agreement.total):
            self.assert_parity()
        assert_case_agrees(self._comparator.rules, self._result)

    def assert_repeats(self) -> None:
        """Run the file on the batch again, and assert that it gives the same outputs.

        Raises:
            AssertionError: An output changed.
        """
        changes = inspections.run_to_run_changes(self._comparator, self._case_run)
        assert_none("The file is not deterministic", changes)

    def assert_declared_shapes(self) -> None:
        """Assert that the tensors have the shapes that the file declares.

        A declaration that is false only in the name of an axis is recorded as a caveat.

        Raises:
            AssertionError: Any other declaration is false.
        """
        is_harmless = dict(inspections.false_declarations(self._comparator, self._case_run))
        self._recorder.send(Caveat("axis-name", text) for text in is_harmless if is_harmless[text])
        harmful = [text for text in is_harmless if not is_harmless[text]]
        assert_none("The file declares a false shape", harmful)

    def _assert_measured(self) -> None:
        """Fail if the outputs could not be compared at all. Wrong values pass here."""
        if not self._result.worst.measured:
            self.assert_parity()


class Export:
    """The ONNX file of one entry of models.toml, ready to be compared with its PyTorch model.

    Every case that a test runs through it is recorded, and counts toward the verdict.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._comparator = recorder.comparator
        self._name = self._comparator.entry.name
        self._path = self._comparator.candidate.path
        self._samples: SampleResults | None = None

    def __repr__(self) -> str:
        return f"<Export {self.name}>"

    @property
    def name(self) -> str:
        """The entry's name in models.toml."""
        return self._name

    @property
    def path(self) -> Path:
        """The ONNX file, or of several the one that the last step calls. Do not change it."""
        return self._path

    def compare(self, inputs: Case | Sequence[Any]) -> Comparison:
        """Run one batch through PyTorch and through the file.

        Args:
            inputs: A `Case`, or a list of raw inputs, such as texts or the paths of pictures.

        Returns:
            The outputs of both sides. Wrong values raise nothing until one of its assertions is
            called, but any failure inside `axes` rejects the file.

        Raises:
            AssertionError: The file crashed.
        """
        case = inputs if isinstance(inputs, Case) else Case(inputs=_as_list(inputs))
        if self._recorder.result(case).fault == "crash":
            self._require_room_for(len(case.inputs))
            raise Mismatch(self._recorder, case)
        return Comparison(self._recorder, case)

    def _require_room_for(self, rows: int) -> None:
        """Blame the test, and not the file, for a batch that is larger than `axes` allows."""
        most = self._comparator.reference.space.batch.high
        if rows > most:
            key = self._comparator.entry.where("axes.batch")
            advice = "The file need not run that. Compare fewer rows at a time, or widen the range."
            raise Unjudged(f"The test gives {rows} rows, but {key} ends at {most}", [advice])

    def predict(self, inputs: Sequence[Any]) -> list[Any]:
        """Return what the file decides for each raw input, such as a label or a transcript.

        Args:
            inputs: Any number of raw inputs. They are run in batches that `axes` allows.

        Returns:
            One decision for each input. With several outputs, each is a dict by output.

        Raises:
            AssertionError: The file crashed, or lacks parity on a batch inside `axes`.
        """
        rows = _as_list(inputs)
        facts = self._comparator.reference.facts
        batch_size = 1 if facts.runs_samples_alone else facts.space.batch.high
        decisions: list[Any] = []
        for start in range(0, len(rows), batch_size):
            chunk = rows[start : start + batch_size]
            comparison = self.compare(chunk)
            comparison._assert_measured()
            # A mismatch inside `axes` rejects the file anyway, so it is explained here.
            if comparison._result.inside:
                comparison.assert_parity()
            # Rows may have been repeated to fill the least batch.
            decisions += self._decisions(comparison)[: len(chunk)]
        return decisions

    def _decisions(self, comparison: Comparison) -> list[Any]:
        """Return the file's decision for each row of the comparison's batch."""
        facts = self._comparator.reference.facts
        if facts.decoding:
            return self._generated_texts(comparison._case_run.batch)
        rules = self._comparator.rules
        count = len(comparison._case_run.batch.rows)
        by_output = predictions(rules, facts.labels, comparison.actual, comparison.valid, count)
        rows = zip(*by_output.values())
        return [row[0] if len(row) == 1 else dict(zip(by_output, row)) for row in rows]

    def _generated_texts(self, batch: Batch) -> list[str]:
        return self._comparator.reference.text_of(generation.file_tokens(self._comparator, batch))

    def assert_same_texts(self) -> bool:
        """Assert that a decoder, fed its own tokens, writes the samples as `generate()` does.

        Returns:
            False if the check does not apply, because the model writes no tokens.
        """
        if self._comparator.reference.facts.decoding is None:
            return False
        self.compare_samples()
        counts, differences = generation.compare_texts(self._comparator)
        self._recorder.send([counts])
        assert_none("The file writes another text than PyTorch", differences, cause=MISMATCH)
        return True

    def record_interface(self) -> None:
        """Put interface.json in the bundle, with one input and the answer that is known for it.

        Raises:
            AssertionError: The file does not give that answer.
        """
        reference = self._comparator.reference
        candidate = self._comparator.candidate
        case, files = known_case(reference)
        comparison = self.compare(case)
        comparison.assert_parity()
        recipe = recipe_of(reference, candidate.artifact)
        if recipe.problem:
            reference.run.caveat("no-recipe", recipe.note)
        answer, tensors = known_answer(self._comparator, comparison._case_run)
        described = interface(reference, candidate, recipe) | {
            "known_answer": {"input": next(iter(files), None)} | answer
        }
        if operations := postprocessing(self._comparator):
            described["postprocessing"] = operations
            described["known_answer"] |= known_objects(self._comparator, case, comparison._case_run)
        files |= tensors | recipe.files | {INTERFACE: json.dumps(described, indent=1).encode()}
        for name, blob in files.items():
            reference.run.send(BundleFile(name), blob)

    def fails(self, case: Case) -> bool:
        """Run a case and record its result, without failing the test.

        Args:
            case: The batch to run.

        Returns:
            Whether the file crashes or lacks parity on it.
        """
        return bool(self._recorder.result(case).fault)

    def sweep_content(self) -> Case | None:
        """Run new rows until the file has been judged on enough distinct inputs.

        Returns:
            The first case that fails, or None.
        """
        comparator = self._comparator
        recorder = self._recorder
        facts = comparator.reference.facts
        run = comparator.reference.run
        least = comparator.entry.amend(comparator.candidate.policy).min_inputs
        wanted = content_sweep.wanted_inputs(facts.space, run.depth, least)
        report_progress = run.heartbeat()

        def judge(case: Case) -> Result:
            report_progress(f"judged {recorder.inputs.count} of {wanted} distinct inputs")
            return recorder.result(*comparator.plan.named(DRAWN, [case]))

        def missing() -> int:
            return wanted - recorder.inputs.count

        return content_sweep.find_failure(
            facts.space, facts.varied_contents, run.seed, judge, missing
        )

    def assert_state_shapes(self, cases: list[Case]) -> bool:
        """Assert that each value that a loop carries from call to call has PyTorch's shape.

        Args:
            cases: The loops to run.

        Returns:
            False if the check does not apply, because nothing is carried.
        """
        if not self._comparator.candidate.script.framed:
            return False
        for case in cases:
            self.compare(case)
            differences = loop_shapes.state_differences(self._comparator, case)
            assert_none("The file's state does not have PyTorch's shape", differences)
        return True

    def assert_profile_runs(self, case: Case) -> bool:
        """Assert that a loop's files run at the least and greatest shapes of TensorRT's profiles.

        Args:
            case: Any loop that the files can run.

        Returns:
            False if the check does not apply, because the model has no loop.
        """
        if not self._comparator.candidate.script.loops:
            return False
        self.compare(case)
        if crashes := loop_shapes.corners_that_cannot_run(self._comparator, case):
            raise impossible_profile(self._comparator.reference, crashes)
        return True

    def leave_to_device(self, case: Case) -> None:
        """Put a case in the replay without running the file on it here.

        Args:
            case: The batch that only the device will run.
        """
        self._recorder.leave_to_device(case)

    def compare_samples(self) -> SampleResults:
        """Run all the samples, and record their counts and accuracy.

        Returns:
            Their results, which can assert agreement, accuracy, a metric or a baseline.
        """
        for case in self._comparator.plan.group("samples"):
            self.compare(case)._assert_measured()
        self._samples = self._samples or SampleResults(self._recorder)
        return self._samples

    def assert_right_on_the_whole(self) -> None:
        """Assert that, over every case so far, each output follows its input at the right size.

        A constant output, or one that is a little too large throughout, can pass each case alone.
        """
        assert_right_together(self._recorder.criteria, list(self._recorder.results.values()))

    def assert_parity_unoptimised(self, cases: list[Case]) -> None:
        """Assert that the file has parity with onnxruntime's graph optimiser turned off.

        Args:
            cases: The batches to run.
        """
        mismatches = inspections.unoptimised_mismatches(self._comparator, cases)
        assert_none("The file is right only after onnxruntime has optimised it", mismatches)

    def assert_level_across_windows(self) -> bool:
        """Assert that the error does not jump where a row outgrows the attention's window.

        Returns:
            False if the check does not apply: there is no window, or rounding would hide a jump.
        """
        axes = self._comparator.reference.space.axes
        windows = {name: axis.window for name, axis in axes.items() if axis.window}
        if not windows or not self._comparator.case_runners[-1].evaluator.variant.policy.exact:
            return False
        jumps = inspections.jumps_at_windows(self._comparator, windows)
        assert_none("The error jumps at the attention window", jumps, cause=MISMATCH)
        return True

    def measure_headroom(self) -> bool:
        """Record how near the file's FP16 tensors come to overflowing.

        Returns:
            False if there is nothing to measure, because the file has no FP16.
        """
        if not self._comparator.candidate.policy.half:
            return False
        from qualify.comparison.headroom import headroom_of

        affordable = self._comparator.reference.space.affordable_rows // _ROWS_OF_A_HEADROOM_CASE
        count = min(_MOST_HEADROOM_CASES, affordable)
        cases: list[Case] = []
        for group in _HEADROOM_GROUPS:
            cases += self._comparator.plan.group(group)[:count]
        for case in cases:
            self.compare(case)
        batches = [self._comparator.reference.runs.batch(case) for case in cases]
        self._recorder.send(headroom_of(self._comparator.case_runners[0].evaluator, batches))
        return True


def _as_list(inputs: Any) -> list[Any]:
    """Return raw inputs as a list. A lone text, path, record or waveform is a list of one."""
    is_single = isinstance(inputs, str | Path | dict) or getattr(inputs, "ndim", None) == 1
    return [inputs] if is_single else list(inputs)
