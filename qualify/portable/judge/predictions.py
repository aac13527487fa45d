"""Turns one side's outputs into the decisions that a user would act on, such as class names."""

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
    """Return for each output a list with the decision of each of the batch's `rows`.

    `names` are the task's class labels, which only the first decision uses. `valid` has each
    output's mask of what is not padding. An output that only serves another output's decision, as
    a detector's scores serve its boxes, is left out.
    """
    joint_decisions = {
        name: rule.decider
        for name, rule in rules.items()
        if isinstance(rule.decider, JointDecision)
    }
    read_jointly = {name for decision in joint_decisions.values() for name in decision.reads}
    arrays, masks = as_decided(outputs, outputs, valid, rules)
    by_output: dict[str, list[Any]] = {}
    for name, rule in rules.items():
        values, mask = np.atleast_1d(arrays[name], masks[name])
        labels = [] if by_output else names
        if name in joint_decisions:
            by_output[name] = joint_decisions[name].predict_rows(arrays, masks, rows, labels)
        elif name not in read_jointly:
            if rule.decider.index_outputs:
                values = rule.decider.dense_values(name, [outputs])[0]
                mask = np.ones(values.shape, bool)
            unpadded_rows = map(unpadded, values, mask)
            by_output[name] = [rule.decider.predict(row, labels) for row in unpadded_rows]
    return by_output


def first_decisions(
    rules: dict[str, Rule], names: list[str], outputs: Arrays, valid: Arrays, rows: int
) -> list[str | None]:
    """Return the first output's `predictions` as text, with None for a row that has no words."""
    first, *_ = predictions(rules, names, outputs, valid, rows).values()
    return list(map(_in_words, first))


def _in_words(decision: Any) -> str | None:
    """Return a decision as text, or None for a score, a vector or a map, which never repeat."""
    if isinstance(decision, (float, np.ndarray)):
        return None
    if isinstance(decision, list) and all(isinstance(item, dict) for item in decision):
        # These are detected objects, of which only the labels repeat to the letter.
        return as_text(sorted(str(item.get("label")) for item in decision))
    return as_text(decision)
