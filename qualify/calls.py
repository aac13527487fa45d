"""One kind of call of one ONNX file, as a task describes it to the exporter.

Most models are one file that is called once, so they have one `Call`. A model that runs in a loop
may have several. Whisper calls its encoder once, and then its decoder for each token, with the
cache that the call before returned. A `Wiring` says how a call's tensors join that loop.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from qualify.errors import Unjudged
from qualify.portable.arrays import Arrays, Shape
from qualify.portable.runners.script import MODEL

Axes = tuple[str | None, ...]  # The names of a tensor's leading axes. One of a fixed size is None.
STEPS = "steps"  # The axis that counts a loop's calls.
# Each axis whose size is other x times + plus, with that (other, times, plus).
DerivedAxes = Mapping[str, tuple[str, int, int]]


def has_batch(axes: Axes) -> bool:
    return axes[:1] == ("batch",)


def without_batch(axes: Axes) -> Axes:
    """Return the axes of one row of a tensor."""
    return axes[1:] if has_batch(axes) else axes


def with_derived(shape: Mapping[str, Any], derived: DerivedAxes) -> dict[str, Any]:
    """Return the sizes of `shape`, and those of the `derived` axes that follow from them."""
    sizes = dict(shape)
    for axis, (other, times, plus) in derived.items():
        if other in shape:
            sizes[axis] = shape[other] * times + plus
    return sizes


@dataclass(frozen=True)
class Wiring:
    """How a call joins the loop. Names that it leaves out are the task's own.

    Attributes:
        part: The name of the ONNX file that is called.
        opens: Whether the call is made only once, before the first step.
        sources: For a tensor of the file, the name that it has in the loop.
        carried: For a value of the loop, the file's output that renews it.
        optional: Inputs that a file need not take.
        sums: Axes of this call alone whose size is a sum of numbers and other axes.
        spans: Axes of this call alone, each with its least, typical and greatest size.
        derived: Axes whose size follows another's.
    """

    part: str = MODEL
    opens: bool = False
    sources: dict[str, str] = field(default_factory=dict)
    carried: dict[str, str] = field(default_factory=dict)
    optional: list[str] = field(default_factory=list)
    sums: dict[str, list[str | int]] = field(default_factory=dict)
    spans: dict[str, list[int]] = field(default_factory=dict)
    derived: dict[str, tuple[str, int, int]] = field(default_factory=dict)

    def sizes(self, shape: Shape, bound: int) -> Shape:
        """Return the size along every axis of the call, for a batch of this shape.

        `bound` is 0, 1 or 2, for the least, typical or greatest size of each of the `spans`.
        """
        sizes = with_derived(shape, self.derived)
        sizes |= {axis: span[bound] for axis, span in self.spans.items()}
        for axis, terms in self.sums.items():
            sizes[axis] = sum(sizes[term] if isinstance(term, str) else term for term in terms)
        return sizes


@dataclass(frozen=True)
class Call:
    """One kind of call: its tensors, by the file's names for them, and how PyTorch makes it."""

    inputs: Mapping[str, Axes]
    outputs: Mapping[str, Axes]
    example: Arrays  # The inputs on which it is traced.
    forward: Callable[[Any, dict[str, Any]], Any]  # Takes the model and the inputs.
    wiring: Wiring = field(default_factory=Wiring)
    unexported: Sequence[str] = ()  # Inputs that only files from other exporters take.


def in_order(results: Any, names: Sequence[str], task: object) -> tuple[Any, ...]:
    """Return the `results` of the task's `forward` as one tensor for each of `names`."""
    import torch

    if isinstance(results, Mapping):
        tensors = [results.get(name) for name in names]
    else:
        tensors = _flattened(results)
    if len(tensors) != len(names) or not all(map(torch.is_tensor, tensors)):
        wanted = f"a tensor for each of {list(names)}, in that order or by name"
        raise Unjudged(f"{type(task).__name__}.forward() must return {wanted}", blocking=True)
    return tuple(tensors)


def _flattened(value: Any) -> list[Any]:
    """Return the leaves of nested lists and tuples, such as an LSTM's (output, (h, c))."""
    if not isinstance(value, list | tuple):
        return [value]
    return [leaf for item in value for leaf in _flattened(item)]
