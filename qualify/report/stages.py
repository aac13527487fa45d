"""What is established about a bundle and what is not yet, in three stages."""

from typing import Any, NamedTuple

from qualify.report import terminal
from qualify.report.device_rows import machine_name
from qualify.report.gate import DeviceGate


class Stage(NamedTuple):
    """One box at the top of the page."""

    name: str
    state: str  # "qualified", "rejected" or "incomplete", which gives its colour.
    word: str
    text: str


def stages(signoff: Any, gate: DeviceGate) -> list[Stage]:
    return [_host(signoff), _builder(signoff), _device(gate)]


def _host(signoff: Any) -> Stage:
    name, failed = "Checked on the host", signoff["verdict"] != "qualified"
    tests = [t for t in signoff.get("tests", ()) if t["outcome"] in ("failure", "repeat")]
    if failed and not (tests and all("test_engine_builds" in test["id"] for test in tests)):
        word = "failed" if signoff["verdict"] == "rejected" else "not finished"
        return Stage(name, signoff["verdict"], word, "The reasons are below.")
    count = len(signoff.get("shapes", ()))
    shapes = "1 shape" if count == 1 else f"{count} shapes"
    text = f"On a CPU the file gives PyTorch's outputs, within limits, at {shapes}."
    if "fp16" in signoff:
        text += " FP16 was simulated."
    return Stage(name, "qualified", "passed", text)


def _builder(signoff: Any) -> Stage:
    name, built = "Built by NVIDIA's compiler", signoff.get("engine_build") or {}
    if refusal := built.get("refusal"):
        return Stage(name, "rejected", "refused", refusal["reason"])
    if not built.get("engine_bytes"):
        text = "That takes a `target` that runs TensorRT, and the extra [tensorrt]."
        return Stage(name, "incomplete", "not yet", text)
    text = f"{built['builder']}, a relative of JetPack's TensorRT, built it and did not run it."
    if plan := terminal.compiled(signoff):
        text += f" {plan}."
    if built["left_out"]:
        return Stage(name, "incomplete", "in part", text)
    return Stage(name, "qualified", "passed", text)


def _device(gate: DeviceGate) -> Stage:
    name = "Run on the device"
    for status in gate.statuses:
        if status.result and status.is_in_fleet and status.verdict == "rejected":
            reasons = status.result.report.get("reasons") or status.problems
            return Stage(name, "rejected", "failed", status.about(reasons[0]))
    if gate.objections:
        return Stage(name, "rejected", "failed", gate.objections[0])
    if not any(status.result for status in gate.statuses):
        text = "Add `--device HOST` to the run, or run `python3 replay.pyz` on the Jetson."
        return Stage(name, "incomplete", "not yet", text)
    if problems := gate.problems:
        return Stage(name, "incomplete", "not yet", f"There is a replay, but {problems[0]}.")
    machines = " and ".join(machine_name(result.report) for result in gate.passes)
    return Stage(name, "qualified", "passed", f"The replay passed on {machines}.")
