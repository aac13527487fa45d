"""Complex numbers as pairs of real tensors, for rotary embeddings that are written with them.

Neither ONNX exporter can trace `torch.polar`. While the model is exported, the three functions
here stand in for torch's own, and `ComplexPair` has the few operations that a rotation needs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

_DESCRIPTIONS = ("shape", "size", "ndim", "dim", "device")
_REARRANGEMENTS = ("view", "reshape", "unsqueeze", "expand", "transpose", "permute", "to")


@dataclass
class ComplexPair:
    real: Any
    imag: Any

    def __mul__(self, other: Any) -> ComplexPair:
        if not isinstance(other, ComplexPair):
            return ComplexPair(self.real * other, self.imag * other)
        return ComplexPair(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )

    __rmul__ = __mul__

    def __add__(self, other: ComplexPair) -> ComplexPair:
        return ComplexPair(self.real + other.real, self.imag + other.imag)

    def conj(self) -> ComplexPair:
        return ComplexPair(self.real, -self.imag)

    def __getitem__(self, index: Any) -> ComplexPair:
        return ComplexPair(self.real[index], self.imag[index])

    def __getattr__(self, name: str) -> Any:
        """Pass on whatever only describes or rearranges a tensor."""
        if name in _DESCRIPTIONS:
            return getattr(self.real, name)
        if name not in _REARRANGEMENTS:
            raise AttributeError(f"the exporter cannot trace `.{name}` of a complex tensor")

        def on_both(*args: Any, **keys: Any) -> ComplexPair:
            parts = (getattr(part, name)(*args, **keys) for part in (self.real, self.imag))
            return ComplexPair(*parts)

        return on_both


def polar(magnitude: Any, angle: Any) -> ComplexPair:
    return ComplexPair(magnitude * angle.cos(), magnitude * angle.sin())


def view_as_complex(pairs: Any) -> ComplexPair:
    return ComplexPair(pairs[..., 0].contiguous(), pairs[..., 1].contiguous())


def view_as_real(numbers: Any) -> Any:
    """Takes a `ComplexPair`, or a complex tensor that some other function has made."""
    import torch

    if not isinstance(numbers, ComplexPair):
        return torch.ops.aten.view_as_real(numbers)
    return torch.stack([numbers.real, numbers.imag], dim=-1)
