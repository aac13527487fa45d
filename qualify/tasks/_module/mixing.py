"""Makes new rows by cutting, repeating and mixing recorded ones.

Values stay in their own input and their own column, so ids stay ids and units stay units. Inputs
that share an axis are cut at the same places, so a stereo pair stays a pair.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qualify.portable.arrays import Arrays, Shape
from qualify.portable.judge.constants import ALIKE
from qualify.tasks._module.layout import Layout

_MOST_PASTES = 3
_LONG = 16  # A shorter fixed axis holds channels or features, which are kept together.
_SIGNAL = 256  # A lone vector of this length is a signal, and not a list of features.
_ENOUGH_MIXTURES = 10_000


class _Cut(NamedTuple):
    """How one dimension of an input is mixed."""

    key: str  # Dimensions with one key are cut at the same places.
    moves: bool  # Whether a piece may come from another place along it.


class _Bound(NamedTuple):
    """An input whose values point into an axis, or count its positions."""

    name: str
    axis: str
    is_index: bool


class Mixer:
    """Makes new rows from the recorded `rows`.

    A new row starts as one of them, cut or repeated to the wanted size. Pieces of others are then
    pasted in. An input that never changes is kept, and a padding mask is stretched.
    """

    def __init__(self, rows: Sequence[Arrays], layout: Layout) -> None:
        self._rows = rows
        self._layout = layout
        # For each input, its array in every row.
        self._columns = {name: [row[name] for row in rows] for name in layout.dims}
        constant = [name for name, column in self._columns.items() if _never_changes(column)]
        is_one_row = len(constant) == len(self._columns) and self._has_one_shape()
        self._constant = [] if is_one_row else constant
        self._masks = [
            name for name, column in self._columns.items() if all(map(is_one_run, column))
        ]
        self._cuts = {name: self._cuts_of(name, is_one_row) for name in layout.dims}
        self._bounds = self._find_bounds()

    def row(self, sizes: Shape, rng: np.random.Generator) -> Arrays:
        """A new row of these sizes, drawn from `rng` alone."""
        shapes, base = self._layout.row_shapes(sizes), self._any_row(rng)
        cut_inputs = [name for name in shapes if self._is_cut(name)]
        row = {}
        for name, shape in shapes.items():
            if name in self._constant:
                row[name] = _tiled(max(self._columns[name], key=np.size), shape)
            elif name in self._masks and any(self._cuts[name]):
                row[name] = _stretched(base[name], shape)
            elif name in cut_inputs:
                row[name] = _tiled(base[name], shape)
            elif cut_inputs:
                row[name] = _tiled(self._any_row(rng)[name], shape)
            else:  # Short vectors are all that the model takes, so they must be what varies.
                row[name] = self._crossed(name, rng)
        for _ in range(rng.integers(1, _MOST_PASTES + 1)):
            self._paste(row, cut_inputs, rng)
        for name, axis, is_index in self._bounds:
            within = row[name].astype(np.int64)
            within = within % sizes[axis] if is_index else np.minimum(within, sizes[axis])
            row[name] = np.asarray(within, row[name].dtype)
        return row

    def _any_row(self, rng: np.random.Generator) -> Arrays:
        return self._rows[int(rng.integers(len(self._rows)))]

    def _is_cut(self, name: str) -> bool:
        """Whether pieces of other rows are pasted into this input."""
        return any(self._cuts[name]) and name not in (*self._constant, *self._masks)

    def _has_one_shape(self) -> bool:
        return all(len({a.shape for a in column}) == 1 for column in self._columns.values())

    def _cuts_of(self, name: str, is_one_row: bool) -> list[_Cut | None]:
        """How each dimension of an input is mixed. None keeps that dimension whole."""
        axes, first = self._layout.row_axes(name), self._columns[name][0]
        if any(axes):
            return [_Cut(axis, moves=True) if axis else None for axis in axes]
        cuts: list[_Cut | None] = []
        for at, size in enumerate(first.shape):
            key = f"{size} #{first.shape[:at].count(size)}"
            # A fixed place may have a meaning, so pieces move only if there is no other row.
            moves = is_one_row and _has_one_unit(first, at)
            cuts.append(_Cut(key, moves) if size >= _LONG else None)
        return cuts

    def _paste(self, row: Arrays, names: list[str], rng: np.random.Generator) -> None:
        """Copy one piece of a recorded row into these inputs of `row`."""
        donor = self._any_row(rng)
        keys = sorted({cut.key for name in names for cut in self._cuts[name] if cut})
        # For each dimension: where the piece starts and ends, and how far away it comes from.
        shares = {key: (*np.sort(rng.random(2)), rng.random()) for key in keys}
        for name in names:
            into, source = [], []
            for cut, size, source_size in zip(self._cuts[name], row[name].shape, donor[name].shape):
                start, end, shift = shares[cut.key] if cut else (0, 1, 0)
                places = np.arange(math.floor(start * size), math.ceil(end * size))
                offset = int(shift * source_size) if cut and cut.moves else 0
                into.append(places)
                source.append((places + offset) % source_size)
            row[name][np.ix_(*into)] = donor[name][np.ix_(*source)]

    def _crossed(self, name: str, rng: np.random.Generator) -> np.ndarray:
        """Each element from one of two rows. Where that gives too few rows, values lie between."""
        first, second = self._any_row(rng)[name], self._any_row(rng)[name]
        crossed = np.where(rng.random(first.shape) < 0.5, first, second)
        count = len(self._rows)
        mixtures = min(count**first.size, count**2 * 2 ** min(first.size, 32))
        if first.dtype.kind != "f" or mixtures >= _ENOUGH_MIXTURES:
            return crossed
        column = np.stack(self._columns[name])
        are_whole = (column == column.round()).all(axis=0)  # Flags and counts stay whole.
        between = first + (second - first) * rng.random(first.shape)
        return np.where(are_whole, crossed, between).astype(first.dtype)

    def _find_bounds(self) -> list[_Bound]:
        """The integer inputs that never exceed a row's size along some axis, and so must not."""
        sizes = [self._layout.sizes_of(row) for row in self._rows]
        bounds = []
        for name, column in self._columns.items():
            are_counts = all(a.dtype.kind in "iu" and a.min(initial=0) >= 0 for a in column)
            if not are_counts or name in self._masks:
                continue
            for axis in sizes[0]:
                room = min(shape[axis] - int(a.max(initial=0)) for shape, a in zip(sizes, column))
                if room >= 0:
                    bounds.append(_Bound(name, axis, is_index=room > 0))
        return bounds


