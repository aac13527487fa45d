"""Where PyTorch compares a value that is within rounding of its threshold, either answer is right.

Among hundreds of inputs some have such a value, and a healthy file may then differ by a lot.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from qualify.portable.arrays import Arrays
from qualify.portable.judge.constants import MASK
from qualify.reference.branches import tensors_in

_ORDERINGS = {"gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal", "sign"}
_ROUNDINGS = {"round", "floor", "ceil", "trunc"}  # Each step of theirs is a threshold.
_CASTS = {"to", "type", "byte", "char", "short", "int", "long"}
_MEASURED, _PEAKS_OF = "qualify_measured", "qualify_peaks_of"


class Nudge:
    """A pass in which each value is moved by a share of its size just before it is compared."""

    def __init__(self, share: float) -> None:
        self._share = share
        self.moved = False  # Whether the pass compared any value that rounding could move.

    def __call__(self, given: dict[str, Any], forward: Callable[[], Any]) -> Any:
        import torch

        call = self._call

        class Mode(torch.overrides.TorchFunctionMode):
            def __torch_function__(
                self, func: Any, _: Any, args: Any = (), keys: Any = None
            ) -> Any:
                return call(func, args, keys or {})

        for tensor in given.values():
            setattr(tensor, _MEASURED, True)
        with Mode():
            return forward()

    def _call(self, func: Any, args: Any, keys: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "").removeprefix("__").removesuffix("__")
        operands = tensors_in(args)
        if name == "eq" and len(operands) == 2 and (peaks := self._peaks(*operands)) is not None:
            return peaks
        is_measured = any(map(_is_measured, operands))
        if name in _ORDERINGS and operands:
            # Of a value and its threshold, either of which may come first.
            value = max(operands, key=lambda tensor: tensor.numel())
            args = [self._nudged(own) if own is value else own for own in args]
        elif name in _ROUNDINGS and is_measured and args:
            args = (self._nudged_between_steps(args[0]), *args[1:])
        result = func(*args, **keys)
        made = tensors_in(result)
        if name in _CASTS and is_measured and made and "int" in str(made[0].dtype):
            return func(self._nudged_between_steps(args[0]), *args[1:], **keys)
        for tensor in made if is_measured and name not in _ROUNDINGS else ():
            setattr(tensor, _MEASURED, True)
        if "max" in name and made and len(operands) == 1:
            setattr(made[0], _PEAKS_OF, (args[0], lambda other: func(other, *args[1:], **keys)))
        return result

    def _peaks(self, first: Any, second: Any) -> Any:
        """For `values == maximum(values)`: the near peaks too, or only the sure ones. Else None."""
        values, top = (second, first) if hasattr(first, _PEAKS_OF) else (first, second)
        source, maximum = getattr(top, _PEAKS_OF, (None, None))
        if source is not values or maximum is None:
            return None
        if self._share >= 0:
            return self._nudged(values) >= top
        is_peak = values == top
        lowered = self._nudged(values).where(is_peak, values)
        return is_peak & (lowered == tensors_in(maximum(lowered))[0])

    def _nudged_between_steps(self, values: Any) -> Any:
        """Among many pixels, some land on a step by chance. Only a clamp's ends are exact."""
        if not values.is_floating_point() or not values.numel():
            return values
        low, high = values.min(), values.max()
        on_an_end = ((values == low) | (values == high)) & (values == values.round())
        moved = self._moved(values, on_an_end | (values == 0))
        return moved.clamp(low.floor(), high.ceil())

    def _nudged(self, values: Any) -> Any:
        if not values.is_floating_point():
            return values
        # Masks, positions and a ReLU's zeros are exact in any precision.
        return self._moved(values, (values == values.half()) | (values == values.round()))

    def _moved(self, values: Any, exact: Any) -> Any:
        rounded = ~exact & values.isfinite() & (values > MASK)
        if not rounded.any():
            return values
        self.moved = True
        size = values.abs().clamp(min=values[rounded].abs().median())
        return values.where(~rounded, values + self._share * size)


def _is_measured(tensor: Any) -> bool:
    """Whether it comes from weights or real-valued inputs, and not from positions or indices.

    Those are rounded to whole numbers too, and every runtime must get them right.
    """
    import torch

    is_marked = isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, _MEASURED)
    return bool(is_marked and tensor.is_floating_point())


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
