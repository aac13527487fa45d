"""What is established about a bundle and what is not yet, in three stages."""

from typing import Any, NamedTuple

from qualify.report import terminal


class Stage(NamedTuple):
    name: str
    state: str  # "qualified", "rejected" or "incomplete", which gives its colour.
    word: str
    text: str


def stages(signoff: Any, device: Any, device_problems: list[str]) -> list[Stage]:
    return [_host(signoff), _builder(signoff), _device(device, device_problems)]


def _host(signoff: Any) -> Stage:
    name, failed = "Checked on the host", signoff["verdict"] != "qualified"
    tests = [t for t in signoff.get("tests", ()) if t["outcome"] in ("failure", "repeat")]
    if failed and not (tests and all("test_engine_builds" in test["id"] for test in tests)):
        word = "failed" if signoff["verdict"] == "rejected" else "not finished"
        return Stage(name, signoff["verdict"], word, "The reasons are below.")
    simulated = " FP16 was simulated." * ("fp16" in signoff)
    shapes = len(signoff.get("shapes", ()))
    plural = "s" * (shapes != 1)
    text = f"On a CPU the file gives PyTorch's outputs, within limits, at {shapes} shape{plural}."
    return Stage(name, "qualified", "passed", text + simulated)


def _builder(signoff: Any) -> Stage:
    name, built = "Built by NVIDIA's compiler", signoff.get("engine_build") or {}
    if refusal := built.get("refusal"):
        return Stage(name, "rejected", "refused", refusal["reason"])
    if not built.get("engine_bytes"):
        text = "That takes a `target` that runs TensorRT, and the extra [tensorrt]."
        return Stage(name, "incomplete", "not yet", text)
    word = "in part" if built["left_out"] else "passed"
    text = f"{built['builder']}, a relative of JetPack's TensorRT, built it and did not run it."
    plan = terminal.compiled(signoff)
    return Stage(
        name,
        "incomplete" if built["left_out"] else "qualified",
        word,
        text + f" {plan}." * bool(plan),
    )


def _device(device: Any, problems: list[str]) -> Stage:
    name = "Run on the device"
    if not device:
        text = "Copy this folder to the Jetson and run `python3 replay.pyz` there."
        return Stage(name, "incomplete", "not yet", text)
    if device["verdict"] == "rejected":
        return Stage(name, "rejected", "failed", "; ".join(device.get("reasons", problems)[:1]))
    if problems:
        return Stage(name, "incomplete", "not yet", f"There is a replay, but {problems[0]}.")
    return Stage(name, "qualified", "passed", f"The replay passed on {device['machine']['board']}.")
