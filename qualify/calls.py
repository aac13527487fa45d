"""Private. One kind of call of one ONNX file, as a task describes it to the exporter."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from qualify.errors import Unjudged
from qualify.portable.arrays import Arrays, Shape
from qualify.portable.runners.script import MODEL

Axes = tuple[str | None, ...]
STEPS = "steps"
# An axis whose size follows another's -> (the other, times, plus).
DerivedAxes = Mapping[str, tuple[str, int, int]]


def has_batch(axes: Axes) -> bool:
    return axes[:1] == ("batch",)


def without_batch(axes: Axes) -> Axes:
    """The axes of one row of a tensor."""
    return axes[1:] if has_batch(axes) else axes


def with_derived(shape: Mapping[str, Any], derived: DerivedAxes) -> dict[str, Any]:
    """The sizes, with those of the axes that follow them."""
    sizes = dict(shape)
    for axis, (other, times, plus) in derived.items():
        if other in shape:
            sizes[axis] = shape[other] * times + plus
    return sizes


@dataclass(frozen=True)
class Wiring:
    """How a call joins the loop. Names that it leaves out are the task's own."""

    part: str = MODEL
    opens: bool = False  # It is made once, before the first step.
    sources: dict[str, str] = field(default_factory=dict)  # A tensor of the file -> the loop's.
    carried: dict[str, str] = field(default_factory=dict)  # One of the loop's -> the output.
    optional: list[str] = field(default_factory=list)  # Inputs that a file need not take.
    # The call's own axes: sums of numbers and other axes, or else least, typical and most.
    sums: dict[str, list[str | int]] = field(default_factory=dict)
    spans: dict[str, list[int]] = field(default_factory=dict)
    derived: dict[str, tuple[str, int, int]] = field(default_factory=dict)

    def sizes(self, shape: Shape, bound: int) -> Shape:
        """Along every axis, for a batch of this shape. `bound` picks among the spans."""
        sizes = with_derived(shape, self.derived)
        sizes |= {axis: span[bound] for axis, span in self.spans.items()}
        for axis, terms in self.sums.items():
            sizes[axis] = sum(sizes[term] if isinstance(term, str) else term for term in terms)
        return sizes


@dataclass(frozen=True)
class Call:
    """Its tensors go by the file's names."""

    inputs: Mapping[str, Axes]
    outputs: Mapping[str, Axes]
    example: Arrays
    forward: Callable[[Any, dict[str, Any]], Any]  # Takes the model and the inputs.
    wiring: Wiring = field(default_factory=Wiring)
    unexported: Sequence[str] = ()  # Inputs that only others' files take.


def in_order(results: Any, names: Sequence[str], task: object) -> tuple[Any, ...]:
    """What `forward` returned, as a tensor for each name."""
    import torch

    found = (
        [results.get(name) for name in names] if isinstance(results, Mapping) else _flat(results)
    )
    if len(found) != len(names) or not all(map(torch.is_tensor, found)):
        wanted = f"a tensor for each of {list(names)}, in that order or by name"
        raise Unjudged(f"{type(task).__name__}.forward() must return {wanted}", blocking=True)
    return tuple(found)


def _flat(value: Any) -> list[Any]:
    """An LSTM returns its two states as a pair."""
    nested = isinstance(value, list | tuple)
    return [leaf for part in value for leaf in _flat(part)] if nested else [value]
