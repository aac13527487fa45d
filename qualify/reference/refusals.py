"""Explains why PyTorch refuses a shape, by trying others.

A common reason is a model that runs only multiples of its stride, such as 32 pixels. The user is
then given the line to write in `axes`.
"""

from collections.abc import Callable

from qualify.cases.space import Space
from qualify.config.entry import Entry
from qualify.errors import Unjudged
from qualify.portable.arrays import Shape, describe_shape
from qualify.task import Axis

Accepts = Callable[[Shape], bool]  # Whether PyTorch can run a shape.

_ROUND_SIZES = (64, 224, 96, 256, 120)  # Between them, a multiple of any usual stride or patch.
_LARGEST_STEP = 256  # No larger `Axis.step` is looked for.
_OTHER_LENGTHS = (1, 32, 224)  # In tokens. A task that runs none of these hardly fits its model.


def advise_multiples(refusal: Unjudged, space: Space, runs: Accepts) -> Unjudged | None:
    """Return the refusal with the `axes` to write if PyTorch runs only multiples, or else None."""
    ranged_axes = {name: axis for name, axis in space.row_axes.items() if axis.low < axis.high}
    if not ranged_axes:
        return None
    working_shape = _round_shape_that_runs(space, ranged_axes, runs)
    if not working_shape:
        return None
    lines = []
    for name, axis in ranged_axes.items():
        step = _least_step(working_shape, name, runs)
        if axis.step % step == 0 and axis.low % step == 0:
            continue  # `axes` already allows only multiples.
        off_the_grid = working_shape | {name: working_shape[name] + step + 1}
        if not runs(off_the_grid):
            low = _rounded_up(axis.low, step)
            high = max(low, axis.high // step * step)
            lines.append(f"{name} = {{ min = {low}, max = {high}, step = {step} }}")
    if not lines:
        return None
    advice = f"It runs only multiples. In `axes`, write {', '.join(lines)}"
    return Unjudged(refusal.title, [refusal.facts[0], advice], cause="axes", blocking=True)


def _round_shape_that_runs(
    space: Space, ranged_axes: dict[str, Axis], runs: Accepts
) -> Shape | None:
    """Return a small shape of round sizes that PyTorch runs, or None if none is found."""
    least = {name: axis.low for name, axis in space.axes.items()}
    for size in _ROUND_SIZES:
        shape = least | {name: _rounded_up(axis.low, size) for name, axis in ranged_axes.items()}
        if runs(shape):
            return shape
    return None


def _least_step(working_shape: Shape, axis_name: str, runs: Accepts) -> int:
    """Return the least divisor of an axis's size by which it can grow and still run, or else 1."""
    size = working_shape[axis_name]
    for step in range(1, min(size, _LARGEST_STEP) + 1):
        if size % step == 0 and runs(working_shape | {axis_name: size + step}):
            return step
    return 1


def _rounded_up(size: int, multiple: int) -> int:
    return size + (-size) % multiple


def explain_first_refusal(refusal: Unjudged, entry: Entry, space: Space, runs: Accepts) -> Unjudged:
    """Return the error to raise when PyTorch refuses the very first batch.

    `axes` is to blame only if another shape runs. Otherwise the task is.
    """
    if with_advice := advise_multiples(refusal, space, runs):
        return with_advice
    for tokens in _OTHER_LENGTHS:
        row_sizes = {name: axis.size_of(tokens) for name, axis in space.row_axes.items()}
        shape = space.shape(1, row_sizes)
        if runs(shape):
            facts = [*refusal.facts, f"It does run {describe_shape(shape)}."]
            return Unjudged(refusal.title, facts, cause="axes", blocking=True)
    title = f"{entry.where('task')}: PyTorch ran no shape that was tried as {entry.task}"
    advice = "Check that the task fits the checkpoint, or write your own (module:Class)."
    return Unjudged(title, [refusal.facts[0], advice], cause="axes", blocking=True)
