"""Finds which axes of a model's outputs follow which axes of its inputs, by running it."""

from collections.abc import Callable, Mapping

import numpy as np

from qualify.calls import Axes, with_derived
from qualify.portable.arrays import Arrays, Shape
from qualify.task import Axis
from qualify.tasks._module.layout import Layout
from qualify.tasks._module.running import Caller

MakeRow = Callable[[Shape, np.random.Generator], Arrays]
_TYPICAL_SIZE = 37  # Small enough to be quick, and unlike the widths of layers.


def output_axes(
    caller: Caller, layout: Layout, axes: Mapping[str, Axis], make_row: MakeRow
) -> dict[str, Axes]:
    """The axes of each output, found by changing one input axis at a time.

    Raises what the model raises, if it runs none of the shapes that are tried.
    """
    rng = np.random.default_rng(0)
    least = {name: axis.low for name, axis in axes.items()}
    shapes = [least, least]  # The second shows sizes that depend on values.
    for name, axis in axes.items():
        larger = axis.low + 1 if name == "batch" else max(_TYPICAL_SIZE, 2 * axis.low)
        if axis.low < axis.high:
            shapes.append(least | {name: axis.nearest(larger)})

    runs: list[tuple[Shape, Arrays]] = []
    for shape in shapes:
        call = layout.call_of([make_row(shape, rng) for _ in range(shape.get("batch", 1))])
        if (outputs := caller.outputs_if_it_runs(call)) is not None:
            runs.append((with_derived(shape, layout.derived_axes), outputs))
    if not runs:
        caller.outputs(call)
    names = list(runs[0][1])
    if not names:
        raise ValueError("forward() returns no tensor")
    if any(list(outputs) != names for _, outputs in runs):
        raise ValueError("forward() returns other tensors for other inputs, which no file can do")
    return {name: _axes_of(name, runs, axes) for name in names}


def _axes_of(name: str, runs: list[tuple[Shape, Arrays]], ranges: Mapping[str, Axis]) -> Axes:
    """One output's axes. A dimension whose sizes are those of an input axis takes its name."""
    sizes_by_dim = list(zip(*(outputs[name].shape for _, outputs in runs)))
    sizes_by_axis = {axis: tuple(shape[axis] for shape, _ in runs) for axis in runs[0][0]}
    axes: list[str | None] = []
    for at, sizes in enumerate(sizes_by_dim):
        same = [axis for axis, axis_sizes in sizes_by_axis.items() if axis_sizes == sizes]
        if len(set(sizes)) > 1:
            axes.append(same[0] if same else f"{name}_{at}")
        elif at == 0 and "batch" in same:
            axes.append("batch")
        else:
            # Padding is not compared, so a width that happens to equal a length must not count.
            is_plain = at == 1 and len(sizes_by_dim) > 2 and sizes_by_dim.count(sizes) == 1
            padded = [axis for axis in same if axis in ranges and ranges[axis].shortest_row]
            axes.append(padded[0] if padded and is_plain else None)
    return tuple(axes)
