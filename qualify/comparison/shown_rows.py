"""Prepares inputs for the report's page: a caption, a thumbnail, and boxes or masks to draw on it.

The page shows the rows behind flipped and close decisions, those whose boxes or joints differ
most, and a few samples with their labels.
"""

import base64
import io
from collections import Counter
from collections.abc import Iterator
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
from qualify.portable.judge.constants import LEAST_PIXELS
from qualify.portable.judge.decisions.keypoints import KeypointsDecision
from qualify.portable.judge.decisions.objects import ObjectsDecision
from qualify.portable.judge.details import visible
from qualify.portable.judge.result import Result
from qualify.portable.judge.rule import Rule, as_decided
from qualify.reference.facts import Facts
from qualify.tasks._shared.images import read_picture

_THUMBNAIL_SIDE = 320
_CAPTION_LETTERS = 240
_MOST_BOXES = 20
_DECIMALS = 4  # Of a coordinate, which is a share of the picture's side.
_CHANNEL_COUNTS = (1, 3)  # Of a grey picture and of a colour one.
_DRAWABLE_DECISIONS = ObjectsDecision, KeypointsDecision
_DIFFERENCE_OF_A_FLIP = 1e9  # A changed decision is further apart than any values.
# An RGB colour for each class. The strides keep neighbouring classes unlike.
_PALETTE = (np.arange(256)[:, None] * [97, 171, 53] + [30, 120, 220]) % 256


class ShownRows:
    """Picks, as results come in, the rows that may end up on the page.

    The page has room for only the most notable few, so a row that earlier ones beat is dropped.
    """

    def __init__(self) -> None:
        # Samples and generated cases are ranked apart, so each key is `Result.sample`.
        self._least_margins: dict[bool, list[float]] = {True: [], False: []}
        self._flipped_rows: Counter[bool] = Counter()
        self._largest_ratios: dict[bool, list[float]] = {True: [], False: []}

    def most_different(self, result: Result, rules: dict[str, Rule]) -> Iterator[DecisionCheck]:
        """Yield a check for each row whose boxes or joints are among the furthest apart so far."""
        largest = self._largest_ratios[result.sample]  # In ascending order.
        for deviation in result.deviations:
            name = deviation.output
            can_be_drawn = name in rules and isinstance(rules[name].decider, _DRAWABLE_DECISIONS)
            if not (can_be_drawn and deviation.agreement.total):
                continue
            for row, ratio in enumerate(deviation.row_ratios[: result.shape["batch"]]):
                if len(largest) < MOST_DRAWN or ratio > largest[0]:
                    largest[:] = sorted([*largest, ratio])[-MOST_DRAWN:]
                    yield DecisionCheck(name, [row], "", "", ratio, "apart", case=result.id)

    def flipped_or_close(self, result: Result) -> Iterator[DecisionCheck]:
        """Yield the result's decisions that are among the first flips, or the closest so far."""
        is_sample = result.sample
        tally = result.agreement
        if self._flipped_rows[is_sample] < KEPT_CHECKS:
            yield from tally.flipped
        self._flipped_rows[is_sample] += len({check.index[0] for check in tally.flipped})
        margins = [check.margin or 0 for check in tally.closest]
        least_margins = sorted([*self._least_margins[is_sample], *margins])[:KEPT_CHECKS]
        self._least_margins[is_sample] = least_margins
        for check, margin in zip(tally.closest, margins):
            if margin <= least_margins[-1]:
                yield check


def caption(sample: Any) -> str:
    """Return the start of a sample's text, or its file's folder and name. Arrays have none."""
    if isinstance(sample, dict) and any(isinstance(part, np.ndarray) for part in sample.values()):
        return ""
    is_pair = isinstance(sample, list | tuple) and len(sample) == 2
    parts = sample if is_pair else [sample]
    texts = []
    for part in parts:
        if isinstance(part, Path):
            texts.append("/".join(part.parts[-2:]))
        elif isinstance(part, str | dict):
            texts.append(str(part))
    text = " | ".join(texts)
    if len(text) > _CAPTION_LETTERS:
        return text[:_CAPTION_LETTERS] + "..."
    return text


def shown_row(
    check: DecisionCheck,
    case: Case,
    batch: Batch,
    sides: list[Arrays],
    facts: Facts,
    rules: dict[str, Rule],
) -> ShownRow:
    """Return the row of the batch that a decision was made on, as the page shows it.

    `sides` are PyTorch's outputs and the file's. Both are drawn on a picture where they differ.
    """
    # An output that is a flat list has an index that is no row.
    row = check.index[0] if check.index[0] < len(batch.rows) else 0
    if len(case.inputs):
        text = caption(case.inputs[row % len(case.inputs)])
    else:
        text = caption(f"generated: {case.content}")
    picture = _picture_of_row(batch, row, facts, rules, check.output)
    if picture is None:
        return ShownRow(check.case, row, text)

    # The task has normalised the pixels in its own way, so their range is stretched to a byte's.
    levels = (picture - picture.min()) / (np.ptp(picture) or 1) * 255
    height, width = picture.shape[:2]
    image = _thumbnail(np.broadcast_to(levels, (height, width, 3)), "BILINEAR")
    overlays = []
    if check.outcome in ("flip", "apart"):
        for outputs in sides:
            overlay = _overlay(check.output, row, outputs, (width, height), facts.labels, rules)
            if overlay:
                overlays.append(overlay)
    difference = _DIFFERENCE_OF_A_FLIP if check.outcome == "flip" else (check.margin or 0)
    uri = _data_uri(image, "jpeg")
    return ShownRow(check.case, row, text, uri, image.size, overlays, difference)


