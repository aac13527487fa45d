"""Runs the checks in a child process, and gathers what it got through if it dies."""

from __future__ import annotations

import json
import multiprocessing
import os
import tempfile
from dataclasses import asdict
from pathlib import Path

from ..junit import Check
from .backends import Job, check
from .checks import run_checks
from .plan import ReplayPlan
from .report import DeviceReport


def checks_in_child(
    bundle: Path, plan: ReplayPlan, report: DeviceReport, engine: Path | None
) -> list[Check]:
    def work() -> None:
        terminal = os.fdopen(os.dup(1), "w", buffering=1)
        with open(output, "ab") as stream:
            for descriptor in (1, 2):
                os.dup2(stream.fileno(), descriptor)
        job = Job(
            bundle, plan, report, engine, Path(scratch), lambda text: print(text, file=terminal)
        )
        with open(log, "a", buffering=1) as lines:  # So an abort loses only the step under way.
            try:
                for result in run_checks(job):
                    print(json.dumps([asdict(result), {**job.report, "files": {}}]), file=lines)
            except (OSError, ImportError, MemoryError) as error:
                # A model that does not fit is at fault, unlike a full disk or a missing library.
                outcome = "failure" if isinstance(error, MemoryError) else "error"
                problem = Check("replay", "runtime", outcome, f"{type(error).__name__}: {error}")
                print(json.dumps([asdict(problem), job.report]), file=lines)
        Path(scratch, "finished").touch()

    with tempfile.TemporaryDirectory() as scratch:
        log, output = Path(scratch, "log"), Path(scratch, "output")
        log.touch()
        output.touch()
        # Forked, because an emulated interpreter cannot always start itself again.
        child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        child.start()
        child.join()
        written = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
        finished = Path(scratch, "finished").exists()
        runtime_log = output.read_bytes().decode(errors="replace")[-2000:]
    for _, facts in written[-1:]:
        report.update({**facts, "files": report["files"]})
    report["runtime_log"] = runtime_log
    results = [Check(**result) for result, _ in written]
    if child.exitcode or not finished:
        after = f"after {results[-1].name}" if results else "while loading the file"
        message = f"the runtime died {after} (status {child.exitcode}): {runtime_log}"
        results.append(check("runtime", message.strip()))
    return results
