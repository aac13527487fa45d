"""device/signoff.json."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict

from ..jetson import Machine

if TYPE_CHECKING:  # A device without numpy gets a report too.
    from ..arrays import Shape


ENGINE = "model.engine"
CANDIDATE = "candidate.engine"  # Its name until it has passed.


class Engine(TypedDict):
    sha256: str
    bytes: int
    tensorrt: str
    built_here: bool


class Latency(TypedDict):
    shape: Shape
    runs: int
    ms: dict[str, float]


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
    engine: Engine
    provider: str
    providers: list[str]
    provider_options: list[object]
    node_shares: dict[str, dict[str, float]]
    tf32: bool
    trtexec: str
    worst_error: float
    agreement: str
    latency_ms: dict[str, float]
    latency_shape: Shape
    latencies: dict[str, Latency]
    peak_memory_mb: int
    runtime_log: str
    tests: list[dict[str, object]]
