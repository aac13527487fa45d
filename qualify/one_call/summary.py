"""Tells the caller of `qualify.check` what was learnt, and how to change it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from qualify.one_call.children import Findings
from qualify.one_call.inputs import MOST_CALLS_READ, Calls
from qualify.task import Axis
from qualify.tasks._module.layout import Layout


def summary(name: str, calls: Calls, found: Findings, table: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines to print: each input, axis and output, and then advice.

    `found` is what was learnt from the `calls`. `table` holds the keys of the entry in models.toml.
    Where a user wrote one of those, it is shown in place of what was learnt.
    """
    options = table.get("options", {})
    layout = Layout(options.get("inputs") or found.layout.dims)
    axes = {axis: Axis.of(written) for axis, written in table.get("axes", {}).items()}
    first = "the first " if calls.read == MOST_CALLS_READ else ""
    read, kept = _counted(calls.read, "call"), _counted(found.rows, "row")
    yield f"{name}: learnt from {first}{read}, and kept {kept}"

    lines = []
    for tensor, array in calls.arrays[0].items():
        lines.append(("input", tensor, _tensor(str(array.dtype), layout.dims.get(tensor, ()))))
    for constant, value in calls.form.constants.items():
        lines.append(("constant", constant, f"{value}, which is frozen into the file"))
    for axis, sizes in axes.items():
        lines.append(("axis", axis, _range(sizes) + _shared_by(axis, layout)))
    decisions = options.get("decisions", {})
    for output in options.get("outputs") or found.outputs:
        if output in found.outputs:
            dtype, shape = found.first_outputs[output]
            dims = [axis or size for axis, size in zip(found.outputs[output], shape)]
            how = "with its decision" if output in decisions else "compared by value"
            lines.append(("output", output, f"{_tensor(dtype, dims)}, {how}"))
    width = max(len(line[1]) for line in lines)
    yield from (f"  {kind:<10}{subject:<{width + 2}}{text}" for kind, subject, text in lines)
    yield from (f"  {text}" for text in (*found.notes, *_advice(layout, axes, found, decisions)))


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def _tensor(dtype: str, dims: Sequence[object]) -> str:
    return f"{dtype} [{', '.join(map(str, dims))}]"


def _range(axis: Axis) -> str:
    if axis.low == axis.high:
        return f"fixed at {axis.low:,}"
    steps = f", in steps of {axis.step}" if axis.step > 1 else ""
    return f"{axis.low:,} to {axis.high:,}{steps}"


def _shared_by(axis: str, layout: Layout) -> str:
    users = [name for name in layout.dims if axis in layout.row_axes(name)]
    return f", together in {', '.join(users[:-1])} and {users[-1]}" if len(users) > 1 else ""


def _how_to_widen(layout: Layout, index: int, size: int) -> Iterator[str]:
    """An example that turns the dimension at `index`, which is fixed at `size`, into an axis."""
    inputs = {
        name: [*dims[:index], "size", *dims[index + 1 :]]
        for name, dims in layout.dims.items()
        if index < len(dims) and dims[index] == size
    }
    if inputs:
        ranges = {"size": {"min": size, "max": 2 * size, "step": size}}
        yield "A size that no call changed is fixed. To widen one, add such calls, or name it:"
        yield f"  options={json.dumps({'inputs': inputs})}, axes={json.dumps(ranges)}"


def _advice(
    layout: Layout, axes: Mapping[str, Axis], found: Findings, decisions: Mapping[str, Any]
) -> Iterator[str]:
    batch = axes.get("batch")
    if batch and (batch.low > 1 or batch.high == 1):
        wider = json.dumps({"batch": [1, batch.high if batch.high > 1 else 8]})
        yield f"The engine will take only these batches. To widen that, pass axes={wider}"
    if found.widenable:
        yield from _how_to_widen(layout, *found.widenable)
    if not decisions:
        options = json.dumps({"decisions": {next(iter(found.outputs)): "argmax"}})
        yield f"To judge a decision too, name it, as in options={options}"
