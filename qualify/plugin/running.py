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
    """The hooks around each test. A `Failure` becomes a message, and a cause is told only once."""

    def __init__(self, config: pytest.Config, settings: Settings, link: Link) -> None:
        self._config = config
        self._settings = settings
        self._link = link
        self._advice: dict[str, str] = {}  # By model: what to add to a failure that rejects it.
        self._told: dict[tuple[str, str], str] = {}  # (model, cause) -> its first test.
        self._failed_cases: dict[str, str] = {}  # By model: the first test in which a case failed.

    def _threads(self) -> int:
        """The threads for one model. The workers that have a model share the cores."""
        workers = getattr(self._config, "workerinput", {}).get("workercount", 1)
        busy = 1 if is_remote(self._config) else min(workers, len(self._settings.entries))
        cores, asked = usable_cores(), os.environ.get("OMP_NUM_THREADS", "")
        return max(1, min(cores // busy, int(asked) if asked.isdecimal() else cores))

    def entry(self, name: str) -> Entry:
        return self._settings.entries[name]

    def run(self, name: str) -> Run:
        """What the steps of one model are given: the run's options, its cache and its channel."""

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
        if model and report.failed and raised:
            self._reword(report, item, model, raised)
        return report

    def _reword(
        self,
        report: pytest.TestReport,
        item: pytest.Item,
        model: str,
        raised: pytest.ExceptionInfo[BaseException],
    ) -> None:
        """Change a failed test's report, and add the notes that the controller reads."""
        error = raised.value
        if isinstance(error, NotApplicable):
            _skip(report, item, f"not applicable: {error}")
            # From a fixture or a hook it is a skip: only the test itself can tell.
            if report.when == "call" and raised.traceback[-2].path == item.path:
                vars(report)["qualify"] = {"not_applicable": str(error)}
            return
        is_standard = item.path.is_relative_to(SUITE)
        if out_of_memory(error) or (is_standard and not isinstance(error, AssertionError)):
            error = as_failure(error)
        if isinstance(error, Failure):
            if is_standard:
                report.sections = []  # What the libraries printed would bury the message.
            self._tell_once(report, item, model, error)
        elif report.when != "call" or isinstance(error, OSError | ImportError):
            # A fault of the machine says nothing about the file.
            vars(report)["qualify"] = {"rejects": False}

    def _tell_once(
        self, report: pytest.TestReport, item: pytest.Item, model: str, failure: Failure
    ) -> None:
        """Explain the first failure of each cause in full, and point later ones to that."""
        first_test = self._told.setdefault((model, failure.cause), item.nodeid)
        is_repeat = first_test != item.nodeid
        name = first_test.rpartition("::")[2]
        if failure.rejects and failure.cause in (MISMATCH, "crash"):
            self._failed_cases.setdefault(model, name)
        if is_repeat and failure.blocking:
            _skip(report, item, f"not run, because {name} failed")
            return
        if is_repeat:
            report.longrepr = f"{failure}\n  See {name} for more."
        else:
            advice = self._advice.get(model, "") if failure.rejects else ""
            report.longrepr = _explained(failure) + advice
        notes = {"rejects": failure.rejects, "repeat": is_repeat, "title": failure.title}
        vars(report)["qualify"] = notes

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        self._settings.cache.release()
        if is_remote(self._config):
            self._settings.cache.evict()


def _skip(report: pytest.TestReport, item: pytest.Item, reason: str) -> None:
    report.outcome = "skipped"
    report.longrepr = (str(item.path), 0, reason)


def _explained(failure: Failure) -> str:
    """The failure's text. A mismatch is diagnosed first, and its smallest case is saved."""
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
