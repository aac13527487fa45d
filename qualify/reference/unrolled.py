"""A task that carries state, seen as one whose inputs and outputs have an axis of steps.

So cases, limits and shrinking know nothing of loops.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from qualify.calls import STEPS, Axes, Call, Wiring, in_order
from qualify.errors import Unjudged, brief
from qualify.portable.arrays import Arrays, Shape
from qualify.task import Axis, Output, Row, Task

_DEFAULT_STEPS = (1, 1000)


def unrolled(task: Task) -> Task:
    """Messages name a task by its class, so this one takes the user's name."""
    kind = type(task)
    named: type[Unrolled] = type(kind.__name__, (Unrolled,), {"__module__": kind.__module__})
    return named(task)


def _stepped(axes: Axes) -> Axes:
    return (*axes[:1], STEPS, *axes[1:])


def _output(one: Output) -> Output:
    moves = one.class_axis is not None and one.class_axis > 0
    return replace(
        one, axes=_stepped(one.axes), class_axis=one.class_axis and one.class_axis + moves
    )


class Unrolled(Task):
    def __init__(self, one: Task) -> None:
        own = vars(Unrolled)
        shared = (name for name in dir(Task) if not (name.startswith("_") or name in own))
        vars(self).update({name: getattr(one, name) for name in shared})
        self._one, self._names = one, [*one.outputs, *one.carried.values()]
        self.inputs = {name: _stepped(axes) for name, axes in one.inputs.items()}
        self.outputs = {name: _output(output) for name, output in one.outputs.items()}
        steps = replace(Axis.of(one.axes.get(STEPS, _DEFAULT_STEPS)), counts_calls=True)
        self.axes = one.axes | {STEPS: steps}
        self.implied_inputs = dict.fromkeys(
            one.carried, "its first value, which known_answer/ holds"
        )
        self.rows_ignore_padding = False

    def generate(self, sizes: dict[str, int], content: str, rng: np.random.Generator) -> Row:
        own = {axis: size for axis, size in sizes.items() if axis != STEPS}
        frames = [self._one.generate(own, content, rng) for _ in range(sizes[STEPS])]
        return {name: np.stack([frame[name] for frame in frames]) for name in self.inputs}

    def encode(self, sample: Any) -> Row:
        """A whole stream, with its steps first. A lone frame is a stream of one."""
        row, most = self._one.encode(sample), Axis.of(self.axes[STEPS]).high
        row = {n: np.asarray(row[n]) for n in self.inputs}
        row = {n: a[None] if a.ndim == np.ndim(self._frame[n]) else a for n, a in row.items()}
        self.truncated_samples += any(len(array) > most for array in row.values())
        return {name: array[:most] for name, array in row.items()}

    @cached_property
    def _frame(self) -> Row:
        least = {a: Axis.of(axis).low for a, axis in self.axes.items() if a not in ("batch", STEPS)}
        return self._one.generate(least, "natural", np.random.default_rng(0))

    def _start(self, batch: int) -> Arrays:
        carried = list(self._one.carried)
        try:
            given = self._one.start(batch)
            if isinstance(given, Mapping):
                given = [given[name] for name in carried]
            values = given if isinstance(given, list | tuple) else [given]
            arrays = (np.array(v.detach() if hasattr(v, "detach") else v) for v in values)
            found = dict(zip(carried, arrays, strict=True))
        except Exception as error:
            title = f"{type(self).__name__}.start() must give a first value for each of {carried}"
            raise Unjudged(title, [brief(error)], blocking=True) from None
        return {n: a.astype(np.float32) if a.dtype == float else a for n, a in found.items()}

    def implied_input(self, name: str, inputs: Row) -> np.ndarray:
        return self._start(len(next(iter(inputs.values()))))[name]

    def steps(self, model: Any, inputs: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """What each step returns, by name."""
        import torch

        batch, count = next(iter(inputs.values())).shape[:2]
        state = {name: torch.from_numpy(array) for name, array in self._start(batch).items()}
        for frame in zip(*(tensor.unbind(1) for tensor in inputs.values())) if count else ():
            results = self._one.forward(model, dict(zip(inputs, frame)) | state)
            named = dict(zip(self._names, in_order(results, self._names, self)))
            state = {name: named[output] for name, output in self._one.carried.items()}
            # The next step may change its state in place, and an output can be that state.
            yield {name: tensor.clone() for name, tensor in named.items()}

    def forward(self, model: Any, inputs: dict[str, Any]) -> Any:
        import torch

        steps = [[named[name] for name in self.outputs] for named in self.steps(model, inputs)]
        stacked = (torch.stack(column, dim=1) for column in zip(*steps))
        return [tensor[..., None] if tensor.ndim == 2 else tensor for tensor in stacked]

    def calls(self, model: Any, example: Row) -> list[Call]:
        import torch

        one, spans = self._one, dict[str, list[int]]()
        inputs, outputs = dict(one.inputs), {name: out.axes for name, out in one.outputs.items()}
        ranges = {name: Axis.of(axis) for name, axis in self.axes.items()}
        ends = [{name: (a.low, a.high)[end] for name, a in ranges.items()} for end in (0, 1)]
        few, many = (self._shapes_of_state(model, sizes) for sizes in ends)
        batches = [sizes["batch"] for sizes in ends]
        for name, result in one.carried.items():
            axes: list[str | None] = []
            for at, (small, large) in enumerate(zip(few[name].T, many[name].T)):
                low, high = int(min(*small, *large)), int(max(*small, *large))
                is_batch = low < high and [{*small}, {*large}] == [{size} for size in batches]
                axes.append("batch" if is_batch else f"{name}_{at}" if low < high else None)
                if low < high and not is_batch:
                    spans[f"{name}_{at}"] = [low, int(small.max()), high]
            inputs[name] = tuple(axes)
            outputs[result] = tuple(f"new_{axis}" if axis in spans else axis for axis in axes)
        # An empty or all-zero state would leave a poor trace.
        tensors = {name: torch.from_numpy(array[:, [0, 0]]) for name, array in example.items()}
        *_, last = self.steps(model, tensors)
        state = {name: last[result].numpy() for name, result in one.carried.items()}
        given = {name: np.ascontiguousarray(array[:, 0]) for name, array in example.items()} | state
        wiring = Wiring(carried=dict(one.carried), spans=spans)
        return [Call(inputs, outputs, given, one.forward_for_export, wiring)]

    def _shapes_of_state(self, model: Any, sizes: Shape) -> dict[str, np.ndarray]:
        """Each carried input's, a line a step. One that has stood still may grow again."""
        import torch

        own = {axis: size for axis, size in sizes.items() if axis != "batch"}
        frame = self.generate(own | {STEPS: 1}, "natural", np.random.default_rng(0))
        lead = sizes["batch"], Axis.of(self.axes[STEPS]).high - 1
        stream = {n: torch.from_numpy(a).expand(*lead, *a.shape[1:]) for n, a in frame.items()}
        seen = [[array.shape for array in self._start(sizes["batch"]).values()]]
        for named in self.steps(model, stream):
            seen.append([tuple(named[result].shape) for result in self._one.carried.values()])
            if list(map(len, seen[-1])) != list(map(len, seen[0])):
                title = f"{type(self).__name__}.start() gives shapes {seen[0]}"
                raise Unjudged(title, [f"forward() returns {seen[-1]} for them."], blocking=True)
        return {name: np.array(shapes) for name, shapes in zip(self._one.carried, zip(*seen))}
