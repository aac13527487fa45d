"""Type aliases for named tensors and named sizes, and two facts about FP16."""

from typing import Dict

import numpy as np

Arrays = Dict[str, np.ndarray]  # A model's inputs or outputs, by name.
Shape = Dict[str, int]  # The size of each named axis, such as {"batch": 2, "sequence": 16}.

HALF_MAX = 65504.0  # The largest finite FP16 value.
# The attention mask's value in FP16. It is zero after softmax, and leaves room to add scores and
# a second mask without overflow.
HALF_MASK = -1e4


def describe_shape(shape: Shape) -> str:
    """Return the shape as text, such as "batch 2, sequence 16"."""
    return ", ".join(f"{axis} {size}" for axis, size in shape.items())
