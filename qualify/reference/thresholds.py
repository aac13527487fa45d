"""Where PyTorch compares a value that is within rounding of its threshold, either answer is right.

Among hundreds of inputs some have such a value, and a healthy file may then differ by a lot.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from qualify.portable.arrays import Arrays
from qualify.portable.judge.constants import MASK

_ORDERINGS = {"gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal", "sign"}
_ROUNDINGS = {"round", "floor", "ceil", "trunc", "byte"}  # Each step of theirs is a threshold.


class Nudge:
    """A pass in which each value is moved by a share of its size just before it is compared."""

    def __init__(self, share: float) -> None:
        self._share = share
        self.moved = False  # Whether the pass compared any value that rounding could move.

    def __call__(self, given: object, forward: Callable[[], Any]) -> Any:
        import torch

        nudged = self._nudged

        class Mode(torch.overrides.TorchFunctionMode):
            def __torch_function__(
                self, func: Any, _: Any, args: Any = (), keys: Any = None
            ) -> Any:
                name = getattr(func, "__name__", "").removeprefix("__").removesuffix("__")
                to_pixels = name == "to" and any(given is torch.uint8 for given in args)
                has_steps = name in _ORDERINGS or name in _ROUNDINGS or to_pixels
                if has_steps and args and torch.is_tensor(args[0]):
                    args = (nudged(args[0]), *args[1:])
                return func(*args, **(keys or {}))

        with Mode():
            return forward()

    def _nudged(self, values: Any) -> Any:
        if not values.is_floating_point():
            return values
        # Masks, positions and a ReLU's zeros are exact in any precision.
        exact = (values == values.half()) | (values == values.round())
        rounded = ~exact & values.isfinite() & (values > MASK)
        if not rounded.any():
            return values
        self.moved = True
        size = values.abs().clamp(min=values[rounded].abs().median())
        return values.where(~rounded, values + self._share * size)


def nearest(actual: Arrays, first: Arrays, second: Arrays) -> Arrays:
    """Of two answers of PyTorch's, the one that is nearer to the file's at each element."""
    chosen = dict(first)
    for name in first.keys() & actual.keys():
        if first[name].shape == second[name].shape == actual[name].shape:
            got = actual[name].astype(float)
            with np.errstate(invalid="ignore"):
                nearer = np.abs(second[name] - got) < np.abs(first[name] - got)
            chosen[name] = np.where(nearer, second[name], first[name])
    return chosen
