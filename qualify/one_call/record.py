"""Keeps the inputs that a model gets during the user's own evaluation."""

import contextlib
from collections.abc import Iterator
from typing import Any

from qualify.one_call.selection import Selection
from qualify.tasks._module.arguments import Arguments


@contextlib.contextmanager
def record(model: Any) -> Iterator[list[Arguments]]:
    """Keep the calls of a model, to pass to `qualify.check`.

    Args:
        model: The `torch.nn.Module`. It must be called as `model(...)`, since PyTorch's hooks do
            not see `model.forward(...)`.

    Yields:
        A list that holds the calls, each with its `args` and `kwargs` copied to the CPU. Of a
        long evaluation it keeps a random few hundred, and the smallest and the largest.
    """
    import torch

    if isinstance(model, torch.jit.ScriptModule):
        raise ValueError("TorchScript takes no hooks. Give qualify.check the inputs themselves.")
    selection = Selection()
    with model.register_forward_pre_hook(_Hook(selection), prepend=True, with_kwargs=True):
        yield selection.calls


class _Hook:
    def __init__(self, selection: Selection) -> None:
        self._selection = selection

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._selection.offer(Arguments(args, kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model that is saved meanwhile must not hold the calls."""
        return _Hook, (Selection(),)
