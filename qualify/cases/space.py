"""The shapes that an entry's axes allow, and cases built within them.

A shape gives a size for each named axis, such as {"batch": 2, "sequence": 19}. Every axis but the
batch is a row axis. Not every shape within the ranges can be built, since one axis may need room
for another: a text with 5 markers needs some tokens for each.

The cost of a shape is counted in tokens, whatever the model takes. An audio frame is a token, and
so is a patch of a picture.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, product

from qualify.calls import without_batch
from qualify.cases.case import Case
from qualify.portable.arrays import Shape
from qualify.task import Axis, Task

TOKEN_BUDGET = 8192  # A batch that costs more is run with fewer rows.
TRACING_SEED = -1  # Cases that judge a file have seeds from 0 on.
_FEW_STEPS = 4  # A loop whose length is not under test has one of so many least lengths.
_PATCH = 16  # A picture costs one token for each square of this side.
_GOLDEN = 0.6180339887  # The fractional parts of its multiples spread evenly from 0 to 1.
# Padded rows take their sizes from this short list, so PyTorch's outputs for them are reused.
_SHORT_ROWS = (1, 21, 8, 55, 3, 144, 13)
_USUAL_TOKENS = 128
_SHORT_ROW_TOKENS = 14
_WORK_OF_A_PASS = 1e11  # The multiply-adds that one measurement on short rows may take.
_LEAST_ROWS = 4  # Such a measurement has this many, whatever they cost.
_MOST_SAMPLES_IN_A_BATCH = 8
_SIZES_TO_TRY = 9  # An example looks this far for a size that no other axis has.


@dataclass(frozen=True)
class Space:
    """The ranges of one model's axes, with what its task can generate and what that costs."""

    axes: dict[str, Axis]
    contents: Sequence[str] = ("natural",)
    stress_contents: Sequence[str] = ()
    rare_tokens: Sequence[int] = ()
    area: Sequence[str] = ()  # Axes of one input, such as height and width. Their sizes multiply.
    allowance: int = TOKEN_BUDGET  # How many tokens this model runs in about a second.
    # False if the only input is a picture: with no mask, padding would only make another picture.
    pads: bool = True
    token_work: float = 0.0  # PyTorch's multiply-adds for one token.

    @classmethod
    def of(cls, task: Task) -> "Space":
        """Return the space of a task's axes. What the model costs is left at the defaults."""
        axes = {name: Axis.of(axis) for name, axis in task.axes.items()}
        area: list[str] = []
        for input_axes in task.inputs.values():
            ranged = [name for name in without_batch(input_axes) if name in axes]
            sides = list(dict.fromkeys(name for name in ranged if not axes[name].counts_calls))
            if len(sides) > 1:
                area = sides
                break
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
        """Every axis but the batch, by name."""
        return {name: axis for name, axis in self.axes.items() if name != "batch"}

    @property
    def has_unpadded_range(self) -> bool:
        """Whether real inputs can differ in a size along which no row may be padded."""
        return any(axis.low < axis.high and not axis.pads for axis in self.row_axes.values())

    @property
    def loop_axes(self) -> list[str]:
        """The names of the axes that count calls: `steps` for a loop, and otherwise none."""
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
        """The names of the row axes that can have special sizes.

        A loop's axis is not among them, since a long loop goes through every shorter one.
        """
        return [name for name in self.row_axes if name not in self.loop_axes]

    @property
    def ranges(self) -> dict[str, tuple[int, int]]:
        """Each axis's least and greatest size."""
        return {name: (axis.low, axis.sizes[-1]) for name, axis in self.axes.items()}

    @property
    def largest(self) -> Shape:
        return {name: high for name, (_, high) in self.ranges.items()}

    @property
    def usual(self) -> Shape:
        """A shape of one row of an ordinary size."""
        return self.example(1, _USUAL_TOKENS)

    @property
    def traced(self) -> Case:
        """The case on which the model is exported.

        It has several rows of different lengths, because an exporter freezes a size of 1, ties
        equal sizes together, and may drop a mask that hides nothing.
        """
        return replace(self.ragged(self.example(3, 23)), seed=TRACING_SEED)

    def longest(self, batch: int) -> Shape:
        """Return the shape with the longest rows, for a batch of about this size."""
        return self.nearest(self.largest | {"batch": batch})

    def needed(self, name: str, others: Shape) -> int:
        """Return the least size along an axis that has room for the sizes in `others`.

        An axis that `others` lacks counts at its least. An axis that needs no room gives 0.
        """
        needs = self.axes[name].needs
        if not needs:
            return 0
        other, room_for_each, extra_room = needs
        return others.get(other, self.axes[other].low) * room_for_each + extra_room

    def _fitted(self, sizes: Shape) -> Shape:
        """Shrink, in place, each size that another axis has no room for. Return the sizes."""
        for name, axis in self.row_axes.items():
            if axis.needs:
                other, room_for_each, extra_room = axis.needs
                other_axis = self.axes[other]
                most = (sizes[name] - extra_room) // room_for_each
                most -= (most - other_axis.low) % other_axis.step
                sizes[other] = min(sizes[other], most)
        return sizes

    def sizes(self, name: str) -> range:
        """Return every size along one axis that can be built."""
        axis = self.axes[name]
        return range(axis.nearest(self.needed(name, {})), axis.high + 1, axis.step)

    def tokens(self, shape: Shape) -> int:
        """Return what a shape costs: its rows, times a row's patches or its longest other axis."""
        lengths = {name: shape[name] // axis.stride for name, axis in self.row_axes.items()}
        patches = math.prod(lengths[name] for name in self.area) // _PATCH ** len(self.area)
        other_lengths = [length for name, length in lengths.items() if name not in self.area]
        return shape["batch"] * max([1, patches, *other_lengths])

    def work(self, shape: Shape) -> float:
        """Return about how many multiply-adds a shape takes."""
        return self.token_work * self.tokens(shape)

    @property
    def affordable_rows(self) -> int:
        """How many short rows a measurement may use that is repeated, or that decides no verdict.

        It is few only where even a short row is costly, as a recording is for Whisper's encoder.
        """
        row_work = self.work(self.example(1, _SHORT_ROW_TOKENS))
        return max(_LEAST_ROWS, int(_WORK_OF_A_PASS / (row_work + 1)))

    def buildable(self, shape: Shape) -> bool:
        """Return whether each axis of the shape has the room that the others need in it."""
        return all(shape[name] >= self.needed(name, shape) for name in self.axes)

    def holds(self, shape: Shape) -> bool:
        """Return whether the shape is inside the declared ranges."""
        return all(size in self.axes[name].sizes for name, size in shape.items())

    def shape(self, batch: int, wanted: Shape) -> Shape:
        """Return the nearest shape that can be built to this batch and these sizes of a row.

        A row axis that `wanted` leaves out gets a size that varies with the sizes that it has.
        """
        wanted = {name: self.axes[name].nearest(size) for name, size in wanted.items()}
        shape = {"batch": self.batch.nearest(batch)}
        for name, axis in self.row_axes.items():
            size = wanted.get(name) or self._size_beside(name, sum(wanted.values()))
            shape[name] = axis.nearest(max(size, self.needed(name, wanted)))
        return self._fitted(shape)

    def _size_beside(self, name: str, other_size: int) -> int:
        """Return a size along one axis that looks random, but depends only on `other_size`.

        So the pictures of a plan are tall, wide and square, though each case names only one side.
        """
        sizes = self.axes[name].sizes
        share = other_size * _GOLDEN % 1
        if name in self.loop_axes:  # Each step is a call, and the corners run the long loops.
            few = sizes[:_FEW_STEPS]
            return few[int(len(few) * share)]
        if name not in self.area:
            return sizes[int(len(sizes) * share**2)]  # Squaring favours the cheap sizes.
        is_square = int(share * 100) % 4 == 0  # One picture in four.
        return other_size if is_square else sizes[int(len(sizes) * share)]

    def example(self, batch: int, tokens: int) -> Shape:
        """Return a shape of about this many tokens a row.

        Its sizes differ from each other where they can, so that no exporter ties two axes.
        """
        sizes: Shape = {}
        for index, (name, axis) in enumerate(self.row_axes.items()):
            if name in self.area:  # Each side is a little longer than the one before.
                square_side = _PATCH * tokens ** (1 / len(self.area))
                count = int(square_side * (1 + index / 4))
            else:  # The first axis has the tokens, and later ones are much shorter.
                count = tokens // (1 + 3 * index)
            taken = (*sizes.values(), batch) if sizes else ()
            sizes[name] = _size_not_taken(axis, axis.nearest(axis.size_of(count)), taken)
        return self.shape(batch, sizes)

    def case(
        self, shape: Shape, rows: dict[str, list[int]], content: str = "natural", seed: int = 0
    ) -> Case:
        """Return a case of this shape, whose unpadded sizes are as near to `rows` as can be."""
        if not self.pads:
            return Case(shape, {}, content, seed)
        shortest = {
            name: min(axis.low, axis.shortest_row or axis.low) for name, axis in self.axes.items()
        }
        built = []
        for index in range(shape["batch"]):
            sizes = {}
            for name, axis in self.row_axes.items():
                size = max(rows[name][index], shortest[name], self.needed(name, shortest))
                rounded_up = size + (axis.low - size) % axis.step
                sizes[name] = min(rounded_up, shape[name]) if axis.pads else shape[name]
            built.append(self._fitted(sizes))
        sizes_by_axis = {name: [row[name] for row in built] for name in rows}
        return Case(shape, sizes_by_axis, content, seed)

    def ragged(self, shape: Shape, content: str = "natural") -> Case:
        """Return a case of this shape with one full row, then a very short one, then a mix."""
        rows = {}
        for index, (name, axis) in enumerate(self.row_axes.items()):
            full = shape[name]
            shorter = [size for size in map(axis.size_of, _SHORT_ROWS) if size < full] or [full]
            # Each axis starts at another place in the list, so that the axes do not vary together.
            other_rows = islice(cycle(shorter), index, index + shape["batch"] - 1)
            rows[name] = [full, *other_rows]
        return self.case(shape, rows, content)

    def corners(self) -> Iterator[Shape]:
        """Yield every shape in which each axis is at its least or its greatest."""
        ends = [sorted({low, high}) for low, high in self.ranges.values()]
        for sizes in product(*ends):
            yield dict(zip(self.axes, sizes))

    def nearest(self, shape: Shape) -> Shape:
        """Return the shape that can be built and is nearest to this one."""
        return self.shape(shape["batch"], {name: shape[name] for name in self.row_axes})

    def over_budget(self, shape: Shape) -> bool:
        """Return whether a shape is too costly to run.

        It never is with the fewest rows, or with the shortest, so that each axis's maximum is run.
        """
        above_least = {name for name, size in shape.items() if size > self.sizes(name)[0]}
        return "batch" in above_least and len(above_least) > 1 and self.tokens(shape) > TOKEN_BUDGET

    def rows_of_samples(self, tokens: int) -> int:
        """Return how many real inputs go in one batch, if the longest must fit in `tokens`."""
        most = _MOST_SAMPLES_IN_A_BATCH if self.pads else 1
        return self.within(self.largest | {"batch": most}, tokens)["batch"]

    def within(self, shape: Shape, tokens: int) -> Shape:
        """Return the shape with only as many rows as fit in `tokens`, or else the fewest."""
        rows = tokens // self.tokens(shape | {"batch": 1})
        return shape | {"batch": self.batch.nearest(min(shape["batch"], rows))}


def _size_not_taken(axis: Axis, size: int, taken: Sequence[int]) -> int:
    """Return a size of the axis that is near `size` and not in `taken`, or else `size` itself."""
    upward = range(size, size + _SIZES_TO_TRY * axis.step, axis.step)
    for candidate in (*upward, size - axis.step):
        if candidate in axis.sizes and candidate not in taken:
            return candidate
    return size
