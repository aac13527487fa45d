"""Counts the arithmetic in a pass of the model. Plans are bounded by that, and never by a clock."""

from collections.abc import Callable
from typing import Any


class WorkCounter:
    """Wraps a pass, and counts the multiply-adds of its matrix multiplications and convolutions."""

    multiply_adds = 0

    def __call__(self, inputs: object, forward: Callable[[], Any]) -> Any:
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as counter:
            results = forward()
        self.multiply_adds = counter.get_total_flops() // 2  # PyTorch counts each as two flops.
        return results
