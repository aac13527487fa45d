"""The shapes that an entry's axes allow, and cases built within them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, product

from qualify.calls import without_batch
from qualify.cases.case import Case
from qualify.portable.arrays import Shape
from qualify.task import Axis, Task

TOKEN_BUDGET = 8192
TRACING_SEED = -1  # Cases that judge a file have seeds from 0 on.
_FEW_STEPS = 4
_PATCH = 16  # A picture costs one token for each square of this side.
_GOLDEN = 0.6180339887  # Its multiples spread evenly.
# Padded rows take their sizes from this short list, so their references are reused.
_SHORT_ROWS = (1, 21, 8, 55, 3, 144, 13)
_WORK_OF_A_PASS, _LEAST_ROWS = 1e11, 4  # In multiply-adds, and in rows whatever they cost.


@dataclass(frozen=True)
class Space:
    axes: dict[str, Axis]
    contents: Sequence[str] = ("natural",)
    stress_contents: Sequence[str] = ()
    rare_tokens: Sequence[int] = ()
    area: Sequence[str] = ()  # Axes of one input, such as height and width. Their sizes multiply.
    allowance: int = TOKEN_BUDGET  # How many tokens this model runs in about a second.
    pads: bool = True  # Not a lone picture: with no mask, padding would only be another picture.
    token_work: float = 0.0  # PyTorch's multiply-adds for one token.

    @classmethod
    def of(cls, task: Task) -> "Space":
        axes = {name: Axis.of(axis) for name, axis in task.axes.items()}
        named = (
            [name for name in without_batch(own) if name in axes and not axes[name].counts_calls]
            for own in task.inputs.values()
        )
        area = next((list(dict.fromkeys(own)) for own in named if len(set(own)) > 1), [])
        return cls(
            axes,
            task.row_contents,
            task.stress_contents,
            task.rare_tokens,
            area,
            pads=not area or len(task.inputs) > 1,
        )

    @property
    def batch(self) -> Axis:
        return self.axes["batch"]

    @property
    def row_axes(self) -> dict[str, Axis]:
        return {name: axis for name, axis in self.axes.items() if name != "batch"}

    @property
    def has_unpadded_range(self) -> bool:
        """Whether real inputs can differ in a size along which no row may be padded."""
        return any(axis.low < axis.high and not axis.pads for axis in self.row_axes.values())

    @property
    def loop_axes(self) -> list[str]:
        """`steps`, for a model that is called in a loop."""
        return [name for name, axis in self.axes.items() if axis.counts_calls]

    @property
    def is_loop(self) -> bool:
        """Whether the model is called once for each step of a case."""
        return bool(self.loop_axes)

    @property
    def one_step(self) -> Shape:
        """The sizes that make any shape a loop of one step. Empty for a model without a loop."""
        return dict.fromkeys(self.loop_axes, 1)

    @property
    def sized_axes(self) -> list[str]:
        """Those with special sizes. A long loop goes through every shorter one."""
        return [name for name in self.row_axes if name not in self.loop_axes]

    @property
    def ranges(self) -> dict[str, tuple[int, int]]:
        return {name: (axis.low, axis.sizes[-1]) for name, axis in self.axes.items()}

    @property
    def largest(self) -> Shape:
        return {name: high for name, (_, high) in self.ranges.items()}

    @property
    def usual(self) -> Shape:
        return self.example(1, 128)

    @property
    def traced(self) -> Case:
        """Sizes of 1 get frozen and equal sizes get tied, and a mask needs padding to stay."""
        return replace(self.ragged(self.example(3, 23)), seed=TRACING_SEED)

    def longest(self, batch: int) -> Shape:
        return self.nearest(self.largest | {"batch": batch})

    def needed(self, name: str, others: Shape) -> int:
        """The least size along an axis that has room for the others, or else for their fewest."""
        other, each, more = self.axes[name].needs or (name, 0, 0)
        return others.get(other, self.axes[other].low) * each + more

    def _fitted(self, sizes: Shape) -> Shape:
        """With no more along any axis than the others have room for."""
        for name, axis in self.row_axes.items():
            if axis.needs:
                other, each, more = axis.needs
                room, grid = (sizes[name] - more) // each, self.axes[other]
                sizes[other] = min(sizes[other], room - (room - grid.low) % grid.step)
        return sizes

    def sizes(self, name: str) -> range:
        """Every size that can be built."""
        axis = self.axes[name]
        return range(axis.nearest(self.needed(name, {})), axis.high + 1, axis.step)

    def tokens(self, shape: Shape) -> int:
        """What a shape costs."""
        along = {name: shape[name] // axis.stride for name, axis in self.row_axes.items()}
        patches = math.prod(along.pop(name) for name in self.area) // _PATCH ** len(self.area)
        return shape["batch"] * max([1, patches, *along.values()])

    def work(self, shape: Shape) -> float:
        """About how many multiply-adds a shape takes."""
        return self.token_work * self.tokens(shape)

    @property
    def affordable_rows(self) -> int:
        """How many short rows a measurement may use that is repeated, or that decides no verdict.

        It is few only where even a short row is costly, as a recording is for Whisper's encoder.
        """
        return max(_LEAST_ROWS, int(_WORK_OF_A_PASS / (self.work(self.example(1, 14)) + 1)))

    def buildable(self, shape: Shape) -> bool:
        return all(shape[name] >= self.needed(name, shape) for name in self.axes)

    def holds(self, shape: Shape) -> bool:
        return all(size in self.axes[name].sizes for name, size in shape.items())

    def shape(self, batch: int, given: Shape) -> Shape:
        """The nearest shape that can be built. Axes that are not given vary with those that are."""
        given = {name: self.axes[name].nearest(size) for name, size in given.items()}
        shape = {"batch": self.batch.nearest(batch)}
        for name, axis in self.row_axes.items():
            size = given.get(name) or self._beside(name, sum(given.values()))
            shape[name] = axis.nearest(max(size, self.needed(name, given)))
        return self._fitted(shape)

    def _beside(self, name: str, other: int) -> int:
        """A size from anywhere in the range, so that pictures are tall, wide and square."""
        sizes, share = self.axes[name].sizes, other * _GOLDEN % 1
        if name in self.loop_axes:  # Each step is a call, and the corners run the long loops.
            return sizes[:_FEW_STEPS][int(len(sizes[:_FEW_STEPS]) * share)]
        if name in self.area and int(share * 100) % 4 == 0:
            return other
        return sizes[int(len(sizes) * share ** (1 if name in self.area else 2))]

    def example(self, batch: int, tokens: int) -> Shape:
        """A shape of about this many tokens a row, whose sizes differ so that none can be tied."""
        given: Shape = {}
        for at, (name, axis) in enumerate(self.row_axes.items()):
            side = _PATCH * tokens ** (1 / (len(self.area) or 1)) * (1 + at / 4)
            count = int(side) if name in self.area else tokens // (1 + 3 * at)
            size = axis.nearest(axis.size_of(count))
            free = (n for n in (*range(size, size + 9 * axis.step, axis.step), size - axis.step))
            taken = (*given.values(), batch) if given else ()
            given[name] = next((n for n in free if n in axis.sizes and n not in taken), size)
        return self.shape(batch, given)

    def case(
        self, shape: Shape, rows: dict[str, list[int]], content: str = "natural", seed: int = 0
    ) -> Case:
        """Rows of these sizes, as near as can be built."""
        if not self.pads:
            return Case(shape, {}, content, seed)
        built = []
        shortest = {name: min(a.low, a.shortest_row or a.low) for name, a in self.axes.items()}
        for at in range(shape["batch"]):
            sizes = {}
            for name, axis in self.row_axes.items():
                size = max(rows[name][at], shortest[name], self.needed(name, shortest))
                size = size + (axis.low - size) % axis.step if axis.pads else shape[name]
                sizes[name] = min(size, shape[name])
            built.append(self._fitted(sizes))
        return Case(shape, {name: [row[name] for row in built] for name in rows}, content, seed)

    def ragged(self, shape: Shape, content: str = "natural") -> Case:
        """One full row, then a very short one, then a mix."""
        rows = {}
        for at, (name, axis) in enumerate(self.row_axes.items()):
            full = shape[name]
            shorter = [size for size in map(axis.size_of, _SHORT_ROWS) if size < full] or [full]
            rows[name] = [full, *islice(cycle(shorter), at, at + shape["batch"] - 1)]
        return self.case(shape, rows, content)

    def corners(self) -> Iterator[Shape]:
        for sizes in product(*(sorted(set(bounds)) for bounds in self.ranges.values())):
            yield dict(zip(self.axes, sizes))

    def nearest(self, shape: Shape) -> Shape:
        return self.shape(shape["batch"], {name: shape[name] for name in self.row_axes})

    def over_budget(self, shape: Shape) -> bool:
        """Whether the shape is too costly, although no axis's maximum is skipped for that."""
        large = {name for name, size in shape.items() if size > self.sizes(name)[0]}
        return "batch" in large and len(large) > 1 and self.tokens(shape) > TOKEN_BUDGET

    def rows_of_samples(self, tokens: int) -> int:
        """How many real inputs go in one batch."""
        return self.within(self.largest | {"batch": 8 if self.pads else 1}, tokens)["batch"]

    def within(self, shape: Shape, tokens: int) -> Shape:
        """The shape with only as many rows as fit in this many tokens."""
        rows = tokens // self.tokens(shape | {"batch": 1})
        return shape | {"batch": self.batch.nearest(min(shape["batch"], rows))}
