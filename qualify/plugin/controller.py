"""Gathers results in the main process, and ends the run with the verdicts."""

import contextlib
import threading
from collections.abc import Generator, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import pytest

from qualify.devices import fleet
from qualify.errors import ConfigError, machines_fault
from qualify.evidence import Gap, TestOutcome
from qualify.plugin.devices import Devices
from qualify.plugin.settings import Settings, only_looks
from qualify.plugin.transport import Collected, Message, open_channel
from qualify.portable.junit import printable
from qualify.report import precisions, terminal
from qualify.report.ledger import Ledger
from qualify.report.ownership import is_foreign_index
from qualify.report.publishing import begin, publish, publish_overview
from qualify.report.reservation import reserve
from qualify.report.stored import Signoff
from qualify.run import Progress

_SPARE_BYTES = 48 << 20


class _Explanation(str):
    """Failure text of which pytest's short summary shows only the title."""

    reprcrash: Any


class Controller:
    """Keeps a `Ledger` of evidence for each model, and writes its bundle after its last test.

    There is one in the main process. Evidence reaches `receive` directly, or from xdist's workers.
    """

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config = config
        self._settings = settings
        self._models: dict[str, str] = {}  # Test id -> model.
        self._torn_down: set[str] = set()
        self._gaps: dict[str, list[str]] = {}
        self._ledgers: dict[str, Ledger] = {}
        self._signoffs: dict[str, Signoff] = {}
        self._lock = threading.RLock()  # Each worker's evidence arrives on a thread of its own.
        self._closed = False  # Evidence that comes after the session is dropped.
        self._folder_locks = contextlib.ExitStack()
        self._runs_tests = not only_looks(config.option)
        self._crashes: list[str] = []
        self._devices = Devices(settings, self._show)
        # Given up when memory runs out, to write the reports.
        self._spare_memory = [bytes(_SPARE_BYTES)]

    def _ledger(self, model: str) -> Ledger:
        """The model's ledger. Opening it moves the last bundle aside."""
        with self._lock:
            if model not in self._ledgers:
                settings = self._settings
                folder = settings.reports / model
                notes = None if self._config.option.fresh else settings.cache.root
                self._ledgers[model] = Ledger(
                    settings.entries[model], folder, settings.depth, settings.seed, notes
                )
                begin(self._ledgers[model])
                if aside := self._ledgers[model].aside:
                    self._show(f"{model}: moved the last bundle to {settings.shown(aside)}")
            return self._ledgers[model]

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        """Lock the models' folders, and take back their old sign-offs if this is a full run."""
        if not self._runs_tests:
            return
        settings = self._settings
        for model, entry in sorted(settings.entries.items()):
            waiting = partial(self._show, f"{model}: waiting for another run of this entry")
            try:
                self._folder_locks.enter_context(
                    reserve(settings.reports / model, entry.as_written, waiting)
                )
            except ConfigError as error:
                raise pytest.UsageError(str(error)) from None
        if not settings.narrowed_by:
            for model in settings.entries:
                self._ledger(model)

    def pytest_unconfigure(self) -> None:
        self._folder_locks.close()

    def receive(self, model: str, message: Message, blob: bytes) -> None:
        """Take one message about a model, with any bytes that belong to it."""
        with self._lock:
            if isinstance(message, Collected):
                self._models.update(message.tests)
                self._gaps = message.gaps
            elif isinstance(message, Progress):
                self._show(f"{model}: {message.text}")
            elif not self._closed:
                self._ledger(model).add(message, blob)
                self._signoffs.pop(model, None)  # Late evidence needs a new sign-off.

    def _show(self, line: str) -> None:
        has_terminal = self._config.pluginmanager.has_plugin("terminalreporter")
        if has_terminal and self._config.option.verbose >= -1:
            with self._writer() as writer:
                writer.line(printable(line))

    @contextlib.contextmanager
    def _writer(self) -> Iterator[Any]:
        """pytest's terminal, at the start of a line, for this thread alone."""
        plugins = self._config.pluginmanager
        capture = None if plugins.has_plugin("dsession") else plugins.get_plugin("capturemanager")
        uncaptured = capture.global_and_fixture_disabled() if capture else contextlib.nullcontext()
        with self._lock, uncaptured:
            writer = self._config.get_terminal_writer()
            if writer.width_of_current_line:
                writer.line()
            yield writer
            writer.flush()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        open_channel(node, self.receive)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        from qualify.plugin.scheduling import ModelScheduling

        return ModelScheduling(config, log, self._models) if config.option.dist == "load" else None

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> bool | None:
        """A machine that is out of memory gets one line, in place of pytest's traceback."""
        self._spare_memory.clear()
        if fault := machines_fault(excinfo.value):
            self._crashes.append(" ".join(str(fault).split()))
        return bool(fault) or None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        if call.excinfo:
            self._spare_memory.clear()
        return (yield)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if nodeid in self._models and self._runs_tests:
            self._ledger(self._models[nodeid])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        """Record a test's outcome. `report.qualify` holds the notes that `Running` added."""
        notes = getattr(report, "qualify", {})
        if report.nodeid in self._models and self._runs_tests:
            self.receive(self._models[report.nodeid], _outcome(report, notes), b"")
            if report.when == "teardown":
                self._finish(report.nodeid)
        yield
        if "title" in notes:  # After --junitxml has taken the whole text as its message.
            text = printable(str(report.longrepr))
            if "\n" in text and not notes.get("repeat") and self._show_failure(report, text):
                text = (
                    f"{printable(notes['title'])}\n  Its cause was shown above, when it was found."
                )
            report.longrepr = explanation = _Explanation(text)
            explanation.reprcrash = SimpleNamespace(message=printable(notes["title"]))

    def _show_failure(self, report: pytest.TestReport, text: str) -> bool:
        """Print a failure's screen now, and not at the end. Returns whether it was printed."""
        if self._config.getoption("tbstyle", "no") == "no" or self._config.option.verbose < -1:
            return False
        with self._writer() as writer:
            writer.sep("_", printable(report.head_line or ""), red=True, bold=True)
            writer.line(text)
        return True

    def _tests_of(self, model: str) -> list[str]:
        return [test for test, owner in self._models.items() if owner == model]

    def _finish(self, test: str) -> None:
        """Sign a model off if this was its last test, so that a later kill does not undo it."""
        with self._lock:
            self._torn_down.add(test)
            model = self._models[test]
            repeats = self._config.getoption("dist", "") == "each"  # Each worker runs every test.
            if not repeats and self._torn_down.issuperset(self._tests_of(model)):
                self._sign_off(model, [])

    def _sign_off(self, model: str, mishaps: list[str]) -> None:
        """Write the model's bundle. Any `mishaps` keep it from qualifying."""
        settings, ledger = self._settings, self._ledgers[model]
        gaps = [*self._gaps.get(model, ()), *mishaps]
        if settings.narrowed_by:
            gaps.append(f"the run was narrowed by {settings.narrowed_by}")
        elif settings.depth == "smoke" or settings.saved_case:
            gaps.append("a setting adds --depth smoke or --case, which never signs off")
        for gap in gaps:
            ledger.add(Gap(gap))
        for test in self._tests_of(model):
            ledger.add(TestOutcome(test, started=False))
        self._signoffs[model] = publish(ledger)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """The devices take their turn once the host has run every test."""
        result = yield
        if not self._settings.devices:
            return result
        for model, ledger in self._ledgers.items():
            if model not in self._signoffs:
                self._sign_off(model, self._crashes)
            if self._signoffs[model]["verdict"] == "qualified":
                self._devices.replay(session, ledger, self._signoffs[model])
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        notes = getattr(report, "qualify", {})
        if "not_applicable" in notes:
            return "not applicable", "-", "NOT APPLICABLE"
        if notes.get("repeat"):
            return "failed for the same cause", "f", "FAILED"
        return ("failed", "F", "FAILED") if "title" in notes else None  # Even in a fixture.

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        """Sign off the remaining models, and fail the run unless every one has passed."""
        self._spare_memory.clear()
        with self._lock:
            self._closed = True
        if not self._runs_tests or exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        settings, gaps = self._settings, list(self._crashes)
        hit_maxfail = 0 < (self._config.option.maxfail or 0) <= session.testsfailed
        if exitstatus not in (0, 1, pytest.ExitCode.NO_TESTS_COLLECTED) and not hit_maxfail:
            gaps.append("the run was interrupted")
        for model in self._ledgers:
            if model not in self._signoffs:
                self._sign_off(model, gaps)
        if self._signoffs:
            publish_overview(settings.reports, list(self._signoffs.values()))
            settings.cache.release()
            settings.cache.evict()
        verdicts = [self._signoffs.get(model, {}).get("verdict") for model in settings.entries]
        replayed = all(map(self._devices.have_passed, settings.entries))
        has_passed = set(verdicts) == {"qualified"} and replayed
        if not (settings.narrowed_by or has_passed) and exitstatus == 0:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        yield
        if not self._signoffs:
            return
        settings = self._settings
        signoffs = [self._signoffs[model] for model in settings.entries if model in self._signoffs]
        terminalreporter.write_sep("=", "qualify")
        notes = terminal.notes(signoffs, self._devices.has_results)
        for line in (*map(printable, self._whereabouts()), *notes):
            terminalreporter.write_line(line)
        colours = {"qualified": "green", "rejected": "red", "incomplete": "yellow", "": "bold"}
        for verdict, line in terminal.table(signoffs, settings.shown(settings.reports)):
            terminalreporter.write_line(line, **{colours[verdict]: True})
        for family in precisions.families(signoffs).values():
            terminalreporter.write_line("")
            for verdict, line in terminal.precision_table(family, settings.reports):
                terminalreporter.write_line(line, **{colours[verdict]: True})
            terminalreporter.write_line(precisions.NOTE)
        lines = list(self._devices.notes(signoffs))
        if lines or self._devices.runs:
            terminalreporter.write_line("")
        for line in lines:
            terminalreporter.write_line(line)
        if self._devices.runs:
            for verdict, line in fleet.table(self._devices.runs):
                terminalreporter.write_line(line, **{colours[verdict]: True})

    def _whereabouts(self) -> Iterator[str]:
        """Lines on what became of the files that were in the reports folder before this run."""
        settings = self._settings
        for model, ledger in self._ledgers.items():
            if ledger.device_kept:
                yield f"{model}: Its files, cases and limits are as replayed, so device/ is kept."
            elif ledger.aside and (ledger.aside / "device").exists():
                place = settings.shown(ledger.aside / "device")
                yield f"{model}: The last device result is now in {place}."
        if is_foreign_index(settings.reports):
            index = settings.shown(settings.reports / "index.html")
            yield f"{index} is not qualify's, so it was left as it is."


def _outcome(report: pytest.TestReport, notes: Any) -> TestOutcome:
    """The record of one phase of a test."""
    if report.passed:
        outcome = "passed" if report.when == "call" else "unfinished"
        text = ""
    elif "not_applicable" in notes:
        outcome, text = "not-applicable", notes["not_applicable"]
    elif report.skipped:
        outcome = "skipped"
        text = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
    else:
        outcome = "failure" if notes.get("rejects", report.when == "call") else "error"
        text = str(report.longrepr)
        if "title" not in notes and (crash := getattr(report.longrepr, "reprcrash", None)):
            text = f"{crash.message}\n\n{text}"
    is_repeat = notes.get("repeat", False)
    is_last = report.when == "teardown"
    return TestOutcome(report.nodeid, outcome, text, report.duration, is_repeat, torn_down=is_last)
