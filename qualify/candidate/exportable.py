"""Rewrites a loaded model into an equal one that PyTorch's exporters can take.

Only the exporter's process does this. The reference stays as it was loaded, so a rewrite that
changed the results would be rejected like any other wrong export.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from qualify.candidate import complex_pairs

_DENSE_EXPERTS = "qualify_dense"
_MOST_WINDOW_ELEMENTS = 100_000  # TensorRT's limit for a pool.


def make_exportable(model: Any, run_largest: Callable[[], object]) -> list[str]:
    """Change the model in place. Returns what a user should know of the changes.

    `run_largest` runs the model on one row of the largest size that the file must serve.
    """
    _fold_parametrizations(model)
    _replace_global_pools(model, run_largest)
    if not use_dense_experts(model):
        return []
    return [
        "The file runs every expert on every token, and keeps the chosen ones' results. That "
        "gives it fixed shapes, at the cost of more arithmetic than PyTorch does."
    ]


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


@contextlib.contextmanager
def torchscript_substitutes() -> Iterator[None]:
    """Spell out the functions that the TorchScript exporter lacks or gets wrong."""
    import torch

    repeat_interleave = _with_positive_dim(torch.repeat_interleave)
    cumsum = _with_booleans_as_integers(torch.cumsum)
    with (
        mock.patch.object(torch, "rms_norm", _rms_norm),
        mock.patch.object(torch, "cumsum", cumsum),
        mock.patch.object(torch.Tensor, "cumsum", cumsum),
        mock.patch.object(torch, "polar", complex_pairs.polar),
        mock.patch.object(torch, "view_as_complex", complex_pairs.view_as_complex),
        mock.patch.object(torch, "view_as_real", complex_pairs.view_as_real),
        mock.patch.object(torch, "repeat_interleave", repeat_interleave),
        mock.patch.object(torch.Tensor, "repeat_interleave", repeat_interleave),
    ):
        yield


def _rms_norm(
    input: Any, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Any:
    import torch

    axes = list(range(-len(normalized_shape), 0))
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    normalised = input * torch.rsqrt(input.pow(2).mean(axes, keepdim=True) + eps)
    return normalised if weight is None else normalised * weight


def _with_positive_dim(original: Any) -> Any:
    """The exporter miscounts a `dim` that is given from the end."""

    def repeat_interleave(input: Any, repeats: Any = None, dim: Any = None, **keys: Any) -> Any:
        if repeats is None:
            return original(input, **keys)
        return original(input, repeats, dim if dim is None else dim % input.ndim, **keys)

    return repeat_interleave


def _with_booleans_as_integers(original: Any) -> Any:
    """PyTorch sums booleans as integers, but the exporter writes no cast, and ONNX refuses that."""
    import torch

    def cumsum(input: Any, *args: Any, **keys: Any) -> Any:
        return original(input.long() if input.dtype == torch.bool else input, *args, **keys)

    return cumsum
