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
from qualify.portable.logs import log_giving_up
from qualify.portable.runners.onnxruntime import OnnxRuntimeRunner, session_options
from qualify.portable.runners.runner import RuntimeFault
from qualify.reference.call_facts import Tensor
from qualify.reference.facts import Facts
from qualify.reference.reference import Reference
from qualify.run import Run, computed_once
from qualify.task import Axis

_EXAMPLE_RANGE = [1, 8]  # For the line that shows the user how to write `axes`.


def axis_names(name: str, value: Declared) -> list[str | None]:
    """Return the name in `axes` of each of an input's dimensions, or None where it is fixed."""
    axes: list[str | None] = []
    for index, dim in enumerate(value.dims or ()):
        if isinstance(dim, int):
            axes.append(None)
        elif index == 0 and (not dim or "batch" in dim.lower()):
            axes.append("batch")
        else:
            axes.append(dim or f"{name}_{index}")
    return axes


class LoneFile(Reference):
    """A `Reference` with no PyTorch model. Each member that would need one raises `Unjudged`."""

    def __init__(self, entry: Entry, run: Run) -> None:
        self.entry = entry
        self.run = run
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
        """Write nothing, since only a checkpoint has a tokenizer or a processor."""

    @property
    def typical_shape(self) -> Shape:
        """The shape for which TensorRT is to tune: each axis's `opt`, or else its least size."""
        return {name: axis.opt or axis.low for name, axis in self.space.axes.items()}

    @computed_once
    def facts(self) -> Facts:
        """The inputs and outputs as the file declares them, with the entry's ranges."""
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
        """Return the entry's range for each dynamic axis. Raise `Unjudged` if it lacks one."""
        used = []
        for name, value in outline.inputs.items():
            used += [axis for axis in axis_names(name, value) if axis]
        if missing := [axis for axis in used if axis not in self.entry.axes]:
            title = f"{self.entry.where('axes')} gives no range for {missing[0]!r}"
            line = self.entry.line_with("axes", dict.fromkeys(missing, _EXAMPLE_RANGE))
            raise Unjudged(title, [f"Write your own sizes, as in {line}"], blocking=True)
        return {"batch": Axis(1, 1)} | {axis: Axis.of(self.entry.axes[axis]) for axis in used}

    def _require_sizes_that_run(self, inputs: dict[str, Tensor], space: Space) -> None:
        """Raise `Unjudged` unless the file runs at the least and the greatest sizes of `axes`.

        Without the model, a size that the file refuses may as well be the entry's mistake.
        """
        assert self.entry.supplied is not None
        has_dynamic_axes = any(any(tensor.axes) for tensor in inputs.values())
        if not has_dynamic_axes:
            return
        try:
            runner = OnnxRuntimeRunner(self.entry.supplied, session_options(self.run.threads, True))
        except RuntimeFault as fault:  # The test that loads the file reports it.
            log_giving_up("trying the file at the ends of `axes`", fault)
            return
        for shape in (next(space.corners()), space.largest):
            zeros = {
                name: np.zeros(tensor.dims_at(shape), tensor.dtype)
                for name, tensor in inputs.items()
            }
            try:
                runner.run(zeros)
            except RuntimeFault as fault:
                raise_if_the_machines_fault(str(fault))
                title = f"{self.entry.where('axes')}: the file does not run {describe_shape(shape)}"
                advice = "Write the sizes that it was exported for."
                raise Unjudged(title, [str(fault), advice], blocking=True) from None


def _tensor(value: Declared, axes: list[str | None]) -> Tensor:
    """Describe a tensor that the file declares, with a size of 1 for each dynamic dimension."""
    dims = tuple(dim if isinstance(dim, int) else 1 for dim in value.dims or ())
    return Tensor(tuple(axes or [None] * len(dims)), dims, value.dtype)
