"""Computes what the tests will ask of PyTorch while the exporter is at work."""

from collections.abc import Generator

from qualify.comparison.plan import Plan
from qualify.errors import Failure
from qualify.portable.logs import giving_up
from qualify.reference.reference import Reference


def work_ahead(reference: Reference) -> Generator[object]:
    """Return a generator that does one piece of that work each time that it is advanced.

    The results reach the tests through the cache alone, so none of this has to finish.
    """
    plan = Plan(reference)
    reference.model.threads = max(1, reference.run.threads - 1)  # The exporter keeps one core.
    try:
        yield reference.facts  # Reading this property loads the model, and probes its tensors.
        cases = plan.standard_cases()
        yield plan.group("branches")  # This searches for inputs that turn the model's branches.
        for case in cases:
            # This caches PyTorch's outputs. If it fails, the test that needs the case says so.
            with giving_up("running a case in PyTorch ahead of its test", Failure):
                reference.runs.expectation_for(reference.runs.batch(case))
            yield case
    finally:
        reference.model.threads = reference.run.threads
