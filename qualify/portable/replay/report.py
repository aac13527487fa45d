"""The signoff.json that a replay writes."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from ..jetson import Machine

if TYPE_CHECKING:  # A device without numpy gets a report too.
    from ..arrays import Shape


ENGINES = "*.engine"
_CANDIDATE = "candidate.engine"


def engine_file(part: str, passed: bool = True) -> str:
    """An engine has another name until it has passed."""
    return f"{part}.engine" if passed else _CANDIDATE if part == "model" else f"{part}.{_CANDIDATE}"


def add_caveat(report: DeviceReport, id: str, text: str) -> None:
    if text and (line := f"{text} [{id}]") not in report["caveats"]:
        report["caveats"].append(line)


def candidates_in(device: Path) -> dict[str, Path]:
    """By part."""
    found = sorted(device.glob(f"*{_CANDIDATE}"))
    return {path.name[: -len(_CANDIDATE) - 1] or "model": path for path in found}


def engines_of(report: DeviceReport) -> dict[str, Engine]:
    """By part."""
    return {"model": report["engine"]} if "engine" in report else report.get("engines", {})


class EngineTensor(TypedDict):
    name: str
    side: str  # "input" or "output".
    dtype: str
    shape: list[int]  # -1 where it varies.
    is_shape_tensor: bool


class Engine(TypedDict):
    sha256: str
    bytes: int
    tensorrt: str
    built_here: bool
    tensors: list[EngineTensor]
    profiles: list[dict[str, dict[str, list[int]]]]  # For each: input -> "min" or "max" -> shape.


class Latency(TypedDict):
    shape: Shape
    runs: int
    ms: dict[str, float]  # Of one call. In a loop: of each step after the first.
    first_ms: dict[str, float]  # In a loop: until the first step has its outputs.


class DeviceReport(TypedDict, total=False):
    format: int
    model: str
    date: str
    verdict: str
    reasons: list[str]
    caveats: list[str]
    host_verdict: str
    host_signoff: str
    host_terms: str
    files: dict[str, str]
    machine: Machine
    versions: dict[str, str]
    power_mode: str | None
    runtime: str
    engine: Engine  # Of a model with one part.
    engines: dict[str, Engine]  # Or else by part.
    provider: str
    providers: list[str]
    provider_options: list[object]
    node_shares: dict[str, dict[str, float]]
    tf32: bool
    trtexec: str
    worst_error: float
    agreement: str
    answers: dict[str, object]  # By the id of each saved sample, if they have labels.
    latency_ms: dict[str, float]
    latency_shape: Shape
    latencies: dict[str, Latency]
    peak_memory_mb: int
    gpu_memory_mb: int  # What the engines hold, by TensorRT's own account.
    retried: list[str]  # The ids of the rejections that were known when it began.
    runtime_log: str
    tests: list[dict[str, object]]
