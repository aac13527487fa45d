"""A sample's answer in the terms of its label, from the outputs of PyTorch, a file or an engine.

Answers are plain JSON data. A `context` is what the task knows of one sample, such as its size.
"""

from __future__ import annotations

import json
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from .arrays import Arrays
from .judge.decision import as_text
from .judge.predictions import predictions
from .judge.rule import Rule, as_decided

UNSEEN = -1  # In a mask: the pixels that were cropped away before the model saw the picture.
_LEAST_SCORE = 0.001  # As COCO's evaluation is usually fed.
_MOST_SHARE = 2  # If the best box has a larger coordinate, the boxes are in the input's pixels.
_LINES = 64  # Of a mask, at a time.


def read(
    kind: str,
    rules: dict[str, Rule],
    outputs: Arrays,
    valid: Arrays,
    contexts: Sequence[Any],
) -> list[Any]:
    """The answer in each row of `outputs` that has a context. `kind` names an `AnswerKind`."""
    rule = next(iter(rules.values()))
    name = next(iter(rules))
    if kind in _FROM_OUTPUTS:
        arrays, masks = as_decided(outputs, outputs, valid, rules)
        reader = _FROM_OUTPUTS[kind]
        return [
            context and reader(_Row(name, rule, arrays, masks, at), context)
            for at, context in enumerate(contexts)
        ]
    rows = len(np.atleast_1d(outputs[name]))
    decisions = next(iter(predictions(rules, rule.labels, outputs, valid, rows).values()))
    convert = _FROM_DECISION.get(kind, _as_json)
    return [convert(decision, context) for decision, context in zip(decisions, contexts)]


class _Row(NamedTuple):
    """One row of a batch's outputs, with the name and the rule of the first output."""

    name: str
    rule: Rule
    outputs: Arrays
    valid: Arrays
    at: int


def _as_json(decision: Any, context: Any) -> Any:
    """A user's decision may be anything, and must come back from JSON as it went in."""
    return json.loads(json.dumps(decision, default=_storable))


def _tags(decision: Any, context: Any) -> Any:
    """Each word gets the tag of its first token, or O if it was cut off."""
    if not context:
        return _as_json(decision, context)
    return ["O" if at is None else str(decision[at]) for at in context["words"]]


def _numbers(decision: Any, context: Any) -> Any:
    return np.nan_to_num(np.ravel(decision).astype(np.float32)).tolist()


def _storable(value: Any) -> Any:
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else as_text(value)


def _objects(decision: Any, outputs: Arrays, row: int, context: Any, labels: list[str]) -> Any:
    """The objects in one row, with their boxes in the pixels of the sample's own picture."""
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


def _span(decision: Any, outputs: Arrays, valid: Arrays, row: int, context: Any) -> str:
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


# How each kind of answer is read. A kind that neither table has is its decision, as JSON.
_FROM_OUTPUTS: dict[str, Callable[[_Row, Any], Any]] = {
    "objects": lambda row, context: _objects(
        row.rule.decider, row.outputs, row.at, context, row.rule.labels
    ),
    "span": lambda row, context: _span(row.rule.decider, row.outputs, row.valid, row.at, context),
    "mask": lambda row, context: _mask(
        row.outputs[row.name][row.at], context, getattr(row.rule.decider, "level", 0.0)
    ),
}
_FROM_DECISION: dict[str, Callable[[Any, Any], Any]] = {
    "class": lambda decision, context: str(decision),
    "classes": lambda decision, context: list(map(str, decision)),
    "tags": _tags,
    "numbers": _numbers,
}
