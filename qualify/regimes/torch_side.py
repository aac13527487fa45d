"""Finds the conditions on sizes that PyTorch's code tests, by running it on symbolic sizes.

A pass runs the model without data at one shape, and records each test of a size that the code
makes, such as `length > 512`. Those tests are then evaluated at every shape of the range. The
shapes that give all the same answers would take the same path, so they are struck out. The next
pass starts from a shape that is left, until none is.
"""

import re
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from qualify.errors import brief, out_of_memory
from qualify.portable.arrays import Arrays, describe_shape
from qualify.regimes.expressions import OPERATIONS, Grid, Number, Unknown, op, values_of
from qualify.regimes.reading import Reading
from qualify.task import Task

if TYPE_CHECKING:
    from qualify.regimes.symbolic import CodePath, SymbolicModel

_MOST_PASSES = 40
# PyTorch takes short cuts at a size of 1. Counting it as this large puts such shapes last.
_COST_OF_SIZE_ONE = 1e9
_MOST_ERROR_LETTERS = 120
# sympy's and torch's names for the operations, in lower case, with their names in `OPERATIONS`.
_OPERATION_NAMES = {
    **{name.lower(): name for name in OPERATIONS},
    "pythonmod": "Mod",
    "cleandiv": "FloorDiv",
    "inttruediv": "TrueDiv",
    "floattruediv": "TrueDiv",
    "powbynatural": "Pow",
    "floatpow": "Pow",
    "tofloat": "Cast",
    "identity": "Cast",
    "equality": "Equal",
    "unequality": "NotEqual",
    "strictlessthan": "Less",
    "lessthan": "LessOrEqual",
    "strictgreaterthan": "Greater",
    "greaterthan": "GreaterOrEqual",
    "ceiling": "Ceil",
    "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr",
}


def read_model(task: Task, model: Any, example: Arrays, grid: Grid, allowed: np.ndarray) -> Reading:
    """Return the conditions that the model's code tests, and what could not be followed.

    This patches PyTorch for good, so call it only in a process of its own.

    Args:
        task: It calls the model, and names the axes of its inputs.
        model: The PyTorch module.
        example: Real inputs, on which the model is run once.
        grid: Every shape of the range.
        allowed: An array over the grid that is true at the shapes that can be built.
    """
    from qualify.regimes import symbolic

    reading = Reading("PyTorch")
    try:
        _explore(symbolic.SymbolicModel(task, model, example), grid, allowed, reading)
    except Exception as error:
        if out_of_memory(error):
            raise
        reading.give_up(f"cannot be run on symbolic sizes ({_shortened(brief(error))})")
    return reading


def _explore(model: "SymbolicModel", grid: Grid, allowed: np.ndarray, reading: Reading) -> None:
    """Run passes until every allowed shape's path is known, or record why that is not possible."""
    axis_costs = [np.where(sizes == 1, _COST_OF_SIZE_ONE, sizes) for sizes in grid.arrays.values()]
    cost = reduce(np.multiply, axis_costs)
    unexplored = allowed.copy()
    distance_from_example = np.abs(np.log(cost / model.usual_cost))
    for _ in range(_MOST_PASSES):
        start = int(np.where(unexplored, distance_from_example, np.inf).argmin())
        shape = grid.shape_at(start)
        path = model.path(shape)
        same_path, frozen_at = _note_tests(path, start, grid, reading)
        for why, where in path.unseen:
            reading.give_up(why, where)
        if path.error:  # If PyTorch really refuses the shape, running it says so.
            reading.note(same_path, f"stops at {describe_shape(shape)}")
            reading.give_up(f"cannot be run on symbolic sizes ({_shortened(path.error)})")

        struck_out = np.broadcast_to(values_of(same_path), grid.dims)
        unexplored &= ~struck_out
        if not unexplored.any():
            return
        # With a frozen size, each pass strikes out about as few shapes as this one did.
        hopeless = frozen_at and struck_out.mean() * _MOST_PASSES < unexplored.mean()
        if hopeless or model.is_spent:
            break
    if frozen_at:
        reading.give_up("turns a size into a plain number", frozen_at)
    else:
        reading.give_up("has too many paths to follow them all")


def _note_tests(path: "CodePath", start: int, grid: Grid, reading: Reading) -> tuple[Number, str]:
    """Record as conditions the tests that one pass made, at the shape with the flat index `start`.

    Returns:
        A condition that is true at the shapes that take the same path, and the first place at which
        the code froze a size into a plain number, or "" if it did not.
    """
    same_path: Number = True
    frozen_at = ""
    for test in path.tests:
        try:
            tested = _evaluated(test.expression, path.symbols, grid)
        except Unknown:
            reading.give_up(f"tests {test.expression}, which is not followed,", test.where)
            continue
        in_this_pass = np.broadcast_to(values_of(tested), grid.dims).flat[start].item()
        if test.freezes:
            # What the code does with the number is hidden, so only the same number is safe.
            holds = op("Equal", tested, in_this_pass)
            answer = True
            frozen_at = frozen_at or test.where
        else:
            holds = op("Cast", tested, dtype=bool)
            answer = bool(in_this_pass)
            reading.note(holds, test.where, same_path)
        same_path = op("And", same_path, op("Equal", holds, answer))
    return same_path, frozen_at


def _evaluated(expression: Any, symbols: dict[Any, str], grid: Grid) -> Number:
    """Return a sympy expression's value at every shape. `symbols` names each symbol's axis.

    Raises `Unknown` if it uses an operation that is not in the table.
    """
    if expression in symbols:
        return grid.axes[symbols[expression]]
    if not expression.free_symbols:
        constant = expression if expression.is_number else bool(expression)
        return int(constant) if expression.is_Integer else float(constant)

    # torch has classes such as OpaqueUnaryFn_sqrt, FloorToInt and TruncToFloat.
    class_name = type(expression).__name__.lower().rpartition("fn_")[2]
    without_conversion = class_name.removesuffix("toint").removesuffix("tofloat")
    name = _OPERATION_NAMES.get(class_name) or _OPERATION_NAMES.get(without_conversion)
    if not name:
        raise Unknown
    operands = [_evaluated(argument, symbols, grid) for argument in expression.args]
    if len(operands) > 1:  # A sum or product in sympy may have any number of them.
        return reduce(partial(op, name), operands)
    return op(name, *operands)


def _shortened(error: str) -> str:
    """Return the start of an error's text, without the places in PyTorch's C++ that it names."""
    return re.sub(r"\S+\.(cpp|h):\d+: ", "", error)[:_MOST_ERROR_LETTERS]
