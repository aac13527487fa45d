"""The tensors that each call of a file takes and gives."""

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

    axes: Axes  # One entry a dimension.
    dims: tuple[int, ...]
    dtype: str
    decision: StoredDecision = field(default_factory=StoredDecision)
    sizes: Sizes = field(default_factory=lambda: Sizes(0))
    inert: bool = False  # An input that the outputs do not depend on.
    implied: str = ""  # For an input that only a file may take: how to make it.
    class_axis: int | None = None
    stepped: bool = False  # An output that has a loop's steps on axis 1.

    @classmethod
    def of(cls, array: np.ndarray, axes: Axes, **rest: Any) -> "Tensor":
        named = (*axes, *[None] * array.ndim)[: array.ndim]
        return cls(named, array.shape, str(array.dtype), **rest)

    def as_one_row(self) -> "Tensor":
        """The same without its first axis."""
        class_axis = self.class_axis
        if class_axis is not None and class_axis > 0:
            class_axis -= 1
        return replace(self, axes=self.axes[1:], dims=self.dims[1:], class_axis=class_axis)

    def dims_at(self, shape: Shape) -> list[int]:
        return [shape.get(axis or "", size) for axis, size in zip(self.axes, self.dims)]


@dataclass(frozen=True)
class CallFacts:
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    wiring: Wiring = field(default_factory=Wiring)


def learn_calls(task: Task, model: Any, inert: set[str]) -> list[CallFacts]:
    """`inert` names the task's inputs that have no effect, which an exporter drops."""
    import torch

    found = []
    with torch.no_grad(), restored(model):
        for call in task.calls(model, build_batch(task, Space.of(task).traced).inputs):
            taken = (name for name in call.inputs if name not in call.unexported)
            given = {name: torch.from_numpy(call.example[name]) for name in taken}
            results = in_order(call.forward(model, given), list(call.outputs), task)
            optional = {*call.wiring.optional, *inert}
            inputs = {
                name: Tensor.of(call.example[name], axes, inert=name in optional)
                for name, axes in call.inputs.items()
            }
            outputs = {
                name: Tensor.of(result.numpy(), axes)
                for (name, axes), result in zip(call.outputs.items(), results)
            }
            found.append(CallFacts(inputs, outputs, call.wiring))
    return found
