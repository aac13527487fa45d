"""Inputs as the page shows them: behind flips and close rulings, or with their labels."""

import base64
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qualify.calls import has_batch
from qualify.cases.batches import Batch
from qualify.cases.case import Case
from qualify.config.samples import Sample
from qualify.evidence import MOST_DRAWN, Box, Overlay, ShownLabel, ShownRow
from qualify.portable.answers import unpacked
from qualify.portable.arrays import Arrays
from qualify.portable.judge.agreement import KEPT_CHECKS, DecisionCheck
from qualify.portable.judge.decisions.keypoints import KeypointsDecision
from qualify.portable.judge.decisions.objects import ObjectsDecision
from qualify.portable.judge.details import visible
from qualify.portable.judge.result import Result
from qualify.portable.judge.rule import Rule, as_decided
from qualify.reference.facts import Facts
from qualify.tasks._shared.images import read_picture

_SIDE = 320
_LETTERS = 240
_MOST_BOXES = 20
_DRAWN = ObjectsDecision, KeypointsDecision
_FLIP = 1e9  # A changed decision is further apart than any values.
_PALETTE = (np.arange(256)[:, None] * [97, 171, 53] + [30, 120, 220]) % 256


class ShownRows:
    def __init__(self) -> None:
        self._margins: dict[bool, list[float]] = {True: [], False: []}
        self._flips: Counter[bool] = Counter()
        self._differences: dict[bool, list[float]] = {True: [], False: []}

    def most_different(self, result: Result, rules: dict[str, Rule]) -> Iterator[DecisionCheck]:
        """A ruling for each row with objects or joints that is among the furthest apart so far."""
        for own in result.deviations:
            can_be_drawn = own.output in rules and isinstance(rules[own.output].decider, _DRAWN)
            if not (can_be_drawn and own.agreement.total):
                continue
            furthest = self._differences[result.sample]
            for row, ratio in enumerate(own.row_ratios[: result.shape["batch"]]):
                if len(furthest) < MOST_DRAWN or ratio > furthest[0]:
                    furthest[:] = sorted([*furthest, ratio])[-MOST_DRAWN:]
                    decision_check = DecisionCheck(own.output, [row], "", "", ratio, "apart")
                    yield replace(decision_check, case=result.id)

    def wanted(self, result: Result) -> Iterator[DecisionCheck]:
        """The rulings that may end up on the page. Samples and other cases are ranked apart."""
        real, tally = result.sample, result.agreement
        yield from tally.flipped if self._flips[real] < KEPT_CHECKS else ()
        self._flips[real] += len({decision_check.index[0] for decision_check in tally.flipped})
        margins = [decision_check.margin or 0 for decision_check in tally.closest]
        least = self._margins[real] = sorted([*self._margins[real], *margins])[:KEPT_CHECKS]
        yield from (
            decision_check
            for decision_check, margin in zip(tally.closest, margins)
            if margin <= least[-1]
        )


def caption(sample: Any) -> str:
    """Its text, or its file's name. An array has none."""
    parts = sample if isinstance(sample, list | tuple) and len(sample) == 2 else [sample]
    if isinstance(sample, dict) and any(isinstance(own, np.ndarray) for own in sample.values()):
        return ""
    shown = (part for part in parts if isinstance(part, str | Path | dict))
    text = " | ".join("/".join(p.parts[-2:]) if isinstance(p, Path) else str(p) for p in shown)
    return text[:_LETTERS] + "..." * (len(text) > _LETTERS)


def shown_row(
    decision_check: DecisionCheck,
    case: Case,
    batch: Batch,
    sides: list[Arrays],
    facts: Facts,
    rules: dict[str, Rule],
) -> ShownRow:
    row = decision_check.index[0] if decision_check.index[0] < len(batch.rows) else 0
    sample = (
        case.inputs[row % len(case.inputs)] if len(case.inputs) else f"generated: {case.content}"
    )
    text = caption(sample)
    name, pixels = next(iter(batch.inputs.items()))
    is_picture = pixels.ndim == 4 and {1, 3} & {pixels.shape[1], pixels.shape[3]}
    if not (is_picture and has_batch(facts.inputs[name].axes)):
        return ShownRow(decision_check.case, row, text)
    first, axes = pixels.shape[1] in (1, 3), facts.inputs[name].axes
    live = pixels[(row, *batch.live_part(axes, row))]
    # A detector with a mask places its boxes within the live part, and any other within the whole.
    picture = (
        live
        if facts.has_mask and isinstance(rules[decision_check.output].decider, ObjectsDecision)
        else pixels[row]
    )
    picture = np.nan_to_num(np.moveaxis(picture, 0, -1) if first else picture).astype(float)
    grey = (picture - picture.min()) / (np.ptp(picture) or 1) * 255
    image = _thumbnail(np.broadcast_to(grey, (*grey.shape[:2], 3)), "BILINEAR")
    overlays = (
        _overlay(decision_check.output, row, side, picture.shape[1::-1], facts.labels, rules)
        for side in sides
    )
    drawn = list(filter(None, overlays)) if decision_check.outcome in ("flip", "apart") else []
    difference = _FLIP if decision_check.outcome == "flip" else decision_check.margin or 0
    return ShownRow(
        decision_check.case, row, text, _uri(image, "jpeg"), image.size, drawn, difference
    )


