"""What the host tells the device about a model: how to build it, run it and judge it.

The host stores a `ReplayPlan` as the `replay` key of the bundle's signoff.json, and the replay
reads it back. A *part* is one of the model's ONNX files, such as its encoder or its decoder.
"""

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
    """One test case whose inputs and expected outputs are saved in the bundle."""

    file: str  # The path of its .npz file, within the bundle.
    group: str  # Its group in the host's plan, such as "samples" or "padding".
    shape: Shape
    sample: bool = False  # Whether its rows are real inputs that the user gave.
    limits: dict[str, Limit] = field(default_factory=dict)  # Those that the host used on it.
    rows: list[Any] = field(default_factory=list)  # Each labelled sample's id and context.
    new_inputs: int = 0  # How many of its inputs no earlier case had, on the host.


@dataclass(frozen=True)
class ReplayPlan:
    """All that the replay needs to know of one model.

    The fields that share a name with `Build`'s describe the part that the script's last step
    calls, which is usually the only one. The builds of any others are in `other_parts`.
    """

    script: Script
    rules: dict[str, Rule]  # How each output is judged.
    least_agreement: float
    precision: str
    profile: Profile
    provider: str  # "tensorrt", "cuda" or "cpu".
    tensorrt: str  # The version of TensorRT that the target has.
    budget: dict[str, float]  # The most "latency_ms" and "memory_mb" that the user allows.
    samples: int = 0  # How many real samples judged the file on the host.
    cases: list[SavedCase] = field(default_factory=list)
    runtime: str | None = None  # "tensorrt" or "onnxruntime", if the user chose one.
    engine: str = "typed"
    has_half: bool = False
    has_int8: bool = False
    full_nodes: list[str] = field(default_factory=list)
    fixed_inputs: Profile = field(default_factory=dict)  # The inputs that `profile` leaves out.
    other_parts: dict[str, Build] = field(default_factory=dict)
    kind: str | None = None  # The kind of its answers, such as "class", if the samples have labels.
    module_budgets: dict[str, dict[str, float]] = field(default_factory=dict)  # By Jetson module.

    def budget_on(self, module: str | None) -> dict[str, float]:
        """Return the budget on one Jetson module, whose own figures replace the general ones."""
        return {**self.budget, **self.module_budgets.get(module or "", {})}

    def builds(self, tf32: bool = False) -> dict[str, Build]:
        """Return how to build each part's engine, in the order in which the parts are called."""
        last = _from_stored(Build, vars(self), part=self.script.steps[-1].part)
        return {
            part: replace(self.other_parts.get(part, last), tf32=tf32) for part in self.script.parts
        }

    def trtexec(self, version: str, tf32: bool = False) -> str:
        """Return the trtexec commands for this version of TensorRT, one line for each part."""
        return "\n".join(build.trtexec(version) for build in self.builds(tf32).values())

    @classmethod
    def read(cls, stored: Any) -> ReplayPlan:
        """Return the plan from the `replay` key of a sign-off in the newest format."""
        script = _read_script(stored["script"])
        other_parts = {
            part: _from_stored(Build, build)
            for part, build in stored.get("other_parts", {}).items()
        }
        rules = {name: _read_rule(rule) for name, rule in stored["rules"].items()}
        cases = [_read_case(case) for case in stored["cases"]]
        return _from_stored(
            cls, stored, script=script, other_parts=other_parts, rules=rules, cases=cases
        )


def _read_script(stored: Any) -> Script:
    steps = [_from_stored(Binding, binding) for binding in stored["steps"]]
    opening = [_from_stored(Binding, binding) for binding in stored["opening"]]
    decoding = stored["decoding"]
    if decoding:
        decoding = _from_stored(Decoding, decoding)
    return _from_stored(Script, stored, steps=steps, opening=opening, decoding=decoding)


def _read_rule(stored: Any) -> Rule:
    sizes = _from_stored(Sizes, stored["sizes"])
    policy = _from_stored(Policy, stored["policy"])
    limit = _from_stored(Limit, stored["limit"])
    return _from_stored(Rule, stored, sizes=sizes, policy=policy, limit=limit)


def _read_case(stored: Any) -> SavedCase:
    limits = {name: _from_stored(Limit, limit) for name, limit in stored["limits"].items()}
    return _from_stored(SavedCase, stored, limits=limits)


def _from_stored(dataclass_type: Any, stored: Any, **overrides: Any) -> Any:
    """Return a dataclass made from a dict. Keys that a later release has added are ignored."""
    names = [item.name for item in fields(dataclass_type)]
    known = {name: stored[name] for name in names if name in stored}
    return dataclass_type(**{**known, **overrides})
