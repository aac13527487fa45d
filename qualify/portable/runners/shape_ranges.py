"""Works out which input shapes a TensorRT engine takes, and says so when it falls short.

An engine has one or more optimisation profiles. Each gives a range of shapes for every input, and
one call's inputs must all fit the same profile.
"""

from __future__ import annotations

from itertools import product
from typing import Dict, Mapping, NamedTuple, Sequence

from .build import Profile

Shapes = Mapping[str, Sequence[int]]  # The shape of each input, by its name.


class Range(NamedTuple):
    """The least and the greatest shape of one input."""

    least: tuple[int, ...]
    most: tuple[int, ...]

    def holds(self, shape: Sequence[int]) -> bool:
        """Return whether the shape has this rank, and is in range on every axis."""
        return len(shape) == len(self.least) and all(
            low <= size <= high for low, size, high in zip(self.least, shape, self.most)
        )

    def __str__(self) -> str:
        if self.least == self.most:
            return f"only {_describe(self.least)}"
        return f"{_describe(self.least)} to {_describe(self.most)}"


Ranges = Dict[str, Range]  # One profile of an engine, with a range for every input.


def fitting(profiles: list[Ranges], shapes: Shapes) -> int | None:
    """Return the index of the first profile that takes all these shapes, or None."""
    for index, ranges in enumerate(profiles):
        if all(ranges[name].holds(shape) for name, shape in shapes.items()):
            return index
    return None


def refusal(profiles: list[Ranges], shapes: Shapes) -> str:
    """Return a sentence that says that no profile takes these shapes, and what they do take."""
    asked = " with ".join(f"{name} at {_describe(shape)}" for name, shape in shapes.items())
    offers = []
    for ranges in profiles:
        offers.append(" with ".join(str(ranges[name]) for name in shapes))
    return f"The engine does not take {asked}: it takes {', or '.join(offers)}."


def shape_input_refusal(name: str) -> str:
    """Return the message for an input that TensorRT treats as a shape tensor."""
    return (
        f"The values of input {name} decide a shape, and axes gives TensorRT no range for values. "
        'Export with that value fixed or read from a shape, or use runtime = "onnxruntime".'
    )


def uncovered(profiles: list[Ranges], wanted: Profile) -> list[str]:
    """Return sentences on the `wanted` shapes that the profiles do not take, if there are any.

    There is one for each input that falls short by itself. Failing that, there is one for a
    combination of shapes that falls between the profiles.
    """
    sentences = []
    for name, bounds in wanted.items():
        if name not in profiles[0]:
            sentences.append(f"The engine has no input {name}; it has {', '.join(profiles[0])}.")
        elif _find_gap(profiles, {name: bounds}):
            offers = ", or ".join(dict.fromkeys(str(ranges[name]) for ranges in profiles))
            needed = str(Range(tuple(bounds["min"]), tuple(bounds["max"]))).replace("only ", "")
            sentences.append(f"{name} needs {needed}, but the engine takes {offers}.")
    if sentences:
        return sentences
    gap = _find_gap(profiles, wanted)
    return [refusal(profiles, gap)] if gap else []


class _Axis(NamedTuple):
    """One axis of an input, and the sizes that are wanted of it.

    Inputs with equal axes, such as ids and their mask, are taken to have the same size there.
    """

    position: int
    low: int
    high: int


def _find_gap(profiles: list[Ranges], wanted: Profile) -> Shapes | None:
    """Return wanted shapes that no profile takes, or None if all are taken.

    The least shape in a gap has every axis at its minimum or just past the end of some profile, so
    only those sizes are tried.
    """
    axes_by_input = {name: _axes(bounds) for name, bounds in wanted.items()}
    sizes_to_try: dict[_Axis, set[int]] = {}
    for name, axes in axes_by_input.items():
        for axis in axes:
            sizes = sizes_to_try.setdefault(axis, {axis.low})
            for ranges in profiles:
                most = ranges[name].most
                if axis.position < len(most) and axis.low <= most[axis.position] < axis.high:
                    sizes.add(most[axis.position] + 1)
    for choice in product(*map(sorted, sizes_to_try.values())):
        size_of = dict(zip(sizes_to_try, choice))
        shapes = {name: [size_of[axis] for axis in axes] for name, axes in axes_by_input.items()}
        if fitting(profiles, shapes) is None:
            return shapes
    return None


def _axes(bounds: dict[str, list[int]]) -> list[_Axis]:
    ranges = zip(bounds["min"], bounds["max"])
    return [_Axis(position, low, high) for position, (low, high) in enumerate(ranges)]


def _describe(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "a scalar"
