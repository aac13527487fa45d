"""Describes the tensors that each call of an ONNX file must take and give, as PyTorch has them.

Most models have one kind of call. A model in a loop may have several, such as an encoder's and a
decoder's.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qualify.calls import Axes, Wiring, in_order
from qualify.cases.batches import build_batch
from qualify.cases.space import Space
from qualify.model_state import restored
from qualify.portable.arrays import Shape
from qualify.portable.judge.scale import Sizes
from qualify.reference.decisions import StoredDecision
from qualify.task import Task


@dataclass(frozen=True)
class Tensor:
    """An input or output, as PyTorch had it in one small run."""

    axes: Axes  # For each dimension, the name of its axis or None.
    dims: tuple[int, ...]
    dtype: str
    decision: StoredDecision = field(default_factory=StoredDecision)  # What an output decides.
    sizes: Sizes = field(default_factory=lambda: Sizes(0))  # How large an output's values are.
    inert: bool = False  # An input that the outputs do not depend on.
    implied: str = ""  # For an input that only a file may take: how to make it.
    class_axis: int | None = None
    stepped: bool = False  # An output that has a loop's steps on axis 1.

    @classmethod
    def of(cls, array: np.ndarray, axes: Axes, **other_fields: Any) -> "Tensor":
        """Describe an array. `axes` is cut, or padded with None, to the array's rank."""
        padded_axes = (*axes, *[None] * array.ndim)
        return cls(padded_axes[: array.ndim], array.shape, str(array.dtype), **other_fields)

    def as_one_row(self) -> "Tensor":
        """Return this tensor without its first axis."""
        class_axis = self.class_axis
        if class_axis is not None and class_axis > 0:
            class_axis -= 1
        return replace(self, axes=self.axes[1:], dims=self.dims[1:], class_axis=class_axis)

    def dims_at(self, shape: Shape) -> list[int]:
        """Return the tensor's dimensions when its named axes have the sizes in `shape`."""
        return [shape.get(axis or "", size) for axis, size in zip(self.axes, self.dims)]


@dataclass(frozen=True)
class CallFacts:
    """The tensors of one kind of call, by name, and how that call is wired into a loop."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    wiring: Wiring = field(default_factory=Wiring)


def learn_calls(task: Task, model: Any, inert: set[str]) -> list[CallFacts]:
    """Make each of the task's calls once in PyTorch, and return a description of each.

    `inert` names the task's inputs that have no effect, which an exporter drops.
    """
    import torch

    call_facts = []
    with torch.no_grad(), restored(model):
        example = build_batch(task, Space.of(task).traced).inputs
        for call in task.calls(model, example):
            exported = [name for name in call.inputs if name not in call.unexported]
            tensors = {name: torch.from_numpy(call.example[name]) for name in exported}
            results = in_order(call.forward(model, tensors), list(call.outputs), task)
            optional = {*call.wiring.optional, *inert}
            inputs = {
                name: Tensor.of(call.example[name], axes, inert=name in optional)
                for name, axes in call.inputs.items()
            }
            outputs = {
                name: Tensor.of(result.numpy(), axes)
                for (name, axes), result in zip(call.outputs.items(), results)
            }
            call_facts.append(CallFacts(inputs, outputs, call.wiring))
    return call_facts
