"""Numbers that depend on the input sizes, each worked out for every shape of the range at once.

A `Grid` holds all the shapes. An `Expression` is a numpy array of one number's value at each of
them, with a text for reports. `op` and Python's operators combine expressions and plain numbers:

    grid = Grid({"batch": range(1, 3), "length": range(1, 5)})
    length = grid.axes["length"]
    even = op("Equal", length % 2, 0)  # Its values are [[False, True, False, True]].
    length - length                    # The plain number 0, since it is the same at every shape.

A grid keeps one object for each different array. So `a == b` is a plain bool that says whether two
numbers are equal at every shape, while `op("Equal", a, b)` says at which shapes they are.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

MOST_SHAPES = 4_000_000  # In one grid.
_MOST_KEPT = 30_000_000  # Values in memory, over all expressions.
_MOST_COMPUTED = 2_000_000_000  # Values that are worked out, whether or not they are kept.
_LONGEST_TEXT = 70  # A longer text is no help to a reader, and becomes "f(batch, length)".
_LONGEST_OPERATOR = 3  # Letters, as in "and".
# numpy has each of these under the same name in lower case.
_FUNCTIONS = "Abs Sign Floor Ceil Round Trunc Sqrt Exp Log Log2 Sin Cos Tanh"

Number = Any  # An Expression, or a plain number where it is the same at every shape.


def _onnx_div(a: Any, b: Any) -> Any:
    """Divide as ONNX's Div does, which rounds a quotient of integers towards zero."""
    if np.result_type(a, b).kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b


# Each operation's function, and the pattern of its text. The names are ONNX's, where it has one.
OPERATIONS: dict[str, tuple[Callable[..., Any], str]] = {
    "Add": (np.add, "{} + {}"),
    "Sub": (np.subtract, "{} - {}"),
    "Mul": (np.multiply, "{} * {}"),
    "Div": (_onnx_div, "{} / {}"),
    "TrueDiv": (np.true_divide, "{} / {}"),
    "FloorDiv": (np.floor_divide, "{} // {}"),
    "Mod": (np.mod, "{} % {}"),
    "Pow": (np.float_power, "{} ** {}"),
    "Neg": (np.negative, "-{}"),
    "Equal": (np.equal, "{} == {}"),
    "NotEqual": (np.not_equal, "{} != {}"),
    "Less": (np.less, "{} < {}"),
    "LessOrEqual": (np.less_equal, "{} <= {}"),
    "Greater": (np.greater, "{} > {}"),
    "GreaterOrEqual": (np.greater_equal, "{} >= {}"),
    "And": (np.logical_and, "{} and {}"),
    "Or": (np.logical_or, "{} or {}"),
    "Xor": (np.logical_xor, "{} xor {}"),
    "Not": (np.logical_not, "not {}"),
    "BitwiseAnd": (np.bitwise_and, "{} & {}"),
    "BitwiseOr": (np.bitwise_or, "{} | {}"),
    "BitwiseXor": (np.bitwise_xor, "{} ^ {}"),
    "Where": (np.where, "{1} if {0} else {2}"),
    "Min": (np.minimum, "min({}, {})"),
    "Max": (np.maximum, "max({}, {})"),
    "Relu": (lambda a: np.maximum(a, 0), "max({}, 0)"),
    "Sigmoid": (lambda a: (1 + np.tanh(a / 2)) / 2, "sigmoid({})"),
    "Cast": (np.asarray, "{}"),
    **{name: (getattr(np, name.lower()), f"{name.lower()}({{}})") for name in _FUNCTIONS.split()},
    "Reciprocal": (lambda a: 1 / a, "1 / {}"),
}


class Unknown(Exception):
    """A size or value that is needed is not known, so the analysis cannot follow an operation."""


class TooMuch(Exception):
    """The analysis is past its bound of work or memory."""


def _operator(name: str) -> Callable[[Any, Any], Any]:
    """Return a method such as `__add__` for an operation."""
    return lambda self, other: op(name, self, other)


def _reflected(name: str) -> Callable[[Any, Any], Any]:
    """Return a method such as `__radd__`, for an expression on the right of its operator."""
    return lambda self, other: op(name, other, self)


@dataclass(frozen=True, eq=False)
class Expression:
    """A number that differs between the shapes of a grid. Only `Grid.expression` makes one.

    Equal expressions are one object, so `==` tells whether two are equal at every shape.
    """

    grid: Grid
    values: np.ndarray  # It has size 1 along the axes that it does not depend on.
    text: str  # How it was first computed, such as "length % 64".

    __add__ = _operator("Add")
    __radd__ = _reflected("Add")
    __sub__ = _operator("Sub")
    __rsub__ = _reflected("Sub")
    __mul__ = _operator("Mul")
    __rmul__ = _reflected("Mul")
    __floordiv__ = _operator("FloorDiv")
    __rfloordiv__ = _reflected("FloorDiv")
    __mod__ = _operator("Mod")
    __rmod__ = _reflected("Mod")
    __lt__ = _operator("Less")
    __gt__ = _operator("Greater")
    __ge__ = _operator("GreaterOrEqual")

    def depends_on(self, axis: str) -> bool:
        """Return whether its value changes along the named axis."""
        lengths = dict(zip(self.grid.sizes, self.values.shape))
        return lengths.get(axis, 1) > 1


