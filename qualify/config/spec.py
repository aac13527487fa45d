"""One entry of models.toml, with its defaults and overrides applied."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qualify.config.targets import Target

Ranges = dict[str, tuple[int, int]]

# With these a healthy export uses a fraction of its limit; docs/checks.md has the figures.
_DEFAULT_TOLERANCE = {
    "fp32": {"atol": 1e-6, "rtol": 3e-4, "cosine": 0.9999, "agreement": 1.0},
    "fp16": {"atol": 1e-3, "rtol": 4e-2, "cosine": 0.995, "agreement": 1.0},
    "int8": {"atol": 1e-6, "rtol": 3e-4, "cosine": 0.95, "agreement": 0.95, "min_samples": 50},
}


@dataclass(frozen=True)
class Spec:
    name: str
    file: Path
    table: dict[str, Any]  # The entry as written, which is the same on every machine.
    checkpoint: str
    task: str
    lineage: tuple[str, ...]  # This entry and those that it extends.
    revision: str | None = None
    trust_remote_code: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    onnx: Path | None = None
    names: dict[str, str] = field(default_factory=dict)
    exporter: str | None = None
    opset: int | None = None
    precision: str | None = None
    axes: Ranges = field(default_factory=dict)
    tolerance: dict[str, Any] = field(default_factory=dict)
    samples: dict[str, Any] | None = None
    untrained: tuple[str, ...] = ()
    target: Target | None = None
    memory_gb: float | None = None
    budget: dict[str, float] = field(default_factory=dict)

    def where(self, key: str) -> str:
        """How messages point at one of this entry's keys."""
        return f"{self.file.name}: models.{self.name}.{key}"

    def path(self, relative: str) -> Path:
        return self.file.parent / Path(relative).expanduser()

    def sets_limit(self, output: str) -> bool:
        """Whether the entry writes the output's atol or rtol, which then holds to the letter."""
        return bool({*self.tolerance, *self.tolerance.get(output, ())} & {"atol", "rtol"})

    def limits(self, precision: str, output: str = "") -> dict[str, float]:
        general = {key: value for key, value in self.tolerance.items() if type(value) is not dict}
        return _DEFAULT_TOLERANCE[precision] | general | self.tolerance.get(output, {})
