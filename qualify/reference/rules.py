"""Makes each output's `Rule`: its decision, its usual sizes and its tolerances.

A rule comes from PyTorch, the entry and the precision, and never from the file that it judges.
"""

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

_WIDEST_CONSTANT = MARGIN * MOST_POSITIONS  # For a wider output, zeros serve as the constant.


def rules_for(
    outputs: dict[str, Tensor], entry: Entry, policies: dict[str, Policy], without_qdq: bool = False
) -> dict[str, Rule]:
    """Return a rule for each output, from its precision's policy and the entry's `tolerance`.

    `without_qdq` is for a run of an INT8 file without its Q/DQ pairs. An output that only holds the
    indices of another's values is judged with those, and gets no rule.
    """
    rules = {}
    for name, tensor in outputs.items():
        policy = policies[name]
        # A rate of misses that the entry allows its rounding is no excuse for the graph.
        keeps_defaults = without_qdq and not (entry.sets_limit(name) or policy.quantised)
        if not keeps_defaults:
            policy = entry.amend(policy, name)
        # Integers must be exact, unless `tolerance` names that very output.
        if "float" not in tensor.dtype and name not in (entry.tolerance.model_extra or ()):
            policy = replace(policy, atol=0, rtol=0, gain=None, written=False)
        rules[name] = rule_for(tensor, policy)
    index_outputs = {name for rule in rules.values() for name in rule.decider.index_outputs}
    return {name: rule for name, rule in rules.items() if name not in index_outputs}


def rule_for(tensor: Tensor, policy: Policy) -> Rule:
    """Return the rule that holds one output to `policy`."""
    decision = tensor.decision
    limit = limit_for(policy, tensor.sizes.typical)
    rule = Rule(
        decision.name,
        tensor.sizes,
        policy,
        limit,
        decision.settings,
        decision.source,
        tensor.class_axis,
        stepped=tensor.stepped,
    )
    if not policy.quantised:
        return rule
    if "float" not in tensor.dtype and decision.name in ("none", "argmax"):
        # Quantisation changes a few integers, so each counts as a decision that may flip.
        return replace(rule, decision="labels", class_axis=None)
    return replace(rule, sizes=tensor.sizes.raised_to_median(rule.decider.shares_a_unit))


def with_sample_statistics(name: str, rule: Rule, samples: Iterable[Expectation]) -> Rule:
    """Return the rule for output `name`, with two things learnt from PyTorch's outputs on samples.

    They are the size that most rows reach, and the median output. A file must follow PyTorch more
    closely than one that always gave that constant.
    """
    medians = []
    row_sizes = []
    for expectation in samples:
        expected, _, valid = aligned(name, rule, expectation, expectation.outputs)
        if not (valid.any() and np.isfinite(expected).all()):
            continue
        vectors = rule.classes_last(expected)[rule.classes_last(valid).any(axis=-1)]
        # One position past the widest is enough to show that the output is too wide.
        medians.append(np.median(vectors[:, : _WIDEST_CONSTANT + 1], axis=0))
        scales = rule.sizes.scales(expected, valid)
        row_sizes += rule.sizes.of_rows(expected, valid, scales).tolist()
    nonzero_sizes = [size for size in row_sizes if size]
    row_size = float(np.quantile(nonzero_sizes or [rule.sizes.row], 1 / MARGIN))
    widths = {len(median) for median in medians}
    has_one_width = len(widths) == 1 and max(widths) <= _WIDEST_CONSTANT
    constant = np.median(medians, axis=0).tolist() if has_one_width else [0.0]
    return replace(rule, sizes=replace(rule.sizes, row=row_size), constant=constant)
