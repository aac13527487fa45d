"""Makes PyTorch break ties in other ways, where topk, argmax or a sort picks among equal values.

If two scores are equal, or within rounding of each other, either index is right. But the outputs
that follow from the two may be far apart. `choosing` makes a pass in which a function has the last
word on each pick. `follow` is such a function, which copies the ONNX file's picks where they tie.
`undecided` tries several other picks, to find the outputs that depend on a tie.

Throughout, `width` is how close two values must be to tie, as a share of their size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from qualify.portable.arrays import Arrays
from qualify.portable.judge.constants import MASK, REDRAWS

# Each function that picks, with the names of its first positional arguments.
_PICKERS = {
    "topk": ("input", "k", "dim", "largest", "sorted"),
    **dict.fromkeys(("argmax", "argmin", "max", "min", "sort", "argsort"), ("input", "dim")),
}


@dataclass
class Pick:
    """One call of a function that picks indices. Its tensors have the axis of the pick last."""

    values: Any  # Those to pick among.
    indices: Any  # Those that PyTorch picked.
    ordered: bool  # Otherwise the picks may come in any order.
    turn: Callable[[Any], Any]  # Brings other indices into the layout of `indices`.

    def tolerance(self, width: float) -> Any:
        """Return how near a value must be to each picked one to tie with it.

        That is `width` times the picked value or, if larger, the root mean square of all values.
        Integers tie only if they are equal.
        """
        if not self.values.is_floating_point():
            return 0
        unmasked = self.values[self.values.isfinite() & (self.values > MASK)]
        usual_size = unmasked.square().mean().sqrt() if unmasked.numel() else 0
        picked_sizes = self.values_at(self.indices).abs().nan_to_num(posinf=0)
        return width * picked_sizes.clamp(min=usual_size)

    def values_at(self, indices: Any) -> Any:
        return self.values.gather(-1, indices).contiguous()


# Returns two tensors of indices: those that the model gets, and those whose values it gets.
Choose = Callable[[Pick], tuple[Any, Any]]


def choosing(choose: Choose, inputs: object, forward: Callable[[], Any]) -> Any:
    """Return what `forward()` gives when `choose` decides each pick whose ties are left open."""
    import torch

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **(kwargs or {}))
            name = getattr(func, "__name__", "")
            # Without a `dim`, max and min return no indices.
            if name in _PICKERS and (name.startswith("arg") or isinstance(result, tuple)):
                arguments = dict(zip(_PICKERS[name], args)) | (kwargs or {})
                return _chosen_result(choose, name, arguments, result)
            return result

    with Mode():
        return forward()


def _chosen_result(choose: Choose, name: str, arguments: dict[str, Any], result: Any) -> Any:
    """Return the `result` of the picking function `name`, with the indices that `choose` gives."""
    import torch

    values = arguments["input"]
    returns_values_too = isinstance(result, tuple)
    picked = result[1] if returns_values_too else result
    picks_many = name == "topk" or "sort" in name
    # Among equal integers, argmax and a stable sort take the first, in PyTorch and in ONNX.
    ties_are_open = values.is_floating_point() or (picks_many and not arguments.get("stable"))
    if not (ties_are_open and values.ndim and picked.numel()):
        return result

    default_dim = -1 if picks_many else None
    dim = arguments.get("dim", arguments.get("axis", default_dim))
    if dim is None:
        values = values.flatten()
        dim = 0
    else:
        dim = dim % values.ndim
    shape = [-1 if axis == dim else size for axis, size in enumerate(values.shape)]

    def to_last_axis(indices: Any) -> Any:
        return torch.as_tensor(indices).reshape(shape).movedim(dim, -1)

    def from_last_axis(tensor: Any) -> Any:
        return tensor.movedim(-1, dim).reshape(picked.shape)

    ordered = arguments.get("sorted", True)
    pick = Pick(values.movedim(dim, -1), to_last_axis(picked), ordered, to_last_axis)
    indices, indices_of_values = choose(pick)
    new_values = from_last_axis(pick.values_at(indices_of_values))
    new_indices = from_last_axis(indices)
    return type(result)([new_values, new_indices]) if returns_values_too else new_indices


def follow(file_picks: list[np.ndarray], width: float, pick: Pick) -> tuple[Any, Any]:
    """Choose the file's indices wherever their values, in PyTorch, tie with those of its own.

    `file_picks` has the indices from each of the file's picking nodes. It is not known which node
    is this call, so the one that ties most often is taken.
    """
    best = pick.indices
    most_ties = 0
    tolerance = pick.tolerance(width)
    for node_picks in file_picks:
        if node_picks.size != pick.indices.numel():
            continue
        file_indices = pick.turn(node_picks)
        # Another node's picks may be as many, but only those of a TopK or a sort never repeat.
        in_range = file_indices.max() < pick.values.shape[-1]
        if not (in_range and file_indices.sort().values.diff().all()):
            continue
        tied = _ties_with(pick, file_indices, tolerance)
        if tied.sum() > most_ties:
            best = file_indices.where(tied, pick.indices)
            most_ties = tied.sum()
    return best, best


def _ties_with(pick: Pick, other_indices: Any, tolerance: Any) -> Any:
    """Return where other indices pick values that tie with PyTorch's. A set must tie as a whole."""
    picked_values = pick.values_at(pick.indices)
    other_values = pick.values_at(other_indices)
    if not pick.ordered:
        picked_values = picked_values.sort().values
        other_values = other_values.sort().values
    tied = (picked_values == other_values) | ((picked_values - other_values).abs() <= tolerance)
    return tied if pick.ordered else tied.all(-1, keepdim=True)


