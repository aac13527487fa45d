"""Readies a model for inference, and undoes what a pass changes in it."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any


def for_inference(model: Any) -> Any:
    """The model in FP32 and eval mode."""
    for part in model.modules():
        # The module of a saved program refuses both calls, since its mode is part of its graph.
        if hasattr(part, "graph") and "train" in vars(part):
            del part.train, part.eval
    return model.float().eval()


def takes_hooks(module: Any) -> bool:
    """False for TorchScript, which runs outside Python."""
    import torch

    return not isinstance(module, torch.jit.ScriptModule)


@contextlib.contextmanager
def restored(model: Any, *others: object) -> Iterator[None]:
    """BigBird swaps its attention for good on a short input, and dynamic RoPE keeps its table."""
    modules = list(model.modules())
    configs = {id(part.config): part.config for part in modules if "config" in vars(part)}
    holders = [vars(owner) for owner in (*modules, *configs.values(), *others) if _has_state(owner)]
    nested = [value for holder in holders for value in holder.values()]
    containers = [part for part in (*holders, *nested) if isinstance(part, dict | list | set)]
    before = [copy.copy(container) if container else () for container in containers]
    tensors = [*model.buffers(), *(value for value in nested if _is_plain_tensor(value))]
    values = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for container, old in zip(containers, before):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(old)
        for tensor, value in zip(tensors, values):
            if not tensor.equal(value):
                tensor.data = value


def _has_state(owner: object) -> bool:
    return hasattr(owner, "__dict__")


def _is_plain_tensor(value: object) -> bool:
    return type(value).__name__ == "Tensor"


def changed_by(model: Any, forward: Callable[[], object]) -> list[str]:
    """The buffers and other tensors of the model that a pass changes."""

    def held() -> dict[str, Any]:
        return {
            f"{path}.{name}".lstrip("."): tensor.detach().clone()
            for path, part in model.named_modules()
            for name, tensor in (*part.named_buffers(recurse=False), *vars(part).items())
            if _is_plain_tensor(tensor)
        }

    before = held()
    forward()
    return [n for n, now in held().items() if n not in before or not now.equal(before[n])]
