"""The content of the signoff.json that a replay writes, and the names of the engines beside it.

A model has an engine for each *part*, which is one of its ONNX files. Most have the single part
"model". An engine that has not passed yet is a *candidate*, and its file's name says so, which
keeps it from being deployed by mistake.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from ..jetson import Machine

if TYPE_CHECKING:  # A device without numpy gets a report too.
    from ..arrays import Shape


ENGINES = "*.engine"
_CANDIDATE = "candidate.engine"


def engine_file(part: str, passed: bool = True) -> str:
    """Return the file name of a part's engine, which is a candidate's until it has passed."""
    if passed:
        return f"{part}.engine"
    return _CANDIDATE if part == "model" else f"{part}.{_CANDIDATE}"


def add_caveat(report: DeviceReport, id: str, text: str) -> None:
    """Add a caveat to the report, unless `text` is empty or the report has it already."""
    line = f"{text} [{id}]"
    if text and line not in report["caveats"]:
        report["caveats"].append(line)


def candidates_in(device: Path) -> dict[str, Path]:
    """Return the paths of the engines in a result's folder that have not passed, by part."""
    candidates = {}
    for path in sorted(device.glob(f"*{_CANDIDATE}")):
        part = path.name[: -len(f".{_CANDIDATE}")]
        candidates[part or "model"] = path
    return candidates


def engines_of(report: DeviceReport) -> dict[str, Engine]:
    """Return what a report says of each part's engine. With onnxruntime there are none."""
    return {"model": report["engine"]} if "engine" in report else report.get("engines", {})


class EngineTensor(TypedDict):
    """One input or output, as the engine has it."""

    name: str
    side: str  # "input" or "output".
    dtype: str
    shape: list[int]  # -1 where it varies.
    is_shape_tensor: bool


class Engine(TypedDict):
    """The TensorRT engine that a replay judged."""

    sha256: str
    bytes: int
    tensorrt: str  # The version that ran it.
    built_here: bool  # False if the user supplied it.
    tensors: list[EngineTensor]
    profiles: list[dict[str, dict[str, list[int]]]]  # For each: input -> "min" or "max" -> shape.


class Latency(TypedDict):
    """The timing of one case, in percentiles with keys such as "p95"."""

    shape: Shape
    runs: int
    ms: dict[str, float]  # Of one call. In a loop: of each step after the first.
    first_ms: dict[str, float]  # In a loop: until the first step has its outputs.


class DeviceReport(TypedDict, total=False):
    """A device's signoff.json. A replay that stops early leaves keys out."""

    format: int
    model: str
    date: str
    verdict: str
    reasons: list[str]
    caveats: list[str]
    host_verdict: str
    host_signoff: str  # The hash of the host's whole sign-off.
    host_terms: str  # The hash of only those parts of it that a replay rests on.
    files: dict[str, str]  # The hash of each of the bundle's files, as the host lists them.
    machine: Machine
    versions: dict[str, str]
    power_mode: str | None
    runtime: str
    engine: Engine  # For a model with one part.
    engines: dict[str, Engine]  # For a model with several parts, by part.
    provider: str  # The one that was asked for: "tensorrt", "cuda" or "cpu".
    providers: list[str]  # The execution providers that onnxruntime really used.
    provider_options: list[object]
    node_shares: dict[str, dict[str, float]]
    tf32: bool
    trtexec: str
    worst_error: float
    agreement: str
    answers: dict[str, object]  # By the id of each saved sample, if they have labels.
    latency_ms: dict[str, float]  # Of the typical case.
    latency_shape: Shape
    latencies: dict[str, Latency]  # Of the "smallest", "typical" and "largest" case.
    peak_memory_mb: int
    gpu_memory_mb: int  # What the engines hold, by TensorRT's own account.
    retried: list[str]  # The ids of the rejections that were known when it began.
    runtime_log: str  # The end of what the runtime printed.
    tests: list[dict[str, object]]
