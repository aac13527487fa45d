"""Runs the replay's checks in a child process, so that a runtime which aborts still gets a report.

After each check, the child appends one line of JSON to a file: the check's result, and the report
as it then stands. The parent reads those lines however the child ends.
"""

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

_RUNTIME_LOG_LETTERS = 2000  # How much of the end of the child's output the report keeps.


def checks_in_child(
    bundle: Path, folder: Path, plan: ReplayPlan, report: DeviceReport, engine: Path | None
) -> list[Check]:
    """Return the checks' results, and add the facts that they found to `report`.

    Engines are saved in `folder`. `engine` is one that the user built, or a folder of such.
    """
    failure = None
    # The child's own streams go to its log, so its progress goes to a copy of this process's.
    with Child("The runtime", BOUNDS) as child, os.fdopen(os.dup(1), "w", buffering=1) as terminal:
        results_file = child.folder / "checks"
        finished_file = child.folder / "finished"
        results_file.touch()
        progress = partial(print, file=terminal)
        job = Job(bundle, folder, plan, report, engine, child.folder, progress)
        # Forked, because an emulated interpreter cannot always start itself again.
        child.fork(lambda: _run_and_record(job, results_file, finished_file))
        try:
            child.wait()
        except ChildFailure as error:
            failure = _describe_failure(error)
        if not (failure or finished_file.exists()):
            failure = "The runtime did not finish: it exited early."
        whole_lines = results_file.read_text().split("\n")[:-1]  # The last may have been cut off.
        records = [json.loads(line) for line in whole_lines]
        runtime_log = child.output[-_RUNTIME_LOG_LETTERS:]
    if records:
        _, last_report = records[-1]
        report.update({**last_report, "files": report["files"]})
    report["runtime_log"] = runtime_log
    results = [Check(**result) for result, _ in records]
    if failure:
        when = f"after {results[-1].name}" if results else "while loading the file"
        results.append(Check("replay", "runtime", "error", f"{failure} That was {when}."))
    return results


def _run_and_record(job: Job, results_file: Path, finished_file: Path) -> None:
    """Be the child: write each result at once, so that an abort loses only the check under way."""
    with open(results_file, "a", buffering=1) as lines:

        def record(result: Check) -> None:
            # The hashes of the files are long, and the parent has them.
            print(json.dumps([asdict(result), {**job.report, "files": {}}]), file=lines)

        try:
            for result in run_checks(job):
                record(result)
        except ChildFailure as failure:
            record(Check("replay", "load", "error", _describe_failure(failure)))
        except (OSError, ImportError, MemoryError) as error:
            # A model that does not fit is at fault, unlike a full disk or a missing library.
            outcome = "failure" if isinstance(error, MemoryError) else "error"
            record(Check("replay", "runtime", outcome, f"{type(error).__name__}: {error}"))
    finished_file.touch()


def _describe_failure(failure: ChildFailure) -> str:
    return " ".join([f"{failure}.", *failure.facts])
