"""Runs the checks in a child process, and gathers what it got through if it dies."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from functools import partial
from pathlib import Path

from ..children import Child, ChildFailure
from ..junit import Check
from .apart import BOUNDS
from .backends import Job
from .checks import run_checks
from .plan import ReplayPlan
from .report import DeviceReport


def checks_in_child(
    bundle: Path, folder: Path, plan: ReplayPlan, report: DeviceReport, engine: Path | None
) -> list[Check]:
    """The checks' results. Their facts are added to `report`."""
    failure = None
    with Child("The runtime", BOUNDS) as child, os.fdopen(os.dup(1), "w", buffering=1) as terminal:
        log, finished = child.folder / "checks", child.folder / "finished"
        log.touch()
        progress = partial(print, file=terminal)
        job = Job(bundle, folder, plan, report, engine, child.folder, progress)
        # Forked, because an emulated interpreter cannot always start itself again.
        child.fork(lambda: _check_and_log(job, log, finished))
        try:
            child.wait()
        except ChildFailure as ended:
            failure = _explained(ended)
        if not (failure or finished.exists()):
            failure = "The runtime did not finish: it exited early."
        written = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
        runtime_log = child.output[-2000:]
    if written:
        report.update({**written[-1][1], "files": report["files"]})
    report["runtime_log"] = runtime_log
    results = [Check(**result) for result, _ in written]
    if failure:
        when = f"after {results[-1].name}" if results else "while loading the file"
        results.append(Check("replay", "runtime", "error", f"{failure} That was {when}."))
    return results


def _check_and_log(job: Job, log: Path, finished: Path) -> None:
    """Each result is written at once, so that an abort loses only the step under way."""
    with open(log, "a", buffering=1) as lines:

        def write(result: Check) -> None:
            print(json.dumps([asdict(result), {**job.report, "files": {}}]), file=lines)

        try:
            for result in run_checks(job):
                write(result)
        except ChildFailure as failure:
            write(Check("replay", "load", "error", _explained(failure)))
        except (OSError, ImportError, MemoryError) as error:
            # A model that does not fit is at fault, unlike a full disk or a missing library.
            outcome = "failure" if isinstance(error, MemoryError) else "error"
            write(Check("replay", "runtime", outcome, f"{type(error).__name__}: {error}"))
    finished.touch()


def _explained(failure: ChildFailure) -> str:
    return " ".join([f"{failure}.", *failure.facts])
