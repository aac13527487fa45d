"""Turns a case into padded arrays, and back into rows.

The task makes one row at a time, by generating it or by encoding a raw input. The rows are then
padded to the batch's shape. The part of a row that is not padding is called live.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qualify.cache.digest import digest
from qualify.calls import has_batch, with_derived, without_batch
from qualify.cases.case import Case
from qualify.cases.space import Space
from qualify.errors import Unjudged, brief
from qualify.portable.arrays import Arrays, Shape
from qualify.task import Axes, Row, Task

# A content such as "x * 10" is natural content with one input multiplied or shifted.
_CHANGED_INPUT = re.compile(r"(?P<input>.+) (?P<operator>[*+]) (?P<operand>\S+)")


@dataclass
class Batch:
    """The padded arrays of one case, and where their padding is."""

    inputs: Arrays
    implied: Arrays  # Inputs that a file may take, and PyTorch makes for itself.
    shape: Shape
    rows: list[Shape]  # Each row's live sizes, along the axes of inputs and outputs.
    padded_left: list[str]  # The axes whose padding comes first.
    truncated: int  # How many raw inputs the task cut short.

    def live_part(self, axes: Axes, row: int) -> tuple[Any, ...]:
        """Return the slices that cut the padding from one row of a tensor with these axes."""
        sizes = self.rows[row]
        slices = []
        for axis in without_batch(axes):
            size = sizes.get(axis or "")  # None, which slices nothing off, for a fixed axis.
            if size and axis in self.padded_left:
                slices.append(slice(-size, None))
            else:
                slices.append(slice(size))
        return tuple(slices)

    def row_of(self, name: str, axes: Axes, row: int) -> np.ndarray:
        """Return one row of an input, unpadded. All rows share an input without a batch axis."""
        array = self.inputs[name][row] if has_batch(axes) else self.inputs[name]
        return np.asarray(array)[self.live_part(axes, row)]

    def valid(self, axes: Axes, shape: tuple[int, ...]) -> np.ndarray:
        """Return a mask that is True where a tensor of this shape holds no padding.

        The mask broadcasts to the tensor: it has size 1 along the axes that are never padded.
        """
        padded = [index for index, axis in enumerate(axes) if axis in self.rows[0]]
        if not padded or axes[0] != "batch":
            return np.array(True)
        dims = [size if index in (0, *padded) else 1 for index, size in enumerate(shape)]
        mask = np.zeros(dims, bool)
        for row in range(len(self.rows)):
            mask[(row, *self.live_part(axes, row))] = True
        return mask


def build_batch(task: Task, case: Case) -> Batch:
    """Have the task make the case's rows, and pad them into one array for each input."""
    space = Space.of(task)
    task.truncated_samples = 0
    if case.shape:
        if case.shape.keys() == task.axes.keys() - set(space.area):  # A picture of any size.
            case = replace(case, shape=space.usual | dict(case.shape))
        shape = dict(case.shape)
        rows = _generated_rows(task, case)
    else:
        shape, rows = _shape_and_rows_of(task, space, case.inputs)
    live_sizes = []
    for row in rows:
        sizes = _sizes(task, row)
        live_sizes.append(sizes | task.sizes_of_output_axes(sizes))
    batch = Batch(
        inputs={},
        implied={},
        shape={axis: shape[axis] for axis in task.axes},
        rows=live_sizes,
        padded_left=_axes_padded_left(task, space),
        truncated=task.truncated_samples,
    )
    padded_sizes = with_derived(shape, task.derived_axes)
    for name in task.inputs:
        batch.inputs[name] = _padded_input(task, name, rows, batch, padded_sizes)
    batch.implied = {name: task.implied_input(name, batch.inputs) for name in task.implied_inputs}
    return batch


def _shape_and_rows_of(task: Task, space: Space, samples: Sequence[Any]) -> tuple[Shape, list[Row]]:
    """Encode raw inputs, and return the least allowed shape that holds them, with its rows.

    Rows are repeated where `axes` allows no batch of their number. Rows that are beyond `axes`
    keep their size.
    """
    encoded = [_encoded(task, sample) for sample in samples]
    count = max(len(encoded), space.batch.low)
    rows = [encoded[index % len(encoded)] for index in range(count)]
    shape = {}
    for axis in task.axes:
        # A row has no size along the batch axis, which so gets the number of rows.
        longest = max(_sizes(task, row).get(axis, count) for row in rows)
        shape[axis] = max(longest, space.axes[axis].nearest(longest))
    rows += [rows[0]] * (shape["batch"] - count)
    return shape, rows


