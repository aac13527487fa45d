"""`--device`: replays each qualified model on the devices, and gives pytest their checks."""

from collections.abc import Callable, Iterator
from typing import Any

import pytest

from qualify.devices import fleet
from qualify.devices.fleet import DeviceRun
from qualify.plugin.settings import Settings
from qualify.portable.junit import printable
from qualify.report import terminal
from qualify.report.gate import DeviceGate
from qualify.report.ledger import Ledger
from qualify.report.publishing import publish_device_checks
from qualify.report.stored import Signoff

# For each outcome of a check, that of each phase. To pytest, an error is a failed set-up.
_PHASES: dict[str, Any] = {
    "passed": {"setup": "passed", "call": "passed", "teardown": "passed"},
    "failure": {"setup": "passed", "call": "failed", "teardown": "passed"},
    "error": {"setup": "failed", "teardown": "passed"},
}


class Devices:
    """The replays of one pytest run, on the ssh destinations of --device."""

    def __init__(self, settings: Settings, show: Callable[[str], None]) -> None:
        self._settings, self._show = settings, show
        self.runs: dict[str, list[DeviceRun]] = {}  # By model.

    def replay(self, session: pytest.Session, ledger: Ledger, signoff: Signoff) -> None:
        """Replay one qualified model on every device, and report each check as a test."""
        settings, model = self._settings, ledger.entry.name

        def record(runs: list[DeviceRun]) -> None:
            self.runs[model] = runs
            publish_device_checks(ledger, signoff, [run.as_suite(model) for run in runs])

        def unfinished(cause: str) -> list[DeviceRun]:
            return [DeviceRun.without_result(name, cause) for name in settings.devices]

        def show(line: str) -> None:
            self._show(f"{model} on {line}")

        try:
            record(unfinished("The replay did not finish."))  # It stands if the run is killed.
            record(fleet.replay_on(settings.devices, ledger.folder, signoff, settings.replay, show))
        except OSError as error:
            self.runs[model] = unfinished(f"{ledger.folder} could not be written: {error}")
        for run in self.runs[model]:
            _report(session, model, run)

    @property
    def has_results(self) -> bool:
        return any(run.report for runs in self.runs.values() for run in runs)

    def have_passed(self, model: str) -> bool:
        """Whether every device of this run passed the model, which holds if there is none."""
        verdicts = [run.verdict for run in self.runs.get(model, ())]
        return verdicts == ["qualified"] * len(self._settings.devices)

    def notes(self, signoffs: list[Signoff]) -> Iterator[str]:
        """What the deploy gate would still hold against each model that the host qualified."""
        yield from fleet.reasons(self.runs)
        for signoff in signoffs:
            model = signoff["model"]
            if signoff["verdict"] != "qualified":
                if self._settings.devices:
                    yield f"{model}: It was not sent to any device, since it is not qualified."
            elif self.have_passed(model):
                gate = DeviceGate(self._settings.reports / model, signoff)
                for problem in gate.problems if self._settings.devices else gate.objections:
                    yield from terminal.wrapped(f"{model}: For `qualify verify`, {problem}")


def _report(session: pytest.Session, model: str, run: DeviceRun) -> None:
    """Log each check as a test, so that the terminal, --junitxml and the exit code have it."""
    session.testscollected += len(run.checks)
    has_failed = False
    for check in run.checks:
        test = printable(f"device/{run.destination}::{check.name}[{model}]")
        location = (f"device/{run.destination}", None, test.partition("::")[2])
        session.ihook.pytest_runtest_logstart(nodeid=test, location=location)
        for when, outcome in _PHASES[check.outcome].items():
            text = f"{run.destination}: {check.message}"
            # Only a device's first failure gets a screen of its own.
            notes: Any = {"title": check.message, "repeat": has_failed}
            report = pytest.TestReport(
                test,
                location,
                {},
                outcome,
                text if outcome == "failed" else None,
                when,
                duration=check.seconds if when == "call" else 0,
                qualify=notes if outcome == "failed" else {},
            )
            session.ihook.pytest_runtest_logreport(report=report)
        session.ihook.pytest_runtest_logfinish(nodeid=test, location=location)
        has_failed |= check.outcome != "passed"
