"""Replays one bundle on several devices side by side, and files their results in it."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path

from qualify.devices.connection import Connection, DeviceTrouble
from qualify.devices.session import ReplaySettings, Shipment, checks_of, replay_over
from qualify.portable.judge.verdict import decide, unmet_by_test
from qualify.portable.junit import Check, Suite, printable
from qualify.portable.replay.history import copy_result, result_folders
from qualify.portable.replay.report import DeviceReport
from qualify.report import device_rows, terminal
from qualify.report.device_results import DeviceResult, device_folders, jetpack_problem
from qualify.report.stored import Signoff

_FILING_ORDER = ("incomplete", "qualified", "rejected")


@dataclass(frozen=True)
class DeviceRun:
    """How one device's replay went."""

    destination: str
    checks: list[Check]
    report: DeviceReport | None = None  # None if nothing came back.

    @classmethod
    def without_result(cls, destination: str, cause: str) -> "DeviceRun":
        return cls(destination, [Check("replay", "device", "error", cause)])

    def as_suite(self, model: str) -> Suite:
        """Its checks and its verdict, for JUnit."""
        name = f"{model} on {self.destination}"
        failed = (check for check in self.checks if check.outcome != "passed")
        verdict = decide(
            unmet_by_test(check.outcome, f"{check.name}: {check.message}") for check in failed
        )
        checks = [replace(check, classname=name) for check in self.checks]
        caveats = self.report["caveats"] if self.report else []
        return Suite(name, checks, verdict.name, verdict.reasons[:10], caveats)

    @property
    def verdict(self) -> str:
        return self.as_suite("").verdict


def replay_on(
    destinations: list[str],
    bundle: Path,
    host_signoff: Signoff,
    settings: ReplaySettings,
    show: Callable[[str], None],
) -> list[DeviceRun]:
    """Replay the bundle on each device. `show` gets each line of progress, from several threads."""
    shipment = Shipment(bundle, host_signoff, settings)
    results: dict[str, DeviceResult] = {}

    def run(destination: str, connection: Connection, inbox: Path) -> DeviceRun:
        def show_line(line: str) -> None:
            show(printable(f"{destination}: {line}"))

        inbox.mkdir()
        try:
            with contextlib.closing(connection):
                results[destination] = replay_over(connection, shipment, inbox, show_line)
        except (DeviceTrouble, OSError, EOFError) as trouble:
            # An EOFError has no text. It means that a file was shorter than its listed size.
            cause = str(trouble) or "the bundle changed while it was sent"
            show_line(cause)
            return DeviceRun.without_result(destination, cause)
        report = results[destination].report
        return DeviceRun(destination, list(_checks(host_signoff, report)), report)

    for folder in filter(Path.is_dir, device_folders(bundle)):
        # This raises now if the folder is read-only. Later, a result would be lost.
        tempfile.TemporaryFile(dir=folder).close()
    # These end in the reverse order, so an interrupt still files what has come back.
    with contextlib.ExitStack() as stack:
        inboxes = stack.enter_context(tempfile.TemporaryDirectory(prefix=".replay-", dir=bundle))
        stack.callback(_file_results, results, destinations, bundle, host_signoff)
        threads = stack.enter_context(ThreadPoolExecutor(len(destinations)))
        futures = []
        for number, destination in enumerate(destinations):
            connection = Connection(destination, settings.python)
            stack.callback(connection.close)
            futures.append(threads.submit(run, destination, connection, Path(inboxes, str(number))))
        wait(futures)
    return [future.result() for future in futures]


def _file_results(
    results: dict[str, DeviceResult], destinations: list[str], bundle: Path, host_signoff: Signoff
) -> None:
    """Copy the results into the bundle, which keeps the last one for each kind of Jetson.

    If two devices are of one kind, a rejection is copied last, so that no pass hides it.
    """
    found = [results[destination] for destination in destinations if destination in results]
    for result in sorted(found, key=lambda result: _FILING_ORDER.index(result.report["verdict"])):
        for folder in result_folders(bundle, host_signoff, result.module):
            # A result from another JetPack is kept, but does not replace the last one.
            is_on_target = not jetpack_problem(host_signoff, result.report)
            copy_result(result.report, result.folder, folder, displaces=is_on_target)


def _checks(host_signoff: Signoff, report: DeviceReport) -> Iterator[Check]:
    """The replay's checks, and one more: that it finished, on a device that the entry is for."""
    checks = checks_of(report)
    yield from checks
    module, fleet = report["machine"].get("module_name"), host_signoff.get("modules")
    problem = jetpack_problem(host_signoff, report)
    if fleet and module not in fleet and report["verdict"] != "incomplete":
        found = device_rows.machine_name(report)
        problem = f"this is {found}, and `modules` has {' and '.join(fleet)}"
    if report["verdict"] != "qualified" and all(check.outcome == "passed" for check in checks):
        problem = " ".join(report["reasons"]) or "The replay did not finish."
    yield Check("replay", "device", "error" if problem else "passed", problem)


def table(runs: dict[str, list[DeviceRun]]) -> Iterator[tuple[str, str]]:
    """A line for each device of each model, with the verdict that it shows."""
    module, verdict, *others = device_rows.HEADINGS
    rows = [("device", verdict, module, *others)]
    for model, of_model in runs.items():
        for run in of_model:
            module, verdict, *others = device_rows.cells(
                module=None, verdict=run.verdict, report=run.report
            )
            rows.append((f"{model} on {run.destination}", verdict, module, *others))
    yield from ((verdict, printable(line)) for verdict, line in terminal.aligned(rows))


def reasons(runs: dict[str, list[DeviceRun]]) -> Iterator[str]:
    """The first reason of each device that did not pass."""
    for model, of_model in runs.items():
        for suite in (run.as_suite(model) for run in of_model):
            for reason in suite.reasons[:1]:
                yield from terminal.wrapped(f"{suite.name}: {reason}")
