"""Checks the shapes of the tensors that go round a loop, which its outputs' values do not show."""

from collections.abc import Iterator

import numpy as np

from qualify.cache.keys import about_file, own_code
from qualify.candidate.part import Part
from qualify.cases.case import Case
from qualify.comparison.comparator import Comparator
from qualify.errors import raise_if_the_machines_fault
from qualify.portable.arrays import Arrays, describe_shape
from qualify.portable.runners.runner import RuntimeFault

_FEEDS_TRIED = 2  # A part's first call may take another branch than its later ones.
_MOST_INPUTS_NAMED = 4


def state_differences(comparator: Comparator, case: Case) -> Iterator[str]:
    """Yield a line on the first carried value whose shape differs from PyTorch's, if one does."""
    runs = comparator.reference.runs
    batch = runs.batch(case)
    calls = comparator.case_runners[0].evaluator.calls(batch)
    for called, expected in zip(calls, runs.state_shapes(batch)):
        for name, output in called.binding.carried.items():
            actual = list(called.fetched[output].shape)
            if actual != expected[name]:
                where = f"at {describe_shape(batch.shape)}, after step {called.step + 1}"
                yield f"{where}: {output} has shape {actual}; PyTorch's has {expected[name]}"
                return


def corners_that_cannot_run(comparator: Comparator, case: Case) -> list[str]:
    """Return lines on each crash at the least or greatest shapes of a part's TensorRT profile.

    No case has these shapes, since each input reaches its greatest at another step.
    `case` is one that the file runs, and it supplies the values.
    """
    parts = comparator.candidate.parts

    def compute() -> list[str]:
        evaluator = comparator.case_runners[0].evaluator
        calls = list(evaluator.calls(comparator.reference.runs.batch(case)))
        lines = []
        for name, part in parts.items():
            feeds = [call.feed for call in calls if call.binding.part == name]
            for bound in ("min", "max"):
                lines += _crash_at(comparator, part, bound, feeds[:_FEEDS_TRIED])
        return lines

    profiles = {name: part.profile for name, part in parts.items()}
    key = about_file(
        comparator.candidate.artifact.hashes, profiles, own_code("comparison/loop_shapes.py")
    )
    return comparator.reference.memo.value(key, list[str], compute)


def _crash_at(comparator: Comparator, part: Part, bound: str, feeds: list[Arrays]) -> list[str]:
    """Return two lines if every feed crashes when resized to the profile's "min" or "max" shapes.

    One that runs is enough, since a flag in a feed may choose the branch that takes those shapes.
    """
    dims = {name: bounds[bound] for name, bounds in part.profile.items()}
    for feed in feeds:
        resized = {name: np.resize(array, dims[name]) for name, array in feed.items()}
        try:
            comparator.candidate.variant.runners[part.name].run(resized)
            return []
        except RuntimeFault as fault:
            raise_if_the_machines_fault(str(fault))
            crash = str(fault)
    shapes = ", ".join(f"{name} {size}" for name, size in list(dims.items())[:_MOST_INPUTS_NAMED])
    return [f"The {bound} shapes of {part.path.name} are {shapes}.", crash]