def labelled_picture(sample: Sample, label: Any) -> ShownLabel:
    """A sample's picture, under its mask or its boxes."""
    from PIL import Image

    picture = read_picture(sample.value, "RGB")
    if sample.truth and sample.truth.drawn_on not in (None, picture.size[::-1]):
        with Image.open(sample.value) as file:  # It was labelled without its EXIF turn.
            picture = file.convert("RGB")
    if isinstance(label, dict):
        overlay = Overlay([], _uri(_thumbnail(_PALETTE[unpacked(label) % 256], "NEAREST"), "png"))
    else:
        shares = (np.divide(item["box"], picture.size * 2).round(4).tolist() for item in label)
        overlay = Overlay([Box(own, item["label"], None) for own, item in zip(shares, label)], "")
    small = _thumbnail(np.asarray(picture), "BILINEAR")
    return ShownLabel(caption(sample.value), "", _uri(small, "jpeg"), small.size, overlay)


def _overlay(
    name: str, row: int, outputs: Arrays, size: Any, labels: list[str], rules: dict[str, Rule]
) -> Overlay | None:
    turned, decision = as_decided(outputs, outputs, {}, rules)[0], rules[name].decider
    if isinstance(decision, ObjectsDecision):
        return _objects_overlay(decision, turned, row, size, labels)
    if isinstance(decision, KeypointsDecision):
        joints = decision.joints(outputs[name][row])[:, :2]
        cells = decision.heatmap_size(outputs[name][row])
        return Overlay([], "", (joints / (size if cells is None else cells)).round(4).tolist())
    if turned[name].ndim != 4 or rules[name].class_axis is None:
        return None
    scores = turned[name][row]
    classes = (
        scores.argmax(-1)
        if scores.shape[-1] > 1
        else scores[..., 0] > getattr(decision, "level", 0)
    )
    return Overlay([], _uri(_thumbnail(_PALETTE[classes % 256], "NEAREST"), "png"))


def _objects_overlay(
    decision: ObjectsDecision, outputs: Arrays, row: int, size: Any, labels: list[str]
) -> Overlay:
    found = decision.reported(outputs, row)
    found = found.take(np.arange(min(len(found.score), _MOST_BOXES)))
    sides = np.array(size if found.box[:, :4].max(initial=0) > 2 else (1, 1))
    boxes, joints = [], []
    for item in decision.described(outputs, found, labels):
        corners = (item["box"] / np.tile(sides, 2)).clip(-1, 2).round(4).tolist()
        degrees = round(float(np.degrees(item.get("angle", 0))), 1)
        boxes.append(Box(corners, str(item["label"]), item["score"], degrees))
        own = np.array(item.get("keypoints", np.zeros((0, 2))))
        joints += (own[visible(own), :2] / sides).round(4).tolist()
    if not decision.masks:
        return Overlay(boxes, "", joints)
    height, width = outputs[decision.prototypes].shape[2:]
    colours = np.zeros((height, width, 3))
    corners = (found.box[:, :2] / decision.mask_stride).clip(min=0).round().astype(int)
    for (left, top), kind, logits in zip(corners, found.kind, decision.mask_logits(outputs, found)):
        rows, columns = np.nonzero(logits > 0)
        colours[rows + top, columns + left] = _PALETTE[kind % 256]
    return Overlay(boxes, _uri(_thumbnail(colours, "NEAREST"), "png"), joints)


def _thumbnail(pixels: np.ndarray, smoothing: str) -> Any:
    from PIL import Image, ImageOps

    image = Image.fromarray(pixels.astype(np.uint8))
    return ImageOps.contain(image, (_SIDE, _SIDE), Image.Resampling[smoothing])


def _uri(image: Any, kind: str) -> str:
    stream = io.BytesIO()
    image.save(stream, kind)
    return f"data:image/{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"
