"""The decision "objects": a detector must find the same objects, in any order.

Detectors lay their outputs out in many ways, so the settings of `ObjectsDecision` say where each
fact is. A *source* is an output's name, or some columns of one, as in "pred[0:4]". For YOLO's raw
head that is `boxes="pred[0:4]", scores="pred[4:]", box_format="cxcywh"`.

An *entry* is one candidate object in the outputs. The *leading axes* count the entries, and are
[batch, entries] or, for one flat list, [entries]. An entry's *place* is its index once those axes
are flattened, and a *table* is an output reshaped to [places, columns].

A *raw head* gives a fixed number of entries, most of them with low scores. A model that has done
non-maximum suppression (NMS) gives only its objects, so the two sides' lists may differ in length.
"""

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
from ..details import concatenated, joint_checks, mask_checks
from ..joint import Closeness, Joined, JointDecision
from ..matching import MatchThresholds, match

_SOURCE = re.compile(r"(.*?)(?:\[(-?\d*)(:?)(-?\d*)\])?")
_CHOICES = {"box_format": ("xyxy", "cxcywh", "xywh"), "activation": (None, "sigmoid", "softmax")}


def _parse_source(source: str) -> tuple[str, slice]:
    """Return the output's name and the columns of a source: "pred", "pred[4]" or "pred[0:4]"."""
    name, start, colon, end = _SOURCE.fullmatch(source).groups("")  # type: ignore[union-attr]
    if start and not colon:
        column = int(start)
        return name, slice(column, None if column == -1 else column + 1)
    return name, slice(int(start) if start else None, int(end) if end else None)


