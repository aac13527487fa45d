"""Outputs as the decisions that a user would act on."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..arrays import Arrays
from .decision import as_text, unpadded
from .joint import JointDecision
from .rule import Rule, as_decided


def predictions(
    rules: dict[str, Rule], names: list[str], outputs: Arrays, valid: Arrays, rows: int
) -> dict[str, list[Any]]:
    """For each output, one decision a row. The labels are the first decision's."""
    columns: dict[str, list[Any]] = {}
    joint = {n: r.decider for n, r in rules.items() if isinstance(r.decider, JointDecision)}
    parts = {read for decision in joint.values() for read in decision.reads} - joint.keys()
    turned, masks = as_decided(outputs, outputs, valid, rules)
    for name, rule in rules.items():
        values, mask = np.atleast_1d(turned[name], masks[name])
        labels = [] if columns else names
        if name in joint:
            columns[name] = joint[name].predict_rows(turned, masks, rows, labels)
        elif name not in parts:
            if rule.decider.index_outputs:
                (values,) = rule.decider.dense_values(name, [outputs])
                mask = np.ones(values.shape, bool)
            columns[name] = [
                rule.decider.predict(row, labels) for row in map(unpadded, values, mask)
            ]
    return columns


def first_decisions(
    rules: dict[str, Rule], names: list[str], outputs: Arrays, valid: Arrays, rows: int
) -> list[str | None]:
    """The first output's, in words."""
    first, *_ = predictions(rules, names, outputs, valid, rows).values()
    return list(map(_in_words, first))


def _in_words(decision: Any) -> str | None:
    """None for a score, a vector or a map, which never repeat to the letter."""
    if isinstance(decision, (float, np.ndarray)):
        return None
    if isinstance(decision, list) and all(isinstance(item, dict) for item in decision):
        return as_text(sorted(str(item.get("label")) for item in decision))
    return as_text(decision)
