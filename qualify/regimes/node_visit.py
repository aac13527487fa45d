"""One ONNX node and what is known of its inputs, as the rules for sizes and for values see it.

The graph is analysed without data, for all input shapes at once. A `Number` is either a plain
number, or an `Expression` that has a value for each input shape. So a tensor's dimensions might be
`(batch, length // 2, 768)`, and the items of its Shape node would be those three numbers.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from qualify.graph import editing
from qualify.regimes.expressions import Expression, Number, Unknown, op
from qualify.regimes.reading import Reading

MOST_ITEMS = 64  # The items of a larger tensor are not followed one by one.
Dims = tuple[Number, ...]  # None stands for a size that is not known.


@dataclass(frozen=True)
class Abstract:
    """What is known of a tensor without any data. Any field may be unknown."""

    dims: Dims | None = None
    # Its values, as Numbers. The array broadcasts to `dims`, so one item may stand for them all.
    items: np.ndarray | None = None
    span: tuple[Number, Number] | None = None  # Its least and greatest value.
    stored: ir.TensorProtocol | None = None  # Its data, if it is a constant of the graph.
    # For a padded input or a mask: each padded size, with how many of its positions are live, that
    # is, no padding. In a mask that was derived from those, it counts the positions that hold 1.
    live: tuple[tuple[Number, Number], ...] = ()

    @property
    def whole(self) -> bool:
        """Whether every item is known in its place."""
        return self.items is not None and self.items.shape == self.dims

    @property
    def expressions(self) -> list[Expression]:
        """The known items that depend on the input shape."""
        if self.items is None:
            return []
        return [item for item in self.items.flat if isinstance(item, Expression)]


def objects(numbers: Any) -> np.ndarray:
    """Return a Number, or nested lists of them, as an array fit for `Abstract.items`."""
    return np.array(numbers, object)


@dataclass
class NodeVisit:
    """Gives a rule a node's inputs and attributes, and records the conditions that it finds."""

    node: ir.Node
    inputs: list[Abstract | None]  # None where an optional input is left out.
    dtype: Any  # The numpy type of the first output, or None if it is unknown.
    reading: Reading  # Where conditions and gaps are recorded.
    reached: Number  # True at the input shapes that get this far.

    def tensor(self, index: int) -> Abstract:
        """Return what is known of an input, which is nothing if it is left out."""
        tensor = self.inputs[index] if index < len(self.inputs) else None
        return Abstract() if tensor is None else tensor

    def dims(self, index: int = 0) -> Dims:
        """Return an input's dimensions. Raises `Unknown` if not even its rank is known."""
        dims = self.tensor(index).dims
        if dims is None:
            raise Unknown
        return dims

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def numbers(self, index: int, attribute: str = "") -> list[Number]:
        """Return an input's items or, if it is left out, the attribute that older opsets use.

        The list is empty if neither is there. Raises `Unknown` if the items are not all known.
        """
        if index >= len(self.inputs) or self.inputs[index] is None:
            return list(np.ravel(self.attribute(attribute, ())).tolist())
        tensor = self.tensor(index)
        if not tensor.whole or tensor.items is None:
            raise Unknown
        return list(tensor.items.flat)

    def note(self, holds: Number) -> None:
        """Record that the node may behave differently at the shapes where `holds` is true."""
        self.reading.note(holds, editing.label(self.node), self.reached)

    def fails(self, when: Number) -> None:
        """Record that the node fails at the shapes where `when` is true, which go no further."""
        if isinstance(when, Expression):
            self.reading.note(when, f"{editing.label(self.node)} fails", self.reached)
            self.reached = op("And", self.reached, op("Not", when))

    def must_match(self, first: Number, second: Number) -> None:
        """Record that the node fails wherever two sizes differ, if both are known."""
        if first != second and None not in (first, second):
            self.fails(op("NotEqual", first, second))

    def give_up(self, why: str) -> None:
        """Record for the user that the analysis cannot follow this node."""
        self.reading.give_up(why, editing.label(self.node))
