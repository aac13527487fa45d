"""Stands in for the reference when an entry has an ONNX file and no model.

The file's own declarations take the place of PyTorch's facts, so the checks that only read or
build the file can run. The first check that needs PyTorch makes the verdict `incomplete`.
"""

from pathlib import Path
from typing import NoReturn

import numpy as np

from qualify.cache.digest import digest
from qualify.cache.keys import versions
from qualify.cache.memo import Memo
from qualify.cases.space import Space
from qualify.config.entry import Entry
from qualify.errors import Unjudged, raise_if_the_machines_fault
from qualify.graph.outline import Declared, Outline
from qualify.portable.arrays import Shape, describe_shape
from qualify.portable.runners.onnxruntime import OnnxRuntimeRunner, session_options
from qualify.portable.runners.runner import RuntimeFault
from qualify.reference.call_facts import Tensor
from qualify.reference.facts import Facts
from qualify.reference.reference import Reference
from qualify.run import Run, computed_once
from qualify.task import Axis


def axis_names(name: str, value: Declared) -> list[str | None]:
    """The axis of `axes` for each of an input's dimensions, or None where its size is fixed."""
    axes: list[str | None] = []
    for at, dim in enumerate(value.dims or ()):
        if isinstance(dim, int):
            axes.append(None)
        elif at == 0 and (not dim or "batch" in dim.lower()):
            axes.append("batch")
        else:
            axes.append(dim or f"{name}_{at}")
    return axes


class LoneFile(Reference):
    def __init__(self, entry: Entry, run: Run) -> None:
        self.entry, self.run = entry, run
        key = digest("lone file", entry.as_written, versions())
        self.memo = Memo(run.cache.use("reference", key), run.fresh)

    def _no_model(self) -> Unjudged:
        facts = [
            "The file can be read and built, but nothing shows that its outputs are right.",
            "Give its model: qualify init CHECKPOINT --onnx FILE, or in Python "
            "qualify.check(model, inputs, onnx=FILE).",
        ]
        title = f"{self.entry.where('checkpoint')} is not set, so there is nothing to compare with"
        return Unjudged(title, facts, blocking=True)

    @property
    def model(self) -> NoReturn:  # type: ignore[override]
        raise self._no_model()

    @property
    def repeat_error(self) -> float:
        raise self._no_model()

    def assert_state_is_declared(self) -> None:
        raise self._no_model()

    @property
    def _sets(self) -> NoReturn:
        raise self._no_model()

    def save_processor(self, folder: Path) -> None:
        """Only a checkpoint has one."""

    @property
    def typical_shape(self) -> Shape:
        return {name: axis.opt or axis.low for name, axis in self.space.axes.items()}

    @computed_once
    def facts(self) -> Facts:
        from qualify.graph.model_file import ModelFile

        assert self.entry.supplied is not None
        outline = ModelFile(self.entry.supplied).outline
        space = Space(self._ranges(outline))
        inputs = {
            name: _tensor(value, axis_names(name, value)) for name, value in outline.inputs.items()
        }
        outputs = {name: _tensor(value, []) for name, value in outline.outputs.items()}
        self._require_sizes_that_run(inputs, space)
        return Facts(
            space,
            inputs,
            outputs,
            labels=[],
            caveats=[],
            padding_by_input={},
            single_row=False,
            has_tokens=False,
            repeat_error=0,
            options=[],
            state="",
            rounds=False,
        )

    def _ranges(self, outline: Outline) -> dict[str, Axis]:
        used = [axis for item in outline.inputs.items() for axis in axis_names(*item) if axis]
        if missing := [axis for axis in used if axis not in self.entry.axes]:
            title = f"{self.entry.where('axes')} gives no range for {missing[0]!r}"
            line = self.entry.line_with("axes", {axis: [1, 8] for axis in missing})
            raise Unjudged(title, [f"Write your own sizes, as in {line}"], blocking=True)
        return {"batch": Axis(1, 1)} | {axis: Axis.of(self.entry.axes[axis]) for axis in used}

    def _require_sizes_that_run(self, inputs: dict[str, Tensor], space: Space) -> None:
        """Without the model, a size that the file refuses may as well be the entry's mistake."""
        assert self.entry.supplied is not None
        if not any(axis for tensor in inputs.values() for axis in tensor.axes):
            return
        try:
            runner = OnnxRuntimeRunner(self.entry.supplied, session_options(self.run.threads, True))
        except RuntimeFault:
            return  # The test that loads the file reports it.
        for shape in (next(space.corners()), space.largest):
            try:
                runner.run({n: np.zeros(t.dims_at(shape), t.dtype) for n, t in inputs.items()})
            except RuntimeFault as fault:
                raise_if_the_machines_fault(str(fault))
                title = f"{self.entry.where('axes')}: the file does not run {describe_shape(shape)}"
                advice = "Write the sizes that it was exported for."
                raise Unjudged(title, [str(fault), advice], blocking=True) from None


def _tensor(value: Declared, axes: list[str | None]) -> Tensor:
    dims = tuple(dim if isinstance(dim, int) else 1 for dim in value.dims or ())
    return Tensor(tuple(axes or [None] * len(dims)), dims, value.dtype)
