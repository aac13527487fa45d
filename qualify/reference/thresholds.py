"""Finds what the model gives when a comparison that is a near tie goes the other way.

Take `score > 0.5`, where the score is 0.5001. Rounding may put it on either side, and either answer
is right. Among hundreds of inputs some have such a value, and a healthy file may then differ by a
lot. `Nudge` moves each compared value a little up or down, so that PyTorch gives both answers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from qualify.portable.arrays import Arrays
from qualify.portable.judge.constants import MASK
from qualify.reference.branches import tensors_in

# The names of PyTorch's functions that have thresholds. For a rounding, or a cast to an integer,
# each point at which the result jumps is one.
_COMPARISONS = {"gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal", "sign"}
_ROUNDINGS = {"round", "floor", "ceil", "trunc"}
_CASTS = {"to", "type", "byte", "char", "short", "int", "long"}

# Attributes that are set on tensors during the pass.
_MEASURED = "qualify_measured"  # See `_is_measured`.
_MAXIMUM_OF = "qualify_peaks_of"  # On a maximum: its input, and a function that takes it again.


class Nudge:
    """Wraps a pass, and moves each value by `share` of its size just before it is compared."""

    def __init__(self, share: float) -> None:
        self._share = share
        self.moved = False  # Whether the pass compared any value that rounding could move.

    def __call__(self, inputs: dict[str, Any], forward: Callable[[], Any]) -> Any:
        import torch

        call = self._call

        class Mode(torch.overrides.TorchFunctionMode):
            def __torch_function__(
                self, func: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                return call(func, args, kwargs or {})

        for tensor in inputs.values():
            setattr(tensor, _MEASURED, True)
        with Mode():
            return forward()

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call one of PyTorch's functions, on nudged values if it has a threshold."""
        name = getattr(func, "__name__", "").removeprefix("__").removesuffix("__")
        operands = tensors_in(args)
        if name == "eq" and len(operands) == 2:
            peaks = self._peaks(*operands)
            if peaks is not None:
                return peaks
        is_measured = any(map(_is_measured, operands))
        if name in _COMPARISONS and operands:
            # Either operand may be the threshold, which is taken to be the one of fewer elements.
            value = max(operands, key=lambda tensor: tensor.numel())
            args = [self._nudged(arg) if arg is value else arg for arg in args]
        elif name in _ROUNDINGS and is_measured and args:
            args = (self._nudged_before_rounding(args[0]), *args[1:])
        result = func(*args, **kwargs)
        outputs = tensors_in(result)
        if name in _CASTS and is_measured and outputs and "int" in str(outputs[0].dtype):
            return func(self._nudged_before_rounding(args[0]), *args[1:], **kwargs)
        if is_measured and name not in _ROUNDINGS:
            for tensor in outputs:
                setattr(tensor, _MEASURED, True)
        if "max" in name and outputs and len(operands) == 1:

            def maximum(other: Any) -> Any:
                return func(other, *args[1:], **kwargs)

            setattr(outputs[0], _MAXIMUM_OF, (args[0], maximum))
        return result

    def _peaks(self, first: Any, second: Any) -> Any:
        """Return the result of `first == second` if that finds peaks, as `x == max_pool(x)` does.

        A nudge up counts the near peaks too, and a nudge down leaves only the sure ones. For any
        other test of equality, return None.
        """
        if hasattr(first, _MAXIMUM_OF):
            maxima, values = first, second
        else:
            values, maxima = first, second
        source, maximum = getattr(maxima, _MAXIMUM_OF, (None, None))
        if source is not values or maximum is None:
            return None
        if self._share >= 0:
            return self._nudged(values) >= maxima
        is_peak = values == maxima
        with_lower_peaks = self._nudged(values).where(is_peak, values)
        new_maxima = tensors_in(maximum(with_lower_peaks))[0]
        return is_peak & (with_lower_peaks == new_maxima)

    def _nudged_before_rounding(self, values: Any) -> Any:
        """Return the values nudged, for a function that makes whole numbers of them.

        Among many pixels, some are whole by chance. Only zeros and a clamp's ends count as exact.
        """
        if not values.is_floating_point() or not values.numel():
            return values
        low = values.min()
        high = values.max()
        on_an_end = ((values == low) | (values == high)) & (values == values.round())
        moved = self._moved(values, exact=on_an_end | (values == 0))
        return moved.clamp(low.floor(), high.ceil())

    def _nudged(self, values: Any) -> Any:
        """Return the values nudged, for a comparison."""
        if not values.is_floating_point():
            return values
        # Masks, positions and a ReLU's zeros are exact in any precision.
        return self._moved(values, exact=(values == values.half()) | (values == values.round()))

    def _moved(self, values: Any, exact: Any) -> Any:
        """Return the values, each moved by the share of its size or, if larger, the median size.

        Those that are `exact`, not finite, or low enough to be a mask's stay as they are.
        """
        movable = ~exact & values.isfinite() & (values > MASK)
        if not movable.any():
            return values
        self.moved = True
        size = values.abs().clamp(min=values[movable].abs().median())
        return values.where(~movable, values + self._share * size)


def _is_measured(tensor: Any) -> bool:
    """Whether a tensor comes from weights or real-valued inputs, and not from positions or indices.

    Positions and indices are rounded to whole numbers too, but every runtime must get them right.
    """
    import torch

    is_marked = isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, _MEASURED)
    return bool(is_marked and tensor.is_floating_point())


def nearest(actual: Arrays, first: Arrays, second: Arrays) -> Arrays:
    """Merge two sets of PyTorch's outputs, taking at each element the one nearer to `actual`."""
    chosen = dict(first)
    for name in first.keys() & actual.keys():
        if first[name].shape == second[name].shape == actual[name].shape:
            target = actual[name].astype(float)
            with np.errstate(invalid="ignore"):
                second_is_nearer = np.abs(second[name] - target) < np.abs(first[name] - target)
            chosen[name] = np.where(second_is_nearer, second[name], first[name])
    return chosen