def is_one_run(array: np.ndarray) -> bool:
    """Whether it is a line of zeros and ones that changes at most once, as a padding mask does."""
    is_line = array.ndim > 0 and array.size == max(array.shape)
    if not (is_line and np.isin(array, (0, 1)).all()):
        return False
    return bool(np.count_nonzero(np.diff(array.ravel().astype(int))) <= 1)


def _never_changes(column: list[np.ndarray]) -> bool:
    """Whether every row holds the start of the largest one, as positions and grids do."""
    largest = max(column, key=np.size)
    return all(
        np.array_equal(array, largest[tuple(map(slice, array.shape))], array.dtype.kind == "f")
        for array in column
    )


def _has_one_unit(array: np.ndarray, axis: int) -> bool:
    """Whether the places along an axis hold values of one size, as a picture's columns do."""
    lines = np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1).astype(float)
    if lines.shape[1] < _LONG:
        return len(lines) >= _SIGNAL
    sizes = np.sqrt(np.square(lines).mean(axis=1))
    sizes = sizes[sizes > 0]
    return bool(sizes.size and sizes.max() <= ALIKE * sizes.min())


def _tiled(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A copy that is cut, or repeated, to this shape."""
    places = (np.arange(size) % source_size for size, source_size in zip(shape, array.shape))
    return np.array(array[np.ix_(*places)])


def _stretched(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A copy of this shape in which each run keeps its share of the length."""
    ends = zip(shape, array.shape)
    places = (
        np.linspace(0, source_size - 1, size).round().astype(int) for size, source_size in ends
    )
    return array[np.ix_(*places)]
