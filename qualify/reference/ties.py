"""Where PyTorch picks among equal values, as topk and argmax do, any other pick is as right."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from qualify.portable.arrays import Arrays
from qualify.portable.judge.constants import MASK, REDRAWS

# Each function that picks, with its first arguments.
_PICKERS = {
    "topk": ("input", "k", "dim", "largest", "sorted"),
    **dict.fromkeys(("argmax", "argmin", "max", "min", "sort", "argsort"), ("input", "dim")),
}


@dataclass
class Pick:
    """One call of such a function. Its tensors have the axis of the pick last."""

    values: Any
    indices: Any
    ordered: bool  # Otherwise the picks may come in any order.
    turn: Callable[[Any], Any]  # Brings other indices into the same form.

    def tolerance(self, width: float) -> Any:
        """A share of each picked value, or of the size of all. Integers tie only if equal."""
        if not self.values.is_floating_point():
            return 0
        live = self.values[self.values.isfinite() & (self.values > MASK)]
        size = live.square().mean().sqrt() if live.numel() else 0
        return width * self.at(self.indices).abs().nan_to_num(posinf=0).clamp(min=size)

    def at(self, indices: Any) -> Any:
        return self.values.gather(-1, indices).contiguous()


# Gives the indices to go on with, and those whose values are returned beside them.
Choose = Callable[[Pick], tuple[Any, Any]]


def choosing(choose: Choose, given: object, forward: Callable[[], Any]) -> Any:
    """A pass in which `choose` has the last word on every pick whose ties are left open."""
    import torch

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), keys: Any = None) -> Any:
            result, name = func(*args, **(keys or {})), getattr(func, "__name__", "")
            if name not in _PICKERS or not (name.startswith("arg") or isinstance(result, tuple)):
                return result
            named = dict(zip(_PICKERS[name], args)) | (keys or {})
            values, picked = named["input"], result[1] if isinstance(result, tuple) else result
            many = name == "topk" or "sort" in name
            # Among equal integers, argmax and a stable sort take the first on both sides.
            is_open = values.is_floating_point() or (many and not named.get("stable"))
            if not (is_open and values.ndim and picked.numel()):
                return result
            dim = named.get("dim", named.get("axis", -1 if many else None))
            values, dim = (values.flatten(), 0) if dim is None else (values, dim % values.ndim)
            shape = [-1 if axis == dim else size for axis, size in enumerate(values.shape)]

            def turn(indices: Any) -> Any:
                return torch.as_tensor(indices).reshape(shape).movedim(dim, -1)

            pick = Pick(values.movedim(dim, -1), turn(picked), named.get("sorted", True), turn)
            chosen, valued = choose(pick)
            both = [
                side.movedim(-1, dim).reshape(picked.shape) for side in (pick.at(valued), chosen)
            ]
            return type(result)(both) if isinstance(result, tuple) else both[1]

    with Mode():
        return forward()


def follow(picks: list[np.ndarray], width: float, pick: Pick) -> tuple[Any, Any]:
    """The file's picks wherever PyTorch's values for them tie with those for its own."""
    best, most, near = pick.indices, 0, pick.tolerance(width)
    for theirs in (pick.turn(found) for found in picks if found.size == best.numel()):
        # Another node's picks may be as many, but only those of a TopK or a sort never repeat.
        if theirs.max() < pick.values.shape[-1] and theirs.sort().values.diff().all():
            wanted, got = pick.at(pick.indices), pick.at(theirs)
            if not pick.ordered:
                wanted, got = wanted.sort().values, got.sort().values
            tied = (wanted == got) | ((wanted - got).abs() <= near)
            tied = tied if pick.ordered else tied.all(-1, keepdim=True)
            if tied.sum() > most:
                best, most = theirs.where(tied, pick.indices), tied.sum()
    return best, best


def _ties_shuffled(pick: Pick, near: Any, draw: int, generator: Any) -> Any:
    """A whole sort with each run of ties in another order. It must stay a permutation."""
    import torch

    ordered = pick.at(pick.indices)
    starts_a_run = ordered.diff(prepend=ordered[..., :1]).abs() > near
    places = torch.arange(ordered.shape[-1]) / ordered.shape[-1]
    within = -places if draw == 1 else torch.rand(ordered.shape, generator=generator)
    return pick.indices.gather(-1, (2 * starts_a_run.cumsum(-1) + within.double()).argsort())


def undecided(forward: Callable[[Any], Arrays], width: float) -> Arrays:
    """The elements of the outputs that change when every tied pick becomes some other index."""
    import torch

    seen = []

    def scramble(draw: int, pick: Pick) -> tuple[Any, Any]:
        ours, every = pick.indices, pick.values.sort().values.contiguous()
        wanted, near, last = pick.at(ours), pick.tolerance(width), every.shape[-1] - 1
        below = torch.searchsorted(every, wanted - near)
        tied = torch.searchsorted(every, wanted + near, right=True) - below > int(pick.ordered)
        seen.append(bool(tied.any()))
        generator = torch.Generator().manual_seed(draw)
        if pick.ordered and ours.shape == every.shape:
            return _ties_shuffled(pick, near, draw, generator), ours
        anywhere = torch.randint(last + 1, ours.shape, generator=generator)
        others = ours.where(~tied, (0, last)[draw] if draw < 2 else anywhere)
        return others, ours if pick.ordered else others

    first = forward(partial(choosing, partial(scramble, 0)))
    if not any(seen):
        return {}
    others = [forward(partial(choosing, partial(scramble, n + 1))) for n in range(REDRAWS)]
    return {
        name: np.any([other[name] != values for other in others], axis=0)
        for name, values in first.items()
        if all(other[name].shape == values.shape for other in others)
    }
