"""Numbers that depend on the sizes, each worked out for every shape of the range at once."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

MOST_SHAPES = 4_000_000
_MOST_KEPT = 30_000_000  # Values in memory, over all expressions.
_MOST_COMPUTED = 2_000_000_000  # Values that are worked out, whether or not they are kept.
_LONGEST_TEXT = 70
_FUNCTIONS = "Abs Sign Floor Ceil Round Trunc Sqrt Exp Log Log2 Sin Cos Tanh"

Number = Any  # An Expression, or a plain number where it is the same at every shape.


def _truncating(a: Any, b: Any) -> Any:
    return a / b if np.result_type(a, b).kind == "f" else (a - np.fmod(a, b)) // b


# By ONNX's names, where it has one.
OPERATIONS: dict[str, tuple[Callable[..., Any], str]] = {
    "Add": (np.add, "{} + {}"),
    "Sub": (np.subtract, "{} - {}"),
    "Mul": (np.multiply, "{} * {}"),
    "Div": (_truncating, "{} / {}"),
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
    """The analysis cannot follow this."""


class TooMuch(Exception):
    """The analysis is past its bound of work or memory."""


def _operator(name: str, swapped: bool = False) -> Callable[[Any, Any], Any]:
    return lambda a, b: op(name, b, a) if swapped else op(name, a, b)


@dataclass(frozen=True, eq=False)
class Expression:
    """Equal expressions are one object, so `==` tells whether two are equal at every shape."""

    grid: Grid
    values: np.ndarray  # It has size 1 along the axes that it does not depend on.
    text: str

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __floordiv__, __rfloordiv__ = _operator("FloorDiv"), _operator("FloorDiv", True)
    __mod__, __rmod__ = _operator("Mod"), _operator("Mod", True)
    __lt__, __gt__, __ge__ = _operator("Less"), _operator("Greater"), _operator("GreaterOrEqual")

    def depends_on(self, axis: str) -> bool:
        return dict(zip(self.grid.sizes, self.values.shape)).get(axis, 1) > 1


class Grid:
    """Every shape of a range. One that is too large loses the top of its longest axes."""

    def __init__(self, sizes: dict[str, range]) -> None:
        self.sizes = sizes = dict(sizes)
        while math.prod(map(len, sizes.values())) > MOST_SHAPES:
            longest = max(sizes, key=lambda name: len(sizes[name]))
            sizes[longest] = sizes[longest][: len(sizes[longest]) * 7 // 8]
        self.dims = tuple(map(len, sizes.values()))
        self._expressions: dict[object, Expression] = {}
        self._kept = self._computed = 0
        self.results: dict[object, Number] = {}
        self.arrays = dict(zip(sizes, np.ix_(*map(np.array, sizes.values()))))
        self.axes = {name: self.expression(values, name) for name, values in self.arrays.items()}

    def expression(self, values: np.ndarray, text: str) -> Number:
        self._computed += values.size
        if self._computed > _MOST_COMPUTED:
            raise TooMuch
        values = np.nan_to_num(values) if values.dtype.kind == "f" else values
        for axis in range(values.ndim):
            if (values == (first := values.take([0], axis))).all():
                values = first
        if values.size == 1:
            return values.item()
        key = (values.shape, values.dtype.str, hashlib.sha1(values.tobytes()).digest())
        if key not in self._expressions:
            self._kept += values.size
            if self._kept > _MOST_KEPT:
                raise TooMuch
            if len(text) > _LONGEST_TEXT:
                names = (name for name, size in zip(self.sizes, values.shape) if size > 1)
                text = f"f({', '.join(names)})"
            self._expressions[key] = Expression(self, values, text)
        return self._expressions[key]

    def shape_at(self, flat: int) -> dict[str, int]:
        place = np.unravel_index(flat, self.dims)
        return {name: sizes[at] for (name, sizes), at in zip(self.sizes.items(), place)}


def values_of(number: Number) -> Any:
    return number.values if isinstance(number, Expression) else number


def op(name: str, *operands: Number, dtype: Any = None) -> Number:
    if any(operand is None for operand in operands):
        raise Unknown
    function, pattern = OPERATIONS[name]

    def compute() -> np.ndarray:
        with np.errstate(all="ignore"):
            result = np.asarray(function(*map(values_of, operands)))
            return result.astype(dtype or result.dtype)

    grid = next((operand.grid for operand in operands if isinstance(operand, Expression)), None)
    if grid is None:
        return compute().item()
    key = (name, operands, tuple(map(type, operands)), dtype)
    if key not in grid.results:
        bare = pattern == "{}" or pattern.endswith(")")
        grid.results[key] = grid.expression(
            compute(), pattern.format(*(_text(o, bare) for o in operands))
        )
    return grid.results[key]


def _text(number: Number, bare: bool) -> str:
    if not isinstance(number, Expression):
        return f"{number:.7g}"
    whole = bare or not any(len(word) < 4 and word[-1] != "," for word in number.text.split()[1:])
    return number.text if whole else f"({number.text})"
