"""What the replay needs to know of a model: the `replay` key of signoff.json."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from ..arrays import Shape
from ..judge.limit import Limit
from ..judge.policy import Policy
from ..judge.rule import Rule
from ..judge.scale import Sizes
from ..runners.build import Build, Profile
from ..runners.runner import Binding


@dataclass(frozen=True)
class SavedCase:
    file: str
    group: str
    shape: Shape
    sample: bool = False
    limits: dict[str, Limit] = field(default_factory=dict)  # Those that it was held to on the host.


@dataclass(frozen=True)
class ReplayPlan:
    binding: Binding
    rules: dict[str, Rule]
    least_agreement: float
    precision: str
    profile: Profile
    provider: str
    tensorrt: str
    budget: dict[str, float]
    samples: int = 0  # How many judged the file on the host.
    cases: list[SavedCase] = field(default_factory=list)
    runtime: str | None = None
    engine: str = "typed"
    has_half: bool = False
    has_int8: bool = False
    full_nodes: list[str] = field(default_factory=list)
    fixed_inputs: Profile = field(default_factory=dict)  # Those that `profile` leaves out.

    def build(self, tf32: bool = False) -> Build:
        return Build(self.profile, self.engine, self.has_half, self.has_int8, self.full_nodes, tf32)

    @classmethod
    def read(cls, stored: Any) -> ReplayPlan:
        def rule(own: Any) -> Rule:
            kinds = {"sizes": Sizes, "policy": Policy, "limit": Limit}
            return _built(Rule, own, **{key: _built(kinds[key], own[key]) for key in kinds})

        def case(own: Any) -> SavedCase:
            limits = {name: _built(Limit, limit) for name, limit in own["limits"].items()}
            return _built(SavedCase, own, limits=limits)

        return _built(
            cls,
            stored,
            binding=_built(Binding, stored["binding"]),
            rules={name: rule(own) for name, own in stored["rules"].items()},
            cases=list(map(case, stored["cases"])),
        )


def _built(kind: Any, stored: Any, **parts: Any) -> Any:
    """A later release may have added keys."""
    known = {item.name: stored[item.name] for item in fields(kind) if item.name in stored}
    return kind(**{**known, **parts})
