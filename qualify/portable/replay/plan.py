"""What the replay needs to know of a model: the `replay` key of signoff.json."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import Any

from ..arrays import Shape
from ..judge.limit import Limit
from ..judge.policy import Policy
from ..judge.rule import Rule
from ..judge.scale import Sizes
from ..runners.build import Build, Profile
from ..runners.decoding import Decoding
from ..runners.script import Binding, Script


@dataclass(frozen=True)
class SavedCase:
    file: str
    group: str
    shape: Shape
    sample: bool = False
    limits: dict[str, Limit] = field(default_factory=dict)  # Those that it was held to on the host.
    rows: list[Any] = field(default_factory=list)  # Each labelled sample's id and context.
    new_inputs: int = 0  # As in its `Result` on the host.


@dataclass(frozen=True)
class ReplayPlan:
    """The keys of a build are those of the part that the last step calls."""

    script: Script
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
    other_parts: dict[str, Build] = field(default_factory=dict)
    kind: str | None = None  # That of its answers, if the samples have labels.
    module_budgets: dict[str, dict[str, float]] = field(default_factory=dict)

    def budget_on(self, module: str | None) -> dict[str, float]:
        return {**self.budget, **self.module_budgets.get(module or "", {})}

    def builds(self, tf32: bool = False) -> dict[str, Build]:
        """By part, in the order of their first use."""
        last = _built(Build, vars(self), part=self.script.steps[-1].part)
        return {
            part: replace(self.other_parts.get(part, last), tf32=tf32) for part in self.script.parts
        }

    def trtexec(self, version: str, tf32: bool = False) -> str:
        return "\n".join(build.trtexec(version) for build in self.builds(tf32).values())

    @classmethod
    def read(cls, stored: Any) -> ReplayPlan:
        def rule(own: Any) -> Rule:
            kinds = {"sizes": Sizes, "policy": Policy, "limit": Limit}
            return _built(Rule, own, **{key: _built(kinds[key], own[key]) for key in kinds})

        def case(own: Any) -> SavedCase:
            limits = {name: _built(Limit, limit) for name, limit in own["limits"].items()}
            return _built(SavedCase, own, limits=limits)

        played = stored["script"]
        calls = {key: [_built(Binding, own) for own in played[key]] for key in ("steps", "opening")}
        decoding = played["decoding"] and _built(Decoding, played["decoding"])
        return _built(
            cls,
            stored,
            script=_built(Script, played, decoding=decoding, **calls),
            other_parts={n: _built(Build, own) for n, own in stored.get("other_parts", {}).items()},
            rules={name: rule(own) for name, own in stored["rules"].items()},
            cases=list(map(case, stored["cases"])),
        )


def _built(kind: Any, stored: Any, **parts: Any) -> Any:
    """A later release may have added keys."""
    known = {item.name: stored[item.name] for item in fields(kind) if item.name in stored}
    return kind(**{**known, **parts})
