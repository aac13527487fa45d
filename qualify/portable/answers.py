"""A sample's answer in the terms of its label, from the outputs of PyTorch, a file or an engine.

Answers are plain JSON data. A `context` is what the task knows of one sample, such as its size.
"""

from __future__ import annotations

import json
from typing import Any, Sequence

import numpy as np

from .arrays import Arrays
from .judge.decision import as_text
from .judge.decisions.objects import ObjectsDecision
from .judge.decisions.span import SpanDecision
from .judge.predictions import predictions
from .judge.rule import Rule, as_decided

UNSEEN = -1  # In a mask: the pixels that were cropped away before the model saw the picture.
_LEAST_SCORE = 0.001  # As COCO's evaluation is usually fed.
_MOST_SHARE = 2  # If the best box has a larger coordinate, the boxes are in the input's pixels.
_LINES = 64  # Of a mask, at a time.


def kind_of(rule: Rule, rank: int) -> str:
    """What sort of answer the first output gives. It is empty where no label could be one."""
    decision = rule.decider
    if decision.spells_text:
        return "text"
    if isinstance(decision, (ObjectsDecision, SpanDecision)):
        return rule.decision
    if decision.picks_class:
        return {2: "class", 3: "tags", 4: "mask"}.get(rank, "")
    if rule.decision == "threshold":
        return {2: "classes", 4: "mask"}.get(rank, "")
    return "numbers" if rule.decision in ("none", "ranking") and rank <= 2 else ""


def read(
    kind: str,
    rules: dict[str, Rule],
    outputs: Arrays,
    valid: Arrays,
    contexts: Sequence[Any],
) -> list[Any]:
    """One for each context."""
    name, rule = next(iter(rules.items()))
    labels = rule.labels
    if kind in ("objects", "span", "mask"):
        turned, masks = as_decided(outputs, outputs, valid, rules)
        if kind == "mask":
            level = getattr(rule.decider, "level", 0.0)
            return [own and _mask(row, own, level) for row, own in zip(turned[name], contexts)]
        reader = _objects if kind == "objects" else _span
        return [
            own and reader(rule.decider, turned, masks, at, own, labels)
            for at, own in enumerate(contexts)
        ]
    rows = len(np.atleast_1d(outputs[name]))
    decided = next(iter(predictions(rules, labels, outputs, valid, rows).values()))
    return [_plain(kind, decision, own) for decision, own in zip(decided, contexts)]


def _plain(kind: str, decision: Any, context: Any) -> Any:
    if kind == "tags" and context:  # A word has the tag of its first piece, unless it was cut off.
        return ["O" if at is None else str(decision[at]) for at in context["words"]]
    if kind == "numbers":
        return np.nan_to_num(np.ravel(decision).astype(np.float32)).tolist()
    if kind in ("class", "classes"):
        return str(decision) if kind == "class" else list(map(str, decision))
    # A user's decision may be anything, and must come back from JSON as it went in.
    return json.loads(json.dumps(decision, default=_storable))


def _storable(value: Any) -> Any:
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else as_text(value)


def _objects(
    decision: Any, outputs: Arrays, _: Arrays, row: int, context: Any, labels: list[str]
) -> Any:
    found = decision.reported(outputs, row, _LEAST_SCORE)
    scale, shift = np.reshape(context["placement"], (2, 2))
    if "input_size" in context and found.box[:1, :4].max(initial=0) > _MOST_SHARE:
        scale = scale / context["input_size"][::-1]
    return placed(decision.described(outputs, found, labels), scale, shift, with_joints=False)


def placed(objects: list[Any], scale: Any, shift: Any, with_joints: bool = True) -> list[Any]:
    """The objects with their coordinates scaled and shifted, each by an x and a y."""
    for item in objects:
        item["label"] = str(item["label"])
        item["box"] = (np.reshape(item["box"], (2, 2)) * scale + shift).ravel().tolist()
        joints = item.pop("keypoints", None)
        if joints and with_joints:
            moved = np.array(joints)
            moved[:, :2] = moved[:, :2] * scale + shift
            item["keypoints"] = moved.tolist()
    return objects


def _span(decision: Any, outputs: Arrays, valid: Arrays, row: int, context: Any, _: object) -> str:
    """The best that lies in the passage. Where there may be none, the first token says so."""
    own = {name: outputs[name][row][valid[name][row]][None] for name in decision.reads}
    inside = np.array([[place is not None for place in context["offsets"]]])
    ((start, end),) = decision.predict_rows(own, dict.fromkeys(own, inside), 1, [])
    starts, ends = (own[name][0] for name in decision.reads)
    abstains = context["may_abstain"] and starts[0] + ends[0] > starts[start] + ends[end]
    if abstains or not inside.any():
        return ""
    return str(context["passage"][context["offsets"][start][0] : context["offsets"][end][1]])


def _mask(scores: np.ndarray, context: Any, level: float) -> Any:
    """The scores are stretched to the picture's own pixels before a class is chosen."""
    size = context["size"]
    # A bundle of format 2 may have no placement, which means the whole picture.
    width, height, left, top = context.get("placement", (size[1], size[0], 0, 0))
    rows = (np.arange(size[0]) + 0.5 - top) / height
    columns = (np.arange(size[1]) + 0.5 - left) / width
    down, across = _bilinear(rows, scores.shape[0]), _bilinear(columns, scores.shape[1])
    wide, lines = np.nan_to_num(across @ scores), []
    for at in range(0, len(down), _LINES):
        some = np.tensordot(down[at : at + _LINES], wide, 1)
        lines.append(some.argmax(-1) if some.shape[-1] > 1 else some[..., 0] > level)
    is_seen = ((rows >= 0) & (rows <= 1))[:, None] & (columns >= 0) & (columns <= 1)
    return packed(np.where(is_seen, np.concatenate(lines), UNSEEN))


def _bilinear(shares: np.ndarray, cells: int) -> np.ndarray:
    """The weight of each cell of a line, at each of these shares of its length."""
    places = np.clip(shares * cells - 0.5, 0, cells - 1)
    return np.maximum(1 - np.abs(places[:, None] - np.arange(cells)), 0).astype(np.float32)


def packed(mask: np.ndarray) -> dict[str, list[int]]:
    """As runs of equal values."""
    flat = mask.ravel().astype(int)
    starts = np.flatnonzero(np.diff(flat, prepend=UNSEEN - 1))
    runs = np.diff(starts, append=len(flat))
    return {"size": list(mask.shape), "values": flat[starts].tolist(), "runs": runs.tolist()}


def unpacked(mask: dict[str, list[int]]) -> np.ndarray:
    return np.repeat(mask["values"], mask["runs"]).reshape(mask["size"])
