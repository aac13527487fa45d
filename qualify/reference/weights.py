"""Finds the weights that a checkpoint lacks, and those in it that the model does not load."""

import copy
import hashlib
import re
import sys
from typing import Any

from qualify.portable.logs import log_giving_up
from qualify.reference.facts import Forward, probe_batch, same
from qualify.task import Task

_MOST_TRIED_SINGLY = 16  # Each costs a pass of the model.
# Buffers that checkpoints may hold, though training does not learn them.
_NOT_LEARNT = re.compile(r"(_ids|inv_freq|masked_bias|attn\.bias|num_batches_tracked)$")


def missing_weights(task: Task, model: Any, reseeded: Any, forward: Forward) -> list[str]:
    """Return the names of the weights that inference uses and the checkpoint lacks.

    A loader need not report a missing weight. So `reseeded` is the same model loaded with another
    seed, and a weight that differs between the two was drawn at random.
    """
    state = model.state_dict()
    reseeded_state = reseeded.state_dict()
    random = [name for name, tensor in state.items() if not _equal(tensor, reseeded_state[name])]
    missing = sorted({*task.weights_not_found, *random})
    return _used_by_inference(task, state, missing, forward)


def _equal(first: Any, second: Any) -> bool:
    """Whether two tensors are equal. NaN equals itself here: a weight with one was still loaded."""
    return first.equal(second) or first.nan_to_num().equal(second.nan_to_num())


def _used_by_inference(task: Task, state: Any, names: list[str], forward: Forward) -> list[str]:
    """Return `names` without the weights that can be shown to have no effect.

    A weight has none if the outputs stay the same with NaN in its place.
    """
    if not names or not all(name in state and state[name].is_floating_point() for name in names):
        return names
    inputs = probe_batch(task).inputs
    usual_outputs = forward(inputs)

    def matters(group: list[str]) -> bool:
        originals = {name: state[name].clone() for name in group}
        try:
            for name in group:
                state[name].fill_(float("nan"))
            return not same(usual_outputs, forward(inputs))
        finally:
            for name in group:
                state[name].copy_(originals[name])

    if not matters(names):
        return []
    if len(names) > _MOST_TRIED_SINGLY:
        return names
    return [name for name in names if matters([name])]


def unused_weights(task: Task, model: Any) -> list[str]:
    """Return the checkpoint's weights that belong to the model's own parts, and were not loaded."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    child_names: set[str] = set()
    for owner in (model, getattr(model, "base_model", model)):
        child_names.update(name for name, _ in owner.named_children())
    unused = []
    for name in sorted(task.weights_not_used):
        top_module = name.removeprefix(prefix).partition(".")[0]
        if top_module in child_names and not _NOT_LEARNT.search(name):
            unused.append(name)
    if not unused:
        return []
    of_other_heads = _weights_of_other_heads(model)
    return [name for name in unused if name not in of_other_heads]


def _weights_of_other_heads(model: Any) -> set[str]:
    """Return the weights that transformers' classes for this config have outside the base model.

    Two heads may share a part, as BERT's `cls` holds one for masked words and one for sentences.
    """
    import torch

    module = type(model).__module__
    if not module.startswith("transformers.models."):
        return set()
    names = set()
    for model_class in vars(sys.modules[module]).values():
        if getattr(model_class, "config_class", None) is not type(model.config):
            continue
        try:
            with torch.device("meta"):
                other = model_class(copy.deepcopy(model.config))
        except (TypeError, ValueError, AttributeError, AssertionError) as error:
            # That class does not take this config.
            log_giving_up("listing the weights of another head", error)
            continue
        if other.base_model is not other:
            base_prefix = f"{other.base_model_prefix}."
            names |= {name for name in other.state_dict() if not name.startswith(base_prefix)}
    return names


def fingerprint(model: Any) -> str:
    """Return a hash of a loaded model's weights and plain settings, wherever those came from."""
    import torch

    hasher = hashlib.sha256()
    for name, module in model.named_modules():
        settings = {
            key: value
            for key, value in vars(module).items()
            if isinstance(value, str | int | float | None)
        }
        hasher.update(repr((name, type(module).__qualname__, settings)).encode())
        members = (*module.parameters(False), *module.buffers(False), *vars(module).values())
        for member in members:
            if isinstance(member, torch.Tensor):
                flat = member.detach().to_dense().contiguous().reshape(-1)
                hasher.update(flat.view(torch.uint8).numpy())
    return hasher.hexdigest()
