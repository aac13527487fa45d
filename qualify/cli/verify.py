"""`qualify verify`: the deploy gate."""

import sys
from collections.abc import Iterator
from pathlib import Path

from qualify.errors import brief
from qualify.portable.files import read_signoff, tampering, well_formed
from qualify.portable.junit import printable
from qualify.portable.replay.report import engine_file, engines_of
from qualify.portable.seal import disagreements
from qualify.report import page, scores, terminal
from qualify.report.device_rows import machine_name
from qualify.report.gate import DeviceGate, engine_problems
from qualify.report.ownership import is_foreign_index
from qualify.report.stored import Signoff


def verify(
    bundle: Path,
    require_device: bool,
    engine: Path | None,
    model: str | None,
    module: str | None = None,
) -> int:
    """Print why the bundle may or may not be deployed, and return the exit code."""
    with well_formed(bundle):
        signoff = read_signoff(bundle)
        gate = DeviceGate(bundle, signoff, engine, module)
        return _verify(bundle, signoff, gate, require_device or bool(engine), engine, model)


def _facts(signoff: Signoff) -> Iterator[str]:
    """What tells this release from last week's."""
    yield f"signed {terminal.when(signoff)}, checkpoint {terminal.source(signoff)}"
    if signoff.get("git"):
        yield f"project at {terminal.commit(signoff)}"
    yield from scores.host_lines(signoff)


def _device_lines(gate: DeviceGate, engine: Path | None) -> Iterator[str]:
    """A line for each replay that passed and each of its engines, and why the others failed."""
    for result in gate.passes:
        report = result.report
        yield f"device: passed on {machine_name(report)} with {report['provider']}"
        for part, replayed in engines_of(report).items():
            file = result.folder / engine_file(part)
            if engine and not engine_problems(engine, report):
                which = f"{engine} is the one that was replayed"
            else:
                which = f"it is {file}"
            yield f"engine {replayed['sha256'][:12]}, TensorRT {replayed['tensorrt']}: {which}"
    for status in gate.statuses:
        reasons = status.result.report.get("reasons", []) if status.result else []
        where = status.module or "the device"
        if not status.is_in_fleet:
            where += ", which does not count here"
        yield from (f"on {where}: {text}" for text in reasons[:3])


def _verify(
    bundle: Path,
    signoff: Signoff,
    gate: DeviceGate,
    require_device: bool,
    engine: Path | None,
    model: str | None,
) -> int:
    qualified = signoff["verdict"] == "qualified"
    changed: list[str] = []  # How the bundle differs from what was signed.
    problems: list[str] = []
    if qualified:
        changed = tampering(bundle, signoff["files"]) or disagreements(bundle, signoff)
    else:
        problems += [f"the verdict is {signoff['verdict']}", *signoff.get("reasons", [])[:3]]
    unvouched = gate.problems  # Why the devices' results would not satisfy --require-device.
    if seeded := signoff.get("untrained"):
        advice = "Qualify a trained checkpoint."
        problems.append(f"{len(seeded)} weights are untrained, such as {seeded[0]}. {advice}")
    problems += changed
    problems += unvouched if require_device else gate.objections

    name = signoff.get("model", bundle.name)
    if model not in (None, name):
        problems.insert(0, f"this bundle is for {name}, not {model}")
    lines = [f"{name}: {'DO NOT DEPLOY' if problems else 'qualified'}", *problems, *_facts(signoff)]
    if qualified and not changed:
        lines.append(f"all {len(signoff['files'])} files match their hashes")
    lines += _device_lines(gate, engine)
    if untold := [text for text in unvouched if text not in problems]:
        lines.append(f"device (not required): {'; '.join(untold)}")
    if not changed:
        lines += scores.engine_lines(bundle, signoff)
    caveats = terminal.caveats(signoff, standing=False)
    if unvouched:  # These say that nothing has run on hardware, which a passing replay overtakes.
        caveats += terminal.caveats(signoff, standing=True)
    if advice_on_precision := signoff.get("advice"):
        lines.append(advice_on_precision)
    lines += [f"caveat: {text}" for text in (*gate.caveats(), *caveats)]
    print(printable("\n  ".join(lines)))
    try:
        page.write_report(bundle, signoff, changed, engine)
        if (bundle.parent / "index.html").exists() and not is_foreign_index(bundle.parent):
            page.write_index(bundle.parent)  # It shows each replay's latency.
    except Exception as error:  # A read-only bundle is still a good one.
        print(f"report.html was not redrawn: {brief(error)}", file=sys.stderr)
    return 1 if problems else 0
