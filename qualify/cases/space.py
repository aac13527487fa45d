"""The shapes that an entry's axes allow, and cases built within them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice, product

from qualify.cases.case import Case
from qualify.config.spec import Ranges
from qualify.tasks.traits import Traits

Shape = dict[str, int]

TOKEN_BUDGET = 8192
# Padded rows take their lengths from this short list, so their references are reused.
_SHORT_ROWS = (1, 21, 8, 55, 3, 144, 13)


@dataclass(frozen=True)
class Space:
    axes: Ranges
    traits: Traits

    @property
    def length_axis(self) -> str | None:
        return next((axis for axis in self.axes if axis != "batch"), None)

    @property
    def other_axes(self) -> list[str]:
        return list(self.axes)[2:]

    @property
    def lengths(self) -> range:
        """Every length that can be built. A model with no such axis has the one length 1."""
        if self.length_axis is None:
            return range(1, 2)
        low, high = self.axes[self.length_axis]
        fewest = self.axes.get("markers", (0, 0))[0]
        return range(max(low, self.traits.length_for(fewest)), high + 1)

    def length_in(self, shape: Shape) -> int:
        return shape.get(self.length_axis or "", 1)

    def length_of(self, tokens: int) -> int:
        """The least length that the model turns into this many tokens or frames."""
        return self.traits.floor + (tokens - 1) * self.traits.stride

    def tokens(self, shape: Shape) -> int:
        return shape["batch"] * max(1, self.length_in(shape) // self.traits.stride)

    def shortest_row(self, axis: str) -> int:
        low = self.axes[axis][0]
        return min(low, self.traits.shortest.get(axis, low))

    def buildable(self, shape: Shape) -> bool:
        return self.length_in(shape) >= self.traits.length_for(shape.get("markers", 0))

    def holds(self, shape: Shape) -> bool:
        return all(self.clamp(axis, size) == size for axis, size in shape.items())

    def clamp(self, axis: str, size: int) -> int:
        return min(max(size, self.axes[axis][0]), self.axes[axis][1])

    def shape(self, batch: int, length: int, **others: int) -> Shape:
        """The nearest shape that can be built. Axes that are not given vary with the length."""
        shape = {"batch": self.clamp("batch", batch)}
        if self.length_axis:
            length = max(length, self.traits.length_for(others.get("markers", 0)), self.lengths[0])
            shape[self.length_axis] = length = min(length, self.lengths[-1])
        for axis in self.other_axes:
            shape[axis] = self.clamp(axis, others.get(axis, self.axes[axis][0] + length % 5))
        if self.traits.length_per_marker:
            shape["markers"] = min(shape["markers"], self._markers_within(length))
        return shape

    def _markers_within(self, length: int) -> int:
        return (length - self.traits.base_length) // self.traits.length_per_marker

    def case(
        self, shape: Shape, lengths: list[int], content: str = "natural", seed: int = 0
    ) -> Case:
        """Rows of these lengths, as near as can be built, and of mixed sizes on other axes."""
        if self.length_axis is None:
            return Case(shape, content=content, seed=seed)
        least = max(self.shortest_row(self.length_axis), self.traits.length_for(1))
        lengths = [min(max(length, least), shape[self.length_axis]) for length in lengths]
        rows = {self.length_axis: lengths}
        for axis in self.other_axes:
            full, fewest = shape[axis], self.shortest_row(axis)
            sizes = islice(cycle((full, fewest, fewest + 1, (full + fewest) // 2)), len(lengths))
            rows[axis] = [min(size, full) for size in sizes]
        if self.traits.length_per_marker:
            rows["markers"] = list(map(min, rows["markers"], map(self._markers_within, lengths)))
        return Case(shape, rows, content, seed)

    def full(self, shape: Shape, content: str = "natural") -> Case:
        return Case(shape, content=content)

    def ragged(self, shape: Shape, content: str = "natural") -> Case:
        """One full row, then a very short one, then a mix."""
        length = self.length_in(shape)
        shorter = [size for size in map(self.length_of, _SHORT_ROWS) if size < length] or [length]
        return self.case(shape, [length, *islice(cycle(shorter), shape["batch"] - 1)], content)

    def corners(self) -> Iterator[Shape]:
        for sizes in product(*(sorted(set(bounds)) for bounds in self.axes.values())):
            yield dict(zip(self.axes, sizes))

    def nearest(self, corner: Shape) -> Shape:
        others = {axis: corner[axis] for axis in self.other_axes}
        return self.shape(corner["batch"], self.length_in(corner), **others)

    def over_budget(self, shape: Shape) -> bool:
        """Whether the shape is too costly, although no axis's maximum is skipped for that."""
        smallest = {"batch": self.axes["batch"][0], self.length_axis or "": self.lengths[0]}
        both_large = all(shape.get(axis, 1) > least for axis, least in smallest.items())
        return both_large and self.tokens(shape) > TOKEN_BUDGET

    def within(self, shape: Shape, tokens: int) -> Shape:
        """The shape with only as many rows as fit in this many tokens."""
        rows = tokens // self.tokens(shape | {"batch": 1})
        return shape | {"batch": self.clamp("batch", min(shape["batch"], rows))}
