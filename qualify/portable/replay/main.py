"""`python3 replay.pyz`: run a bundle's cases on this machine and write device/."""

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
from ..judge.verdict import Requirement, UnmetRequirement, decide, of_test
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
from .report import ENGINES, DeviceReport, add_caveat, candidates_in, engine_file, engines_of


def main() -> int:
    parser = argparse.ArgumentParser(prog="replay.pyz", description=__doc__)
    add_options(parser)
    options = read_options(parser, parser.parse_args())
    try:
        with contextlib.nullcontext() if options.provider == "cpu" else gpu_to_itself():
            return _replay(Path(sys.argv[0]).resolve().parent, options)
    except (BundleError, OSError) as error:
        print(f"replay: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("replay: interrupted", file=sys.stderr)
    return 2


def _replay(bundle: Path, options: Options) -> int:
    machine = _machine(options.module)
    try:
        host = read_signoff(bundle)
    except BundleError:
        shelve_result(bundle / "device")  # So that the last pass is not taken for this replay's.
        raise
    folder, *also_in = result_folders(bundle, host, machine["module_name"])
    given = options.engine.resolve() if options.engine else None
    moved = shelve_result(folder)
    engine = moved.get(given, given) if given else None
    if moved:
        print(junit.printable(f"moved the last result to {min(moved.values()).parent}"))
    report = _first_report(host, bundle, machine, options)
    _write(folder, report, [], "The replay did not finish.")
    _write(folder, report, *_checks(bundle, folder, host, report, engine))
    record_rejection(report, folder)
    if report["verdict"] == "qualified":
        for kept in promote_engines(folder):
            print(junit.printable(f"moved the last engine to {kept}"))
    for other in also_in:
        copy_result(report, folder, other)
    print(_summary(report, folder))
    return 0 if report["verdict"] == "qualified" else 1


def _machine(named: str | None) -> Machine:
    """This machine. The user may name its module only where it does not say otherwise."""
    machine = identify()
    if not named:
        return machine
    module = MODULES[named]
    if machine["module_name"] not in (None, named) or machine["module"] not in (
        None,
        module.family,
    ):
        found = machine["module_name"] or machine["module"]
        raise BundleError(f"--module is {named}, but this is {found}. Leave the option out.")
    return {**machine, "module": module.family, "module_name": named}


def _first_report(host: Any, bundle: Path, machine: Machine, options: Options) -> DeviceReport:
    """What is known before any check has run."""
    stored = host.get("replay") or {}
    report: DeviceReport = {
        "format": FORMAT,
        "model": host.get("model", bundle.name),
        "host_verdict": host["verdict"],
        "files": host["files"],
        "host_signoff": hash_of(host),
        "host_terms": terms_of(host),
        "retried": [
            *(rejection["id"] for rejection in host.get("rejections", ())),
            *rejections_in(bundle / "device"),
            *os.environ.get(REJECTIONS_VARIABLE, "").split(),
        ],
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "provider": options.provider or stored.get("provider", "cpu"),
        "tf32": options.tf32,
        "machine": machine,
        "power_mode": power_mode(),
        "caveats": [],
    }
    runtime = options.runtime or stored.get("runtime")
    if report["provider"] != "tensorrt":  # Only that provider has a choice of runtime.
        runtime = "onnxruntime"
    if runtime:
        report["runtime"] = runtime
    if options.module:
        add_caveat(report, "module-named", f"--module says that this is {options.module}.")
    if not report["machine"]["jetson"]:
        add_caveat(report, "not-a-jetson", "This machine is not a Jetson.")
    if host["verdict"] != "qualified":
        text = f"The host's verdict is {host['verdict']}: do not deploy this file."
        add_caveat(report, "host-verdict", text)
    return report


def _checks(
    bundle: Path, folder: Path, host: Any, report: DeviceReport, engine: Path | None
) -> tuple[list[Check], str]:
    """The checks' results, and why they are not all there, which is empty if they are."""
    changed = "; ".join(tampering(bundle, host["files"]))
    results = [Check("replay", "hashes", "failure" if changed else "passed", changed)]
    needed = ("numpy", "onnxruntime") if report.get("runtime") == "onnxruntime" else ("numpy",)
    missing = [name for name in needed if not importlib.util.find_spec(name)]
    cases = (host.get("replay") or {}).get("cases")
    if missing:
        return results, f"Install {' and '.join(missing)} for {sys.executable}."
    if not cases:
        return results, "The bundle has no cases. Run the whole suite on the host."
    if changed:
        return results, ""
    if host.get("modules") and report["machine"]["jetson"] and not report["machine"]["module_name"]:
        return results, "This Jetson does not tell its module. Name it with the replay's --module."
    from ..upgrade import upgrade
    from .child import checks_in_child
    from .plan import ReplayPlan

    print(f"replaying {len(cases)} cases on {report['provider']}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        plan = ReplayPlan.read(upgrade(host, bundle, Path(scratch))["replay"])
        results += checks_in_child(bundle, folder, plan, report, engine)
    if report.get("agreement") == "-" and host["agreement"]["total"]:
        return results, "The saved cases hold no decision. Run the whole suite on the host."
    return results, ""


def _write(folder: Path, report: DeviceReport, results: list[Check], unfinished: str) -> None:
    found = [of_test(r.outcome, f"{r.name}: {r.message}") for r in results if r.outcome != "passed"]
    verdict, reasons = decide(
        found + [UnmetRequirement(Requirement.WHOLE_RUN, unfinished)] * bool(unfinished)
    )
    report.update({"verdict": verdict, "reasons": reasons})
    report["tests"] = [asdict(result) for result in results]
    suite = junit.Suite(report["model"], results, verdict, reasons[:10], report["caveats"])
    write_atomic(folder / "junit.xml", junit.render(suite))
    write_json(folder / "signoff.json", report)


def _summary(report: DeviceReport, folder: Path) -> str:
    machine = report["machine"]
    where = machine["module_name"] or machine["board"] or machine["architecture"]
    lines = [f"{report['model']}: {report['verdict']} on {report['provider']} ({where})"]
    lines += report["reasons"][:5]
    if len(report["reasons"]) > 5:
        lines.append(f"... and {len(report['reasons']) - 5} more failures")
    if "latencies" in report and "peak_memory_mb" in report:
        lines.append(
            f"worst error {report['worst_error']:.2g}, agreement {report['agreement']}, "
            f"peak memory {report['peak_memory_mb']} MB"
        )
    for name, timed in report.get("latencies", {}).items():
        shape, ms = " x ".join(map(str, timed["shape"].values())), timed["ms"]
        first = timed.get("first_ms")
        loop = f"first step in {first['p50']:.1f} ms, then for each " if first else ""
        lines.append(
            f"{name} shape ({shape}): {loop}p50 {ms['p50']:.1f} ms, p95 {ms['p95']:.1f} ms"
        )
    for part, engine in engines_of(report).items():
        mode = f", power mode {report['power_mode']}" if report["power_mode"] else ""
        file = engine_file(part, passed=report["verdict"] == "qualified")
        lines.append(
            f"{file}: SHA-256 {engine['sha256'][:16]}, TensorRT {engine['tensorrt']}{mode}"
        )
    earlier = sorted(set(folder.glob(ENGINES)) - set(candidates_in(folder).values()))
    for path in earlier if report["verdict"] != "qualified" else ():
        lines.append(
            f"{path.name} is an earlier replay's. To sign it again, pass it with --engine."
        )
    for name, share in report.get("node_shares", {}).items():
        lines.append(f"{name}: {share['nodes']:.0%} of nodes, {share['time']:.0%} of time")
    lines += [f"caveat: {caveat}" for caveat in report["caveats"]]
    lines.append(f"written to {folder}")
    return junit.printable("\n  ".join(lines))
