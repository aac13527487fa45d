"""Shows how far PyTorch's own outputs move when every module's result is rounded differently.

Another runtime adds its numbers in another order, so its rounding errors differ. Some inputs make
a model amplify those. To measure that, a pass is made in which each result is *jittered*:
multiplied by a random number that is very close to 1.
"""

import contextlib
import re
from collections.abc import Callable
from typing import Any

from qualify.model_state import takes_hooks
from qualify.portable.judge.constants import FP32_EPSILON

# PyTorch computes these in one way for whole vectors and in another for the rest, so equal inputs
# can give unequal results. A peak finder's `max_pool(x) == x` then turns on the last digit.
_APPROXIMATED = {"sigmoid", "tanh", "exp", "gelu", "silu", "softplus"}
# Matches the ATen names, such as "addmm.default", of those and of the operators that make sums.
_ROUNDING_OPERATORS = rf"^(\w*conv|linear|\w*mm\.|\w*norm|({'|'.join(sorted(_APPROXIMATED))})\.)"


def jittered(model: Any, forward: Callable[[], Any], share: float, seed: int = 0) -> Any:
    """Return what `forward()` gives when each module's result moves by about `share` of itself."""
    import torch

    jitter = _Jitter(share, seed)
    # A saved program has no modules to hook, so each of its operators is moved.
    if not takes_hooks(model) or isinstance(model, torch.fx.GraphModule):
        return _with_jittered_operators(forward, jitter)
    return _with_jittered_modules(model, forward, jitter)


class _Jitter:
    """Multiplies tensors of floats by random numbers near 1, drawn from one seed."""

    def __init__(self, share: float, seed: int) -> None:
        import torch

        self.share = share
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, value: Any, times: float = 1) -> Any:
        """Return a tensor moved by about `times` the share. Anything else is returned as it is."""
        import torch

        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            return value
        noise = torch.randn(value.shape, generator=self._generator)
        return value * (1 + times * self.share * noise)


def _with_jittered_operators(forward: Callable[[], Any], jitter: _Jitter) -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **(kwargs or {}))
            return jitter(result) if re.search(_ROUNDING_OPERATORS, func.__name__) else result

    with Operators():
        return forward()


def _with_jittered_modules(model: Any, forward: Callable[[], Any], jitter: _Jitter) -> Any:
    import torch

    def after_module(module: Any, inputs: Any, output: Any) -> Any:
        return jitter(output)

    def before_norm(module: Any, inputs: Any) -> Any:
        # A mean over n positions is off by about half the root of n roundings. Its sum is in
        # FP32, whatever the file's precision.
        half_a_rounding = FP32_EPSILON / jitter.share / 2
        return tuple(
            jitter(value, value[0, 0].numel() ** 0.5 * half_a_rounding) for value in inputs
        )

    class ApproximatedFunctions(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **(kwargs or {}))
            if getattr(func, "__name__", "").rstrip("_") in _APPROXIMATED:
                # The copy is for a function that works in place.
                return result.copy_(jitter(result, FP32_EPSILON / jitter.share))
            return result

    leaves = [
        module for module in model.modules() if not any(module.children()) and takes_hooks(module)
    ]
    with contextlib.ExitStack() as hooks, ApproximatedFunctions():
        for leaf in leaves:
            hooks.enter_context(leaf.register_forward_hook(after_module))
            if type(leaf).__name__.startswith(("GroupNorm", "InstanceNorm")):
                hooks.enter_context(leaf.register_forward_pre_hook(before_norm))
        return forward()
