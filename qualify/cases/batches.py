"""Turns a case into padded arrays, and back into rows."""

import re
from collections import Counter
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

_CHANGED = re.compile(r"(.+) ([*+]) (\S+)")  # Natural content with one input changed: "x * 10".


@dataclass
class Batch:
    inputs: Arrays
    implied: Arrays  # Inputs that a file may take, and PyTorch makes for itself.
    shape: Shape
    rows: list[Shape]  # Each row's live sizes, along the axes of inputs and outputs.
    padded_left: list[str]
    truncated: int

    def live_part(self, axes: Axes, row: int) -> tuple[Any, ...]:
        """The slices that cut the padding from one row of a tensor with these axes."""
        sizes = self.rows[row]
        live = [(sizes.get(axis or ""), axis in self.padded_left) for axis in without_batch(axes)]
        return tuple(slice(-size, None) if size and left else slice(size) for size, left in live)

    def row_of(self, name: str, axes: Axes, row: int) -> np.ndarray:
        """One row of an input, without its padding. All rows share one that has no batch axis."""
        array = self.inputs[name][row] if has_batch(axes) else self.inputs[name]
        return np.asarray(array)[self.live_part(axes, row)]

    def valid(self, axes: Axes, shape: tuple[int, ...]) -> np.ndarray:
        """True where a tensor of this shape holds no padding. Unpadded axes have size 1."""
        padded = [at for at, axis in enumerate(axes) if axis in self.rows[0]]
        if not padded or axes[0] != "batch":
            return np.array(True)
        mask = np.zeros([size if at in (0, *padded) else 1 for at, size in enumerate(shape)], bool)
        for row in range(len(self.rows)):
            mask[(row, *self.live_part(axes, row))] = True
        return mask


def build_batch(task: Task, case: Case) -> Batch:
    task.truncated_samples, space = 0, Space.of(task)
    if case.shape:
        if case.shape.keys() == task.axes.keys() - set(space.area):  # A picture of any size.
            case = replace(case, shape=space.usual | dict(case.shape))
        shape, rows = dict(case.shape), _generated(task, case)
    else:
        rows = [_encoded(task, sample) for sample in case.inputs]
        rows = [rows[at % len(rows)] for at in range(max(len(rows), space.batch.low))]
        longest = {a: max(_sizes(task, row).get(a, len(rows)) for row in rows) for a in task.axes}
        shape = {a: max(n, space.axes[a].nearest(n)) for a, n in longest.items()}
        rows += rows[:1] * (shape["batch"] - len(rows))
    sizes = [(size := _sizes(task, row)) | task.sizes_of_output_axes(size) for row in rows]
    left = [name for name, axis in space.axes.items() if axis.pads_left]
    left += [name for name, (other, _, _) in task.derived_axes.items() if other in left]
    batch = Batch({}, {}, {a: shape[a] for a in task.axes}, sizes, left, task.truncated_samples)
    padded = with_derived(shape, task.derived_axes)
    for name, axes in task.inputs.items():
        first, row_axes = rows[0][name], without_batch(axes)
        dims = [padded.get(axis or "", n) for axis, n in zip(_all(row_axes, first), first.shape)]
        own = rows if has_batch(axes) else rows[:1]
        array = np.full((len(own), *dims), task.padding_by_input.get(name, 0), first.dtype)
        for at, row in enumerate(own):
            array[(at, *batch.live_part(axes, at))] = row[name]
        batch.inputs[name] = array if has_batch(axes) else array.reshape(dims)
    batch.implied = {name: task.implied_input(name, batch.inputs) for name in task.implied_inputs}
    return batch


def _all(axes: Axes, array: np.ndarray) -> Axes:
    return (*axes, *[None] * (array.ndim - len(axes)))


def _sizes(task: Task, row: Row) -> Shape:
    return {
        axis: size
        for name, axes in task.inputs.items()
        for axis, size in zip(without_batch(axes), row[name].shape)
        if axis
    }


def _sizes_of_row(case: Case, at: int) -> Shape:
    return {
        axis: case.rows[axis][at] if axis in case.rows else size
        for axis, size in case.shape.items()
        if axis != "batch"
    }


def row_alone(case: Case, at: int, space: Space) -> Case:
    """The smallest batch whose first row is that row of a generated case."""
    sizes = _sizes_of_row(case, at)
    earlier = sum(_sizes_of_row(case, other) == sizes for other in range(at))
    shape = space.shape(1, sizes)
    rows = {axis: [size] * shape["batch"] for axis, size in sizes.items()}
    return replace(case, shape=shape, rows=rows, first_row=case.first_row + earlier)


def _generated(task: Task, case: Case) -> list[Row]:
    if set(case.shape) != set(task.axes):
        raise Unjudged(f"{case} must give these axes: {', '.join(task.axes)}")
    known = [*task.row_contents, *task.stress_contents]
    changed = _CHANGED.fullmatch(case.content)
    content = "natural" if changed and changed[1] in task.inputs else case.content
    if content not in known and not content.startswith("tokens:"):
        raise Unjudged(f"{case} must have one of these contents: {', '.join(known)}")
    rows = []
    seen: Counter[str] = Counter()
    for at in range(case.shape["batch"]):
        sizes = with_derived(_sizes_of_row(case, at), task.derived_axes)
        # A row depends on its sizes and not on its place, so other batches can reuse it.
        key = digest(sizes, case.seed)
        seen[key] += 1
        try:
            rng = np.random.default_rng([int(key, 16), case.first_row + seen[key]])
            row = task.generate(sizes, content, rng)
            row = {name: np.asarray(row[name]) for name in task.inputs}
            if changed and content != case.content:
                values, by = row[changed[1]], float(changed[3])
                row[changed[1]] = np.asarray(values * by if changed[2] == "*" else values + by)
            if _sizes(task, row) != sizes:
                raise ValueError(f"it made a row of {_sizes(task, row)}")
        except Exception as error:
            title = f"{type(task).__name__}.generate() cannot make a row of {sizes}"
            raise Unjudged(title, [brief(error)], cause="generate") from None
        rows.append(row)
    return rows


def _encoded(task: Task, sample: Any) -> Row:
    try:
        row = task.encode(sample)
        return {name: np.asarray(row[name]) for name in task.inputs}
    except Exception as error:
        why = brief(error).replace(str(sample), "...")  # A log must not hold its content.
        raise Unjudged("An input cannot be encoded", [why], cause="encode") from None