def undecided(forward: Callable[[Any], Arrays], width: float) -> Arrays:
    """Return masks of the outputs' elements that change when each tied pick becomes another index.

    `forward` takes a function that wraps a pass, and returns the outputs of that pass.
    """
    has_ties = False

    def scramble(draw: int, pick: Pick) -> tuple[Any, Any]:
        nonlocal has_ties
        tolerance = pick.tolerance(width)
        tied = _tied_picks(pick, tolerance)
        if tied.any():
            has_ties = True
        return _scrambled(pick, tied, tolerance, draw)

    def outputs_of(draw: int) -> Arrays:
        return forward(partial(choosing, partial(scramble, draw)))

    first = outputs_of(0)
    if not has_ties:
        return {}
    others = [outputs_of(draw) for draw in range(1, REDRAWS + 1)]
    masks = {}
    for name, values in first.items():
        if all(other[name].shape == values.shape for other in others):
            masks[name] = np.any([other[name] != values for other in others], axis=0)
    return masks


def _tied_picks(pick: Pick, tolerance: Any) -> Any:
    """Return a mask of the picks in whose place another runtime could have another index."""
    import torch

    sorted_values = pick.values.sort().values.contiguous()
    picked_values = pick.values_at(pick.indices)
    first_near = torch.searchsorted(sorted_values, picked_values - tolerance)
    past_near = torch.searchsorted(sorted_values, picked_values + tolerance, right=True)
    near_count = past_near - first_near  # The picked value counts itself.
    # Picks that may come in any order need no second value to change places.
    return near_count > 1 if pick.ordered else near_count > 0


def _scrambled(pick: Pick, tied: Any, tolerance: Any, draw: int) -> tuple[Any, Any]:
    """Choose for each tied pick the first index in draw 0, the last in draw 1, and later any."""
    import torch

    generator = torch.Generator().manual_seed(draw)
    is_whole_sort = pick.ordered and pick.indices.shape == pick.values.shape
    if is_whole_sort:
        return _ties_shuffled(pick, tolerance, draw, generator), pick.indices
    count = pick.values.shape[-1]
    if draw == 0:
        replacement = 0
    elif draw == 1:
        replacement = count - 1
    else:
        replacement = torch.randint(count, pick.indices.shape, generator=generator)
    indices = pick.indices.where(~tied, replacement)
    # Ordered picks give the same values, however their ties are broken.
    indices_of_values = pick.indices if pick.ordered else indices
    return indices, indices_of_values


def _ties_shuffled(pick: Pick, tolerance: Any, draw: int, generator: Any) -> Any:
    """Return the indices of a whole sort, with each run of ties reversed in draw 1, or shuffled.

    They must stay a permutation, so no index can simply be replaced.
    """
    import torch

    sorted_values = pick.values_at(pick.indices)
    count = sorted_values.shape[-1]
    starts_a_run = sorted_values.diff(prepend=sorted_values[..., :1]).abs() > tolerance
    if draw == 1:
        order_in_run = -(torch.arange(count) / count)
    else:
        order_in_run = torch.rand(sorted_values.shape, generator=generator)
    # The order within a run lies between -1 and 1, so runs that are 2 apart never mix.
    sort_keys = 2 * starts_a_run.cumsum(-1) + order_in_run.double()
    return pick.indices.gather(-1, sort_keys.argsort())
