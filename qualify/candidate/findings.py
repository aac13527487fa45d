"""What is learnt by reading the file. The memo keeps it, so a warm run does not import onnx."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qualify.cache.keys import about_file
from qualify.errors import Failure
from qualify.graph.outline import Finding, Footprint, Outline, Work
from qualify.portable.arrays import Arrays
from qualify.reference.reference import Reference
from qualify.run import computed_once

if TYPE_CHECKING:
    from qualify.graph.model_file import ModelFile

_MOST_SUSPECTS = 64


class Findings:
    """The answers that come from parsing one ONNX file. Each is cached by the file's hash."""

    def __init__(self, path: Path, digest: str, reference: Reference) -> None:
        self._path, self._digest, self._reference = path, digest, reference
        self._memo = reference.memo

    @computed_once
    def file(self) -> ModelFile:
        """The parsed graph, without its weights. Raises `Failure` if the file is not ONNX."""
        from qualify.graph.model_file import ModelFile, NotOnnx

        try:
            return ModelFile(self._path)
        except NotOnnx as fault:
            problem = f"{fault}. Export or copy it again."
            where = self._reference.entry.where("onnx")
            raise Failure(f"{where}: {self._path} {problem}", blocking=True) from None

    def outline(self) -> Outline:
        """The file's inputs, outputs, opset and precision."""
        key = about_file(self._digest, "outline")
        return self._memo.value(key, Outline, lambda: self.file.outline)

    def checker_problems(self, hashes: dict[str, str]) -> list[str]:
        """What onnx.checker finds. `hashes` cover the file and its external weights."""

        def check() -> list[str]:
            from qualify.graph.model_file import checker_problems

            return checker_problems(self._path)

        return self._memo.value(about_file(hashes, "checker"), list[str], check)

    def stale_tokens(self, hashes: dict[str, str]) -> list[int] | None:
        """Tokens whose embeddings differ from the checkpoint's. None if the table is not found."""
        reference = self._reference

        def compare() -> list[int] | None:
            from qualify.graph import editing, embeddings

            def table() -> tuple[Any, Arrays]:
                weights: Any = reference.model.task.token_table_of(reference.model.module)
                return weights.shape[1], {"rows": embeddings.fingerprint(weights.detach().numpy())}

            width, arrays = self._memo.arrays(about_file("embedding fingerprint"), table)
            suspects = embeddings.suspect_tokens(editing.load(self._path), arrays["rows"], width)
            if suspects is None:
                return None
            padding = reference.facts.padding_by_input.values()
            return [token for token in suspects if token not in padding][:_MOST_SUSPECTS]

        kind: Any = list[int] | None
        return self._memo.value(about_file(hashes, "suspect tokens"), kind, compare)

    def footprint(self, dims: dict[str, list[int]]) -> Footprint:
        """The memory for weights and activations when the inputs have their largest `dims`."""
        largest = self._reference.space.largest

        def walk() -> Footprint:
            from qualify.graph.footprint import footprint

            return footprint(self.file.model, dims, largest)

        return self._memo.value(about_file(self._digest, "footprint", dims), Footprint, walk)

    def multiply_adds(self, dims: dict[str, list[int]]) -> list[Work]:
        """The work of each matrix multiplication and convolution when the inputs have `dims`."""

        def walk() -> list[Work]:
            from qualify.graph.footprint import multiply_adds

            return multiply_adds(self.file.model, dims)

        return self._memo.value(about_file(self._digest, "work", dims), list[Work], walk)

    def kept_in_fp32(self) -> list[str]:
        """The nodes that the entry's `keep_fp32` names."""
        entry = self._reference.entry

        def find() -> list[str]:
            from qualify.graph.editing import nodes_named

            each = (nodes_named(self.file.model, name, not entry.onnx) for name in entry.keep_fp32)
            return sorted(set[str]().union(*each))

        key = about_file(self._digest, "kept", entry.keep_fp32, bool(entry.onnx))
        return self._memo.value(key, list[str], find)

    def on_target(self, check: str, sizes: Callable[[], Footprint]) -> list[Finding]:
        """What one of the target's checks finds in the file."""
        entry = self._reference.entry

        def read() -> list[Finding]:
            from qualify.graph.target_checks import TargetChecks

            assert entry.profile is not None
            checks = TargetChecks(
                self.file, entry.profile, cache(sizes), entry.runtime, entry.fleet
            )
            return list(getattr(checks, check)())

        key = about_file(self._digest, check, repr(entry.profile), entry.as_written)
        return self._memo.value(key, list[Finding], read)
