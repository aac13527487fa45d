"""Computes what the tests will ask of PyTorch while the exporter is at work."""

import contextlib
from collections.abc import Generator

from qualify.comparison.plan import Plan
from qualify.errors import Failure
from qualify.reference.reference import Reference


def work_ahead(reference: Reference) -> Generator[object]:
    """Does one piece of work each time that it is advanced.

    The results reach the tests through the cache alone, so none of this has to finish.
    """
    plan = Plan(reference)
    reference.model.threads = max(1, reference.run.threads - 1)  # The exporter keeps one core.
    try:
        yield reference.facts
        cases = plan.standard_cases()
        yield plan.group("branches")
        for case in cases:
            with contextlib.suppress(Failure):  # The test that needs the case reports it.
                reference.runs.expect(reference.runs.batch(case))
            yield case
    finally:
        reference.model.threads = reference.run.threads
