"""Readies a model for inference, and undoes what a pass changes in it."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any


def for_inference(model: Any) -> Any:
    """Put the model in FP32 and eval mode, and return it."""
    for module in model.modules():
        # A module from torch.export overrides `train` and `eval` to refuse both calls, since its
        # mode is part of its graph.
        if hasattr(module, "graph") and "train" in vars(module):
            del module.train, module.eval
    return model.float().eval()


def takes_hooks(module: Any) -> bool:
    """Return whether forward hooks work on the module. TorchScript runs outside Python."""
    import torch

    return not isinstance(module, torch.jit.ScriptModule)


@contextlib.contextmanager
def restored(model: Any, *others: object) -> Iterator[None]:
    """Undo what the block changes in the attributes and buffers of the model, and of `others`.

    Otherwise one case's outputs would depend on the cases before it. BigBird swaps its attention
    for good on a short input, and dynamic RoPE keeps the table that it has grown.
    """
    modules = list(model.modules())
    configs = {id(module.config): module.config for module in modules if "config" in vars(module)}
    owners = [*modules, *configs.values(), *others]
    namespaces = [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
    attributes = [value for namespace in namespaces for value in namespace.values()]
    containers = [
        value for value in (*namespaces, *attributes) if isinstance(value, dict | list | set)
    ]
    # Most containers are empty tables of hooks, which need no copy.
    saved_contents = [copy.copy(container) if container else () for container in containers]
    tensors = [*model.buffers(), *(value for value in attributes if _is_plain_tensor(value))]
    saved_values = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for container, contents in zip(containers, saved_contents):
            container.clear()
            if isinstance(container, list):
                container.extend(contents)
            else:
                container.update(contents)
        for tensor, value in zip(tensors, saved_values):
            if not tensor.equal(value):
                tensor.data = value


def _is_plain_tensor(value: object) -> bool:
    """Return whether the value is a tensor and no `Parameter`, without importing torch."""
    return type(value).__name__ == "Tensor"


def changed_by(model: Any, forward: Callable[[], object]) -> list[str]:
    """Call `forward`, and return the names of the model's plain tensors that it changes or adds."""
    before = _copies_of_plain_tensors(model)
    forward()
    after = _copies_of_plain_tensors(model)
    return [name for name in after if name not in before or not after[name].equal(before[name])]


def _copies_of_plain_tensors(model: Any) -> dict[str, Any]:
    """Return a copy of each buffer and each tensor attribute, by its dotted name."""
    copies = {}
    for path, module in model.named_modules():
        for name, value in (*module.named_buffers(recurse=False), *vars(module).items()):
            if _is_plain_tensor(value):
                copies[f"{path}.{name}".lstrip(".")] = value.detach().clone()
    return copies
