"""Rewrites a loaded model into an equal one that PyTorch's exporters can take.

Only the exporter's process does this. The reference stays as it was loaded, so a rewrite that
changed the results would be rejected like any other wrong export.
"""

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

from qualify.candidate import delta_rule, selective_scan

_DENSE_EXPERTS = "qualify_dense"
_MOST_WINDOW_ELEMENTS = 100_000  # TensorRT's limit for a pool.


class _Scan(NamedTuple):
    form: Callable[..., Any]  # It gives the same results with no loop.
    token_axis: int  # Of the function's second argument.


_SCANS = {
    "torch_chunk_gated_delta_rule": _Scan(delta_rule.in_one_chunk, 1),
    "chunk_kimi_delta_attention": _Scan(delta_rule.in_one_chunk, 1),
    "mamba_scan_forward": _Scan(selective_scan.by_doubling, 2),
}


def make_exportable(model: Any, run_largest: Callable[[], object]) -> list[str]:
    """Change the model in place. Returns what a user should know of the changes.

    `run_largest` runs the model on one row of the largest size that the file must serve.
    """
    _fold_parametrizations(model)
    _replace_global_pools(model, run_largest)
    notes = []
    if use_dense_experts(model):
        notes.append(
            "The file runs every expert on every token, and keeps the chosen ones' results. That "
            "gives it fixed shapes, at the cost of more arithmetic than PyTorch does."
        )
    if _replace_scans(model, run_largest):
        notes.append(
            "The file's recurrent layers take a whole prompt at once. That needs no loop, at the "
            "cost of more arithmetic on a long prompt than PyTorch does."
        )
    return notes


def _fold_parametrizations(model: Any) -> None:
    """Compute weight-normalised weights now, because TensorRT wants a convolution's constant."""
    from torch.nn.utils import parametrize

    for module in list(model.modules()):
        for name in list(getattr(module, "parametrizations", ())):
            parametrize.remove_parametrizations(module, name)


def _replace_global_pools(model: Any, run_largest: Callable[[], object]) -> None:
    """Replace each huge pool whose window covers even the largest input by the mean that it is.

    TensorRT refuses the huge window with which some networks spell a global pool.
    """
    longest_sides = {pool: 0 for pool in model.modules() if _is_huge_pool(pool)}
    if not longest_sides:
        return

    def note_sides(pool: Any, inputs: Any) -> None:
        longest_sides[pool] = max(longest_sides[pool], *inputs[0].shape[-2:])

    with contextlib.ExitStack() as hooks:
        for pool in longest_sides:
            hooks.enter_context(pool.register_forward_pre_hook(note_sides))
        run_largest()
    for pool, side in longest_sides.items():
        if 0 < side <= pool.kernel_size:
            pool.forward = lambda values: values.mean((-2, -1), keepdim=True)


def _is_huge_pool(module: Any) -> bool:
    """Whether it is a plain average pool with a window that TensorRT refuses."""
    import torch

    if type(module) is not torch.nn.AvgPool2d or not isinstance(module.kernel_size, int):
        return False
    is_plain = module.ceil_mode and not (module.padding or module.divisor_override)
    return is_plain and module.kernel_size**2 >= _MOST_WINDOW_ELEMENTS


def _replace_scans(model: Any, run_largest: Callable[[], object]) -> bool:
    """Replace transformers' loops over tokens by the forms in `_SCANS`, and say if any is called.

    The largest run shows how many tokens those forms must serve.
    """
    sources = {sys.modules.get(type(module).__module__) for module in model.modules()}
    scans = [(source, name) for source in sources for name in _SCANS if hasattr(source, name)]
    if not scans:
        return False
    lengths = []

    def measured(name: str, original: Any, *args: Any, **keys: Any) -> Any:
        lengths.append(int(args[1].shape[_SCANS[name].token_axis]))
        return original(*args, **keys)

    with contextlib.ExitStack() as patches:
        for source, name in scans:
            measuring = partial(measured, name, getattr(source, name))
            patches.enter_context(mock.patch.object(source, name, measuring))
        run_largest()
    for source, name in scans:
        setattr(source, name, partial(_SCANS[name].form, most_tokens=max(lengths, default=0)))
    return bool(lengths)


def use_dense_experts(model: Any) -> bool:
    """Switch transformers' mixtures of experts to `_dense_experts`. Returns whether any exist."""
    library = sys.modules.get("transformers.integrations.moe")
    experts = [module for module in model.modules() if hasattr(module, "_apply_gate")]
    if not (library and experts):
        return False
    library.ExpertsInterface.register(_DENSE_EXPERTS, _dense_experts)
    for module in experts:
        module.config._experts_implementation = _DENSE_EXPERTS
    return True


def _dense_experts(experts: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """The weighted sum of each token's chosen experts, as [tokens, width].

    transformers' own forms do not suit an engine. Two of them split the tokens by their values,
    and `batched_mm` copies an expert's weights for each token, which takes gigabytes.
    """

    def project(name: str, values: Any) -> Any:
        weight = getattr(experts, name)
        values = values @ (weight if experts.is_transposed else weight.transpose(1, 2))
        return values + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else values

    if experts.has_gate:
        inner = experts._apply_gate(project("gate_up_proj", hidden_states[None]))
    else:
        inner = experts.act_fn(project("up_proj", hidden_states[None]))
    by_token = project("down_proj", inner).transpose(0, 1)  # [tokens, experts, width]
    width = by_token.shape[-1]
    chosen = by_token.gather(1, top_k_index[..., None].expand(-1, -1, width))
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(chosen.flatten(0, 1), top_k_index.flatten())
        chosen = rows.reshape_as(chosen)
    return (chosen * top_k_weights[..., None]).sum(dim=1).to(hidden_states.dtype)
