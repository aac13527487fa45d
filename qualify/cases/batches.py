"""Turns a case into padded arrays, and back into rows."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from qualify.cases.case import Case, digest
from qualify.cases.space import Shape
from qualify.device.rules import Arrays
from qualify.errors import Unjudged, brief
from qualify.tasks.base import Row, Task

Axes = tuple[str | None, ...]


@dataclass
class Batch:
    inputs: Arrays
    shape: Shape
    rows: list[Shape]  # Each row's live sizes, along the axes of inputs and outputs.
    truncated: int = 0


def build_batch(task: Task, case: Case) -> Batch:
    task._truncated = 0
    if case.shape:
        shape, rows = dict(case.shape), _generated(task, case)
    else:
        rows = [_encoded(task, sample) for sample in case.inputs]
        shape = {axis: low for axis, (low, _) in task.axes.items()}
        rows = [rows[at % len(rows)] for at in range(max(len(rows), shape["batch"]))]
    sizes = [_sizes(task, row) for row in rows]
    shape = {a: max(shape[a], *(size.get(a, len(rows)) for size in sizes)) for a in task.axes}
    inputs = {}
    for name, axes in task.inputs.items():
        arrays = [row[name] for row in rows]
        dims = [
            shape.get(axis or "", size)
            for axis, size in zip(_all(axes[1:], arrays[0]), arrays[0].shape)
        ]
        padded = np.full((len(rows), *dims), task._traits.padding.get(name, 0), arrays[0].dtype)
        for at, array in enumerate(arrays):
            padded[(at, *live_part(axes, sizes[at], task._traits.pads_left))] = array
        inputs[name] = padded
    sizes = [size | task._derived_sizes(size) for size in sizes]
    return Batch(inputs, shape, sizes, task._truncated)


def live_part(axes: Axes, sizes: Shape, pads_left: bool) -> tuple[Any, ...]:
    """The slices that cut the padding from one row of a tensor with these axes."""
    live = [sizes.get(axis or "") for axis in axes[1:]]
    return tuple(slice(-size, None) if size and pads_left else slice(size) for size in live)


def valid_mask(axes: Axes, shape: tuple[int, ...], batch: Batch, pads_left: bool) -> np.ndarray:
    """True where a tensor of this shape holds no padding. It has size 1 along unpadded axes."""
    padded = [at for at, axis in enumerate(axes) if axis in batch.rows[0]]
    if not padded or axes[0] != "batch":
        return np.array(True)
    mask = np.zeros([size if at in (0, *padded) else 1 for at, size in enumerate(shape)], bool)
    for at, sizes in enumerate(batch.rows):
        mask[(at, *live_part(axes, sizes, pads_left))] = True
    return mask


def _all(axes: Axes, array: np.ndarray) -> Axes:
    return (*axes, *[None] * (array.ndim - len(axes)))


def _sizes(task: Task, row: Row) -> Shape:
    return {
        axis: size
        for name, axes in task.inputs.items()
        for axis, size in zip(axes[1:], row[name].shape)
        if axis
    }


def _generated(task: Task, case: Case) -> list[Row]:
    if set(case.shape) != set(task.axes):
        raise Unjudged(f"{case} must give these axes: {', '.join(task.axes)}")
    known = [*task._traits.contents, *task._traits.stress_contents]
    if case.content not in known and not case.content.startswith("tokens:"):
        raise Unjudged(f"{case} must have one of these contents: {', '.join(known)}")
    rows = []
    seen: Counter[str] = Counter()
    for at in range(case.shape["batch"]):
        sizes = {
            axis: case.rows[axis][at] if axis in case.rows else size
            for axis, size in case.shape.items()
            if axis != "batch"
        }
        # A row depends on its sizes and not on its place, so other batches can reuse it.
        key = digest(sizes, case.seed)
        seen[key] += 1
        try:
            row = task.generate(
                sizes, case.content, np.random.default_rng([int(key, 16), seen[key]])
            )
            row = {name: np.asarray(row[name]) for name in task.inputs}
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
        title = f"The sample {str(sample)[:160]!r} cannot be encoded. Mend or remove it."
        raise Unjudged(title, [brief(error)], cause="encode") from None
