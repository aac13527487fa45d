"""Holds the calls of a loop to the optimisation profile that its engine is built with."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from qualify.errors import Unjudged
from qualify.portable.arrays import Arrays
from qualify.portable.runners.build import Profile
from qualify.portable.runners.runner import Runner, RuntimeFault
from qualify.portable.runners.shape_ranges import Range, refusal
from qualify.reference.reference import Reference


@dataclass
class WithinProfile:
    """A runner that refuses the shapes which the engine would. onnxruntime takes any."""

    runner: Runner
    profile: Profile
    description: str = ""

    def run(self, feed: Arrays, kept: Collection[str] = ()) -> Arrays:
        for name, array in feed.items():
            allowed = Range(tuple(self.profile[name]["min"]), tuple(self.profile[name]["max"]))
            if not allowed.holds(array.shape):
                raise RuntimeFault(refusal([{name: allowed}], {name: array.shape}))
        return self.runner.run(feed, kept)


def impossible_profile(reference: Reference, facts: Iterable[str]) -> Unjudged:
    """The failure for a profile whose least or greatest shapes cannot run together."""
    advice = "TensorRT needs the least shapes to fit together, and the greatest too. Narrow `axes`."
    if reference.facts.decoding:
        advice = (
            "A profile joins the longest prompt with the longest cache. Lower the end of "
            "`sequence` or of `steps` until the model has positions for both."
        )
    title = f"{reference.entry.where('axes')} gives the engine a profile that cannot run"
    return Unjudged(title, [*facts, advice], cause="profile")
