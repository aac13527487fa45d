"""Finds the conditions on sizes that PyTorch's code tests, by running it on symbolic sizes.

One pass follows one path. The shapes that would take it are struck out, and the next pass starts
from a shape that is left.
"""

import contextlib
import multiprocessing
import os
import re
import time
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from qualify.errors import brief
from qualify.lifetime import detach
from qualify.portable.arrays import Arrays, describe_shape
from qualify.regimes.expressions import OPERATIONS, Grid, Number, Unknown, op, values_of
from qualify.regimes.reading import Reading
from qualify.task import Task

MOST_SECONDS = 60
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
    """In a child process, which patches PyTorch freely and can be stopped at any time."""
    from qualify.regimes import symbolic

    def work() -> None:
        detach()
        found = Reading("PyTorch")
        try:
            for _ in _explore(symbolic.SymbolicModel(task, model, example), grid, allowed, found):
                sender.send((found.conditions, found.gaps, False))
        except Exception as error:
            found.give_up(f"cannot be run on symbolic sizes ({_plain(brief(error))})")
        sender.send((found.conditions, found.gaps, True))
        os._exit(0)

    reading, done, deadline = Reading("PyTorch"), False, time.monotonic() + MOST_SECONDS
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with contextlib.suppress(EOFError, OSError, ValueError), receiver:
        child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        with sender:
            child.start()
        try:
            while not done and receiver.poll(max(0, deadline - time.monotonic())):
                reading.conditions, reading.gaps, done = receiver.recv()
        finally:
            child.kill()
            child.join()
    if not done:
        reading.give_up(f"could not be followed to the end within {MOST_SECONDS} s")
    return reading


def _explore(model: Any, grid: Grid, allowed: np.ndarray, reading: Reading) -> Iterator[None]:
    # PyTorch takes short cuts at a size of 1, so a pass starts there only if nothing else is left.
    cost = reduce(np.multiply, (np.where(n == 1, 1e9, n) for n in grid.arrays.values()))
    left, started = allowed.copy(), time.monotonic()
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
        yield
        if not left.any():
            return
        struck = np.broadcast_to(values_of(same_path), grid.dims).mean()
        hopeless = frozen and struck * _MOST_PASSES < left.mean()
        if hopeless or time.monotonic() - started > MOST_SECONDS / 2:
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
