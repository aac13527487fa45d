"""Outputs as the decisions that a user would act on."""

from typing import Any

import numpy as np

from qualify.device.decisions import TOP_TERMS, collapse
from qualify.device.rules import Arrays, Rule
from qualify.trial.facts import Facts


def predictions(facts: Facts, rules: dict[str, Rule], outputs: Arrays, valid: Arrays) -> list[Any]:
    """One decision a row. With several outputs, each row's is a dict by output name."""
    columns: dict[str, list[Any]] = {}
    for name, rule in rules.items():
        values = outputs[name]
        labels = [] if columns else facts.labels
        if rule.ids:
            values = np.bincount(outputs[rule.ids], values, len(labels))[None]
        mask = np.broadcast_to(valid[name], values.shape)
        columns[name] = [_decide(rule, facts, labels, *row) for row in zip(values, mask)]
    if len(columns) == 1:
        return next(iter(columns.values()))
    return [dict(zip(columns, row)) for row in zip(*columns.values())]


def _decide(rule: Rule, facts: Facts, labels: list[str], row: np.ndarray, valid: np.ndarray) -> Any:
    def named(indices: Any) -> list[Any]:
        return [labels[index] if index < len(labels) else int(index) for index in indices]

    if row.ndim > 1:
        live = valid.reshape(len(valid), -1).any(axis=-1)
        row, valid = row[live], valid[live]
    match rule.decision:
        case "argmax":
            best = np.where(valid, row, -np.inf).argmax(-1)
            return named(best.ravel()) if best.ndim else named([best])[0]
        case "ctc":
            text = "".join(map(str, named(collapse(row.argmax(-1), rule.blank))))
            return " ".join(text.replace(facts.traits.word_delimiter, " ").split())
        case "threshold":
            return named(np.flatnonzero(valid & (row > 0)))
        case "top-terms":
            return named([term for term in np.argsort(-row)[:TOP_TERMS] if row[term] > 0])
        case "ranking":
            return float(row.ravel()[0])
    return row
