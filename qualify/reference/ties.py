"""Where PyTorch picks among equal values, as topk and argmax do, any other pick is as right."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qualify.portable.arrays import Arrays
from qualify.portable.judge.constants import MASK, REDRAWS

# Each function that picks, and the place of `dim` among its arguments.
_PICKERS = {"topk": 2, **dict.fromkeys(("argmax", "argmin", "max", "min", "sort", "argsort"), 1)}
# Takes values and the indices picked from them, with that axis last, and a function that brings
# other indices into that form. Gives the indices to go on with.
Choose = Callable[[Any, Any, Callable[[Any], Any]], Any]


def choosing(choose: Choose, given: object, forward: Callable[[], Any]) -> Any:
    """A pass in which `choose` has the last word on every pick among floats."""
    import torch

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), keys: Any = None) -> Any:
            result, name = func(*args, **(keys or {})), getattr(func, "__name__", "")
            if name not in _PICKERS or not (name.startswith("arg") or isinstance(result, tuple)):
                return result
            named = dict(zip(["input", "k", "dim"][:: 3 - _PICKERS[name]], args)) | (keys or {})
            values, picked = named["input"], result[1] if isinstance(result, tuple) else result
            if not (values.is_floating_point() and values.ndim and picked.numel()):
                return result
            dim = named.get(
                "dim", named.get("axis", -1 if name == "topk" or "sort" in name else None)
            )
            values, dim = (values.flatten(), 0) if dim is None else (values, dim % values.ndim)
            shape = [-1 if axis == dim else size for axis, size in enumerate(values.shape)]

            def turn(indices: Any) -> Any:
                return torch.as_tensor(indices).reshape(shape).movedim(dim, -1)

            chosen = choose(values.movedim(dim, -1), turn(picked), turn).movedim(-1, dim)
            indices = chosen.reshape(picked.shape)
            if not isinstance(result, tuple):
                return indices
            return type(result)((result[0], indices))

    with Mode():
        return forward()


def _tolerance(values: Any, picked: Any, width: float) -> Any:
    """A share of each picked value, or of the size of all."""
    live = values[values.isfinite() & (values > MASK)]
    size = live.square().mean().sqrt() if live.numel() else 0
    return width * values.gather(-1, picked).abs().nan_to_num(posinf=0).clamp(min=size)


def follow(
    picks: list[np.ndarray], width: float, values: Any, ours: Any, turn: Callable[[Any], Any]
) -> Any:
    """The file's picks wherever PyTorch's values for them tie with those for its own."""
    best, most = ours, 0
    for theirs in (turn(pick) for pick in picks if pick.size == ours.numel()):
        if theirs.max() < values.shape[-1]:
            wanted, got = values.gather(-1, ours), values.gather(-1, theirs)
            tied = (wanted == got) | ((wanted - got).abs() <= _tolerance(values, ours, width))
            if tied.sum() > most:
                best, most = theirs.where(tied, ours), tied.sum()
    return best


def undecided(forward: Callable[[Any], Arrays], width: float) -> Arrays:
    """The elements of the outputs that change when every tied pick becomes some other index."""
    import torch

    seen = []

    def scramble(draw: int, values: Any, ours: Any, turn: object) -> Any:
        ordered, wanted = values.sort().values.contiguous(), values.gather(-1, ours).contiguous()
        near, last = _tolerance(values, ours, width), values.shape[-1] - 1
        below = torch.searchsorted(ordered, wanted - near)
        tied = torch.searchsorted(ordered, wanted + near, right=True) - below > 1
        seen.append(bool(tied.any()))
        generator = torch.Generator().manual_seed(draw)
        anywhere = torch.randint(last + 1, ours.shape, generator=generator)
        return ours.where(~tied, (0, last)[draw] if draw < 2 else anywhere)

    first = forward(partial(choosing, partial(scramble, 0)))
    if not any(seen):
        return {}
    others = [forward(partial(choosing, partial(scramble, n + 1))) for n in range(REDRAWS)]
    return {
        name: np.any([other[name] != values for other in others], axis=0)
        for name, values in first.items()
        if all(other[name].shape == values.shape for other in others)
    }
