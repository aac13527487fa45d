"""The files under test. The manual lists the members of `Candidate` that are public."""

import platform
import textwrap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from qualify.cache.keys import versions
from qualify.calls import DerivedAxes
from qualify.candidate import processor, target_fit, ultralytics_file
from qualify.candidate.artifact import Artifact
from qualify.candidate.converted import converted
from qualify.candidate.export_settings import final_opset
from qualify.candidate.fallback import export_with_fallback
from qualify.candidate.part import Part, parts_of, script_of
from qualify.candidate.signature import Signature
from qualify.candidate.supplied import gather, supplied_files
from qualify.candidate.variant import GraphVariant, arithmetic_of
from qualify.candidate.work_shares import record_work
from qualify.errors import Failure, Unjudged, assert_none
from qualify.evidence import EngineBuild, FileUnderTest
from qualify.portable.files import sha256
from qualify.portable.logs import giving_up
from qualify.portable.runners.script import Script
from qualify.reference.reference import Reference
from qualify.run import computed_once


class Candidate:
    """A model's ONNX files, with the checks that need no inputs.

    Attributes:
        path: The ONNX file. Of several, it is the one that the last step of a loop calls.
        parts: Every file, by its name in the bundle.
        artifact: The files that ship, with their hashes and where they came from.
        variant: The files as they are, ready to run.
        without_qdq: The same without their Q/DQ pairs, if they have any that can be taken out.
    """

    def __init__(self, reference: Reference, artifact: Artifact, parts: dict[str, Part]) -> None:
        self._reference = reference
        self._entry = reference.entry
        self._run = reference.run
        self.artifact = artifact
        self.parts = parts
        self._last = list(parts.values())[-1]
        self.path = self._last.path
        self.graph = self._last.graph
        self.variant = self._variant(without_qdq=False)
        self.policy = self.variant.policy
        has_pairs = self.policy.quantised and any(part.graph.without_qdq for part in parts.values())
        self.without_qdq = self._variant(without_qdq=True) if has_pairs else None

    def _variant(self, without_qdq: bool) -> GraphVariant:
        script = None
        # The test that needs the signature reports the failure.
        with giving_up("matching the file's tensors with the task's", Failure):
            script = self.script
        graphs = {name: part.graph for name, part in self.parts.items()}
        paths = {name: part.path for name, part in self.parts.items()}
        arithmetic = arithmetic_of(graphs, script, without_qdq)
        engine, hashes = self._entry.engine, self.artifact.hashes
        return GraphVariant(paths, arithmetic, engine, self._run, hashes, script, without_qdq)

    @computed_once
    def script(self) -> Script:
        """The sequence of calls that runs a case on the files."""
        return script_of(self.parts, self._reference)

    @property
    def signature(self) -> Signature:
        return self._last.signature

    @property
    def derived_axes(self) -> DerivedAxes:
        return self._reference.facts.derived_axes

    @property
    def precision(self) -> str:
        """The precision that the graph computes in: "fp32", "fp16", "int8" or a narrower one."""
        return self.policy.precision

    @property
    def wanted_opset(self) -> int | None:
        """The opset that the file must have. None for a supplied file if the entry sets none."""
        if self._entry.onnx:
            return self._entry.opset
        return final_opset(self._entry, self.artifact.origin.exporter)

    @property
    def offers_more_rows_than_the_task(self) -> bool:
        """Whether the file takes a batch, although the task's outputs hold only one row."""
        return self._reference.facts.single_row and self.signature.declares_dynamic_batch()

    def problems(self, find: Callable[[Part], Iterable[str]]) -> list[str]:
        """The lines that `find` gives for each part, after the part's name if there are several."""
        return [self.about(part, text) for part in self.parts.values() for text in find(part)]

    def about(self, part: Part, text: str) -> str:
        return f"{part.path.name}: {text}" if len(self.parts) > 1 else text

    def assert_data_whole(self) -> None:
        """Reject the file if weights that it keeps in other files are missing or cut short."""
        problems = self.problems(lambda part: part.graph.data_problems(part.path.parent))
        assert_none("The file's external data is broken", problems, blocking=True)

    def assert_names(self) -> None:
        """Reject the file unless its inputs and outputs can be matched with the task's."""
        title = "The file's inputs and outputs are not the task's"
        problems = self.problems(
            lambda part: [*part.signature.name_problems(), *part.signature.other_tensors()]
        )
        if problems:
            assert_none(title, [*problems, *self.lines_that_fit()], blocking=True)
        if self._entry.onnx and self._entry.task == "yolo":
            self._assert_export_settings()

    def _assert_export_settings(self) -> None:
        """Reject a YOLO file whose head or suppression is not the one that the entry describes."""
        if differing := ultralytics_file.differing_options(self._reference, self.artifact):
            title = f"The file was exported with another {' and '.join(differing)} than the entry's"
            line = self._entry.line_with("options", differing)
            raise Failure(title, [f"If the file is meant to be so, write {line}"], blocking=True)

    def lines_that_fit(self) -> Iterator[str]:
        """What to write in the entry, if a supplied file is as it was meant to be."""
        entry, facts = self._entry, self._reference.facts
        known_axes = set(facts.space.axes)
        if "channels_last" in facts.options:  # An image task takes the sides in `axes`.
            known_axes |= {"height", "width"}
        for key, fitting, known in (
            ("options", self.signature.options_that_fit(), facts.options),
            ("axes", self.signature.fixed_sizes(), known_axes),
        ):
            changes = {name: value for name, value in fitting.items() if name in known}
            if changes and entry.onnx:
                yield f"If the file is meant to be so, write {entry.line_with(key, changes)}"

    def assert_loads(self) -> None:
        """Reject the file unless onnxruntime loads it."""
        self.assert_data_whole()
        try:
            _ = self.variant.runners
        except Failure as failure:
            if "BFLOAT16" in self.graph.dtypes and "implementation" in str(failure):
                title = "The file computes in bfloat16, which onnxruntime cannot run on a CPU"
                facts = [*failure.facts, "Export it in float32 or float16."]
                raise Unjudged(title, facts, blocking=True) from None
            raise

    def checker_problems(self) -> list[str]:
        """A line for each part that onnx.checker's full check rejects."""
        self.assert_data_whole()
        return self.problems(lambda part: part.findings.checker_problems(self.artifact.hashes))

    def stale_tokens(self) -> list[int] | None:
        """The tokens whose embeddings differ from the checkpoint's. None without tokens."""
        if not self._reference.facts.has_tokens:
            return None
        self.assert_data_whole()
        by_part = [part.findings.stale_tokens(self.artifact.hashes) for part in self.parts.values()]
        with_table = [tokens for tokens in by_part if tokens is not None]
        if len(with_table) < len(by_part):
            text = "The token table was not found in the graph, so rare tokens were only sampled."
            self._run.caveat("token-table", text)
        if not with_table:
            return None
        return list(dict.fromkeys(token for tokens in with_table for token in tokens))

    @property
    def has_processor(self) -> bool:
        """Whether a tokenizer, a processor or a config ships beside the weights."""
        return bool(self.artifact.hashes.keys() - self.weight_files)

    @property
    def weight_files(self) -> set[str]:
        """The ONNX files and their data, by their names in the bundle."""
        names = {f"{name}.onnx" for name in self.parts}
        return names.union(*(part.graph.data_ends for part in self.parts.values()))

    def processor_differences(self) -> list[str]:
        """How the processor beside the file differs from the checkpoint's. Caveats are recorded."""
        differences, caveats = processor.review(self._reference, self.artifact)
        for text in caveats:
            self._run.caveat("processor", text)
        return differences

    @property
    def has_labels(self) -> bool:
        """Whether both the task and a config.json beside the file name the classes."""
        return bool(self._reference.facts.labels and processor.saved_labels(self.artifact))

    def permuted_labels(self) -> Iterator[str]:
        """A line for each config.json that has the checkpoint's classes in another order."""
        labels = self._reference.facts.labels
        for file, saved in processor.saved_labels(self.artifact).items():
            if saved != labels and sorted(saved) == sorted(labels):
                first = next(index for index, label in enumerate(labels) if label != saved[index])
                yield f"{file} calls class {first} {saved[first]!r}, not {labels[first]!r}"

    def target_problems(self, check: str, built: EngineBuild | None = None) -> list[str]:
        """What one of the target's checks says cannot load. Its other findings become caveats.

        The check "memory" goes by `built`, the host's engine, where there is one.
        """
        if check in target_fit.NEED_SIZES:
            self.assert_names()
        parts = list(self.parts.values())
        return target_fit.problems(check, parts, self.about, self._reference, built)

    def record_gains(self) -> None:
        """Note what share of the work is in low precision, and reject a file with too little."""
        if not (self.policy.exact or self.policy.any_layer_half):
            self.assert_names()
            files = filter(None, map(self.artifact.sources.get, self.weight_files))
            size = sum(file.stat().st_size for file in files)
            record_work(list(self.parts.values()), size, self._reference)


