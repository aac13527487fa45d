"""Turns a model's outputs into answers that a metric can compare with the samples' labels.

An answer is plain JSON data in the terms of its label: a class name, a tag for each word, boxes
in the pixels of the original picture. The outputs may be PyTorch's, an ONNX file's or a TensorRT
engine's. A `context` is what the task knows of one sample and the outputs do not say, such as
the picture's size or each token's place in the text.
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
# If the best box has a larger coordinate, the boxes are in the input's pixels, and not normalised.
_MOST_NORMALISED_COORDINATE = 2
_MASK_LINES_AT_A_TIME = 64  # This bounds the memory that resizing every class's scores takes.


def read(
    kind: str,
    rules: dict[str, Rule],
    outputs: Arrays,
    valid: Arrays,
    contexts: Sequence[Any],
) -> list[Any]:
    """Return the answer in each row of a batch's `outputs`, one for each of `contexts`.

    `kind` names an `AnswerKind`, such as "class" or "mask". The answer is read by the first of
    `rules`. `valid` has each output's mask, which is false on padding.
    """
    rule = next(iter(rules.values()))
    name = next(iter(rules))
    if kind in _FROM_OUTPUTS:
        arrays, masks = as_decided(outputs, outputs, valid, rules)
        reader = _FROM_OUTPUTS[kind]
        answers = []
        for number, context in enumerate(contexts):
            if context:
                answers.append(reader(_Row(name, rule, arrays, masks, number), context))
            else:  # These kinds cannot be read without a context, so the answer is empty too.
                answers.append(context)
        return answers
    rows = len(np.atleast_1d(outputs[name]))
    decisions_by_output = predictions(rules, rule.labels, outputs, valid, rows)
    decisions = next(iter(decisions_by_output.values()))
    convert = _FROM_DECISION.get(kind, _as_json)
    return [convert(decision, context) for decision, context in zip(decisions, contexts)]


class _Row(NamedTuple):
    """One row of a batch's outputs, with the name and the rule of the first output."""

    name: str
    rule: Rule
    outputs: Arrays  # Of the whole batch.
    valid: Arrays
    number: int  # The row's index in the batch.


def _as_json(decision: Any, context: Any) -> Any:
    """Return the decision as it would come back from JSON. A user's own may be of any type."""
    return json.loads(json.dumps(decision, default=_storable))


def _tags(decision: Any, context: Any) -> Any:
    """Return a tag for each word: that of its first token, or O if the word was cut off."""
    if not context:
        return _as_json(decision, context)
    return ["O" if token is None else str(decision[token]) for token in context["words"]]


def _numbers(decision: Any, context: Any) -> Any:
    """Return the decision as a flat list of finite floats."""
    return np.nan_to_num(np.ravel(decision).astype(np.float32)).tolist()


def _storable(value: Any) -> Any:
    """Return a stand-in for a value that `json.dumps` cannot write."""
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else as_text(value)


def _objects(decision: Any, outputs: Arrays, row: int, context: Any, labels: list[str]) -> Any:
    """Return the objects in one row, with their boxes in the pixels of the sample's own picture."""
    detections = decision.reported(outputs, row, _LEAST_SCORE)
    scale, shift = np.reshape(context["placement"], (2, 2))
    if "input_size" in context:
        best_box = detections.box[:1, :4]
        if best_box.max(initial=0) > _MOST_NORMALISED_COORDINATE:
            scale = scale / context["input_size"][::-1]
    objects = decision.described(outputs, detections, labels)
    return placed(objects, scale, shift, with_joints=False)


def placed(objects: list[Any], scale: Any, shift: Any, with_joints: bool = True) -> list[Any]:
    """Scale and shift the objects' coordinates in place, and return the objects.

    `scale` and `shift` are each an x and a y. Keypoints are dropped unless `with_joints` is true.
    """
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
    """Return the text of the best span that lies in the passage, or "" for no answer.

    Where a question may have no answer, the first token's score stands for that, as in SQuAD 2.
    """
    logits = {name: outputs[name][row][valid[name][row]][None] for name in decision.reads}
    offsets = context["offsets"]  # Each token's characters in the passage, or None outside it.
    in_passage = np.array([[offset is not None for offset in offsets]])
    start, end = decision.predict_rows(logits, dict.fromkeys(logits, in_passage), 1, [])[0]
    start_logits, end_logits = [logits[name][0] for name in decision.reads]
    if context["may_abstain"]:
        no_answer_score = start_logits[0] + end_logits[0]
        if no_answer_score > start_logits[start] + end_logits[end]:
            return ""
    if not in_passage.any():
        return ""
    return str(context["passage"][offsets[start][0] : offsets[end][1]])


