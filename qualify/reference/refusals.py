"""Finds out why PyTorch refuses a shape."""

from collections.abc import Callable

from qualify.cases.space import Space
from qualify.config.entry import Entry
from qualify.errors import Unjudged
from qualify.portable.arrays import Shape, describe_shape

Accepts = Callable[[Shape], bool]

_ROUND_SIZES = (64, 224, 96, 256, 120)  # Between them, a multiple of any usual stride or patch.


def with_steps(refusal: Unjudged, space: Space, runs: Accepts) -> Unjudged | None:
    """The refusal with the line to write, if PyTorch runs only multiples of some number."""
    ranged = {name: axis for name, axis in space.row_axes.items() if axis.low < axis.high}
    least = {name: axis.low for name, axis in space.axes.items()}
    shapes = (
        least | {name: axis.low + -axis.low % size for name, axis in ranged.items()}
        for size in _ROUND_SIZES
    )
    base, lines = next(filter(runs, shapes), {}) if ranged else {}, []
    for name, axis in ranged.items() if base else ():
        size = base[name]
        steps = (step for step in range(1, min(size, 256) + 1) if size % step == 0)
        step = next((step for step in steps if runs(base | {name: size + step})), 1)
        if (axis.step % step or axis.low % step) and not runs(base | {name: size + step + 1}):
            low = axis.low + -axis.low % step
            high = max(low, axis.high // step * step)
            lines.append(f"{name} = {{ min = {low}, max = {high}, step = {step} }}")
    advice = f"It runs only multiples. In `axes`, write {', '.join(lines)}"
    return (
        Unjudged(refusal.title, [refusal.facts[0], advice], cause="axes", blocking=True)
        if lines
        else None
    )


def first_refusal(refusal: Unjudged, entry: Entry, space: Space, runs: Accepts) -> Unjudged:
    """PyTorch refused the first batch. `axes` is to blame only if another shape runs."""
    if stepped := with_steps(refusal, space, runs):
        return stepped
    for tokens in (1, 32, 224):
        shape = space.shape(1, {a: axis.size_of(tokens) for a, axis in space.row_axes.items()})
        if runs(shape):
            facts = [*refusal.facts, f"It does run {describe_shape(shape)}."]
            return Unjudged(refusal.title, facts, cause="axes", blocking=True)
    title = f"{entry.where('task')}: PyTorch ran no shape that was tried as {entry.task}"
    advice = "Check that the task fits the checkpoint, or write your own (module:Class)."
    return Unjudged(title, [refusal.facts[0], advice], cause="axes", blocking=True)
