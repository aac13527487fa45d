"""Finds the padding in recorded rows, so that qualify can pad as the user's own code does."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qualify.portable.arrays import Arrays
from qualify.tasks._module.layout import Layout
from qualify.tasks._module.mixing import is_one_run

_NAME_OF_A_MASK = re.compile("mask|pad|valid", re.I)


@dataclass(frozen=True)
class Mask:
    """An input that tells a row's live positions from its padding."""

    name: str
    live_value: int
    pads_left: bool

    def live_part(self, row: Arrays) -> slice:
        count = int((row[self.name] == self.live_value).sum())
        return slice(-count, None) if self.pads_left else slice(count)

    def padding(self, row: Arrays) -> np.ndarray:
        return row[self.name].ravel() != self.live_value


def find_masks(rows: Sequence[Arrays]) -> list[Mask]:
    """The inputs that are named as masks, and show that some row was padded."""
    masks = []
    for name in filter(_NAME_OF_A_MASK.search, rows[0]):
        lines = [row[name] for row in rows]
        if not all(map(is_one_run, lines)) or all(line.min() == line.max() for line in lines):
            continue
        # The end at which all rows agree is the live one.
        firsts = {int(line.flat[0]) for line in lines}
        lasts = {int(line.flat[-1]) for line in lines}
        if len(firsts) == len(lasts) == 1:  # Every row is padded, so only the name can tell.
            live_value = 0 if "pad" in name.lower() else 1
            masks.append(Mask(name, live_value, pads_left=live_value in lasts))
        elif len(firsts) == 1:
            masks.append(Mask(name, firsts.pop(), pads_left=False))
        elif len(lasts) == 1:
            masks.append(Mask(name, lasts.pop(), pads_left=True))
    return masks


def padding_value(rows: Sequence[Arrays], mask: Mask, name: str, dim: int) -> float | None:
    """What an input holds where the mask shows padding along `dim`. None if that varies."""
    held = [row[name].compress(mask.padding(row), dim).ravel() for row in rows]
    values = np.unique(np.concatenate(held))
    return float(values[0]) if len(values) == 1 else None


class Padding:
    """How the rows of a batch are padded along each axis that has a mask."""

    def __init__(self, rows: Sequence[Arrays], layout: Layout) -> None:
        self._layout = layout
        self.masks: dict[str, Mask] = {}  # By axis.
        self.values: dict[str, int] = {}  # By input.
        for mask in find_masks(rows):
            axes = [axis for axis in layout.row_axes(mask.name) if axis]
            if len(axes) != 1 or axes[0] in self.masks or not self._can_be_padded(axes[0]):
                continue
            dims = {name: layout.row_axes(name) for name in layout.dims}
            values = {
                name: padding_value(rows, mask, name, input_axes.index(axes[0]))
                for name, input_axes in dims.items()
                if axes[0] in input_axes
            }
            # Where an input holds data behind the mask, that is no padding.
            if all(value is not None and value.is_integer() for value in values.values()):
                self.masks[axes[0]] = mask
                self.values |= {name: int(value or 0) for name, value in values.items()}

    def _can_be_padded(self, axis: str) -> bool:
        layout = self._layout
        is_followed = any(other == axis for other, _, _ in layout.derived_axes.values())
        users = [name for name in layout.dims if axis in layout.row_axes(name)]
        return not is_followed and all(map(layout.has_batch, users))

    def removed(self, row: Arrays) -> Arrays:
        """The row without its padding."""
        live = {axis: mask.live_part(row) for axis, mask in self.masks.items()}
        unpadded = {}
        for name, array in row.items():
            index = [live.get(axis or "", slice(None)) for axis in self._layout.row_axes(name)]
            unpadded[name] = np.asarray(array[tuple(index)])
        return unpadded
