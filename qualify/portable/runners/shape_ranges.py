"""Which input shapes an engine's optimisation profiles take."""

from __future__ import annotations

from itertools import product
from typing import Dict, Mapping, NamedTuple, Sequence

from .build import Profile

Shapes = Mapping[str, Sequence[int]]


class Range(NamedTuple):
    least: tuple[int, ...]
    most: tuple[int, ...]

    def holds(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.least) and all(
            low <= size <= high for low, size, high in zip(self.least, shape, self.most)
        )

    def __str__(self) -> str:
        if self.least == self.most:
            return f"only {_text(self.least)}"
        return f"{_text(self.least)} to {_text(self.most)}"


Ranges = Dict[str, Range]  # One profile of an engine, with a range for every input.


def fitting(profiles: list[Ranges], shapes: Shapes) -> int | None:
    """The first profile that takes all these shapes."""
    for index, ranges in enumerate(profiles):
        if all(ranges[name].holds(shape) for name, shape in shapes.items()):
            return index
    return None


def refusal(profiles: list[Ranges], shapes: Shapes) -> str:
    asked = " with ".join(f"{name} at {_text(shape)}" for name, shape in shapes.items())
    offers = (" with ".join(str(ranges[name]) for name in shapes) for ranges in profiles)
    return f"The engine does not take {asked}: it takes {', or '.join(offers)}."


def shape_input_refusal(name: str) -> str:
    return (
        f"The values of input {name} decide a shape, and axes gives TensorRT no range for values. "
        'Export with that value fixed or read from a shape, or use runtime = "onnxruntime".'
    )


def uncovered(profiles: list[Ranges], wanted: Profile) -> list[str]:
    """A sentence for each input that falls short, or else one for a gap between profiles."""
    sentences = []
    for name, bounds in wanted.items():
        if name not in profiles[0]:
            sentences.append(f"The engine has no input {name}; it has {', '.join(profiles[0])}.")
        elif _gap(profiles, {name: bounds}):
            offers = ", or ".join(dict.fromkeys(str(ranges[name]) for ranges in profiles))
            needed = str(Range(tuple(bounds["min"]), tuple(bounds["max"])))
            sentences.append(
                f"{name} needs {needed.replace('only ', '')}, but the engine takes {offers}."
            )
    gap = None if sentences else _gap(profiles, wanted)
    return [refusal(profiles, gap)] if gap else sentences


def _gap(profiles: list[Ranges], wanted: Profile) -> Shapes | None:
    """Wanted shapes that no profile takes, if there are any.

    Inputs with the same range in the same place, such as ids and their mask, are taken to share
    that axis. The least shape in a gap has every axis at its minimum or just past some profile.
    """
    axes = {
        name: list(enumerate(zip(bounds["min"], bounds["max"]))) for name, bounds in wanted.items()
    }
    sizes: dict[tuple[int, tuple[int, int]], set[int]] = {}
    for name, own in axes.items():
        for place, (low, high) in own:
            ends = [end for ranges in profiles for end in ranges[name].most[place : place + 1]]
            starts = sizes.setdefault((place, (low, high)), {low})
            starts.update(end + 1 for end in ends if low <= end < high)
    for choice in product(*map(sorted, sizes.values())):
        size_of = dict(zip(sizes, choice))
        shapes = {name: [size_of[axis] for axis in own] for name, own in axes.items()}
        if fitting(profiles, shapes) is None:
            return shapes
    return None


def _text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "a scalar"