def _axes_padded_left(task: Task, space: Space) -> list[str]:
    """Return the axes that are padded at their start, and the axes that are derived from those."""
    axes = [name for name, axis in space.axes.items() if axis.pads_left]
    derived = [name for name, (other, _, _) in task.derived_axes.items() if other in axes]
    return axes + derived


def _padded_input(
    task: Task, name: str, rows: list[Row], batch: Batch, padded_sizes: Shape
) -> np.ndarray:
    """Return the array of one input. If it has no batch axis, it is taken from the first row."""
    axes = task.inputs[name]
    first = rows[0][name]
    dims = list(first.shape)
    for index, axis in enumerate(without_batch(axes)[: first.ndim]):
        dims[index] = padded_sizes.get(axis or "", dims[index])
    if not has_batch(axes):
        rows = rows[:1]
    array = np.full((len(rows), *dims), task.padding_by_input.get(name, 0), first.dtype)
    for index, row in enumerate(rows):
        array[(index, *batch.live_part(axes, index))] = row[name]
    return array if has_batch(axes) else array.reshape(dims)


def _sizes(task: Task, row: Row) -> Shape:
    """Return the size of a row's arrays along each named axis."""
    sizes = {}
    for name, axes in task.inputs.items():
        for axis, size in zip(without_batch(axes), row[name].shape):
            if axis:
                sizes[axis] = size
    return sizes


def _sizes_of_row(case: Case, index: int) -> Shape:
    """Return the live sizes that a generated case asks of one of its rows."""
    return {
        axis: case.rows[axis][index] if axis in case.rows else size
        for axis, size in case.shape.items()
        if axis != "batch"
    }


def row_alone(case: Case, index: int, space: Space) -> Case:
    """Return the smallest case whose first row is row `index` of a generated case."""
    sizes = _sizes_of_row(case, index)
    earlier_alike = sum(1 for other in range(index) if _sizes_of_row(case, other) == sizes)
    shape = space.shape(1, sizes)
    rows = {axis: [size] * shape["batch"] for axis, size in sizes.items()}
    return replace(case, shape=shape, rows=rows, first_row=case.first_row + earlier_alike)


def _generated_rows(task: Task, case: Case) -> list[Row]:
    """Have the task generate each row of a case that has a `shape`."""
    if set(case.shape) != set(task.axes):
        raise Unjudged(f"{case} must give these axes: {', '.join(task.axes)}")
    known = [*task.row_contents, *task.stress_contents]
    change = _CHANGED_INPUT.fullmatch(case.content)
    if change and change["input"] not in task.inputs:
        change = None
    content = "natural" if change else case.content
    if content not in known and not content.startswith("tokens:"):
        raise Unjudged(f"{case} must have one of these contents: {', '.join(known)}")
    rows = []
    seen: Counter[str] = Counter()
    for index in range(case.shape["batch"]):
        sizes = with_derived(_sizes_of_row(case, index), task.derived_axes)
        # A row depends on its sizes and not on its place, so other batches can reuse it.
        key = digest(sizes, case.seed)
        seen[key] += 1
        try:
            rng = np.random.default_rng([int(key, 16), case.first_row + seen[key]])
            row = task.generate(sizes, content, rng)
            row = {name: np.asarray(row[name]) for name in task.inputs}
            if change:
                row[change["input"]] = _changed(row[change["input"]], change)
            if _sizes(task, row) != sizes:
                raise ValueError(f"it made a row of {_sizes(task, row)}")
        except Exception as error:
            title = f"{type(task).__name__}.generate() cannot make a row of {sizes}"
            raise Unjudged(title, [brief(error)], cause="generate") from None
        rows.append(row)
    return rows


def _changed(values: np.ndarray, change: re.Match[str]) -> np.ndarray:
    """Return the values multiplied or shifted, as a content such as "x * 10" says."""
    operand = float(change["operand"])
    return np.asarray(values * operand if change["operator"] == "*" else values + operand)


def _encoded(task: Task, sample: Any) -> Row:
    """Have the task turn one raw input into a row."""
    try:
        row = task.encode(sample)
        return {name: np.asarray(row[name]) for name in task.inputs}
    except Exception as error:
        why = brief(error).replace(str(sample), "...")  # A log must not hold its content.
        raise Unjudged("An input cannot be encoded", [why], cause="encode") from None
