"""The file's engine, as NVIDIA's builder makes it on this machine. `HostBuild` is public."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from qualify.cache.keys import about_file, own_code, version_of
from qualify.candidate.candidate import Candidate
from qualify.candidate.profiles import impossible_profile
from qualify.config.entry import Entry
from qualify.errors import Failure, labelled
from qualify.evidence import Caveat, EngineBuild
from qualify.portable.children import ChildFailure
from qualify.portable.modules import MODULES, THOR
from qualify.reference.reference import Reference
from qualify.run import computed_once

if TYPE_CHECKING:
    from qualify.builder.process import BuilderProcess

INSTALL = "NVIDIA's builder is not installed. Get it with the extra: pytest-qualify[tensorrt]"


def builder_gpu(entry: Entry, precision: str) -> str:
    """The GPU to build for: the nearest that the builder offers to the oldest in the fleet.

    Without `modules`, the fleet is every module that runs the target and this precision.
    """
    fleet = entry.fleet
    if not fleet and entry.profile:
        fleet = list(filter(entry.profile.runs_on, MODULES.values()))
        fleet = [module for module in fleet if precision in module.chip.formats] or fleet
    return "SM120" if {module.chip for module in fleet} == {THOR} else "SM86"


class HostBuild:
    """The build of one model, which runs in the background while other tests do."""

    def __init__(self, reference: Reference, candidate: Candidate) -> None:
        self._reference = reference
        self._candidate = candidate
        self._entry = reference.entry
        self._process: BuilderProcess | None = None

    @property
    def why_not(self) -> str:
        """Why there is no build, or an empty string."""
        if not (self._entry.profile and self._entry.provider == "tensorrt"):
            return "the entry has no `target` that runs TensorRT"
        return "" if version_of("tensorrt-rtx") else INSTALL

    @computed_once
    def _jobs(self) -> dict[str, dict[str, object]]:
        """What the builder needs to know of each of the model's files, by part."""
        file, target = self._candidate, self._entry.profile
        assert target is not None
        file.assert_data_whole()
        file.assert_names()
        return {
            name: {
                "profile": part.profile,
                "gpu": builder_gpu(self._entry, file.precision),
                "plugins": target.plugins,
                "is_qualifys_export": not self._entry.onnx,
                "has_pairs": part.graph.has_qdq,
            }
            for name, part in file.parts.items()
        }

    @property
    def _key(self) -> list[object]:
        hashes = self._candidate.artifact.hashes
        return about_file(hashes, self._jobs, own_code("builder", "portable/runners"))

    def start(self) -> None:
        """Begin now, unless the cache has the result."""
        if not (self.why_not or self._process or self._reference.memo.holds(self._key)):
            self._process = self._started()

    def _started(self) -> BuilderProcess:
        from qualify.builder.process import BuilderProcess

        self._reference.run.progress("building the engine with NVIDIA's builder")
        parts = self._candidate.parts
        return BuilderProcess([job | {"path": str(parts[n].path)} for n, job in self._jobs.items()])

    def close(self) -> None:
        if self._process:
            self._process.close()

    @computed_once
    def result(self) -> EngineBuild:
        """What the builder made of the files. It waits for the build, unless that is cached."""

        def wait() -> EngineBuild:
            self._process = self._process or self._started()
            return self._process.result()

        try:
            built = self._reference.memo.value(self._key, EngineBuild, wait)
        except ChildFailure:
            without_comparison = self._process and self._process.result_without_comparison()
            if not without_comparison:
                raise
            built = (
                without_comparison  # It is not cached, so the next run tries the comparison again.
            )
        # It has no --fp16, so its plan is not the one that the device will make.
        plan = None if self._entry.engine == "fp16" else built.plan
        attentions = sum(part.graph.attentions for part in self._candidate.parts.values())
        return replace(built, plan=plan, attentions=attentions)

    @property
    def result_if_any(self) -> EngineBuild | None:
        """None if there is no build, or it did not finish. `assert_builds` then says why."""
        try:
            return None if self.why_not else self.result
        except Failure:
            return None

    def assert_builds(self) -> None:
        """Wait for the build, record it, and reject the file if NVIDIA's builder refuses it."""
        built = self.result
        self._reference.run.send(built)
        for caveat in self._caveats(built):
            self._reference.run.send(caveat)
        if refusal := built.refusal:
            lines = {
                "file": refusal.file if len(self._candidate.parts) > 1 else "",
                "node": refusal.node,
                "module": refusal.module,
                "reason": refusal.reason,
                "instead": refusal.advice,
                "builder": f"{built.builder} for {built.gpu}, a relative of JetPack's TensorRT",
            }
            raise Failure("NVIDIA's builder refuses the file", labelled(lines.items()))
        if built.profile_warnings:
            raise impossible_profile(self._reference, built.profile_warnings[:1])

    def _caveats(self, built: EngineBuild) -> Iterator[Caveat]:
        if built.left_out:
            where = "; ".join(built.left_out)
            yield Caveat(
                "partial-build",
                f"The host built the graph only as far as {where}. Tables judged the rest.",
            )
        if built.plan and self._candidate.policy.quantised and not built.in_fp16:
            text = "The file could not be built in FP16 too, so what it gains is not known."
            yield Caveat("no-fp16-engine", text)
        if built.engine_bytes and not built.plan:
            why = "it has no --fp16" if self._entry.engine == "fp16" else "its log cannot be read"
            yield Caveat("no-plan", f"NVIDIA's builder took the file, but no plan is shown: {why}.")
