"""Starts each model's run and words its failures, in whichever process runs the tests."""

import os
from collections.abc import Generator
from functools import partial
from typing import Any

import pytest

from qualify.config.entry import Entry
from qualify.diagnosis.conversion_advice import conversion_advice
from qualify.errors import MISMATCH, Failure, NotApplicable, as_failure, brief, out_of_memory
from qualify.evidence import FileUnderTest
from qualify.plugin.collection import SUITE, model_of
from qualify.plugin.resources import usable_cores
from qualify.plugin.settings import Settings
from qualify.plugin.transport import Link, is_remote
from qualify.run import FailureFile, Run


class Running:
    def __init__(self, config: pytest.Config, settings: Settings, link: Link) -> None:
        self._config, self._settings, self._link = config, settings, link
        self._advice: dict[str, str] = {}
        self._told: dict[tuple[str, str], str] = {}
        self._failed_cases: dict[str, str] = {}  # By model: the first test in which a case failed.

    def _threads(self) -> int:
        """A model runs on one worker, so the cores are shared among the busy ones."""
        workers = getattr(self._config, "workerinput", {}).get("workercount", 1)
        busy = 1 if is_remote(self._config) else min(workers, len(self._settings.entries))
        cores, asked = usable_cores(), os.environ.get("OMP_NUM_THREADS", "")
        return max(1, min(cores // busy, int(asked) if asked.isdecimal() else cores))

    def entry(self, name: str) -> Entry:
        return self._settings.entries[name]

    def run(self, name: str) -> Run:
        def send(message: Any, blob: bytes = b"") -> None:
            if isinstance(message, FileUnderTest):
                self._advice[name] = conversion_advice(self.entry(name), message.policy)
            self._link(name, message, blob)

        settings = self._settings
        return Run(
            cache=settings.cache,
            send=send,
            depth=settings.depth,
            seed=settings.seed,
            fresh=self._config.option.fresh,
            threads=self._threads(),
            saved_case=settings.saved_case,
            rerun=partial(settings.rerun_command, name),
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Once a case has rejected the file, more cases could only say the same again."""
        failed = self._failed_cases.get(model_of(item) or "")
        if failed and item.get_closest_marker("more_cases") and self._settings.depth != "deep":
            pytest.skip(f"not run, because {failed} has rejected the file. --depth deep runs it")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        model, raised = model_of(item), call.excinfo
        if model and raised and out_of_memory(raised.value):
            # Drawing a traceback needs memory, and this one is not shown.
            bare = pytest.fail.Exception("", pytrace=False).with_traceback(raised.tb)
            call.excinfo = pytest.ExceptionInfo.from_exception(bare)
        report = yield
        call.excinfo = raised
        if not (model and report.failed and call.excinfo):
            return report
        error = call.excinfo.value
        if isinstance(error, NotApplicable):
            report.outcome = "skipped"
            report.longrepr = (str(item.path), 0, f"not applicable: {error}")
            # From a fixture or a hook it is a skip: only the test itself can tell.
            if call.when == "call" and call.excinfo.traceback[-2].path == item.path:
                vars(report)["qualify"] = {"not_applicable": str(error)}
            return report
        if out_of_memory(error) or (
            item.path.is_relative_to(SUITE) and not isinstance(error, AssertionError)
        ):
            error = as_failure(error)
        if not isinstance(error, Failure):
            # A fault of the machine says nothing about the file.
            if call.when != "call" or isinstance(error, OSError | ImportError):
                vars(report)["qualify"] = {"rejects": False}
            return report
        first = self._told.setdefault((model, error.cause), item.nodeid)
        repeat = first != item.nodeid
        name = first.rpartition("::")[2]
        if error.rejects and error.cause in (MISMATCH, "crash"):
            self._failed_cases.setdefault(model, name)
        report.sections = [part for part in report.sections if not item.path.is_relative_to(SUITE)]
        if repeat and error.blocking:
            report.outcome = "skipped"
            report.longrepr = (str(item.path), 0, f"not run, because {name} failed")
        else:
            report.longrepr = f"{error}\n  See {name} for more." if repeat else _explained(error)
            if error.rejects and not repeat:
                report.longrepr += self._advice.get(model, "")
            vars(report)["qualify"] = {
                "rejects": error.rejects,
                "repeat": repeat,
                "title": error.title,
            }
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        self._settings.cache.release()
        if is_remote(self._config):
            self._settings.cache.evict()


def _explained(failure: Failure) -> str:
    """A mismatch is diagnosed, and its smallest case is saved."""
    from qualify.diagnosis.mismatch import Mismatch

    if not isinstance(failure, Mismatch):
        return str(failure)
    recorder, run = failure.recorder, failure.recorder.comparator.reference.run
    run.progress("a case failed; looking for the smallest one and its cause")
    try:
        from qualify.diagnosis.diagnosis import diagnose  # It needs onnx, unlike a healthy run.

        found = diagnose(recorder.comparator, failure.case, run.rerun)
        for name, blob in found.files.items():
            run.send(FailureFile(name), blob)
        trial = recorder.comparator.outcome(found.smallest).whole
        recorder.bundle(found.smallest, "failures", trial.batch, trial.expectation)
    except Exception as error:  # The failure stands, whatever becomes of its diagnosis.
        return f"{failure}\n  (it could not be diagnosed: {brief(error)})"
    return found.text
