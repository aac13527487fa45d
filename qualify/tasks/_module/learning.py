"""Learns a model's axes from example calls, and tries the model where the calls leave a doubt.

A dimension is known by its sizes over the calls. If two calls pass pictures of [1, 3, 32, 48] and
[1, 3, 64, 48], only the third dimension varies, so it becomes an axis from 32 to 64. Dimensions
whose sizes are equal in every call are one axis.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qualify.portable.arrays import Arrays, Shape
from qualify.portable.judge.constants import FP32_RTOL
from qualify.task import Axis
from qualify.tasks._module.arguments import unique
from qualify.tasks._module.layout import Dim, Layout, formula
from qualify.tasks._module.mixing import Mixer
from qualify.tasks._module.padding import find_masks, padding_value
from qualify.tasks._module.running import Caller

MOST_ROWS_IN_A_BATCH = 1024  # A longer first axis holds points or pixels.
_STEPS_TRIED = 3

Sizes = tuple[int, ...]  # Of one dimension, in each of the calls.


@dataclass(frozen=True)
class Learnt:
    """What the calls showed: the inputs' layout, each axis's range, and notes for the user."""

    layout: Layout
    axes: dict[str, Axis]
    calls: Sequence[Arrays]  # Those that fit the layout.
    notes: Sequence[str] = ()


def learn(caller: Caller, calls: Sequence[Arrays]) -> Learnt:
    """The layout and the ranges that these calls show. The model must run each of them."""
    layout, sizes = _name_the_axes(calls, _batch_sizes(caller, calls))
    probe = _SizeProbe(caller, calls, layout, sizes)
    varying = [axis for axis in sizes if axis != "batch" and len(set(sizes[axis])) > 1]
    dependent = [axis for axis in varying if not probe.changes_alone(axis)]
    layout = _with_formulas(layout, sizes, dependent)

    probe = _SizeProbe(caller, calls, layout, sizes)
    free = [axis for axis in varying if axis in layout.free_axes]
    # These cannot change alone, and follow no other axis by a formula.
    stuck = [axis for axis in free if axis in dependent and not probe.changes_alone(axis)]
    if stuck:
        return _learn_at_one_size(caller, calls, {axis: sizes[axis] for axis in stuck})
    axes = {axis: Axis(min(sizes[axis]), max(sizes[axis])) for axis in layout.free_axes}
    for axis in free:
        axes[axis] = replace(axes[axis], step=probe.least_step(axis))
    return Learnt(layout, axes, calls)


def _learn_at_one_size(caller: Caller, calls: Sequence[Arrays], stuck: dict[str, Sizes]) -> Learnt:
    """Keep the calls that have the commonest sizes along axes whose rule is not known."""
    all_sizes = list(zip(*stuck.values()))
    ((commonest, count),) = Counter(all_sizes).most_common(1)
    note = (
        f"{' and '.join(stuck)} vary by a rule that was not found, so they stay at "
        f"{' and '.join(map(str, commonest))}, and {len(calls) - count} calls are left out."
    )
    found = learn(
        caller, [call for call, dim_sizes in zip(calls, all_sizes) if dim_sizes == commonest]
    )
    return replace(found, notes=[note, *found.notes])


def _sizes_at(calls: Sequence[Arrays], name: str, dim: int) -> Sizes:
    return tuple(call[name].shape[dim] for call in calls)


def _batch_sizes(caller: Caller, calls: Sequence[Arrays]) -> Sizes | None:
    """The size of each call's batch, or None if no input's first axis is one."""
    firsts = [_sizes_at(calls, name, 0) for name, array in calls[0].items() if array.ndim]
    for sizes in dict.fromkeys(firsts):
        if max(sizes) <= MOST_ROWS_IN_A_BATCH and _rows_are_apart(caller, calls, sizes):
            return sizes
    return None


def _rows_are_apart(caller: Caller, calls: Sequence[Arrays], sizes: Sizes) -> bool:
    """Whether an output has a row for each of the inputs' rows, which no other row affects."""
    count = min((size for size in sizes if size > 1), default=1)
    call = calls[sizes.index(count)]
    batched = [name for name in call if call[name].ndim and _sizes_at(calls, name, 0) == sizes]
    before = caller.outputs(call)
    by_row = [name for name, array in before.items() if array.shape[:1] == (count,)]

    def stands_alone(row: int) -> bool:
        copies = call | {name: call[name][[row] * count] for name in batched}
        after = caller.outputs_if_it_runs(copies)
        return after is not None and all(_same_row(before[n], after[n], row) for n in by_row)

    # The first step of a sequence depends on no other, so the last row is tried too.
    return bool(by_row) and all(map(stands_alone, {0, count - 1}))


def _same_row(before: np.ndarray, after: np.ndarray, row: int) -> bool:
    if before.shape != after.shape:
        return False
    first, again = before[row].astype(float), after[row].astype(float)
    near = FP32_RTOL * np.abs(before[np.isfinite(before)].astype(float)).max(initial=0)
    return np.allclose(first, again, rtol=0, atol=near, equal_nan=True)


