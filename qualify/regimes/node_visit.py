"""One node, as the rules for sizes and for values see it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from qualify.graph import editing
from qualify.regimes.expressions import Expression, Number, Unknown, op
from qualify.regimes.reading import Reading

MOST_ITEMS = 64
Dims = tuple[Number, ...]  # None stands for a size that is not known.


@dataclass(frozen=True)
class Abstract:
    """What is known of a tensor without any data."""

    dims: Dims | None = None
    items: np.ndarray | None = None  # Of Numbers. It broadcasts to `dims`.
    span: tuple[Number, Number] | None = None  # Its least and greatest value.
    stored: ir.TensorProtocol | None = None
    live: tuple[tuple[Number, Number], ...] = ()  # Padded sizes, each with the live one.

    @property
    def whole(self) -> bool:
        """Whether every item is known in its place."""
        return self.items is not None and self.items.shape == self.dims

    @property
    def expressions(self) -> list[Expression]:
        return [
            n for n in (() if self.items is None else self.items.flat) if isinstance(n, Expression)
        ]


def objects(numbers: Any) -> np.ndarray:
    return np.array(numbers, object)


@dataclass
class NodeVisit:
    node: ir.Node
    inputs: list[Abstract | None]
    dtype: Any  # The first output's, for numpy.
    reading: Reading
    reached: Number  # The shapes that get this far.

    def tensor(self, at: int) -> Abstract:
        return (self.inputs[at] if at < len(self.inputs) else None) or Abstract()

    def dims(self, at: int = 0) -> Dims:
        if (dims := self.tensor(at).dims) is None:
            raise Unknown
        return dims

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def numbers(self, at: int, attribute: str = "") -> list[Number]:
        """An input's items or, in older opsets, an attribute's. Empty if it is left out."""
        if at >= len(self.inputs) or self.inputs[at] is None:
            return list(np.ravel(self.attribute(attribute, ())).tolist())
        if not (given := self.tensor(at)).whole or given.items is None:
            raise Unknown
        return list(given.items.flat)

    def note(self, holds: Number) -> None:
        self.reading.note(holds, editing.label(self.node), self.reached)

    def fails(self, when: Number) -> None:
        if isinstance(when, Expression):
            self.reading.note(when, f"{editing.label(self.node)} fails", self.reached)
            self.reached = op("And", self.reached, op("Not", when))

    def must_match(self, first: Number, second: Number) -> None:
        if first != second and None not in (first, second):
            self.fails(op("NotEqual", first, second))

    def give_up(self, why: str) -> None:
        self.reading.give_up(why, editing.label(self.node))
