"""Checks on the shapes that go round a loop, which its outputs' values do not show."""

from collections.abc import Iterator

import numpy as np

from qualify.cache.keys import about_file, own_code
from qualify.candidate.part import Part
from qualify.cases.case import Case
from qualify.comparison.comparator import Comparator
from qualify.errors import raise_if_the_machines_fault
from qualify.portable.arrays import Arrays, describe_shape
from qualify.portable.runners.runner import RuntimeFault


def state_differences(comparator: Comparator, case: Case) -> Iterator[str]:
    """Where the file first returns a carried value of another shape than PyTorch does."""
    runs = comparator.reference.runs
    batch = runs.batch(case)
    for called, expected in zip(
        comparator.case_runners[0].evaluator.calls(batch), runs.state_shapes(batch)
    ):
        for name, output in called.binding.carried.items():
            actual = list(called.fetched[output].shape)
            if actual != expected[name]:
                where = f"at {describe_shape(batch.shape)}, after step {called.step + 1}"
                yield f"{where}: {output} has shape {actual}; PyTorch's has {expected[name]}"
                return


def corners_that_cannot_run(comparator: Comparator, case: Case) -> list[str]:
    """The least and greatest shapes of each part's profile on which the file crashes.

    No case has these shapes, since each input reaches its greatest at another step.
    `case` is one that the file runs, and it supplies the values.
    """
    parts = comparator.candidate.parts

    def compute() -> list[str]:
        calls = list(
            comparator.case_runners[0].evaluator.calls(comparator.reference.runs.batch(case))
        )
        found = []
        for name, part in parts.items():
            feeds = [call.feed for call in calls if call.binding.part == name][:2]
            for bound in ("min", "max"):
                found += _crash_at(comparator, part, bound, feeds)
        return found

    profiles = {name: part.profile for name, part in parts.items()}
    key = about_file(
        comparator.candidate.artifact.hashes, profiles, own_code("comparison/loop_shapes.py")
    )
    return comparator.reference.memo.value(key, list[str], compute)


def _crash_at(comparator: Comparator, part: Part, bound: str, feeds: list[Arrays]) -> list[str]:
    """Nothing if one of the feeds runs at that corner. A flag in a feed may choose the branch."""
    dims = {name: bounds[bound] for name, bounds in part.profile.items()}
    for feed in feeds:
        resized = {name: np.resize(array, dims[name]) for name, array in feed.items()}
        try:
            comparator.candidate.variant.runners[part.name].run(resized)
            return []
        except RuntimeFault as fault:
            raise_if_the_machines_fault(str(fault))
            crash = str(fault)
    shapes = ", ".join(f"{name} {size}" for name, size in list(dims.items())[:4])
    return [f"The {bound} shapes of {part.path.name} are {shapes}.", crash]