def _name_the_axes(calls: Sequence[Arrays], batch: Sizes | None) -> tuple[Layout, dict[str, Sizes]]:
    """Dimensions that have the same size in every call are one axis."""
    sizes: dict[str, Sizes] = {"batch": batch} if batch else {}
    dims: dict[str, list[Dim]] = {}
    for name, array in calls[0].items():
        all_sizes = [_sizes_at(calls, name, at) for at in range(array.ndim)]
        dims[name] = []
        for at, dim_sizes in enumerate(all_sizes):
            same = [axis for axis in sizes if sizes[axis] == dim_sizes and axis != "batch"]
            if at == 0 and dim_sizes == batch:
                dims[name].append("batch")
            elif len(set(dim_sizes)) == 1:
                dims[name].append(dim_sizes[0])
            elif same:
                dims[name].append(same[0])
            else:
                axis = _axis_name(name, array, at, all_sizes, batch)
                (axis,) = unique([f"{name}_{axis}" if axis in sizes else axis], sizes)
                sizes[axis] = dim_sizes
                dims[name].append(axis)
    _name_padded_axes(calls, dims, sizes)
    return Layout(dims), sizes


def _axis_name(
    name: str, array: np.ndarray, at: int, all_sizes: list[Sizes], batch: Sizes | None
) -> str:
    """A name for the dimension `at` of an input, whose dimensions have `all_sizes`."""
    varying = [
        dim_sizes for dim_sizes in all_sizes if len(set(dim_sizes)) > 1 and dim_sizes != batch
    ]
    if array.ndim == 4 and at:
        channels_last = at == 1 or (len(set(all_sizes[3])) == 1 and all_sizes[3][0] <= 4)
        sides = (
            ("height", "width", "channels") if channels_last else ("channels", "height", "width")
        )
        return "side" if len(varying) > len(set(varying)) else sides[at - 1]
    if array.ndim == 2 and at == 1 and array.dtype.kind != "f" and all_sizes[0] == batch:
        return "sequence"
    return f"{name}_length" if len(set(varying)) == 1 else f"{name}_{at}"


def _name_padded_axes(
    calls: Sequence[Arrays], dims: dict[str, list[Dim]], sizes: dict[str, Sizes]
) -> None:
    """Rows that are all padded to one size still have lengths of their own, so that is an axis."""
    layout = Layout(dims)
    rows = [row for call in calls for row in layout.rows_of(call)]
    for mask in find_masks(rows):
        size = rows[0][mask.name].size
        if not layout.has_batch(mask.name) or any(layout.row_axes(mask.name)):
            continue
        (axis,) = unique(["sequence"], sizes)
        sizes[axis] = (size,) * len(calls)
        for name in dims:
            if not (layout.has_batch(name) and size in dims[name][1:]):
                continue
            at = dims[name].index(size, 1)
            if padding_value(rows, mask, name, at - 1) is not None:
                dims[name][at] = axis


def _with_formulas(layout: Layout, sizes: dict[str, Sizes], dependent: list[str]) -> Layout:
    """The layout, with each axis that is a whole multiple of another written as that."""
    formulas: dict[Dim, str] = {}
    by_span = sorted(dependent, key=lambda axis: int(np.ptp(sizes[axis])))
    for at, axis in enumerate(by_span):
        for other in by_span[:at]:
            if other in formulas:
                continue
            times = int(np.ptp(sizes[axis]) // np.ptp(sizes[other]))
            rests = {size - times * base for size, base in zip(sizes[axis], sizes[other])}
            if len(rests) == 1:
                formulas.setdefault(axis, formula(other, times, rests.pop()))
    return Layout({name: [formulas.get(d, d) for d in dims] for name, dims in layout.dims.items()})


class _SizeProbe:
    """Runs the model at sizes that no call had, starting from the smallest call."""

    def __init__(
        self, caller: Caller, calls: Sequence[Arrays], layout: Layout, sizes: dict[str, Sizes]
    ) -> None:
        self._caller, self._layout, self._sizes = caller, layout, sizes
        self._mixer = Mixer([row for call in calls for row in layout.rows_of(call)], layout)
        volumes = [sum(array.size for array in call.values()) for call in calls]
        smallest = volumes.index(min(volumes))
        self._start: Shape = {axis: sizes[axis][smallest] for axis in layout.free_axes}

    def _runs(self, axis: str, size: int) -> bool:
        rng, sizes = np.random.default_rng(0), self._start | {axis: size}
        rows = [self._mixer.row(sizes, rng) for _ in range(sizes.get("batch", 1))]
        return self._caller.outputs_if_it_runs(self._layout.call_of(rows)) is not None

    def changes_alone(self, axis: str) -> bool:
        """Whether the axis can go to either end of its range while the others stay as they are."""
        ends = {min(self._sizes[axis]), max(self._sizes[axis])} - {self._start[axis]}
        return all(self._runs(axis, size) for size in sorted(ends))

    def least_step(self, axis: str) -> int:
        """The finest step that holds every recorded size, and that the model runs."""
        low, high = min(self._sizes[axis]), max(self._sizes[axis])
        coarsest = math.gcd(*(size - low for size in self._sizes[axis]))
        divisors = [step for step in range(1, coarsest) if coarsest % step == 0]
        for step in divisors:
            tried = range(low + step, high, step)[:_STEPS_TRIED]
            if all(self._runs(axis, size) for size in [*tried, high - step]):
                return step
        return coarsest
