"""Which weights the checkpoint lacks, and which of its own go unused."""

import copy
import hashlib
import re
import sys
from typing import Any

from qualify.reference.facts import Forward, probe_batch, same
from qualify.task import Task

_MOST_PROOFS = 16
_NOT_LEARNT = re.compile(r"(_ids|inv_freq|masked_bias|attn\.bias|num_batches_tracked)$")


def missing_weights(task: Task, model: Any, reseeded: Any, forward: Forward) -> list[str]:
    """Those that inference uses. A loader need not report one: it changes with the seed."""
    state, other = model.state_dict(), reseeded.state_dict()
    drawn = [name for name, tensor in state.items() if not _equal(tensor, other[name])]
    return _used(task, state, sorted({*task.weights_not_found, *drawn}), forward)


def _equal(first: Any, second: Any) -> bool:
    """NaN equals itself here: a weight that holds one was still loaded."""
    return first.equal(second) or first.nan_to_num().equal(second.nan_to_num())


def _used(task: Task, state: Any, names: list[str], forward: Forward) -> list[str]:
    """A weight is unused if the outputs stay the same with NaN in its place."""
    if not names or not all(name in state and state[name].is_floating_point() for name in names):
        return names
    inputs = probe_batch(task).inputs
    before = forward(inputs)

    def matters(group: list[str]) -> bool:
        kept = {name: state[name].clone() for name in group}
        try:
            for name in group:
                state[name].fill_(float("nan"))
            return not same(before, forward(inputs))
        finally:
            for name in group:
                state[name].copy_(kept[name])

    if not matters(names):
        return []
    return names if len(names) > _MOST_PROOFS else [name for name in names if matters([name])]


def unused_weights(task: Task, model: Any) -> list[str]:
    """The checkpoint's weights that belong to the model's own parts, and were not loaded."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    parts = {
        name
        for owner in (model, getattr(model, "base_model", model))
        for name, _ in owner.named_children()
    }
    unused = [
        name
        for name in sorted(task.weights_not_used)
        if name.removeprefix(prefix).partition(".")[0] in parts and not _NOT_LEARNT.search(name)
    ]
    of_other_heads = _weights_of_other_heads(model) if unused else set()
    return [name for name in unused if name not in of_other_heads]


def _weights_of_other_heads(model: Any) -> set[str]:
    """The weights that transformers' other classes for this config have outside the base model.

    Two heads may share a part, as BERT's `cls` holds one for masked words and one for sentences.
    """
    import torch

    module = type(model).__module__
    if not module.startswith("transformers.models."):
        return set()
    names = set()
    for kind in vars(sys.modules[module]).values():
        if getattr(kind, "config_class", None) is not type(model.config):
            continue
        try:
            with torch.device("meta"):
                other = kind(copy.deepcopy(model.config))
        except (TypeError, ValueError, AttributeError, AssertionError):
            continue  # That class does not take this config.
        if other.base_model is not other:
            base = f"{other.base_model_prefix}."
            names |= {name for name in other.state_dict() if not name.startswith(base)}
    return names


def fingerprint(model: Any) -> str:
    """A hash of the weights and plain settings, wherever the loader found them."""
    import torch

    digest = hashlib.sha256()
    for name, part in model.named_modules():
        plain = {k: v for k, v in vars(part).items() if isinstance(v, str | int | float | None)}
        digest.update(repr((name, type(part).__qualname__, plain)).encode())
        held = (*part.parameters(False), *part.buffers(False), *vars(part).values())
        for tensor in (value for value in held if isinstance(value, torch.Tensor)):
            dense = tensor.detach().to_dense().contiguous().reshape(-1)
            digest.update(dense.view(torch.uint8).numpy())
    return digest.hexdigest()