def _mask(scores: np.ndarray, context: Any, level: float) -> Any:
    """Return the class of each pixel of the sample's own picture, packed as runs.

    `scores` is [height, width, classes], and is resized to the picture before a class is chosen.
    With a single class, a pixel belongs to it if its score is above `level`.
    """
    size = context["size"]  # The picture's height and width.
    # The part of the picture that the model saw. A bundle of format 2 may have no placement,
    # which means the whole picture.
    width, height, left, top = context.get("placement", (size[1], size[0], 0, 0))
    # The centre of each pixel, from 0 to 1 within that part.
    y = (np.arange(size[0]) + 0.5 - top) / height
    x = (np.arange(size[1]) + 0.5 - left) / width
    y_weights = _bilinear_weights(y, scores.shape[0])
    x_weights = _bilinear_weights(x, scores.shape[1])
    widened = np.nan_to_num(x_weights @ scores)
    strips = []
    for first_line in range(0, len(y_weights), _MASK_LINES_AT_A_TIME):
        strip_weights = y_weights[first_line : first_line + _MASK_LINES_AT_A_TIME]
        strip_scores = np.tensordot(strip_weights, widened, 1)
        if strip_scores.shape[-1] > 1:
            strips.append(strip_scores.argmax(-1))
        else:
            strips.append(strip_scores[..., 0] > level)
    is_seen = ((y >= 0) & (y <= 1))[:, None] & (x >= 0) & (x <= 1)
    return packed(np.where(is_seen, np.concatenate(strips), UNSEEN))


def _bilinear_weights(positions: np.ndarray, cells: int) -> np.ndarray:
    """Return the [positions, cells] weights that interpolate a line at positions from 0 to 1."""
    in_cells = np.clip(positions * cells - 0.5, 0, cells - 1)
    return np.maximum(1 - np.abs(in_cells[:, None] - np.arange(cells)), 0).astype(np.float32)


def packed(mask: np.ndarray) -> dict[str, list[int]]:
    """Return a mask in run-length encoding: its size, and each run's value and length."""
    flat = mask.ravel().astype(int)
    # No mask holds the value that is prepended, so the first pixel always starts a run.
    starts = np.flatnonzero(np.diff(flat, prepend=UNSEEN - 1))
    runs = np.diff(starts, append=len(flat))
    return {"size": list(mask.shape), "values": flat[starts].tolist(), "runs": runs.tolist()}


def unpacked(mask: dict[str, list[int]]) -> np.ndarray:
    """Return the array that `packed` encoded."""
    return np.repeat(mask["values"], mask["runs"]).reshape(mask["size"])


def _objects_in_row(row: _Row, context: Any) -> Any:
    return _objects(row.rule.decider, row.outputs, row.number, context, row.rule.labels)


def _span_in_row(row: _Row, context: Any) -> str:
    return _span(row.rule.decider, row.outputs, row.valid, row.number, context)


def _mask_in_row(row: _Row, context: Any) -> Any:
    scores = row.outputs[row.name][row.number]
    return _mask(scores, context, getattr(row.rule.decider, "level", 0.0))


# How each kind of answer is read: from the raw outputs, or from the decision that was made of
# them. A kind that neither table has is its decision, as JSON.
_FROM_OUTPUTS: dict[str, Callable[[_Row, Any], Any]] = {
    "objects": _objects_in_row,
    "span": _span_in_row,
    "mask": _mask_in_row,
}
_FROM_DECISION: dict[str, Callable[[Any, Any], Any]] = {
    "class": lambda decision, context: str(decision),
    "classes": lambda decision, context: list(map(str, decision)),
    "tags": _tags,
    "numbers": _numbers,
}
