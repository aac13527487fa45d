"""`python3 replay.pyz`: run a bundle's cases on this machine and write device/."""

# The docstring above is also the text of --help.
#
# The bundle is the folder that replay.pyz lies in, and `host_signoff` is its sign-off. A replay
# moves the last result aside and writes an `incomplete` one at once, so that a crash cannot leave
# an old pass standing. It then runs the checks, and writes the real result. Whatever needs numpy
# is imported late, so that a device without it still gets a report that says so.

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import sys
import tempfile
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from .. import junit
from ..files import FORMAT, BundleError, hash_of, read_signoff, tampering, write_atomic, write_json
from ..jetson import Machine, identify
from ..judge.verdict import Requirement, UnmetRequirement, decide, unmet_by_test
from ..junit import Check
from ..modules import MODULES
from ..power import power_mode
from .gpu_lock import gpu_to_itself
from .history import (
    REJECTIONS_VARIABLE,
    copy_result,
    promote_engines,
    record_rejection,
    rejections_in,
    result_folders,
    shelve_result,
    terms_of,
)
from .options import Options, add_options, read_options
from .report import (
    ENGINES,
    DeviceReport,
    Latency,
    add_caveat,
    candidates_in,
    engine_file,
    engines_of,
)

_MOST_REASONS_IN_JUNIT = 10
_MOST_REASONS_PRINTED = 5


