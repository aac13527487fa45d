"""Which dimension of each input is which axis, as `options.inputs` writes it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from qualify.calls import Axes, has_batch, with_derived
from qualify.portable.arrays import Arrays, Shape

# A fixed size, an axis such as "height", or a size that follows an axis, such as "2 * time + 1".
Dim = int | str
_FORMULA = re.compile(r"(?:([1-9]\d*) *\* *)?([A-Za-z_]\w*)(?: *([+-]) *(\d+))?", re.ASCII)


def formula(axis: str, times: int, plus: int) -> str:
    """The dimension whose size is `times` that of the axis, and then `plus`."""
    product = axis if times == 1 else f"{times} * {axis}"
    return f"{product} {'+' if plus > 0 else '-'} {abs(plus)}" if plus else product


def _parsed(dim: str) -> tuple[str, int, int]:
    """The axis, the factor and the offset in a dimension such as "2 * time + 1"."""
    match = _FORMULA.fullmatch(dim)
    if not match:
        raise ValueError(
            f'{dim!r} is no dimension. Write a size, a name, or one like "2 * time + 1"'
        )
    times, axis, sign, plus = match.groups()
    return axis, int(times or 1), int(f"{sign}{plus}" if plus else 0)


def _axis_name(dim: str) -> str:
    """An identifier for a dimension, such as time_x2_plus1."""
    axis, times, plus = _parsed(dim)
    name = axis if times == 1 else f"{axis}_x{times}"
    return f"{name}_{'plus' if plus > 0 else 'minus'}{abs(plus)}" if plus else name


@dataclass(frozen=True)
class Layout:
    """Each input's dimensions, as in {"left": ["batch", 3, "height", "width"]}."""

    dims: Mapping[str, list[Dim]]  # By input.

    @property
    def axes(self) -> dict[str, Axes]:
        """Each input's axes by name, as `Task.inputs` has them."""
        return {
            name: tuple(_axis_name(dim) if isinstance(dim, str) else None for dim in dims)
            for name, dims in self.dims.items()
        }

    @property
    def derived_axes(self) -> dict[str, tuple[str, int, int]]:
        """The axes that follow another by a formula, as `Task.derived_axes` has them."""
        found = {_axis_name(dim): _parsed(dim) for dim in self._named_dims()}
        return {name: rule for name, rule in found.items() if name != rule[0]}

    @property
    def free_axes(self) -> list[str]:
        """The axes that have a range of their own."""
        return list(dict.fromkeys(_parsed(dim)[0] for dim in self._named_dims()))

    def _named_dims(self) -> Iterator[str]:
        return (dim for dims in self.dims.values() for dim in dims if isinstance(dim, str))

    def has_batch(self, name: str) -> bool:
        return has_batch(self.axes[name])

    def row_dims(self, name: str) -> list[Dim]:
        return self.dims[name][1:] if self.has_batch(name) else self.dims[name]

    def row_axes(self, name: str) -> list[str | None]:
        """For each dimension of one row: the free axis that it follows, or None if it is fixed."""
        return [_parsed(dim)[0] if isinstance(dim, str) else None for dim in self.row_dims(name)]

    def row_shapes(self, sizes: Shape) -> dict[str, tuple[int, ...]]:
        """The shape of each input in one row of these sizes."""
        known = with_derived(sizes, self.derived_axes)
        return {
            name: tuple(
                known[_axis_name(d)] if isinstance(d, str) else d for d in self.row_dims(name)
            )
            for name in self.dims
        }

    def sizes_of(self, row: Arrays) -> Shape:
        """The row's size along each free axis."""
        free, sizes = self.free_axes, {}
        for name in self.dims:
            for dim, size in zip(self.row_dims(name), row[name].shape):
                if dim in free:
                    sizes[str(dim)] = size
        return sizes

    def rows_of(self, call: Arrays) -> list[Arrays]:
        """A call's rows. Each gets the whole of an input that has no batch axis."""
        batched = [name for name in call if self.has_batch(name)]
        count = len(call[batched[0]]) if batched else 1
        return [call | {n: np.asarray(call[n][at]) for n in batched} for at in range(count)]

    def call_of(self, rows: list[Arrays]) -> Arrays:
        """Rows of one size as a call. The first gives the inputs that have no batch axis."""
        return {
            name: np.stack([row[name] for row in rows]) if self.has_batch(name) else rows[0][name]
            for name in self.dims
        }
