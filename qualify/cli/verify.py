"""`qualify verify`: the deploy gate."""

import sys
from collections.abc import Iterator
from pathlib import Path

from qualify.errors import brief
from qualify.portable.files import read_signoff, tampering, well_formed
from qualify.portable.junit import printable
from qualify.portable.replay.report import engines_of
from qualify.portable.seal import disagreements
from qualify.report import page, scores, terminal
from qualify.report.gate import (
    device_caveats,
    device_objections,
    device_problems,
    own_device,
    read_device,
)
from qualify.report.ownership import is_foreign_index
from qualify.report.stored import Signoff


def verify(bundle: Path, require_device: bool, engine: Path | None, model: str | None) -> int:
    with well_formed(bundle):
        return _verify(bundle, require_device, engine, model)


def _facts(signoff: Signoff) -> Iterator[str]:
    """What tells this release from last week's."""
    yield f"signed {terminal.when(signoff)}, checkpoint {terminal.source(signoff)}"
    if signoff.get("git"):
        yield f"project at {terminal.commit(signoff)}"
    yield from scores.host_lines(signoff)


def _verify(bundle: Path, require_device: bool, engine: Path | None, model: str | None) -> int:
    signoff, device = read_signoff(bundle), read_device(bundle)
    qualified = signoff["verdict"] == "qualified"
    changed = tampering(bundle, signoff["files"]) if qualified else []
    if qualified and not changed:
        changed = disagreements(bundle, signoff)
    unvouched = device_problems(bundle, signoff, device, engine)
    require_device = require_device or bool(engine)
    reasons = [f"the verdict is {signoff['verdict']}", *signoff.get("reasons", [])[:3]]
    problems = [] if qualified else reasons
    if seeded := signoff.get("untrained"):
        advice = "Qualify a trained checkpoint."
        problems.append(f"{len(seeded)} weights are untrained, such as {seeded[0]}. {advice}")
    problems += changed
    problems += unvouched if require_device else device_objections(bundle, signoff, device)

    name = signoff.get("model", bundle.name)
    if model not in (None, name):
        problems.insert(0, f"this bundle is for {name}, not {model}")
    lines = [f"{name}: {'DO NOT DEPLOY' if problems else 'qualified'}", *problems, *_facts(signoff)]
    if qualified and not changed:
        lines.append(f"all {len(signoff['files'])} files match their hashes")
    if not unvouched and device:
        lines.append(
            f"device: passed on {device['machine'].get('board')} with {device['provider']}"
        )
        for replayed in engines_of(device).values():
            which = f"{engine} is the one that was replayed" if engine else "name it with --engine"
            lines.append(
                f"engine {replayed['sha256'][:12]}, TensorRT {replayed['tensorrt']}: {which}"
            )
    elif untold := [text for text in unvouched if text not in problems]:
        lines.append(f"device (not required): {'; '.join(untold)}")
    lines += [f"on the device: {text}" for text in device.get("reasons", [])[:3]] if device else []
    if not changed:
        lines += scores.engine_lines(bundle, signoff, own_device(bundle, signoff))
    caveats = terminal.caveats(signoff, standing=False)
    # They say that nothing has run on hardware, which a passing replay has overtaken.
    caveats += terminal.caveats(signoff, standing=True) if unvouched else []
    lines += filter(None, [signoff.get("advice")])
    lines += [f"caveat: {text}" for text in (*device_caveats(signoff, device), *caveats)]
    print(printable("\n  ".join(lines)))
    try:
        page.write_report(bundle, signoff, changed, engine)
        if (bundle.parent / "index.html").exists() and not is_foreign_index(bundle.parent):
            page.write_index(bundle.parent)  # It shows each replay's latency.
    except Exception as error:  # A read-only bundle is still a good one.
        print(f"report.html was not redrawn: {brief(error)}", file=sys.stderr)
    return 1 if problems else 0
