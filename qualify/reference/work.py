"""How much arithmetic a pass of the model is. Plans are bounded by that, and never by a clock."""

from collections.abc import Callable
from typing import Any


class WorkCounter:
    """A pass whose matrix multiplications and convolutions are counted."""

    multiply_adds = 0

    def __call__(self, given: object, forward: Callable[[], Any]) -> Any:
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as counter:
            results = forward()
        self.multiply_adds = counter.get_total_flops() // 2
        return results
