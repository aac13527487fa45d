"""Migrates the `replay` key of a format 1 sign-off, and its saved cases, to the newest format.

A key that an earlier release merely lacks needs no migration: its readers give it a default.
"""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from .files import FORMAT
from .judge.limit import Limit, Noise, limit_for
from .judge.policy import POLICIES, Policy
from .judge.rule import Rule
from .judge.scale import Sizes
from .runners.script import Binding, Script


def upgrade(signoff: Any, bundle: Path, scratch: Path) -> Any:
    """The sign-off in the newest format. Cases that must change are copied to `scratch`."""
    if signoff["format"] == FORMAT:
        return signoff
    old, samples = signoff["replay"], signoff.get("samples", {}).get("used", 0)
    whole = replace(POLICIES[old["precision"]], agreement=old["least_agreement"], min_samples=0)
    rules = {name: _rule(rule, whole) for name, rule in old["rules"].items()}
    inputs = {**old["binding"]["inputs"], **{name: name for name in old["binding"]["zeros"]}}
    replay = {
        "has_half": whole.half,
        "has_int8": whole.quantised,
        **old,
        "samples": samples,
        "rules": {name: asdict(rule) for name, rule in rules.items()},
        "cases": [_case(case, old["binding"], rules, bundle, scratch) for case in old["cases"]],
        "script": asdict(Script([Binding(inputs, old["binding"]["outputs"])])),
    }
    return {**signoff, "format": FORMAT, "replay": replay}


def _rule(old: Any, whole: Policy) -> Rule:
    rated = old.get("flips_allowed", True) and whole.agreement < 1
    policy = replace(
        whole,
        atol=old["atol"],
        rtol=old.get("tie_rtol") or old["rtol"],
        cosine=old["cosine"],
        agreement=whole.agreement if rated else 1.0,
        gain=old.get("gain"),
        half=old.get("half", False),
        quantised=bool(old.get("row_error")) or not old["values_judged"],
        written=not old.get("row_error") and old["values_judged"],
    )
    sizes = Sizes(old["typical"], old.get("usual", []))
    settings = {"ids": old["ids"], "blank": old["blank"], **old.get("settings", {})}
    rest = {key: old[key] for key in ("source", "class_axis", "constant") if key in old}
    return Rule(old["decision"], sizes, policy, limit_for(policy, sizes.typical), settings, **rest)


def _case(old: Any, binding: Any, rules: dict[str, Rule], bundle: Path, scratch: Path) -> Any:
    file = old["file"]
    with np.load(bundle / file, allow_pickle=False) as archive:
        arrays = dict(archive)
    if binding["zeros"]:
        for name, like in binding["zeros"].items():
            arrays[f"input/{name}"] = np.zeros_like(arrays[f"input/{like}"])
        np.savez(file := str(scratch / Path(file).name), **arrays)

    def limit(name: str, rule: Rule) -> Limit:
        if rule.policy.quantised or not rule.policy.rtol or f"slack/{name}" not in arrays:
            return limit_for(rule.policy, rule.sizes.typical, by_rate=True)
        noise = Noise(float(arrays[f"slack/{name}"]), float(arrays.get(f"stretch/{name}", np.inf)))
        return limit_for(replace(rule.policy, written=False), 1, noise)

    limits = {name: asdict(limit(name, rule)) for name, rule in rules.items()}
    return {**old, "file": file, "sample": old["group"] == "samples", "limits": limits}
