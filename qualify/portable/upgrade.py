"""Lets the replay read a sign-off that an earlier release of qualify wrote in format 1.

Only the sign-off's `replay` key and its saved cases are migrated, and the bundle itself is left
as it is. A key that an earlier release merely lacks needs no migration: its readers give it a
default.

Format 1 differs from the newest in three ways. Its rules hold their tolerances directly, and have
no `Policy` or `Limit`. It has a single `binding` of tensor names, and no `Script`. And its cases
leave out the inputs that are all zeros, which `binding["zeros"]` lists instead.
"""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from .arrays import Arrays
from .files import FORMAT
from .judge.limit import Limit, Noise, limit_for
from .judge.policy import POLICIES, Policy
from .judge.rule import Rule
from .judge.scale import Sizes
from .runners.script import Binding, Script


def upgrade(signoff: Any, bundle: Path, scratch: Path) -> Any:
    """Return the sign-off in the newest format. Cases that must change are copied to `scratch`."""
    if signoff["format"] == FORMAT:
        return signoff
    old = signoff["replay"]
    samples = signoff.get("samples", {}).get("used", 0)
    file_policy = replace(
        POLICIES[old["precision"]], agreement=old["least_agreement"], min_samples=0
    )
    rules = {name: _upgraded_rule(rule, file_policy) for name, rule in old["rules"].items()}
    binding = old["binding"]
    inputs = {**binding["inputs"], **{name: name for name in binding["zeros"]}}
    replay = {
        "has_half": file_policy.half,
        "has_int8": file_policy.quantised,
        **old,
        "samples": samples,
        "rules": {name: asdict(rule) for name, rule in rules.items()},
        "cases": [_upgraded_case(case, binding, rules, bundle, scratch) for case in old["cases"]],
        "script": asdict(Script([Binding(inputs, binding["outputs"])])),
    }
    return {**signoff, "format": FORMAT, "replay": replay}


def _upgraded_rule(old: Any, file_policy: Policy) -> Rule:
    """Return the `Rule` for one output, from its format 1 rule and the whole file's policy."""
    flips_allowed = old.get("flips_allowed", True) and file_policy.agreement < 1
    policy = replace(
        file_policy,
        atol=old["atol"],
        rtol=old.get("tie_rtol") or old["rtol"],
        cosine=old["cosine"],
        agreement=file_policy.agreement if flips_allowed else 1.0,
        gain=old.get("gain"),
        half=old.get("half", False),
        quantised=bool(old.get("row_error")) or not old["values_judged"],
        written=not old.get("row_error") and old["values_judged"],
    )
    sizes = Sizes(old["typical"], old.get("usual", []))
    settings = {"ids": old["ids"], "blank": old["blank"], **old.get("settings", {})}
    optional = {key: old[key] for key in ("source", "class_axis", "constant") if key in old}
    limit = limit_for(policy, sizes.typical)
    return Rule(old["decision"], sizes, policy, limit, settings, **optional)


def _upgraded_case(
    old: Any, binding: Any, rules: dict[str, Rule], bundle: Path, scratch: Path
) -> Any:
    """Return a saved case's record with its limits, and with a file that holds every input."""
    file = old["file"]
    with np.load(bundle / file, allow_pickle=False) as archive:
        arrays = dict(archive)
    if binding["zeros"]:
        for name, shaped_like in binding["zeros"].items():
            arrays[f"input/{name}"] = np.zeros_like(arrays[f"input/{shaped_like}"])
        file = str(scratch / Path(file).name)
        np.savez(file, **arrays)
    limits = {name: asdict(_limit_on_case(name, rule, arrays)) for name, rule in rules.items()}
    return {**old, "file": file, "sample": old["group"] == "samples", "limits": limits}


def _limit_on_case(name: str, rule: Rule, arrays: Arrays) -> Limit:
    """Return an output's limit on one case.

    Format 1 stores PyTorch's own noise among the case's arrays, as `slack` and `stretch`.
    """
    if rule.policy.quantised or not rule.policy.rtol or f"slack/{name}" not in arrays:
        return limit_for(rule.policy, rule.sizes.typical, by_rate=True)
    noise = Noise(float(arrays[f"slack/{name}"]), float(arrays.get(f"stretch/{name}", np.inf)))
    return limit_for(replace(rule.policy, written=False), 1, noise)