def main() -> int:
    """Return the exit status: 0 if qualified, 1 if not, and 2 if the replay could not run."""
    parser = argparse.ArgumentParser(prog="replay.pyz", description=__doc__)
    add_options(parser)
    options = read_options(parser, parser.parse_args())
    gpu_lock = contextlib.nullcontext() if options.provider == "cpu" else gpu_to_itself()
    try:
        with gpu_lock:
            return _replay(Path(sys.argv[0]).resolve().parent, options)
    except (BundleError, OSError) as error:
        print(f"replay: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("replay: interrupted", file=sys.stderr)
    return 2


def _replay(bundle: Path, options: Options) -> int:
    """Replay one bundle, write and print its result, and return the exit status."""
    machine = _machine(options.module)
    try:
        host_signoff = read_signoff(bundle)
    except BundleError:
        shelve_result(bundle / "device")  # So that the last pass is not taken for this replay's.
        raise
    folder, *other_folders = result_folders(bundle, host_signoff, machine["module_name"])
    engine = options.engine.resolve() if options.engine else None
    moved = shelve_result(folder)
    if engine in moved:  # The user named the last result's own engine.
        engine = moved[engine]
    if moved:
        print(junit.printable(f"moved the last result to {min(moved.values()).parent}"))
    report = _first_report(host_signoff, bundle, machine, options)
    _write_result(folder, report, [], "The replay did not finish.")
    results, why_unfinished = _run_checks(bundle, folder, host_signoff, report, engine)
    _write_result(folder, report, results, why_unfinished)
    record_rejection(report, folder)
    if report["verdict"] == "qualified":
        for shelved in promote_engines(folder):
            print(junit.printable(f"moved the last engine to {shelved}"))
    for other_folder in other_folders:
        copy_result(report, folder, other_folder)
    print(_summary(report, folder))
    return 0 if report["verdict"] == "qualified" else 1


def _machine(named: str | None) -> Machine:
    """Return this machine, as the Jetson module `named` unless the machine says otherwise."""
    machine = identify()
    if not named:
        return machine
    module = MODULES[named]
    name_fits = machine["module_name"] in (None, named)
    family_fits = machine["module"] in (None, module.family)
    if not (name_fits and family_fits):
        detected = machine["module_name"] or machine["module"]
        raise BundleError(f"--module is {named}, but this is {detected}. Leave the option out.")
    return {**machine, "module": module.family, "module_name": named}


def _first_report(
    host_signoff: Any, bundle: Path, machine: Machine, options: Options
) -> DeviceReport:
    """Return a report of what is known before any check has run."""
    plan = host_signoff.get("replay") or {}
    report: DeviceReport = {
        "format": FORMAT,
        "model": host_signoff.get("model", bundle.name),
        "host_verdict": host_signoff["verdict"],
        "files": host_signoff["files"],
        "host_signoff": hash_of(host_signoff),
        "host_terms": terms_of(host_signoff),
        "retried": [
            *(rejection["id"] for rejection in host_signoff.get("rejections", ())),
            *rejections_in(bundle / "device"),
            *os.environ.get(REJECTIONS_VARIABLE, "").split(),
        ],
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "provider": options.provider or plan.get("provider", "cpu"),
        "tf32": options.tf32,
        "machine": machine,
        "power_mode": power_mode(),
        "caveats": [],
    }
    runtime = options.runtime or plan.get("runtime")
    if report["provider"] != "tensorrt":  # Only that provider has a choice of runtime.
        runtime = "onnxruntime"
    if runtime:
        report["runtime"] = runtime
    if options.module:
        add_caveat(report, "module-named", f"--module says that this is {options.module}.")
    if not report["machine"]["jetson"]:
        add_caveat(report, "not-a-jetson", "This machine is not a Jetson.")
    if host_signoff["verdict"] != "qualified":
        text = f"The host's verdict is {host_signoff['verdict']}: do not deploy this file."
        add_caveat(report, "host-verdict", text)
    return report


def _run_checks(
    bundle: Path, folder: Path, host_signoff: Any, report: DeviceReport, engine: Path | None
) -> tuple[list[Check], str]:
    """Return the checks' results, and why some could not run, which is empty if all did."""
    changed = "; ".join(tampering(bundle, host_signoff["files"]))
    results = [Check("replay", "hashes", "failure" if changed else "passed", changed)]
    needed = ("numpy", "onnxruntime") if report.get("runtime") == "onnxruntime" else ("numpy",)
    missing = [name for name in needed if not importlib.util.find_spec(name)]
    cases = (host_signoff.get("replay") or {}).get("cases")
    if missing:
        return results, f"Install {' and '.join(missing)} for {sys.executable}."
    if not cases:
        return results, "The bundle has no cases. Run the whole suite on the host."
    if changed:
        return results, ""  # The failed check of the hashes is reason enough.
    machine = report["machine"]
    if host_signoff.get("modules") and machine["jetson"] and not machine["module_name"]:
        return results, "This Jetson does not tell its module. Name it with the replay's --module."
    from ..upgrade import upgrade
    from .child import checks_in_child
    from .plan import ReplayPlan

    print(f"replaying {len(cases)} cases on {report['provider']}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        plan = ReplayPlan.read(upgrade(host_signoff, bundle, Path(scratch))["replay"])
        results += checks_in_child(bundle, folder, plan, report, engine)
    if report.get("agreement") == "-" and host_signoff["agreement"]["total"]:
        return results, "The saved cases hold no decision. Run the whole suite on the host."
    return results, ""


def _write_result(
    folder: Path, report: DeviceReport, results: list[Check], why_unfinished: str
) -> None:
    """Put the results and their verdict into the report, and write signoff.json and junit.xml."""
    unmet = [
        unmet_by_test(result.outcome, f"{result.name}: {result.message}")
        for result in results
        if result.outcome != "passed"
    ]
    if why_unfinished:
        unmet.append(UnmetRequirement(Requirement.WHOLE_RUN, why_unfinished))
    verdict, reasons = decide(unmet)
    report["verdict"] = verdict
    report["reasons"] = reasons
    report["tests"] = [asdict(result) for result in results]
    first_reasons = reasons[:_MOST_REASONS_IN_JUNIT]
    suite = junit.Suite(report["model"], results, verdict, first_reasons, report["caveats"])
    write_atomic(folder / "junit.xml", junit.render(suite))
    write_json(folder / "signoff.json", report)


def _summary(report: DeviceReport, folder: Path) -> str:
    """Return the text that the replay prints at its end."""
    machine = report["machine"]
    where = machine["module_name"] or machine["board"] or machine["architecture"]
    lines = [f"{report['model']}: {report['verdict']} on {report['provider']} ({where})"]
    reasons = report["reasons"]
    lines += reasons[:_MOST_REASONS_PRINTED]
    if len(reasons) > _MOST_REASONS_PRINTED:
        lines.append(f"... and {len(reasons) - _MOST_REASONS_PRINTED} more failures")
    if "latencies" in report and "peak_memory_mb" in report:
        lines.append(
            f"worst error {report['worst_error']:.2g}, agreement {report['agreement']}, "
            f"peak memory {report['peak_memory_mb']} MB"
        )
    lines += [_latency_line(name, latency) for name, latency in report.get("latencies", {}).items()]
    lines += _engine_lines(report, folder)
    for provider, share in report.get("node_shares", {}).items():
        lines.append(f"{provider}: {share['nodes']:.0%} of nodes, {share['time']:.0%} of time")
    lines += [f"caveat: {caveat}" for caveat in report["caveats"]]
    lines.append(f"written to {folder}")
    return junit.printable("\n  ".join(lines))


def _latency_line(name: str, latency: Latency) -> str:
    shape = " x ".join(map(str, latency["shape"].values()))
    ms = latency["ms"]
    first_ms = latency.get("first_ms")
    loop = f"first step in {first_ms['p50']:.1f} ms, then for each " if first_ms else ""
    return f"{name} shape ({shape}): {loop}p50 {ms['p50']:.1f} ms, p95 {ms['p95']:.1f} ms"


def _engine_lines(report: DeviceReport, folder: Path) -> list[str]:
    """Return a line on each engine that was judged, and on any older one that still lies there."""
    has_passed = report["verdict"] == "qualified"
    lines = []
    for part, engine in engines_of(report).items():
        mode = f", power mode {report['power_mode']}" if report["power_mode"] else ""
        file = engine_file(part, has_passed)
        lines.append(
            f"{file}: SHA-256 {engine['sha256'][:16]}, TensorRT {engine['tensorrt']}{mode}"
        )
    if not has_passed:
        for path in sorted(set(folder.glob(ENGINES)) - set(candidates_in(folder).values())):
            lines.append(
                f"{path.name} is an earlier replay's. To sign it again, pass it with --engine."
            )
    return lines