class ObjectsDecision(JointDecision):
    """Two objects agree if they have the same class and their boxes overlap enough."""

    # The sources. Those that a model does not have are empty.
    boxes = "boxes"
    scores = "scores"  # One for each class, or with `classes`, one in all.
    classes = ""  # Each object's class, where the model has chosen it already.
    objectness = ""  # A factor on the scores.
    rows = ""  # For a flat list: the index in the batch of each object's picture.
    count = ""  # For padded lists: how many objects each row has.
    angle = ""  # For oriented boxes: the turn about the centre, in radians.
    keypoints = ""  # Each joint's x and y in pixels and, if `joint_size` is 3, its score.
    masks = ""  # For instance masks: each object's weights on `prototypes`.
    prototypes = ""  # An output of [batch, weights, height, width].

    # How the sources are read.
    joint_size = 3
    mask_stride = 4  # Pixels in one cell of `prototypes`.
    box_format = "xyxy"
    activation: str | None = None  # What is still to be applied to the scores.
    background: int | None = None  # The column that means "no object".
    nms: float | None = None  # The overlap at which the model has suppressed boxes, if it has.

    # When two sides agree.
    threshold = USUAL_SCORE  # The least score of an object.
    overlap = USUAL_OVERLAP  # The least intersection over union of two boxes that match.
    pixels = SAME_JOINT  # How far a joint may move.
    least_class_agreement = OBJECT_CLASS_AGREEMENT

    # For a metric: the overlap at which a caller suppresses a raw head's boxes, if it does so.
    nms_after: float | None = USUAL_NMS
    most = USUAL_OBJECTS  # For a metric: how many objects a caller keeps of one picture.
    # As in Ultralytics: predictions are suppressed, and mAP is worked out as its val() does it.
    is_yolo = False

    @property
    def needs_decision_checks(self) -> bool:  # type: ignore[override]
        return self.nms is not None or self.is_yolo

    @property
    def least_scale(self) -> float:  # type: ignore[override]
        # Far below the threshold, no score matters. That does not hold for logits.
        return 0.0 if self.activation else self.threshold / ALIKE

    @property
    def reads(self) -> list[str]:
        sources = (*self._entry_sources, self.count, self.prototypes)
        names = [_parse_source(source)[0] for source in sources if source]
        return list(dict.fromkeys(names))

    # Reading the objects of one side.

    def detections(self, outputs: Arrays) -> Detections:
        """Return every entry of the batch that is not padding, whatever its score."""
        detections, _ = self._detections_and_scores(outputs)
        return detections

    def reported(self, outputs: Arrays, row: int, least_score: float | None = None) -> Detections:
        """Return one row's objects as a caller's post-processing leaves them, the best first.

        A metric gives a `least_score`. Without one they are those at the decision's threshold.
        """
        objects, class_scores = self._detections_and_scores(outputs)
        objects = objects.take(objects.row == row)
        is_raw = self.nms is None and not self.classes
        has_rival_classes = self.activation == "softmax" or self.background is not None
        ranks_like_rt_detr = self.nms_after is None and not has_rival_classes
        is_yolo_metric = self.is_yolo and least_score is not None
        if least_score is None:
            least_score = self.threshold
        if is_raw and (ranks_like_rt_detr or is_yolo_metric):
            # An entry is then an object of each class that scores well, and not only of its best.
            entries, class_ids = np.nonzero(class_scores[objects.place] >= least_score)
            objects = objects.take(entries)
            objects = objects._replace(score=class_scores[objects.place, class_ids], kind=class_ids)
        objects = objects.take(objects.score >= least_score)
        objects = objects.take(np.argsort(-objects.score, kind="stable"))
        if is_raw and self.nms_after is not None:
            return suppressed(objects, self.nms_after, self.most)
        return objects.take(np.arange(min(len(objects.score), self.most)))

    def predict_rows(
        self, outputs: Arrays, valid: Arrays, rows: int, labels: Sequence[str]
    ) -> list[Any]:
        """Return for each row a list of its objects at the threshold, the best first."""
        if self.is_yolo:
            by_row = [self.reported(outputs, row) for row in range(rows)]
        else:
            objects = self.detections(outputs)
            objects = objects.take(np.argsort(-objects.score, kind="stable"))
            objects = objects.take(objects.score >= self.threshold)
            by_row = [objects.take(objects.row == row) for row in range(rows)]
        return [self.described(outputs, in_row, labels) for in_row in by_row]

    def described(self, outputs: Arrays, objects: Detections, labels: Sequence[str]) -> list[Any]:
        """Return each object as a dict with its label, score and box, and any angle or joints."""
        columns = {
            "label": labelled(objects.kind, labels),
            "score": objects.score.tolist(),
            "box": objects.box[:, :4].tolist(),
        }
        if self.angle:
            columns["angle"] = objects.box[:, 4].tolist()
        if self.keypoints:
            columns["keypoints"] = self._joints(outputs, objects.place).tolist()
        return [dict(zip(columns, values)) for values in zip(*columns.values())]

    def mask_logits(self, outputs: Arrays, objects: Detections) -> list[np.ndarray]:
        """Return the logits of each object's mask within its box, in the prototypes' cells."""
        logits = []
        all_weights = self._values_at(outputs, self.masks, objects.place)
        for weights, row, box in zip(all_weights, objects.row, objects.box / self.mask_stride):
            # The upper bound keeps a wild coordinate within int64.
            left, top, right, bottom = np.clip(box[:4], 0, HUGE**0.5).round().astype(np.int64)
            prototypes = outputs[self.prototypes][row, :, top:bottom, left:right]
            logits.append(np.tensordot(weights, prototypes, 1))
        return logits

    def worded(self, choice: Any, labels: Sequence[str]) -> str:
        """Return an object's description with a label in place of its leading "class 3"."""

        def label(numbered_class: re.Match[str]) -> str:
            class_id = int(numbered_class[1])
            return labels[class_id] if class_id < len(labels) else numbered_class[0]

        return re.sub(r"^class (\d+)", label, choice)

    @property
    def _entry_sources(self) -> list[str]:
        """The model's sources that have values for each entry."""
        sources = (
            self.boxes,
            self.scores,
            self.classes,
            self.objectness,
            self.rows,
            self.angle,
            self.keypoints,
            self.masks,
        )
        return [source for source in sources if source]

    def _tables(self, outputs: Arrays) -> tuple[tuple[int, ...], Arrays]:
        """Return the sizes of the leading axes, and by name each output as [places, columns]."""
        boxes_output, _ = _parse_source(self.boxes)
        leading = outputs[boxes_output].shape[:-1]
        tables = {}
        for source in self._entry_sources:
            name, _ = _parse_source(source)
            shape = outputs[name].shape
            if shape[: len(leading)] != leading or len(leading) not in (1, 2):
                raise ValueError(f"{name} has shape {list(shape)}, and boxes {[*leading, 4]}")
            places = int(np.prod(leading))
            columns = int(np.prod(shape[len(leading) :]))
            tables[name] = outputs[name].reshape(places, columns)
        return leading, tables

    def _detections_and_scores(self, outputs: Arrays) -> tuple[Detections, np.ndarray]:
        """Return the entries that are not padding, and all the scores as [places, classes]."""
        leading, tables = self._tables(outputs)
        for setting, choices in _CHOICES.items():
            if getattr(self, setting) not in choices:
                raise ValueError(f"{setting} must be one of {choices}")

        def read(source: str) -> np.ndarray:
            name, columns = _parse_source(source)
            values = tables[name][:, columns].astype(np.float64)
            return np.nan_to_num(values, copy=False, nan=0, posinf=HUGE, neginf=-HUGE)

        boxes = read(self.boxes)
        scores = self._activated(read(self.scores))
        if boxes.shape[1] != 4 or not scores.shape[1]:
            widths = f"{boxes.shape[1]} coordinates and {scores.shape[1]} scores"
            raise ValueError(f"{self.boxes} and {self.scores} give each object {widths}")
        if self.objectness:
            scores = scores * self._activated(read(self.objectness))
        if self.background is not None:
            scores[:, self.background] = 0

        place = np.arange(len(boxes))
        entries_a_row = max(leading[-1], 1)
        row = read(self.rows)[:, 0].astype(int) if self.rows else place // entries_a_row
        if self.classes:
            class_ids = read(self.classes)[:, 0].round().astype(int)
        else:
            class_ids = scores.argmax(1)
        ranked = np.sort(scores, axis=1)[:, ::-1]
        lead = ranked[:, 0] - ranked[:, 1] if ranked.shape[1] > 1 else np.full(len(ranked), np.inf)
        boxes = corners(boxes, self.box_format)
        if self.angle:
            boxes = np.column_stack([boxes, read(self.angle)[:, 0]])
        detections = Detections(place, row, boxes, ranked[:, 0], class_ids, lead)
        if self.count:
            detections = detections.take(place % entries_a_row < outputs[self.count].ravel()[row])
        return detections, scores

    def _activated(self, scores: np.ndarray) -> np.ndarray:
        """Return the scores after `activation`, computed so that nothing overflows."""
        if self.activation == "softmax":
            return np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
        if self.activation == "sigmoid":
            return (1 + np.tanh(scores / 2)) / 2
        return scores

    def _values_at(self, outputs: Arrays, source: str, places: np.ndarray) -> np.ndarray:
        """Return a source's values for the entries at these places, as finite floats."""
        name, columns = _parse_source(source)
        _, tables = self._tables(outputs)
        return np.nan_to_num(tables[name][places][:, columns].astype(float))

    def _joints(self, outputs: Arrays, places: np.ndarray) -> np.ndarray:
        """Return the joints of the entries at these places, as [entries, joints, joint_size]."""
        numbers = self._values_at(outputs, self.keypoints, places)
        return numbers.reshape(len(places), numbers.shape[1] // self.joint_size, self.joint_size)

    # Comparing the two sides. `pairs` is always [pairs, 2]: the place of one of PyTorch's entries,
    # and that of the file's entry which stands for it.

    def join(self, wanted: Arrays, got: Arrays, valid: Arrays, close: Closeness) -> Joined:
        """Match the two sides' objects, and put the file's entries in the order of PyTorch's."""
        leading, wanted_tables = self._tables(wanted)
        got_leading, got_tables = self._tables(got)
        # After suppression the number of entries may differ, but never the size of the batch.
        leading_fits = leading == got_leading or (
            self.nms is not None and leading[:-1] == got_leading[:-1]
        )
        for name in wanted_tables:
            if not leading_fits or wanted_tables[name].shape[1] != got_tables[name].shape[1]:
                shapes = f"{list(got[name].shape)}; PyTorch gives {list(wanted[name].shape)}"
                raise ValueError(f"{name} has shape {shapes}")

        band = _score_band(close)
        coarse = band > FINEST_TIE  # Whether the file rounds more than FP32 does.
        thresholds = MatchThresholds(
            threshold=self.threshold,
            overlap=self.overlap,
            nms=self.nms,
            band=min(band, self.threshold / MARGIN),
            leeway=2 * band,
        )
        expected = self.detections(wanted)
        actual = self.detections(got)
        self._check_count(wanted, got, expected, actual)
        checks, pairs = match(expected, actual, thresholds, coarse)
        if len(leading) > 1 and leading == got_leading:
            checks.place[:, 1] %= max(leading[1], 1)  # From a place to an index within the row.

        if self.nms is None:
            pairs = _pair_every_entry(wanted_tables, got_tables, leading[-1])
            usual_sizes = {}
        else:
            if self.nms >= 1:
                # Nothing was suppressed, so the list's tail is only the best of the noise.
                above_threshold = expected.place[expected.score >= self.threshold]
                pairs = pairs[np.isin(pairs[:, 0], above_threshold)]
            usual_sizes = self._usual_sizes(wanted_tables, expected, wanted, len(leading))
            # Only paired entries have their values compared, so a NaN in another would go unseen.
            for name, table in got_tables.items():
                if not np.isfinite(table[actual.place]).all():
                    raise ValueError(f"{name} holds values that are not finite")

        details = list(self._check_joints_and_masks(wanted, got, expected, actual, pairs, band))
        ordered, compared = self._in_wanted_order(wanted, got, valid, pairs, coarse)
        return Joined(concatenated(checks, *details), ordered, compared, usual_sizes)

    def _check_count(
        self, wanted: Arrays, got: Arrays, expected: Detections, actual: Detections
    ) -> None:
        """Raise ValueError if the file's `count` takes in padding, and PyTorch's does not."""
        if not self.count:
            return
        wanted_is_right = self._counts_only_objects(wanted, expected)
        got_is_right = self._counts_only_objects(got, actual)
        if wanted_is_right and not got_is_right:
            got_counts = got[self.count].ravel().tolist()
            wanted_counts = wanted[self.count].ravel().tolist()
            raise ValueError(
                f"{self.count} is {got_counts}, which takes in padding; "
                f"PyTorch's is {wanted_counts}"
            )

    def _counts_only_objects(self, outputs: Arrays, detections: Detections) -> bool:
        """Return whether `count` adds up to the number of entries that have a positive score."""
        total = np.abs(outputs[self.count].astype(float)).sum()
        return bool(total == (detections.score > 0).sum())

    def _check_joints_and_masks(
        self,
        wanted: Arrays,
        got: Arrays,
        expected: Detections,
        actual: Detections,
        pairs: np.ndarray,
        band: float,
    ) -> Iterator[DecisionChecks]:
        """Yield the checks on the joints, and on the masks, of the objects that are paired."""
        if not (self.keypoints or self.masks):
            return
        # From here on, entry i of `expected` and entry i of `actual` are a pair.
        pairs = pairs[np.isin(pairs[:, 0], expected.place) & np.isin(pairs[:, 1], actual.place)]
        expected = expected.take(np.searchsorted(expected.place, pairs[:, 0]))
        actual = actual.take(np.searchsorted(actual.place, pairs[:, 1]))
        is_judged = expected.score >= self.threshold
        if self.nms is not None:  # A box that has moved may be a neighbour's, with its own joints.
            is_judged &= np.abs(expected.box - actual.box)[:, :4].max(axis=1) <= self.pixels / 2
        judged = np.flatnonzero(is_judged)[:MOST_POSITIONS]
        expected = expected.take(judged)
        actual = actual.take(judged)

        leading, _ = self._tables(wanted)
        indices = np.column_stack([expected.row, expected.place % max(leading[-1], 1)])
        if self.keypoints:
            wanted_joints = self._joints(wanted, expected.place)
            got_joints = self._joints(got, actual.place)
            yield joint_checks(indices, wanted_joints, got_joints, self.pixels, band)
        if self.masks and wanted[self.prototypes].shape == got[self.prototypes].shape:
            # Both masks are cut to PyTorch's box, so that they have the same cells.
            wanted_logits = self.mask_logits(wanted, expected)
            got_logits = self.mask_logits(got, expected._replace(place=actual.place))
            yield mask_checks(indices, wanted_logits, got_logits, band)

    def _in_wanted_order(
        self, wanted: Arrays, got: Arrays, valid: Arrays, pairs: np.ndarray, coarse: bool
    ) -> tuple[Arrays, Arrays]:
        """Return the file's outputs in PyTorch's shape and order, and masks of what to compare."""
        ordered = dict(wanted)
        compared = {name: np.array(False) for name in wanted}
        if self.prototypes:
            ordered[self.prototypes] = got[self.prototypes]
            compared[self.prototypes] = valid[self.prototypes]
        _, wanted_tables = self._tables(wanted)
        _, got_tables = self._tables(got)
        for name, got_table in got_tables.items():
            values = np.zeros(wanted_tables[name].shape, got_table.dtype)
            values[pairs[:, 0]] = got_table[pairs[:, 1]]
            is_compared = np.zeros(values.shape, bool)
            is_compared[pairs[:, 0]] = True
            if self.nms is not None and coarse:
                # Rounding may keep a neighbour with the same box, and other numbers beside it.
                for source in (self.angle, self.keypoints, self.masks):
                    source_output, columns = _parse_source(source)
                    if source_output == name:
                        is_compared[:, columns] = False
            ordered[name] = values.reshape(wanted[name].shape)
            compared[name] = is_compared.reshape(wanted[name].shape) & valid[name]
        return ordered, compared

    def _usual_sizes(
        self, tables: Arrays, detections: Detections, outputs: Arrays, leading_axes: int
    ) -> dict[str, list[float]]:
        """Return for each of PyTorch's tables the size that each column's error is measured by.

        A coordinate near zero is as uncertain as the largest, and a score is at most 1.
        """
        sizes = {name: np.ones(table.shape[1]) for name, table in tables.items()}
        for source in (self.keypoints, self.masks):
            if source:
                name, columns = _parse_source(source)
                largest = np.abs(tables[name][:, columns]).max(axis=0, initial=0)
                sizes[name][columns] = np.where(largest > 1, largest.max(), 1)
        name, columns = _parse_source(self.boxes)
        sizes[name][columns] = np.abs(detections.box[:, :4]).max(initial=0) or 1
        return {
            name: by_column.tolist() if outputs[name].ndim > leading_axes else [1.0]
            for name, by_column in sizes.items()
        }


def _score_band(close: Closeness) -> float:
    """Return how far a healthy file's rounding may move a score between 0 and 1."""
    likely_error = WIDEST_TIE if close.rated else STANDARD_ERRORS * close.rtol
    return float(np.clip(likely_error, FINEST_TIE, WIDEST_TIE))


def _pair_every_entry(wanted_tables: Arrays, got_tables: Arrays, entries_a_row: int) -> np.ndarray:
    """Return a pair of places for every entry of a raw head, whose values are all compared.

    Within each row, an entry is paired with the one that is most like it in all its columns.
    """
    wanted_parts = []
    got_parts = []
    for name in wanted_tables:
        wanted_table = _finite(wanted_tables[name])
        got_table = _finite(got_tables[name])
        # Each output weighs the same, however large its values are and however many it has.
        largest = np.maximum(np.abs(wanted_table).max(axis=0, initial=0), 2 * WIDEST_TIE)
        unit = largest * wanted_table.shape[1] ** 0.5
        wanted_parts.append(wanted_table / unit)
        got_parts.append(got_table / unit)
    wanted = np.concatenate(wanted_parts, axis=1)
    got = np.concatenate(got_parts, axis=1)
    order = np.arange(len(wanted))
    for start in range(0, len(wanted), max(entries_a_row, 1)):
        row = slice(start, start + entries_a_row)
        order[row] = start + order_of(wanted[row], got[row])
    return np.stack([np.arange(len(order)), order], axis=1)


def _finite(table: np.ndarray) -> np.ndarray:
    return np.nan_to_num(table.astype(float)).clip(-HUGE, HUGE)
