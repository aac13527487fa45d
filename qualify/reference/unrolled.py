"""Presents a task that carries state from call to call as an ordinary task with an axis of steps.

The user's task describes one step, such as a frame of [batch, mel] and a hidden state. The unrolled
task takes [batch, steps, mel], runs the loop itself, and stacks the steps' outputs. So cases,
limits and shrinking need know nothing of loops. The ONNX file still holds only one step.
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
    """Return an `Unrolled` of the task, whose class has the task's name, since messages show it."""
    task_type = type(task)
    renamed: type[Unrolled] = type(
        task_type.__name__, (Unrolled,), {"__module__": task_type.__module__}
    )
    return renamed(task)


def _with_steps(axes: Axes) -> Axes:
    """Return the axes with the steps after the batch."""
    return (*axes[:1], STEPS, *axes[1:])


def _output_with_steps(output: Output) -> Output:
    class_axis = output.class_axis
    if class_axis is not None and class_axis > 0:
        class_axis += 1
    return replace(output, axes=_with_steps(output.axes), class_axis=class_axis)


class Unrolled(Task):
    """A task that runs `step_task` once for each step, and feeds its `carried` outputs back."""

    def __init__(self, step_task: Task) -> None:
        # Each public member that this class does not define is the user's task's.
        borrowed = [n for n in dir(Task) if not n.startswith("_") and n not in vars(Unrolled)]
        vars(self).update({name: getattr(step_task, name) for name in borrowed})
        self._step_task = step_task
        self._result_names = [*step_task.outputs, *step_task.carried.values()]
        self.inputs = {name: _with_steps(axes) for name, axes in step_task.inputs.items()}
        self.outputs = {
            name: _output_with_steps(output) for name, output in step_task.outputs.items()
        }
        steps = Axis.of(step_task.axes.get(STEPS, _DEFAULT_STEPS))
        self.axes = step_task.axes | {STEPS: replace(steps, counts_calls=True)}
        self.implied_inputs = dict.fromkeys(
            step_task.carried, "its first value, which known_answer/ holds"
        )
        self.rows_ignore_padding = False

    def generate(self, sizes: dict[str, int], content: str, rng: np.random.Generator) -> Row:
        """Return a stream of generated frames, with its steps first."""
        frame_sizes = {axis: size for axis, size in sizes.items() if axis != STEPS}
        frames = [self._step_task.generate(frame_sizes, content, rng) for _ in range(sizes[STEPS])]
        return {name: np.stack([frame[name] for frame in frames]) for name in self.inputs}

    def encode(self, sample: Any) -> Row:
        """Return a sample as a stream, with its steps first. A lone frame is a stream of one."""
        encoded = self._step_task.encode(sample)
        most_steps = Axis.of(self.axes[STEPS]).high
        stream = {name: np.asarray(encoded[name]) for name in self.inputs}
        for name, array in stream.items():
            if array.ndim == np.ndim(self._smallest_frame[name]):
                stream[name] = array[None]
        if any(len(array) > most_steps for array in stream.values()):
            self.truncated_samples += 1
        return {name: array[:most_steps] for name, array in stream.items()}

    @cached_property
    def _smallest_frame(self) -> Row:
        """One step's inputs, which show how many dimensions a frame has."""
        least_sizes = {
            name: Axis.of(axis).low
            for name, axis in self.axes.items()
            if name not in ("batch", STEPS)
        }
        return self._step_task.generate(least_sizes, "natural", np.random.default_rng(0))

    def _initial_state(self, batch: int) -> Arrays:
        """Return the first value of each carried input, from whatever form `start()` gives."""
        carried = list(self._step_task.carried)
        try:
            values = self._step_task.start(batch)
            if isinstance(values, Mapping):
                values = [values[name] for name in carried]
            elif not isinstance(values, list | tuple):
                values = [values]
            state = dict(zip(carried, map(_as_array, values), strict=True))
        except Exception as error:
            title = f"{type(self).__name__}.start() must give a first value for each of {carried}"
            raise Unjudged(title, [brief(error)], blocking=True) from None
        # numpy makes float64 by default, where a model takes float32.
        return {
            name: array.astype(np.float32) if array.dtype == float else array
            for name, array in state.items()
        }

    def implied_input(self, name: str, inputs: Row) -> np.ndarray:
        """Return the first value of a carried input, for the batch that `inputs` holds."""
        batch = len(next(iter(inputs.values())))
        return self._initial_state(batch)[name]

    def steps(self, model: Any, inputs: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Run the loop, and yield each step's outputs and carried results by name."""
        import torch

        batch, step_count = next(iter(inputs.values())).shape[:2]
        initial_state = self._initial_state(batch)
        state = {name: torch.from_numpy(array) for name, array in initial_state.items()}
        if not step_count:
            return
        frames_by_input = [tensor.unbind(1) for tensor in inputs.values()]
        for frame in zip(*frames_by_input):
            returned = self._step_task.forward(model, dict(zip(inputs, frame)) | state)
            results = dict(zip(self._result_names, in_order(returned, self._result_names, self)))
            state = {name: results[output] for name, output in self._step_task.carried.items()}
            # The next step may change its state in place, and an output can be that state.
            yield {name: tensor.clone() for name, tensor in results.items()}

    def forward(self, model: Any, inputs: dict[str, Any]) -> Any:
        """Run the loop, and return each output with the steps stacked on axis 1."""
        import torch

        outputs_by_step = []
        for results in self.steps(model, inputs):
            outputs_by_step.append([results[name] for name in self.outputs])
        stacked = [torch.stack(over_steps, dim=1) for over_steps in zip(*outputs_by_step)]
        # One number a step gets an axis of its own, so that the last axis is never the steps.
        return [tensor[..., None] if tensor.ndim == 2 else tensor for tensor in stacked]

    def calls(self, model: Any, example: Row) -> list[Call]:
        """Describe the one call that is exported: a step, with its state as inputs and outputs."""
        step_task = self._step_task
        inputs = dict(step_task.inputs)
        outputs = {name: output.axes for name, output in step_task.outputs.items()}
        state_axes, spans = self._state_axes(model)
        for name, result in step_task.carried.items():
            inputs[name] = state_axes[name]
            # An axis that grows has another size after the step, so it needs another name.
            outputs[result] = tuple(
                f"new_{axis}" if axis in spans else axis for axis in state_axes[name]
            )
        step_example = self._example_for_tracing(model, example)
        wiring = Wiring(carried=dict(step_task.carried), spans=spans)
        return [Call(inputs, outputs, step_example, step_task.forward_for_export, wiring)]

    def _state_axes(self, model: Any) -> tuple[dict[str, Axes], dict[str, list[int]]]:
        """Find the carried inputs' axes by running the loop at the least and the greatest sizes.

        Return the axes of each, and the least, typical and greatest size along each axis that
        varies and is not the batch.
        """
        ranges = {name: Axis.of(axis) for name, axis in self.axes.items()}
        least = {name: axis.low for name, axis in ranges.items()}
        greatest = {name: axis.high for name, axis in ranges.items()}
        shapes_at_least = self._state_shapes(model, least)
        shapes_at_greatest = self._state_shapes(model, greatest)
        state_axes: dict[str, Axes] = {}
        spans = {}
        for name in self._step_task.carried:
            axes: list[str | None] = []
            # `small` and `large` have one dimension's size at every step of the two runs.
            dimensions = zip(shapes_at_least[name].T, shapes_at_greatest[name].T)
            for index, (small, large) in enumerate(dimensions):
                low = int(min(*small, *large))
                high = int(max(*small, *large))
                if low == high:
                    axes.append(None)
                elif set(small) == {least["batch"]} and set(large) == {greatest["batch"]}:
                    axes.append("batch")
                else:
                    axes.append(f"{name}_{index}")
                    spans[f"{name}_{index}"] = [low, int(small.max()), high]
            state_axes[name] = tuple(axes)
        return state_axes, spans

    def _example_for_tracing(self, model: Any, example: Row) -> Arrays:
        """Return the example's first frame, with the state after two steps on that frame.

        An empty or all-zero state would leave a poor trace.
        """
        import torch

        two_steps = {name: torch.from_numpy(array[:, [0, 0]]) for name, array in example.items()}
        *_, last = self.steps(model, two_steps)
        state = {name: last[result].numpy() for name, result in self._step_task.carried.items()}
        frame = {name: np.ascontiguousarray(array[:, 0]) for name, array in example.items()}
        return frame | state

    def _state_shapes(self, model: Any, sizes: Shape) -> dict[str, np.ndarray]:
        """Return each carried input's shape at every step, as an array of [steps, rank].

        The longest loop is run in full, since a state that has stood still may grow again.
        """
        import torch

        carried = self._step_task.carried
        row_sizes = {axis: size for axis, size in sizes.items() if axis != "batch"}
        frame = self.generate(row_sizes | {STEPS: 1}, "natural", np.random.default_rng(0))
        batch = sizes["batch"]
        step_count = Axis.of(self.axes[STEPS]).high - 1  # The last step's state is never fed back.
        stream = {
            name: torch.from_numpy(array).expand(batch, step_count, *array.shape[1:])
            for name, array in frame.items()
        }
        first_shapes = [array.shape for array in self._initial_state(batch).values()]
        shapes_by_step = [first_shapes]
        for results in self.steps(model, stream):
            shapes = [tuple(results[result].shape) for result in carried.values()]
            if list(map(len, shapes)) != list(map(len, first_shapes)):
                title = f"{type(self).__name__}.start() gives shapes {first_shapes}"
                raise Unjudged(title, [f"forward() returns {shapes} for them."], blocking=True)
            shapes_by_step.append(shapes)
        shapes_by_input = zip(*shapes_by_step)
        return {name: np.array(shapes) for name, shapes in zip(carried, shapes_by_input)}


def _as_array(value: Any) -> np.ndarray:
    """Return a copy of a tensor, an array or a number as an array."""
    return np.array(value.detach() if hasattr(value, "detach") else value)
