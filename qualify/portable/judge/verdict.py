"""Turns unmet requirements into a verdict, for the host, the device and `qualify verify` alike.

A file is `rejected` if it was shown to be wrong, `incomplete` if too little was checked to tell,
and otherwise `qualified`.
"""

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
        """Whether missing this requirement shows the file to be wrong, and not just unproven."""
        return self not in (Requirement.WHOLE_RUN, Requirement.EVIDENCE)


class UnmetRequirement(NamedTuple):
    """One reason why a file is not qualified."""

    requirement: Requirement
    title: str  # The reason in one line.
    facts: Sequence[str] = ()  # Further lines of evidence or advice.


def unmet_by_test(outcome: str, title: str) -> UnmetRequirement:
    """Return the unmet requirement for a test whose outcome is "failure", "error" or "skipped".

    Only a failure rejects. A test that was skipped, or broke, says nothing of the file.
    """
    requirement = Requirement.TESTS if outcome == "failure" else Requirement.WHOLE_RUN
    return UnmetRequirement(requirement, title)


class Verdict(NamedTuple):
    """Whether a file may be deployed and, if not, why."""

    name: str  # "qualified", "rejected" or "incomplete".
    reasons: list[str]


def decide(unmet_requirements: Iterable[UnmetRequirement]) -> Verdict:
    """Return the verdict of the first requirement that is unmet, with its distinct reasons."""
    all_unmet = list(unmet_requirements)
    for requirement in Requirement:
        reasons = [unmet.title for unmet in all_unmet if unmet.requirement is requirement]
        if reasons:
            name = "rejected" if requirement.rejects else "incomplete"
            return Verdict(name, list(dict.fromkeys(reasons)))
    return Verdict("qualified", [])
