"""`python3 replay.pyz`: run a bundle's cases on this machine and write device/."""

from __future__ import annotations

import argparse
import importlib.util
import sys
import tempfile
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path

from .. import junit
from ..files import FORMAT, BundleError, hash_of, read_signoff, tampering, write_atomic, write_json
from ..jetson import identify
from ..judge.verdict import Requirement, Shortfall, decide, of_test
from ..junit import Check
from ..power import power_mode
from .history import promote_engines, shelve_result, terms_of
from .report import ENGINES, DeviceReport, add_caveat, candidates_in, engine_file, engines_of


def main() -> int:
    parser = argparse.ArgumentParser(prog="replay.pyz", description=__doc__)
    add = parser.add_argument
    add(
        "--runtime",
        choices=("tensorrt", "onnxruntime"),
        help="default: the entry's, or what is here",
    )
    add(
        "--engine",
        type=Path,
        metavar="FILE",
        help="judge this engine, or this folder's, and build none",
    )
    add("--provider", choices=("tensorrt", "cuda", "cpu"), help="default: the target's")
    add("--tf32", action="store_true", help="allow TF32, which is off by default")
    args = parser.parse_args()
    native = args.engine or args.runtime == "tensorrt"
    if native and (args.runtime == "onnxruntime" or args.provider in ("cuda", "cpu")):
        parser.error("--engine and --runtime tensorrt use neither onnxruntime nor another provider")
    if args.engine and not args.engine.exists():
        parser.error(f"--engine: {args.engine} is not a file or a folder")
    provider, runtime = ("tensorrt", "tensorrt") if native else (args.provider, args.runtime)
    try:
        return _replay(
            Path(sys.argv[0]).resolve().parent, provider, args.tf32, runtime, args.engine
        )
    except (BundleError, OSError) as error:
        print(f"replay: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("replay: interrupted", file=sys.stderr)
    return 2


def _replay(
    bundle: Path,
    provider: str | None,
    tf32: bool,
    runtime: str | None = None,
    engine: Path | None = None,
) -> int:
    device, given = bundle / "device", engine.resolve() if engine else None
    moved = shelve_result(device)
    engine = moved.get(given, given) if given else None
    for place in list(moved.values())[:1]:
        print(junit.printable(f"moved the last result to {place.parent}"))
    host = read_signoff(bundle)
    stored = host.get("replay") or {}
    report: DeviceReport = {
        "format": FORMAT,
        "model": host.get("model", bundle.name),
        "host_verdict": host["verdict"],
        "files": host["files"],
        "host_signoff": hash_of(host),
        "host_terms": terms_of(host),
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "provider": provider or stored.get("provider", "cpu"),
        "tf32": tf32,
        "machine": identify(),
        "power_mode": power_mode(),
        "caveats": [],
    }
    # Only the TensorRT provider has a choice of runtime.
    on_tensorrt = report["provider"] == "tensorrt"
    if runtime := (runtime or stored.get("runtime")) if on_tensorrt else "onnxruntime":
        report["runtime"] = runtime
    if not report["machine"]["jetson"]:
        add_caveat(report, "not-a-jetson", "This machine is not a Jetson.")
    if host["verdict"] != "qualified":
        text = f"The host's verdict is {host['verdict']}: do not deploy this file."
        add_caveat(report, "host-verdict", text)
    _write(bundle, report, [], "The replay did not finish.")
    changed = "; ".join(tampering(bundle, host["files"]))
    results = [Check("replay", "hashes", "failure" if changed else "passed", changed)]
    needed = ("numpy", "onnxruntime") if runtime == "onnxruntime" else ("numpy",)
    missing = [name for name in needed if not importlib.util.find_spec(name)]
    unfinished = ""
    if missing:
        unfinished = f"Install {' and '.join(missing)} for {sys.executable}."
    elif not stored.get("cases"):
        unfinished = "The bundle has no cases. Run the whole suite on the host."
    elif not changed:
        from ..upgrade import upgrade
        from .child import checks_in_child
        from .plan import ReplayPlan

        print(f"replaying {len(stored['cases'])} cases on {report['provider']}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            plan = ReplayPlan.read(upgrade(host, bundle, Path(scratch))["replay"])
            results += checks_in_child(bundle, plan, report, engine)
        if report.get("agreement") == "-" and host["agreement"]["total"]:
            unfinished = "The saved cases hold no decision. Run the whole suite on the host."
    _write(bundle, report, results, unfinished)
    for kept in promote_engines(device) if report["verdict"] == "qualified" else ():
        print(junit.printable(f"moved the last engine to {kept}"))
    print(_summary(report, bundle))
    return 0 if report["verdict"] == "qualified" else 1


def _write(bundle: Path, report: DeviceReport, results: list[Check], unfinished: str) -> None:
    found = [of_test(r.outcome, f"{r.name}: {r.message}") for r in results if r.outcome != "passed"]
    verdict, reasons = decide(
        found + [Shortfall(Requirement.WHOLE_RUN, unfinished)] * bool(unfinished)
    )
    report.update({"verdict": verdict, "reasons": reasons})
    report["tests"] = [asdict(result) for result in results]
    xml = junit.render(report["model"], results, verdict, reasons[:10], report["caveats"])
    write_atomic(bundle / "device" / "junit.xml", xml)
    write_json(bundle / "device" / "signoff.json", report)


def _summary(report: DeviceReport, bundle: Path) -> str:
    machine = report["machine"]
    where = machine["board"] or machine["architecture"]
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
    device = bundle / "device"
    earlier = sorted(set(device.glob(ENGINES)) - set(candidates_in(device).values()))
    for path in earlier if report["verdict"] != "qualified" else ():
        lines.append(
            f"{path.name} is an earlier replay's. To sign it again, pass it with --engine."
        )
    for name, share in report.get("node_shares", {}).items():
        lines.append(f"{name}: {share['nodes']:.0%} of nodes, {share['time']:.0%} of time")
    lines += [f"caveat: {caveat}" for caveat in report["caveats"]]
    lines.append(f"written to {bundle / 'device'}")
    return junit.printable("\n  ".join(lines))
