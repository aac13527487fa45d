"""Finds the conditions on sizes that PyTorch's code tests, by running it on symbolic sizes.

One pass follows one path. The shapes that would take it are struck out, and the next pass starts
from a shape that is left.
"""

import re
from functools import partial, reduce
from typing import Any

import numpy as np

from qualify.errors import brief, out_of_memory
from qualify.portable.arrays import Arrays, describe_shape
from qualify.regimes.expressions import OPERATIONS, Grid, Number, Unknown, op, values_of
from qualify.regimes.reading import Reading
from qualify.task import Task

_MOST_PASSES = 40
# sympy's and torch's names for the operations.
_NAMES = {
    **{name.lower(): name for name in OPERATIONS},
    **dict.fromkeys(("pythonmod",), "Mod"),
    **dict.fromkeys(("cleandiv",), "FloorDiv"),
    **dict.fromkeys(("inttruediv", "floattruediv"), "TrueDiv"),
    **dict.fromkeys(("powbynatural", "floatpow"), "Pow"),
    **dict.fromkeys(("tofloat", "identity"), "Cast"),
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
    """The conditions that the model's code tests. This patches PyTorch for good."""
    from qualify.regimes import symbolic

    found = Reading("PyTorch")
    try:
        _explore(symbolic.SymbolicModel(task, model, example), grid, allowed, found)
    except Exception as error:
        if out_of_memory(error):
            raise
        found.give_up(f"cannot be run on symbolic sizes ({_plain(brief(error))})")
    return found


def _explore(model: Any, grid: Grid, allowed: np.ndarray, reading: Reading) -> None:
    # PyTorch takes short cuts at a size of 1, so a pass starts there only if nothing else is left.
    cost = reduce(np.multiply, (np.where(n == 1, 1e9, n) for n in grid.arrays.values()))
    left = allowed.copy()
    place = np.abs(np.log(cost / model.usual_cost))
    for _ in range(_MOST_PASSES):
        at = int(np.where(left, place, np.inf).argmin())
        shape, same_path, frozen = grid.shape_at(at), True, ""
        path = model.path(shape)
        for test in path.tests:
            try:
                holds = _evaluated(test.expression, path.symbols, grid)
            except Unknown:
                reading.give_up(f"tests {test.expression}, which is not followed,", test.where)
                continue
            here = np.broadcast_to(values_of(holds), grid.dims).flat[at].item()
            holds = op("Equal", holds, here) if test.freezes else op("Cast", holds, dtype=bool)
            if test.freezes:
                frozen = frozen or test.where
            else:
                reading.note(holds, test.where, same_path)
            same_path = op("And", same_path, op("Equal", holds, test.freezes or bool(here)))
        for why, where in path.unseen:
            reading.give_up(why, where)
        if path.error:  # If PyTorch really refuses the shape, running it says so.
            reading.note(same_path, f"stops at {describe_shape(shape)}")
            reading.give_up(f"cannot be run on symbolic sizes ({_plain(path.error)})")
        left &= ~np.broadcast_to(values_of(same_path), grid.dims)
        if not left.any():
            return
        struck = np.broadcast_to(values_of(same_path), grid.dims).mean()
        hopeless = frozen and struck * _MOST_PASSES < left.mean()
        if hopeless or model.is_spent:
            break
    if frozen:
        reading.give_up("turns a size into a plain number", frozen)
    else:
        reading.give_up("has too many paths to follow them all")


def _evaluated(expression: Any, symbols: dict[Any, str], grid: Grid) -> Number:
    if expression in symbols:
        return grid.axes[symbols[expression]]
    if not expression.free_symbols:
        return (int if expression.is_Integer else float)(
            expression if expression.is_number else bool(expression)
        )
    kind = type(expression).__name__.lower().rpartition("fn_")[2]
    name = _NAMES.get(kind) or _NAMES.get(kind.removesuffix("toint").removesuffix("tofloat"))
    if not name:
        raise Unknown
    operands = [_evaluated(part, symbols, grid) for part in expression.args]
    return reduce(partial(op, name), operands) if operands[1:] else op(name, *operands)


def _plain(error: str) -> str:
    return re.sub(r"\S+\.(cpp|h):\d+: ", "", error)[:120]
