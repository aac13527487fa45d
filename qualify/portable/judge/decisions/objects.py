"""The same objects: matched by overlap and class, in any order."""

from __future__ import annotations

import re
from typing import Any, Iterator, Sequence

import numpy as np

from ...arrays import Arrays
from ..boxes import Detections, corners, order_of, suppressed
from ..constants import (
    ALIKE,
    FINEST_TIE,
    HUGE,
    MARGIN,
    MOST_POSITIONS,
    OBJECT_CLASS_AGREEMENT,
    SAME_JOINT,
    STANDARD_ERRORS,
    USUAL_NMS,
    USUAL_OBJECTS,
    USUAL_OVERLAP,
    USUAL_SCORE,
    WIDEST_TIE,
)
from ..decision import DecisionChecks, labelled
from ..details import joint_rulings, mask_rulings, together
from ..joint import Closeness, Joined, JointDecision
from ..matching import MatchThresholds, match

_SOURCE = re.compile(r"(.*?)(?:\[(-?\d*)(:?)(-?\d*)\])?")
_CHOICES = {"box_format": ("xyxy", "cxcywh", "xywh"), "activation": (None, "sigmoid", "softmax")}


def _parsed(source: str) -> tuple[str, slice]:
    name, start, colon, end = _SOURCE.fullmatch(source).groups("")  # type: ignore[union-attr]
    if start and not colon:
        return name, slice(int(start), int(start) + 1 or None)
    return name, slice(int(start) if start else None, int(end) if end else None)


