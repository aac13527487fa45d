"""The files under test. The manual lists the members of `Candidate` that are public."""

import contextlib
import platform
import textwrap
from collections.abc import Callable, Iterable, Iterator

from qualify.cache.keys import versions
from qualify.calls import DerivedAxes
from qualify.candidate import processor, target_fit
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
from qualify.portable.runners.script import Script
from qualify.reference.reference import Reference
from qualify.run import computed_once


class Candidate:
    def __init__(self, reference: Reference, artifact: Artifact, parts: dict[str, Part]) -> None:
        self._reference, self._entry, self._run = reference, reference.entry, reference.run
        self.artifact, self.parts = artifact, parts
        *_, self._last = self.parts.values()
        self.path, self.graph = self._last.path, self._last.graph
        self.variant = self._variant(unrounded=False)
        self.policy = self.variant.policy
        pairs = self.policy.quantised and any(p.graph.unrounded for p in self.parts.values())
        self.unrounded = self._variant(unrounded=True) if pairs else None

    def _variant(self, unrounded: bool) -> GraphVariant:
        script = None
        with contextlib.suppress(Failure):  # The test that needs the signature reports it.
            script = self.script
        found = arithmetic_of({n: p.graph for n, p in self.parts.items()}, script, unrounded)
        paths = {name: part.path for name, part in self.parts.items()}
        hashes = self.artifact.hashes
        return GraphVariant(paths, found, self._entry.engine, self._run, hashes, script, unrounded)

    @computed_once
    def script(self) -> Script:
        return script_of(self.parts, self._reference)

    @property
    def signature(self) -> Signature:
        return self._last.signature

    @property
    def derived_axes(self) -> DerivedAxes:
        return self._reference.facts.derived_axes

    @property
    def precision(self) -> str:
        return self.policy.precision

    @property
    def wanted_opset(self) -> int | None:
        if self._entry.onnx:
            return self._entry.opset
        return final_opset(self._entry, self.artifact.origin.exporter)

    @property
    def offers_more_rows_than_the_task(self) -> bool:
        return self._reference.facts.single_row and self.signature.declares_dynamic_batch()

    def problems(self, find: Callable[[Part], Iterable[str]]) -> list[str]:
        """What `find` says of each part, after its name if there are several."""
        return [self.about(part, text) for part in self.parts.values() for text in find(part)]

    def about(self, part: Part, text: str) -> str:
        return f"{part.path.name}: {text}" if len(self.parts) > 1 else text

    def assert_data_whole(self) -> None:
        problems = self.problems(lambda part: part.graph.data_problems(part.path.parent))
        assert_none("The file's external data is broken", problems, blocking=True)

    def assert_names(self) -> None:
        title = "The file's inputs and outputs are not the task's"
        problems = self.problems(
            lambda p: [*p.signature.name_problems(), *p.signature.other_tensors()]
        )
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
            _ = self.variant.runners
        except Failure as failure:
            if "BFLOAT16" in self.graph.dtypes and "implementation" in str(failure):
                title = "The file computes in bfloat16, which onnxruntime cannot run on a CPU"
                facts = [*failure.facts, "Export it in float32 or float16."]
                raise Unjudged(title, facts, blocking=True) from None
            raise

    def checker_problems(self) -> list[str]:
        self.assert_data_whole()
        return self.problems(lambda part: part.findings.checker_problems(self.artifact.hashes))

    def stale_tokens(self) -> list[int] | None:
        """The tokens whose embeddings differ from the checkpoint's. None without tokens."""
        if not self._reference.facts.has_tokens:
            return None
        self.assert_data_whole()
        found = [part.findings.stale_tokens(self.artifact.hashes) for part in self.parts.values()]
        if None in found:
            text = "The token table was not found in the graph, so rare tokens were only sampled."
            self._run.caveat("token-table", text)
        tokens = dict.fromkeys(token for own in found for token in own or ())
        return None if found == [None] * len(found) else list(tokens)

    @property
    def has_processor(self) -> bool:
        return bool(self.artifact.hashes.keys() - self.weight_files)

    @property
    def weight_files(self) -> set[str]:
        """The ONNX files and their data, by their names in the bundle."""
        return {f for n, part in self.parts.items() for f in (f"{n}.onnx", *part.graph.data_ends)}

    def processor_differences(self) -> list[str]:
        differences, caveats = processor.review(self._reference, self.artifact)
        for text in caveats:
            self._run.caveat("processor", text)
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
        data = {n: f for p in parts.values() for n, f in p.graph.data_files(p.path.parent).items()}
        return gather(paths, digests, data, processor.saved_processor(reference)), parts
    made, parts = export_with_fallback(reference, meanwhile)
    if reference.entry.converts:
        made = converted(made, reference)
        parts = parts_of(made.paths, made.origin.layout, made.hashes, reference)
    return made, parts