def obtain_candidate(reference: Reference, meanwhile: Iterator[object]) -> Candidate:
    """Export the entry's model, or read its supplied file, and record which file that is.

    `meanwhile` is advanced while the exporter runs.
    """
    entry, run = reference.entry, reference.run
    if entry.has_model and (entry.samples or entry.policy.quantised):
        _ = reference.samples  # Bad or too few samples are reported before any long step.
    candidate = Candidate(reference, *_obtain(reference, meanwhile))
    artifact, origin = candidate.artifact, candidate.artifact.origin
    run.send(
        FileUnderTest(
            artifact.hashes,
            {name: str(path) for name, path in artifact.sources.items()},
            entry.as_written,
            origin,
            candidate.graph.opset,
            candidate.graph.ir_version,
            entry.amend(candidate.policy),
            versions(),
            {"python": platform.python_version(), "platform": platform.platform()},
        )
    )
    if origin.fallback:
        cause = textwrap.shorten(origin.fallback, 200, placeholder=" ...")
        text = f"The file is {origin.exporter}'s, since the default exporter failed. {cause}"
        run.caveat("other-exporter", text)
    for text in origin.notes:
        run.caveat("export-form", text)
    return candidate


def _obtain(reference: Reference, meanwhile: Iterator[object]) -> tuple[Artifact, dict[str, Part]]:
    if given := reference.entry.supplied:
        paths, layout = supplied_files(given, reference)
        # Taken first, so that a later change shows.
        digests = {f"{name}.onnx": sha256(path) for name, path in paths.items()}
        parts = parts_of(paths, layout, digests, reference)
        data_files: dict[str, Path] = {}
        for part in parts.values():
            data_files |= part.graph.data_files(part.path.parent)
        return gather(paths, digests, data_files, processor.saved_processor(reference)), parts
    made, parts = export_with_fallback(reference, meanwhile)
    if reference.entry.converts:
        made = converted(made, reference)
        parts = parts_of(made.paths, made.origin.layout, made.hashes, reference)
    return made, parts