def _picture_of_row(
    batch: Batch, row: int, facts: Facts, rules: dict[str, Rule], output: str
) -> np.ndarray | None:
    """Return a row of the first input as [height, width, channels], or None if it is no picture."""
    name, pixels = next(iter(batch.inputs.items()))
    if pixels.ndim != 4:
        return None
    channels_first = pixels.shape[1] in _CHANNEL_COUNTS
    channels_last = pixels.shape[3] in _CHANNEL_COUNTS
    axes = facts.inputs[name].axes
    if not ((channels_first or channels_last) and has_batch(axes)):
        return None
    # A detector with a mask places its boxes within the unpadded part, and any other in the whole.
    if facts.has_mask and isinstance(rules[output].decider, ObjectsDecision):
        picture = pixels[(row, *batch.live_part(axes, row))]
    else:
        picture = pixels[row]
    if channels_first:
        picture = np.moveaxis(picture, 0, -1)
    return np.nan_to_num(picture).astype(float)


def labelled_picture(sample: Sample, label: Any) -> ShownLabel:
    """Return a sample's picture with its label, which is a packed mask or a list of boxes."""
    from PIL import Image

    picture = read_picture(sample.value, "RGB")
    if sample.truth and sample.truth.drawn_on not in (None, picture.size[::-1]):
        with Image.open(sample.value) as file:  # It was labelled without its EXIF turn.
            picture = file.convert("RGB")
    if isinstance(label, dict):
        overlay = Overlay([], _mask_uri(_colour_of(unpacked(label))))
    else:
        width, height = picture.size
        boxes = []
        for item in label:
            corners = np.divide(item["box"], (width, height, width, height))
            boxes.append(Box(corners.round(_DECIMALS).tolist(), item["label"], None))
        overlay = Overlay(boxes, "")
    image = _thumbnail(np.asarray(picture), "BILINEAR")
    return ShownLabel(caption(sample.value), "", _data_uri(image, "jpeg"), image.size, overlay)


def _overlay(
    name: str, row: int, outputs: Arrays, size: Any, labels: list[str], rules: dict[str, Rule]
) -> Overlay | None:
    """Return the boxes, joints or mask that one side's output gives for a row, or else None.

    `size` is the picture's (width, height).
    """
    classes_last = as_decided(outputs, outputs, {}, rules)[0]
    decision = rules[name].decider
    if isinstance(decision, ObjectsDecision):
        return _objects_overlay(decision, classes_last, row, size, labels)
    if isinstance(decision, KeypointsDecision):
        joints = decision.joints(outputs[name][row])[:, :2]
        heatmap_size = decision.heatmap_size(outputs[name][row])
        shares = joints / (size if heatmap_size is None else heatmap_size)
        return Overlay([], "", shares.round(_DECIMALS).tolist())
    is_segmentation = classes_last[name].ndim == 4 and rules[name].class_axis is not None
    if not is_segmentation:
        return None
    scores = classes_last[name][row]
    if scores.shape[-1] > 1:
        classes = scores.argmax(-1)
    else:
        classes = np.where(scores[..., 0] > getattr(decision, "level", 0), 1, 0)
    return Overlay([], _mask_uri(_colour_of(classes)))


def _objects_overlay(
    decision: ObjectsDecision, outputs: Arrays, row: int, size: Any, labels: list[str]
) -> Overlay:
    """Return a detector's first few objects in one row, with any joints and masks of theirs."""
    objects = decision.reported(outputs, row)
    objects = objects.take(np.arange(min(len(objects.score), _MOST_BOXES)))
    is_in_pixels = objects.box[:, :4].max(initial=0) > LEAST_PIXELS
    picture_sides = np.array(size if is_in_pixels else (1, 1))
    boxes = []
    joints = []
    for item in decision.described(outputs, objects, labels):
        # A box may reach past the picture, but by no more than the picture's own size.
        corners = (item["box"] / np.tile(picture_sides, 2)).clip(-1, 2).round(_DECIMALS).tolist()
        degrees = round(float(np.degrees(item.get("angle", 0))), 1)
        boxes.append(Box(corners, str(item["label"]), item["score"], degrees))
        keypoints = np.array(item.get("keypoints", np.zeros((0, 2))))
        joints += (keypoints[visible(keypoints), :2] / picture_sides).round(_DECIMALS).tolist()
    if not decision.masks:
        return Overlay(boxes, "", joints)

    height, width = outputs[decision.prototypes].shape[2:]
    colours = np.zeros((height, width, 3))
    top_lefts = (objects.box[:, :2] / decision.mask_stride).clip(min=0).round().astype(int)
    mask_logits = decision.mask_logits(outputs, objects)
    for (left, top), class_number, logits in zip(top_lefts, objects.kind, mask_logits):
        rows, columns = np.nonzero(logits > 0)
        colours[rows + top, columns + left] = _colour_of(class_number)
    return Overlay(boxes, _mask_uri(colours), joints)


def _colour_of(classes: Any) -> np.ndarray:
    """Return the RGB colour of a class's number, or of each in an array."""
    return _PALETTE[classes % len(_PALETTE)]


def _mask_uri(colours: np.ndarray) -> str:
    return _data_uri(_thumbnail(colours, "NEAREST"), "png")


def _thumbnail(pixels: np.ndarray, resampling: str) -> Any:
    """Return RGB pixels as a PIL image that fits the page. `resampling` names PIL's filter."""
    from PIL import Image, ImageOps

    image = Image.fromarray(pixels.astype(np.uint8))
    side = _THUMBNAIL_SIDE
    return ImageOps.contain(image, (side, side), Image.Resampling[resampling])


def _data_uri(image: Any, image_format: str) -> str:
    stream = io.BytesIO()
    image.save(stream, image_format)
    return f"data:image/{image_format};base64,{base64.b64encode(stream.getvalue()).decode()}"
