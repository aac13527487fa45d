"""Spells out the functions that the TorchScript exporter lacks or gets wrong."""

import contextlib
import string
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any
from unittest import mock

from qualify.candidate import complex_pairs


@contextlib.contextmanager
def torchscript_substitutes() -> Iterator[None]:
    """Replace each of them while the block runs, both as a function and as a tensor's method."""
    import torch

    substitutes = {
        "batch_norm": _with_own_statistics_spelt_out(torch.batch_norm),
        "cummax": _cummax,
        "cumsum": _with_booleans_as_integers(torch.cumsum),
        "diff": _diff,
        "einsum": _with_small_letters(torch.einsum),
        "permute": _with_positive_dims(torch.permute),
        "polar": complex_pairs.polar,
        "repeat_interleave": _with_positive_dim(torch.repeat_interleave),
        "rms_norm": _rms_norm,
        "scatter_": _with_booleans_as_tensors(torch.Tensor.scatter_),
        "searchsorted": _searchsorted,
        "tensor_split": _with_slices(torch.tensor_split),
        "view_as_complex": complex_pairs.view_as_complex,
        "view_as_real": complex_pairs.view_as_real,
    }
    with contextlib.ExitStack() as patches:
        for name, substitute in substitutes.items():
            for owner in (torch, torch.Tensor):
                if hasattr(owner, name):
                    patches.enter_context(mock.patch.object(owner, name, substitute))
        yield


def _cummax(input: Any, dim: int) -> Any:
    """Each position takes the largest value up to it. Of equal ones, the index is the last's."""
    import torch

    values = input.transpose(dim, -1)
    positions = torch.arange(values.shape[-1])
    is_reached = positions[:, None] >= positions
    candidates = torch.where(is_reached, values[..., None, :], values[..., None])
    largest = candidates.amax(-1)
    indices = (positions * (is_reached & (candidates == largest[..., None]))).amax(-1)
    return torch.return_types.cummax((largest.transpose(dim, -1), indices.transpose(dim, -1)))


def _diff(input: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    import torch

    values = torch.cat([part for part in (prepend, input, append) if part is not None], dim)
    for _ in range(n):
        later, earlier = _sliced(values, dim, 1, None), _sliced(values, dim, None, -1)
        values = later != earlier if values.dtype == torch.bool else later - earlier
    return values


def _searchsorted(
    sorted_sequence: Any,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
) -> Any:
    """A binary search. The length may vary, so it has a round for each bit of a 32-bit index."""
    import torch

    right = right or side == "right"
    values = input.flatten() if sorted_sequence.ndim == 1 else input
    length = sorted_sequence.shape[-1]
    found = torch.zeros_like(values, dtype=torch.int64)
    for bit in reversed(range(31)):
        further = (found + 2**bit).clamp(max=length)
        passed = sorted_sequence.gather(-1, further - 1)
        found = torch.where(passed <= values if right else passed < values, further, found)
    return found.reshape_as(input).to(torch.int32 if out_int32 else torch.int64)


def _sliced(input: Any, dim: int, start: Any, end: Any) -> Any:
    whole_axes = [slice(None)] * (dim % input.ndim)
    return input[*whole_axes, start:end]


def _rms_norm(
    input: Any, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Any:
    import torch

    axes = list(range(-len(normalized_shape), 0))
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    normalised = input * torch.rsqrt(input.pow(2).mean(axes, keepdim=True) + eps)
    return normalised if weight is None else normalised * weight


def _with_own_statistics_spelt_out(original: Any) -> Any:
    """A batch norm with no running statistics is exported in training mode, which TensorRT refuses.

    Networks such as BiT standardise their weights with one.
    """

    def batch_norm(input: Any, weight: Any, bias: Any, running_mean: Any, *rest: Any) -> Any:
        if running_mean is not None:
            return original(input, weight, bias, running_mean, *rest)
        _running_var, _training, _momentum, eps, _cudnn_enabled = rest
        others = [0, *range(2, input.ndim)]
        by_channel = [-1] + [1] * (input.ndim - 2)
        centred = input - input.mean(others, keepdim=True)
        result = centred * (centred.pow(2).mean(others, keepdim=True) + eps).rsqrt()
        if weight is not None:
            result = result * weight.reshape(by_channel)
        return result if bias is None else result + bias.reshape(by_channel)

    return batch_norm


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


def _with_booleans_as_tensors(original: Any) -> Any:
    """The tracer crashes on a scatter of a plain True or False."""
    import torch

    def scatter_(input: Any, dim: int, index: Any, *args: Any, **keys: Any) -> Any:
        if args and isinstance(args[0], bool):
            args = (torch.full_like(index, int(args[0])).to(input.dtype), *args[1:])
        return original(input, dim, index, *args, **keys)

    return scatter_


def _with_positive_dims(original: Any) -> Any:
    """The exporter copies a permutation's negative dims, and ONNX refuses them."""

    def permute(input: Any, *args: Any, dims: Any = None) -> Any:
        if dims is None:
            dims = args[0] if args and isinstance(args[0], Sequence) else args
        return original(input, [dim % input.ndim for dim in dims])

    return permute


def _with_slices(original: Any) -> Any:
    """The exporter takes a list of traced sizes for a number of equal sections."""

    def tensor_split(input: Any, *args: Any, **keys: Any) -> Any:
        if not (args and isinstance(args[0], Sequence)):
            return original(input, *args, **keys)
        dim = args[1] if len(args) > 1 else keys.get("dim", 0)
        bounds = pairwise([None, *args[0], None])
        return tuple(_sliced(input, dim, start, end) for start, end in bounds)

    return tensor_split


def _with_small_letters(original: Any) -> Any:
    """TensorRT refuses capitals in an equation, so each becomes a small letter that is unused."""

    def einsum(equation: Any, *operands: Any) -> Any:
        # Without an arrow, the result's axes are in the order of their letters.
        if isinstance(equation, str) and "->" in equation:
            capitals = sorted(set(equation) & set(string.ascii_uppercase))
            unused = sorted(set(string.ascii_lowercase) - set(equation))
            for capital, letter in zip(capitals, unused):
                equation = equation.replace(capital, letter)
        return original(equation, *operands)

    return einsum
