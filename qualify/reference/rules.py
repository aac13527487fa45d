"""Each output's rule. It comes from PyTorch, the entry and the precision, never from the file."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from qualify.config.entry import Entry
from qualify.portable.judge.compare import aligned
from qualify.portable.judge.constants import MARGIN, MOST_POSITIONS
from qualify.portable.judge.limit import limit_for
from qualify.portable.judge.policy import Policy
from qualify.portable.judge.rule import Expectation, Rule
from qualify.reference.call_facts import Tensor


def rules_for(
    outputs: dict[str, Tensor], entry: Entry, policies: dict[str, Policy], unrounded: bool = False
) -> dict[str, Rule]:
    rules = {}
    for name, tensor in outputs.items():
        # A rate that the entry allows its rounding is no excuse for the graph.
        spared = unrounded and not (entry.sets_limit(name) or policies[name].quantised)
        policy = policies[name] if spared else entry.amend(policies[name], name)
        if "float" not in tensor.dtype and name not in (entry.tolerance.model_extra or ()):
            policy = replace(policy, atol=0, rtol=0, gain=None, written=False)
        rules[name] = rule_for(tensor, policy)
    indices = {name for rule in rules.values() for name in rule.decider.index_outputs}
    return {name: rule for name, rule in rules.items() if name not in indices}


def rule_for(tensor: Tensor, policy: Policy) -> Rule:
    stored, limit = tensor.decision, limit_for(policy, tensor.sizes.typical)
    rule = Rule(
        stored.name, tensor.sizes, policy, limit, stored.settings, stored.source, tensor.class_axis
    )
    rule = replace(rule, stepped=tensor.stepped)
    if not policy.quantised:
        return rule
    if "float" not in tensor.dtype and stored.name in ("none", "argmax"):
        return replace(rule, decision="labels", class_axis=None)
    return replace(rule, sizes=tensor.sizes.evened(rule.decider.shares_a_unit))


def knowing_samples(name: str, rule: Rule, samples: Iterable[Expectation]) -> Rule:
    """Adds what PyTorch gives for them: a row's size, and the constant that a file must beat."""
    middles, rows, most = [], [], MARGIN * MOST_POSITIONS  # For a wider output, zeros serve.
    for expectation in samples:
        wanted, _, valid = aligned(name, rule, expectation, expectation.outputs)
        if valid.any() and np.isfinite(wanted).all():
            vectors = rule.classes_last(wanted)[rule.classes_last(valid).any(axis=-1)]
            middles.append(np.median(vectors[:, : most + 1], axis=0))
            rows += rule.sizes.of_rows(wanted, valid, rule.sizes.scales(wanted, valid)).tolist()
    widths = {len(middle) for middle in middles}
    fits = len(widths) == 1 and max(widths) <= most
    row = float(np.quantile([size for size in rows if size] or [rule.sizes.row], 1 / MARGIN))
    constant = np.median(middles, axis=0).tolist() if fits else [0.0]
    return replace(rule, sizes=replace(rule.sizes, row=row), constant=constant)