class ObjectsDecision(JointDecision):
    # Each source is an output, or a part of one along its class axis, as in "pred[0:4]".
    boxes = "boxes"
    scores = "scores"  # One for each class, or with `classes`, one in all.
    classes = ""
    objectness = ""  # A factor on the scores.
    rows = ""  # For a flat list: each object's place in the batch.
    count = ""  # For padded lists: how many objects each row has.
    angle = ""  # For oriented boxes: the turn about the centre, in radians.
    keypoints = ""  # Each joint's x and y in pixels and, if `joint_size` is 3, its score.
    joint_size = 3
    pixels = SAME_JOINT  # How far a joint may move.
    masks = ""  # For instance masks: each object's weights on `prototypes`.
    prototypes = ""  # An output of [batch, weights, height, width].
    mask_stride = 4  # Pixels in one cell of that.
    box_format = "xyxy"
    activation: str | None = None  # What is still to be applied to the scores.
    background: int | None = None  # The column that means "no object".
    threshold = USUAL_SCORE
    overlap = USUAL_OVERLAP
    nms: float | None = None  # The overlap at which the model has suppressed boxes.
    # For a metric: the overlap at which a caller suppresses a raw head's boxes, if it does so.
    nms_after: float | None = USUAL_NMS
    most = USUAL_OBJECTS  # For a metric: how many objects a caller keeps of one picture.
    # As in Ultralytics: predictions are suppressed, and mAP is worked out as its val() does it.
    is_yolo = False

    class_mark = OBJECT_CLASS_AGREEMENT

    @property
    def needs_decision_checks(self) -> bool:  # type: ignore[override]
        return self.nms is not None or self.is_yolo

    @property
    def least_scale(self) -> float:  # type: ignore[override]
        return 0.0 if self.activation else self.threshold / ALIKE  # Far below, no score matters.

    @property
    def _columns(self) -> list[str]:
        own = self.boxes, self.scores, self.classes, self.objectness, self.rows
        return [*filter(None, (*own, self.angle, self.keypoints, self.masks))]

    @property
    def reads(self) -> list[str]:
        sources = (*self._columns, self.count, self.prototypes)
        return [*dict.fromkeys(_parsed(source)[0] for source in sources if source)]

    def _tables(self, outputs: Arrays) -> tuple[tuple[int, ...], Arrays]:
        """The leading axes, and each output with one line for each entry."""
        lead, tables = outputs[_parsed(self.boxes)[0]].shape[:-1], {}
        for name, _ in map(_parsed, self._columns):
            values = outputs[name]
            if values.shape[: len(lead)] != lead or len(lead) not in (1, 2):
                raise ValueError(f"{name} has shape {list(values.shape)}, and boxes {[*lead, 4]}")
            tables[name] = values.reshape(
                int(np.prod(lead)), int(np.prod(values.shape[len(lead) :]))
            )
        return lead, tables

    def detections(self, outputs: Arrays) -> Detections:
        """Every entry that is not padding, whatever its score."""
        return self._scored(outputs)[0]

    def reported(self, outputs: Arrays, row: int, least_score: float | None = None) -> Detections:
        """One row's objects as a caller's post-processing leaves them, the best first.

        A metric gives a `least_score`. Without one they are those at the decision's threshold.
        """
        found, scores = self._scored(outputs)
        found = found.take(found.row == row)
        is_raw = self.nms is None and not self.classes
        has_rival_classes = self.activation == "softmax" or self.background is not None
        by_class = self.nms_after is None and not has_rival_classes
        by_class |= self.is_yolo and least_score is not None
        least_score = self.threshold if least_score is None else least_score
        if is_raw and by_class:
            # As RT-DETR ranks them: an entry is an object of each class that scores well.
            entries, kinds = np.nonzero(scores[found.place] >= least_score)
            found = found.take(entries)
            found = found._replace(score=scores[found.place, kinds], kind=kinds)
        found = found.take(found.score >= least_score)
        found = found.take(np.argsort(-found.score, kind="stable"))
        if is_raw and self.nms_after is not None:
            return suppressed(found, self.nms_after, self.most)
        return found.take(np.arange(min(len(found.score), self.most)))

    def _scored(self, outputs: Arrays) -> tuple[Detections, np.ndarray]:
        """The detections, and by their place, each one's score for every class."""
        lead, tables = self._tables(outputs)
        for key, choices in _CHOICES.items():
            if getattr(self, key) not in choices:
                raise ValueError(f"{key} must be one of {choices}")

        def part(source: str) -> np.ndarray:
            name, columns = _parsed(source)
            return np.nan_to_num(tables[name][:, columns].astype(np.float64), False, 0, HUGE, -HUGE)

        boxes, scores = part(self.boxes), self._activated(part(self.scores))
        if boxes.shape[1] != 4 or not scores.shape[1]:
            widths = f"{boxes.shape[1]} coordinates and {scores.shape[1]} scores"
            raise ValueError(f"{self.boxes} and {self.scores} give each object {widths}")
        if self.objectness:
            scores = scores * self._activated(part(self.objectness))
        if self.background is not None:
            scores[:, self.background] = 0
        place, best = np.arange(len(boxes)), np.sort(scores, axis=1)[:, ::-1]
        row = part(self.rows)[:, 0].astype(int) if self.rows else place // max(lead[-1], 1)
        kind = part(self.classes)[:, 0].round().astype(int) if self.classes else scores.argmax(1)
        ahead = best[:, 0] - best[:, 1] if best.shape[1] > 1 else np.full(len(best), np.inf)
        boxes = corners(boxes, self.box_format)
        if self.angle:
            boxes = np.column_stack([boxes, part(self.angle)[:, 0]])
        found = Detections(place, row, boxes, best[:, 0], kind, ahead)
        if self.count:
            found = found.take(place % max(lead[-1], 1) < outputs[self.count].ravel()[row])
        return found, scores

    def _activated(self, scores: np.ndarray) -> np.ndarray:
        if self.activation == "softmax":
            return np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
        return (1 + np.tanh(scores / 2)) / 2 if self.activation else scores

    def predict_rows(
        self, outputs: Arrays, valid: Arrays, rows: int, labels: Sequence[str]
    ) -> list[Any]:
        if self.is_yolo:
            return [self.described(outputs, self.reported(outputs, r), labels) for r in range(rows)]
        found = self.detections(outputs)
        found = found.take(np.argsort(-found.score, kind="stable"))
        found = found.take(found.score >= self.threshold)
        return [self.described(outputs, found.take(found.row == r), labels) for r in range(rows)]

    def described(self, outputs: Arrays, found: Detections, labels: Sequence[str]) -> list[Any]:
        """Each object as a dict of plain data."""
        columns = {
            "label": labelled(found.kind, labels),
            "score": found.score.tolist(),
            "box": found.box[:, :4].tolist(),
        }
        if self.angle:
            columns["angle"] = found.box[:, 4].tolist()
        if self.keypoints:
            columns["keypoints"] = self._joints(outputs, found.place).tolist()
        return [dict(zip(columns, values)) for values in zip(*columns.values())]

    def _part(self, outputs: Arrays, source: str, places: np.ndarray) -> np.ndarray:
        name, columns = _parsed(source)
        return np.nan_to_num(self._tables(outputs)[1][name][places][:, columns].astype(float))

    def _joints(self, outputs: Arrays, places: np.ndarray) -> np.ndarray:
        numbers = self._part(outputs, self.keypoints, places)
        return numbers.reshape(len(places), numbers.shape[1] // self.joint_size, self.joint_size)

    def mask_logits(self, outputs: Arrays, found: Detections) -> list[np.ndarray]:
        """Each object's mask within its box, in the cells of the prototypes."""
        logits = []
        weights = self._part(outputs, self.masks, found.place)
        for own, row, box in zip(weights, found.row, found.box / self.mask_stride):
            left, top, right, bottom = np.clip(box[:4], 0, HUGE**0.5).round().astype(np.int64)
            logits.append(
                np.tensordot(own, outputs[self.prototypes][row, :, top:bottom, left:right], 1)
            )
        return logits

    def worded(self, choice: Any, labels: Sequence[str]) -> str:
        def name(found: re.Match[str]) -> str:
            return labels[int(found[1])] if int(found[1]) < len(labels) else found[0]

        return re.sub(r"^class (\d+)", name, choice)

    def join(self, wanted: Arrays, got: Arrays, valid: Arrays, close: Closeness) -> Joined:
        (lead, ours), (their_lead, theirs) = self._tables(wanted), self._tables(got)
        for name in ours:
            rows_differ = lead[:-1] != their_lead[:-1] or (self.nms is None and lead != their_lead)
            if rows_differ or ours[name].shape[1] != theirs[name].shape[1]:
                shapes = f"{list(got[name].shape)}; PyTorch gives {list(wanted[name].shape)}"
                raise ValueError(f"{name} has shape {shapes}")
        moved = WIDEST_TIE if close.rated else STANDARD_ERRORS * close.rtol
        band = float(np.clip(moved, FINEST_TIE, WIDEST_TIE))
        thresholds = MatchThresholds(
            self.threshold, self.overlap, self.nms, min(band, self.threshold / MARGIN), 2 * band
        )
        expected, actual = self.detections(wanted), self.detections(got)
        if self.count and self._counts_right(wanted, expected) > self._counts_right(got, actual):
            counts = (side[self.count].ravel().tolist() for side in (got, wanted))
            told = "{} is {}, which takes in padding; PyTorch's is {}"
            raise ValueError(told.format(self.count, *counts))
        decision_checks, pairs = match(expected, actual, thresholds, coarse=band > FINEST_TIE)
        if lead[1:] and lead == their_lead:
            decision_checks.place[:, 1] %= max(lead[1], 1)
        if self.nms is None:
            pairs, usual = self._every_entry(ours, theirs, lead[-1]), {}
        else:
            if (
                self.nms >= 1
            ):  # Nothing was suppressed, so the list's tail is the best of the noise.
                pairs = pairs[
                    np.isin(pairs[:, 0], expected.place[expected.score >= self.threshold])
                ]
            usual = self._usual(ours, expected, wanted, len(lead))
            for name, table in theirs.items():
                if not np.isfinite(table[actual.place]).all():
                    raise ValueError(f"{name} holds values that are not finite")
        details = list(self._details(wanted, got, (expected, actual), pairs, band))
        ordered, counted = dict(wanted), {name: np.array(False) for name in wanted}
        if self.prototypes:
            ordered[self.prototypes] = got[self.prototypes]
            counted[self.prototypes] = valid[self.prototypes]
        for name, table in theirs.items():
            values, kept = np.zeros(ours[name].shape, table.dtype), np.zeros(ours[name].shape, bool)
            values[pairs[:, 0]], kept[pairs[:, 0]] = table[pairs[:, 1]], True
            # Rounding may keep a neighbour with the same box, and other numbers beside it.
            for source in (self.angle, self.keypoints, self.masks):
                if _parsed(source)[0] == name and self.nms is not None and band > FINEST_TIE:
                    kept[:, _parsed(source)[1]] = False
            ordered[name] = values.reshape(wanted[name].shape)
            counted[name] = kept.reshape(wanted[name].shape) & valid[name]
        return Joined(together(decision_checks, *details), ordered, counted, usual)

    def _details(
        self,
        wanted: Arrays,
        got: Arrays,
        sides: tuple[Detections, Detections],
        pairs: np.ndarray,
        band: float,
    ) -> Iterator[DecisionChecks]:
        """The rulings on the joints and masks of the objects that stand for each other."""
        if not (self.keypoints or self.masks):
            return
        pairs = pairs[np.isin(pairs[:, 0], sides[0].place) & np.isin(pairs[:, 1], sides[1].place)]
        ours, theirs = (
            side.take(np.searchsorted(side.place, own)) for side, own in zip(sides, pairs.T)
        )
        is_judged = ours.score >= self.threshold
        if self.nms is not None:  # A box that has moved may be a neighbour's, with its own joints.
            is_judged &= np.abs(ours.box - theirs.box)[:, :4].max(axis=1) <= self.pixels / 2
        chosen = np.flatnonzero(is_judged)[:MOST_POSITIONS]
        ours, theirs = ours.take(chosen), theirs.take(chosen)
        places = np.column_stack([ours.row, ours.place % max(self._tables(wanted)[0][-1], 1)])
        if self.keypoints:
            joints = self._joints(wanted, ours.place), self._joints(got, theirs.place)
            yield joint_rulings(places, *joints, self.pixels, band)
        if self.masks and wanted[self.prototypes].shape == got[self.prototypes].shape:
            in_our_boxes = ours._replace(place=theirs.place)
            logits = self.mask_logits(wanted, ours), self.mask_logits(got, in_our_boxes)
            yield mask_rulings(places, *logits, band)

    def _counts_right(self, outputs: Arrays, found: Detections) -> bool:
        return bool(np.abs(outputs[self.count].astype(float)).sum() == (found.score > 0).sum())

    @staticmethod
    def _every_entry(ours: Arrays, theirs: Arrays, each: int) -> np.ndarray:
        """Raw outputs are compared whole, with the entries of each row in PyTorch's order."""
        sides: tuple[list[np.ndarray], ...] = ([], [])
        for name in ours:
            both = [
                np.nan_to_num(side[name].astype(float)).clip(-HUGE, HUGE) for side in (ours, theirs)
            ]
            largest = np.maximum(np.abs(both[0]).max(axis=0, initial=0), 2 * WIDEST_TIE)
            unit = largest * both[0].shape[1] ** 0.5
            for side, table in zip(sides, both):
                side.append(table / unit)
        wanted, got = (np.concatenate(side, axis=1) for side in sides)
        order = np.arange(len(wanted))
        for at in range(0, len(wanted), max(each, 1)):
            order[at : at + each] = at + order_of(wanted[at : at + each], got[at : at + each])
        return np.stack([np.arange(len(order)), order], axis=1)

    def _usual(
        self, tables: Arrays, found: Detections, outputs: Arrays, lead: int
    ) -> dict[str, list[float]]:
        """A coordinate near zero is as uncertain as the largest, and a score is at most 1."""
        sizes = {name: np.ones(table.shape[1]) for name, table in tables.items()}
        for name, columns in map(_parsed, filter(None, (self.keypoints, self.masks))):
            largest = np.abs(tables[name][:, columns]).max(axis=0, initial=0)
            sizes[name][columns] = np.where(largest > 1, largest.max(), 1)
        name, columns = _parsed(self.boxes)
        sizes[name][columns] = np.abs(found.box[:, :4]).max(initial=0) or 1
        return {n: own.tolist() if outputs[n].ndim > lead else [1.0] for n, own in sizes.items()}
