"""The file under test. The manual lists the members of `Candidate` that are public."""

import contextlib
import platform
from collections.abc import Iterator

from qualify.cache.keys import versions
from qualify.candidate import processor
from qualify.candidate.artifact import ExportJob, final_opset
from qualify.candidate.converted import converted
from qualify.candidate.findings import Findings
from qualify.candidate.form import Form
from qualify.candidate.signature import Signature
from qualify.candidate.supplied import gather, supplied_digest
from qualify.candidate.work_shares import work_shares
from qualify.errors import (
    Failure,
    Unjudged,
    assert_none,
    suggest,
)
from qualify.evidence import FileUnderTest, TargetCheck
from qualify.portable.judge.policy import FP32, Arithmetic
from qualify.reference.reference import Reference
from qualify.run import step


class Candidate:
    def __init__(self, reference: Reference, meanwhile: Iterator[object]) -> None:
        """`meanwhile` is advanced while the exporter runs."""
        self._reference = reference
        self._entry, self._run = entry, run = reference.entry, reference.run
        if entry.samples or entry.policy.quantised:
            _ = reference.samples  # Bad or too few samples are reported before any long step.
        if path := entry.supplied:
            digest = supplied_digest(entry, path)
            self.findings = Findings(path, digest, reference)
            self.graph = self.findings.outline()
            self.artifact = gather(path, self.graph, digest, processor.saved_processor(reference))
        else:
            made = ExportJob(reference).run(meanwhile)
            self.artifact = made = converted(made, reference) if entry.converts else made
            self.findings = Findings(made.path, made.hashes["model.onnx"], reference)
            self.graph = self.findings.outline()
        self.path = self.artifact.path
        self.form = self._form(self.graph.arithmetic)
        self.policy = self.form.policy
        pairs = self.graph.unrounded if self.policy.quantised else None
        self.unrounded = self._form(pairs, unrounded=True) if pairs else None
        run.send(
            FileUnderTest(
                self.artifact.hashes,
                {name: str(path) for name, path in self.artifact.sources.items()},
                entry.as_written,
                self.artifact.origin,
                self.graph.opset,
                self.graph.ir_version,
                entry.amend(self.policy),
                versions(),
                {"python": platform.python_version(), "platform": platform.platform()},
            )
        )

    def _form(self, arithmetic: dict[str, Arithmetic], unrounded: bool = False) -> Form:
        """Only the outputs that the task names have a say in its precision."""
        with contextlib.suppress(Failure):  # The test that needs the signature reports it.
            if bound := self.signature.binding.outputs:
                arithmetic = {ours: arithmetic[theirs] for ours, theirs in bound.items()}
        return Form(self.path, arithmetic, self._entry.engine, self._run.threads, unrounded)

    @property
    def precision(self) -> str:
        return self.policy.precision

    @property
    def wanted_opset(self) -> int | None:
        return self._entry.opset if self._entry.onnx else final_opset(self._entry)

    @property
    def offers_more_rows_than_the_task(self) -> bool:
        return self._reference.facts.single_row and self.signature.declares_dynamic_batch()

    @step
    def signature(self) -> Signature:
        entry, facts = self._entry, self._reference.facts
        for key, given, known in (
            ("names", entry.names, [*facts.inputs, *facts.outputs]),
            ("tolerance", entry.tolerance.model_extra or (), [*facts.outputs]),
        ):
            for name in set(given) - set(known):
                problem = f"the task has no {name!r}. {suggest(name, known)}"
                raise Unjudged(f"{entry.where(key)}: {problem}", blocking=True)
        names = entry.names if entry.onnx else {}
        return Signature(self.graph, facts.inputs, facts.outputs, names, facts.space.ranges)

    def assert_data_whole(self) -> None:
        problems = self.graph.data_problems(self.path.parent)
        assert_none("The file's external data is broken", problems, blocking=True)

    def assert_names(self) -> None:
        title = "The file's inputs and outputs are not the task's"
        problems = [*self.signature.name_problems(), *self.signature.other_tensors()]
        assert_none(title, problems and [*problems, *self.lines_that_fit()], blocking=True)

    def lines_that_fit(self) -> Iterator[str]:
        """What to write in the entry, if the file is as it was meant to be."""
        entry, facts, signature = self._entry, self._reference.facts, self.signature
        options = {k: v for k, v in signature.options_that_fit().items() if k in facts.options}
        sides = ("height", "width") * ("channels_last" in facts.options)
        axes = {
            k: v for k, v in signature.fixed_sizes().items() if k in (*facts.space.axes, *sides)
        }
        for key, changes in (("options", options), ("axes", axes)):
            if changes and entry.onnx:
                yield f"If the file is meant to be so, write {entry.line_with(key, changes)}"

    def assert_loads(self) -> None:
        self.assert_data_whole()
        try:
            _ = self.form.runner
        except Failure as failure:
            if "BFLOAT16" in self.graph.dtypes and "implementation" in str(failure):
                title = "The file computes in bfloat16, which onnxruntime cannot run on a CPU"
                facts = [*failure.facts, "Export it in float32 or float16."]
                raise Unjudged(title, facts, blocking=True) from None
            raise

    def checker_problems(self) -> list[str]:
        self.assert_data_whole()
        return self.findings.checker_problems(self.artifact.hashes)

    def stale_tokens(self) -> list[int] | None:
        """The tokens whose embeddings differ from the checkpoint's. None without tokens."""
        if not self._reference.facts.has_tokens:
            return None
        self.assert_data_whole()
        tokens = self.findings.stale_tokens(self.artifact.hashes)
        if tokens is None:
            text = "The token table was not found in the graph, so rare tokens were only sampled."
            self._run.caveat(text)
        return tokens

    @property
    def has_processor(self) -> bool:
        return bool(self.artifact.hashes.keys() - {"model.onnx", *self.graph.data_ends})

    def processor_differences(self) -> list[str]:
        differences, caveats = processor.review(self._reference, self.artifact)
        for text in caveats:
            self._run.caveat(text)
        return differences

    @property
    def has_labels(self) -> bool:
        return bool(self._reference.facts.labels and processor.saved_labels(self.artifact))

    def permuted_labels(self) -> Iterator[str]:
        ours, saved = self._reference.facts.labels, processor.saved_labels(self.artifact)
        for file, theirs in saved.items():
            if theirs != ours and sorted(theirs) == sorted(ours):
                at = next(at for at, label in enumerate(ours) if label != theirs[at])
                yield f"{file} calls class {at} {theirs[at]!r}, not {ours[at]!r}"

    def target_problems(self, check: str) -> list[str]:
        """What one of the target's checks says cannot load. Its other findings become caveats."""
        if check in ("tensor_volume", "memory"):
            self.assert_names()
            self._run.send(self.findings.footprint(self.signature))
        findings = self.findings.on_target(check, self.signature)
        self._run.send(TargetCheck(check, findings))
        for finding in findings:
            if not finding.fatal:
                self._run.caveat(f"{self._entry.target}: {finding.text}")
        return [finding.text for finding in findings if finding.fatal]

    def record_gains(self) -> None:
        """Note what share of the work is in low precision."""
        if self.policy.exact or self.policy.any_layer_half:
            return
        self.assert_names()
        shape = self._reference.space.usual
        work = self.findings.multiply_adds(self.signature.dims_at(shape))
        files = (self.artifact.sources.get(name) for name in ("model.onnx", *self.graph.data_ends))
        found = work_shares(work, shape, sum(file.stat().st_size for file in files if file))
        self._run.send(found)
        if unknown := [item.node for item in work if not item.count]:
            text = f"The shares of multiply-adds leave out {len(unknown)} nodes of unknown size"
            self._run.caveat(f"{text}, first '{unknown[0]}'.")
        if (full := found.shares.get(FP32.precision, 0)) > 0.5:
            self._run.caveat(f"{full:.0%} of this file's multiply-adds are still in FP32.")