class Grid:
    """Every shape of a range. One that is too large loses the top of its longest axes.

    Attributes:
        sizes: The sizes that each axis takes, by its name.
        dims: How many sizes each axis has, which is the shape of an array over the whole grid.
        arrays: Each axis's sizes, as an array that broadcasts to `dims`.
        axes: Each axis's size as an expression, or as a plain number if it has only one.
        results: What `op` has computed on this grid, so that nothing is computed twice.
    """

    def __init__(self, sizes: dict[str, range]) -> None:
        self.sizes = _within_most_shapes(sizes)
        self.dims = tuple(len(axis_sizes) for axis_sizes in self.sizes.values())
        self._expressions: dict[object, Expression] = {}
        self._values_kept = 0
        self._values_computed = 0
        self.results: dict[object, Number] = {}
        vectors = [np.array(axis_sizes) for axis_sizes in self.sizes.values()]
        self.arrays = dict(zip(self.sizes, np.ix_(*vectors)))
        self.axes = {name: self.expression(values, name) for name, values in self.arrays.items()}

    def expression(self, values: np.ndarray, text: str) -> Number:
        """Return the one expression that has these values, or a plain number if all are the same.

        `text` is used only if the expression is new. Raises `TooMuch` past the grid's bounds.
        """
        self._values_computed += values.size
        if self._values_computed > _MOST_COMPUTED:
            raise TooMuch
        if values.dtype.kind == "f":
            values = np.nan_to_num(values)
        for axis in range(values.ndim):
            first = values.take([0], axis)
            if (values == first).all():  # It does not depend on this axis.
                values = first
        if values.size == 1:
            return values.item()

        key = (values.shape, values.dtype.str, hashlib.sha1(values.tobytes()).digest())
        if key not in self._expressions:
            self._values_kept += values.size
            if self._values_kept > _MOST_KEPT:
                raise TooMuch
            if len(text) > _LONGEST_TEXT:
                names = [name for name, length in zip(self.sizes, values.shape) if length > 1]
                text = f"f({', '.join(names)})"
            self._expressions[key] = Expression(self, values, text)
        return self._expressions[key]

    def shape_at(self, flat: int) -> dict[str, int]:
        """Return the size of each axis at an index into a flattened array over the whole grid."""
        indices = np.unravel_index(flat, self.dims)
        return {name: sizes[index] for (name, sizes), index in zip(self.sizes.items(), indices)}


def _within_most_shapes(sizes: dict[str, range]) -> dict[str, range]:
    """Return a copy of the range, less the top eighth of its longest axis as often as is needed."""
    sizes = dict(sizes)
    while math.prod(map(len, sizes.values())) > MOST_SHAPES:
        longest = max(sizes, key=lambda name: len(sizes[name]))
        remaining = len(sizes[longest]) * 7 // 8
        sizes[longest] = sizes[longest][:remaining]
    return sizes


def values_of(number: Number) -> Any:
    """Return an expression's array, or a plain number as it is."""
    return number.values if isinstance(number, Expression) else number


def op(name: str, *operands: Number, dtype: Any = None) -> Number:
    """Apply one of the `OPERATIONS` at every shape, and cast the result to `dtype` if it is given.

    An operand of None stands for a number that is not known, and raises `Unknown`.
    """
    if any(operand is None for operand in operands):
        raise Unknown
    function, pattern = OPERATIONS[name]

    def compute() -> np.ndarray:
        with np.errstate(all="ignore"):
            result = np.asarray(function(*map(values_of, operands)))
            return result.astype(dtype or result.dtype)

    expressions = [operand for operand in operands if isinstance(operand, Expression)]
    if not expressions:
        return compute().item()
    grid = expressions[0].grid
    # The types are in the key because 1, 1.0 and True are equal in Python.
    key = (name, operands, tuple(map(type, operands)), dtype)
    if key not in grid.results:
        values = compute()
        is_call = pattern == "{}" or pattern.endswith(")")
        texts = [_operand_text(operand, is_call) for operand in operands]
        grid.results[key] = grid.expression(values, pattern.format(*texts))
    return grid.results[key]


def _operand_text(number: Number, in_a_call: bool) -> str:
    """Return an operand's text, in brackets if it has an operator and stands beside another."""
    if not isinstance(number, Expression):
        return f"{number:.7g}"
    later_words = number.text.split()[1:]
    has_operator = any(
        len(word) <= _LONGEST_OPERATOR and not word.endswith(",") for word in later_words
    )
    return f"({number.text})" if has_operator and not in_a_call else number.text
