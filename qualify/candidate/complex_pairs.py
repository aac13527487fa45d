"""Complex numbers as pairs of real tensors, for rotary embeddings that are written with them.

Neither ONNX exporter can trace `torch.polar`. While the model is exported, the three functions
here stand in for torch's own, and `ComplexPair` has the few operations that a rotation needs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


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

    def __getitem__(self, index: Any) -> ComplexPair:
        return ComplexPair(self.real[index], self.imag[index])

    def unsqueeze(self, dim: int) -> ComplexPair:
        return ComplexPair(self.real.unsqueeze(dim), self.imag.unsqueeze(dim))

    def to(self, device: Any) -> ComplexPair:
        return ComplexPair(self.real.to(device=device), self.imag.to(device=device))

    @property
    def device(self) -> Any:
        return self.real.device


def polar(magnitude: Any, angle: Any) -> ComplexPair:
    return ComplexPair(magnitude * angle.cos(), magnitude * angle.sin())


def view_as_complex(pairs: Any) -> ComplexPair:
    return ComplexPair(pairs[..., 0], pairs[..., 1])


def view_as_real(numbers: Any) -> Any:
    """Takes a `ComplexPair`, or a complex tensor that some other function has made."""
    import torch

    if not isinstance(numbers, ComplexPair):
        return torch.ops.aten.view_as_real(numbers)
    return torch.stack([numbers.real, numbers.imag], dim=-1)
