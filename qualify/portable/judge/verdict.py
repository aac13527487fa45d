"""The one verdict, for the host, the device and `qualify verify`."""

from __future__ import annotations

from enum import Enum
from typing import Iterable, NamedTuple, Sequence


class Requirement(Enum):
    """What `qualified` means. A verdict gives the reasons of the first that is not met."""

    TESTS = "no test fails"
    CASES = "each case is within its limit"
    DECISIONS = "decisions agree at their rate, and in each class"
    CHANNELS = "each output and channel follows its input, at the right size"
    WHOLE_RUN = "every test ran, on one copy of the file"
    EVIDENCE = "enough was compared"

    @property
    def rejects(self) -> bool:
        """Otherwise, missing it says nothing against the file."""
        return self not in (Requirement.WHOLE_RUN, Requirement.EVIDENCE)


class UnmetRequirement(NamedTuple):
    requirement: Requirement
    title: str
    facts: Sequence[str] = ()


def of_test(outcome: str, title: str) -> UnmetRequirement:
    """For a test that did not pass. One that was skipped, or broke, says nothing of the file."""
    return UnmetRequirement(
        Requirement.TESTS if outcome == "failure" else Requirement.WHOLE_RUN, title
    )


class Verdict(NamedTuple):
    name: str
    reasons: list[str]


def decide(unmet_requirements: Iterable[UnmetRequirement]) -> Verdict:
    found = list(unmet_requirements)
    for requirement in Requirement:
        if reasons := [item.title for item in found if item.requirement is requirement]:
            name = "rejected" if requirement.rejects else "incomplete"
            return Verdict(name, list(dict.fromkeys(reasons)))
    return Verdict("qualified", [])
