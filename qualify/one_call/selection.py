"""Chooses which of many calls to keep, within a bounded amount of memory."""

import random
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from qualify.tasks._module.arguments import Arguments

MOST_CALLS = 256
MOST_BYTES = 512 << 20
_MOST_IDS = 64  # More are tokens or pixels, and not modes or tasks.


class _Kept(NamedTuple):
    rank: float  # The call with the highest goes first.
    size: int  # In bytes.
    number: int  # Among all the calls, from 1.


class Selection:
    """A seeded random choice of the calls, and those that are unlike the rest.

    Those hold the least or the greatest size or value of a tensor, or the first of an id.
    """

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._most_bytes = most_bytes
        self.calls: list[Arguments] = []
        self.offered = 0
        self._kept: list[_Kept] = []
        self._random = random.Random(0)
        # For each end of each range of each tensor: how far it reaches, and its call's number.
        self._ends: dict[tuple[int, object, int], tuple[float, int]] = {}
        # For each tensor of whole numbers: the first call with each value, while those are few.
        self._firsts: dict[int, dict[int, int]] = {}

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
            self._note(at, array)
        size = sum(array.nbytes for array in arrays)
        self._kept.append(_Kept(self._random.random(), size, self.offered))
        self.calls.append(call)
        self._make_room()
        if self._kept[-1].number == self.offered:  # The model may change its inputs in place.
            self.calls[-1] = Arguments(*pytree.tree_map(_copied, tuple(call)))

    def _note(self, at: int, array: Any) -> None:
        """Note what this tensor of the latest call holds that no earlier call did."""
        import torch

        values = torch.as_tensor(array.copy() if isinstance(array, np.ndarray) else array).detach()
        measures: list[tuple[object, float]] = list(enumerate(values.shape))
        if values.numel() and values.layout == torch.strided and not values.is_complex():
            finite = values.float().nan_to_num(0, 0, 0)
            measures += [("value", finite.min().item()), ("value", finite.max().item())]
            firsts = self._firsts.setdefault(at, {})
            if not values.is_floating_point() and len(firsts) <= _MOST_IDS:
                firsts |= dict.fromkeys(values.unique().tolist(), self.offered) | firsts
        for key, measure in measures:
            for sign in (-1, 1):
                end = self._ends.get((at, key, sign))
                if end is None or sign * measure > sign * end[0]:
                    self._ends[at, key, sign] = measure, self.offered

    def _make_room(self) -> None:
        unusual = {number for _, number in self._ends.values()}
        for firsts in self._firsts.values():
            unusual.update(firsts.values() if len(firsts) <= _MOST_IDS else ())
        while len(self._kept) > MOST_CALLS or sum(k.size for k in self._kept) > self._most_bytes:
            spare = [kept for kept in self._kept if kept.number not in unusual]
            if not spare:
                return
            at = self._kept.index(max(spare))
            del self._kept[at], self.calls[at]


def _is_array(value: Any) -> bool:
    is_numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return is_numbers or hasattr(value, "detach")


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
