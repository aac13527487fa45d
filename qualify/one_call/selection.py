"""Chooses which of many calls to keep, within a bounded amount of memory."""

import random
from collections.abc import Mapping
from typing import Any, NamedTuple

from qualify.tasks._module.arguments import Arguments

MOST_CALLS = 256
MOST_BYTES = 512 << 20


class _Kept(NamedTuple):
    rank: float  # The call with the highest goes first.
    size: int  # In bytes.
    number: int  # Among all the calls, from 1.


class Selection:
    """A seeded random choice of the calls, with those that hold the ends of each size's range."""

    def __init__(self) -> None:
        self.calls: list[Arguments] = []
        self.offered = 0
        self._kept: list[_Kept] = []
        self._random = random.Random(0)
        # For each end of each dimension of each tensor: the furthest size, and its call's number.
        self._ends: dict[tuple[int, int, int], tuple[int, int]] = {}

    @property
    def numbers(self) -> list[int]:
        """The place of each kept call among all that were offered, from 1."""
        return [kept.number for kept in self._kept]

    def offer(self, call: Arguments) -> None:
        """Keep a copy of the call, unless enough others are kept."""
        from torch.utils import _pytree as pytree

        self.offered += 1
        call = Arguments(_plain(call.args), _plain(call.kwargs))
        arrays = [leaf for leaf in pytree.tree_leaves(tuple(call)) if _is_array(leaf)]
        for at, array in enumerate(arrays):
            for dim, size in enumerate(array.shape):
                for sign in (-1, 1):
                    end = self._ends.get((at, dim, sign))
                    if end is None or sign * size > sign * end[0]:
                        self._ends[at, dim, sign] = size, self.offered
        size = sum(array.nbytes for array in arrays)
        self._kept.append(_Kept(self._random.random(), size, self.offered))
        self.calls.append(call)
        self._make_room()
        if self._kept[-1].number == self.offered:  # The model may change its inputs in place.
            self.calls[-1] = Arguments(*pytree.tree_map(_copied, tuple(call)))

    def _make_room(self) -> None:
        at_an_end = {number for _, number in self._ends.values()}
        while len(self._kept) > MOST_CALLS or sum(kept.size for kept in self._kept) > MOST_BYTES:
            spare = [kept for kept in self._kept if kept.number not in at_an_end]
            if not spare:
                return
            at = self._kept.index(max(spare))
            del self._kept[at], self.calls[at]


def _is_array(value: Any) -> bool:
    return type(value).__name__ == "ndarray" or hasattr(value, "detach")


def _plain(value: Any) -> Any:
    """The same, with a dict in place of any other mapping, such as a tokenizer's output."""
    if isinstance(value, Mapping):
        return {key: _plain(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value


def _copied(leaf: Any) -> Any:
    if hasattr(leaf, "detach"):
        return leaf.detach().to("cpu", copy=True)
    return leaf.copy() if _is_array(leaf) else leaf
