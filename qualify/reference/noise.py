"""How far PyTorch's own outputs move when every module's result is rounded differently."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

from qualify.model_state import takes_hooks
from qualify.portable.judge.constants import FP32_EPSILON

# PyTorch computes these in one way for whole vectors and in another for the rest, so equal inputs
# can give unequal results. A peak finder's `max_pool(x) == x` then turns on the last digit.
_APPROXIMATED = {"sigmoid", "tanh", "exp", "gelu", "silu", "softplus"}
_ROUNDING_OPERATORS = rf"^(\w*conv|linear|\w*mm\.|\w*norm|({'|'.join(sorted(_APPROXIMATED))})\.)"


def jittered(model: Any, forward: Callable[[], Any], step: float, seed: int = 0) -> Any:
    """The outputs when each module's result is moved by about this share of itself."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    generator = torch.Generator().manual_seed(seed)

    def jitter(value: Any, steps: float = 1) -> Any:
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            return value
        return value * (1 + steps * step * torch.randn(value.shape, generator=generator))

    def long_sum(module: Any, inputs: Any) -> Any:
        # A mean over n positions is off by about half the root of n steps.
        share = FP32_EPSILON / step / 2  # The sum is in float32 whatever the file's precision.
        return tuple(jitter(value, value[0, 0].numel() ** 0.5 * share) for value in inputs)

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), keys: Any = None) -> Any:
            result, name = func(*args, **(keys or {})), getattr(func, "__name__", "")
            if name.rstrip("_") in _APPROXIMATED:
                return result.copy_(jitter(result, FP32_EPSILON / step))  # It may be in place.
            return result

    leaves = [part for part in model.modules() if not any(part.children()) and takes_hooks(part)]
    # A saved program has no modules to hook, so each of its operators is moved.
    is_a_program = not takes_hooks(model) or isinstance(model, torch.fx.GraphModule)

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), keys: Any = None) -> Any:
            result = func(*args, **(keys or {}))
            return jitter(result) if re.search(_ROUNDING_OPERATORS, func.__name__) else result

    if is_a_program:
        with Operators():
            return forward()
    with contextlib.ExitStack() as hooks, Functions():
        for leaf in leaves:
            hooks.enter_context(leaf.register_forward_hook(lambda _, __, y: jitter(y)))
            if type(leaf).__name__.startswith(("GroupNorm", "InstanceNorm")):
                hooks.enter_context(leaf.register_forward_pre_hook(long_sum))
        return forward()
