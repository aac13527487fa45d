"""Computes what the tests will ask of PyTorch on cores that would stand idle."""

import contextlib
import os
import sys
from collections.abc import Generator

from qualify.bench.plan import Plan
from qualify.cases.case import Case
from qualify.errors import Failure
from qualify.portable.children import Bounds, Child
from qualify.reference.reference import Reference


class Ahead:
    """The results reach the tests through the memo alone, so none of this has to finish."""

    def __init__(self, reference: Reference) -> None:
        self._reference, self._helpers = reference, list[Child]()

    def steps(self) -> Generator[object]:
        """For the worker to take while it waits for the exporter, which keeps one core."""
        reference, plan = self._reference, Plan(self._reference)
        reference.model.threads = max(1, reference.run.threads - 1)
        try:
            yield reference.facts
            cases = plan.standard_cases()
            self._start_helper(cases)
            yield plan.group("branches")
            yield from map(self._compute, cases)
        finally:
            reference.model.threads = reference.run.threads

    def _compute(self, case: Case) -> Case:
        runs = self._reference.runs
        with contextlib.suppress(Failure):  # The test that needs the case reports it.
            runs.expect(runs.batch(case))
        return case

    def _start_helper(self, cases: list[Case]) -> None:
        """Reading and checking the file takes one core. A fork of the model uses another."""
        reference, space = self._reference, self._reference.space

        def work() -> None:
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
            reference.model.threads = 1  # OpenMP's threads do not survive a fork.
            for case in reversed(cases):  # The tests start from the other end.
                if case.shape and space.tokens(dict(case.shape)) <= space.allowance:
                    self._compute(case)

        # The user's own code may hold an open file, whose position a fork would share.
        safe = sys.platform == "linux" and not reference.entry.runs_own_code
        if safe and reference.model.is_loaded and reference.run.threads > 1:
            with contextlib.suppress(OSError):
                self._helpers.append(helper := Child("The helper", Bounds(seconds=3600)))
                helper.fork(work)

    def close(self) -> None:
        for helper in self._helpers:
            helper.close()
