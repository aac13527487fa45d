"""The decision "keypoints": where each joint of a pose is, in pixels."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..constants import LEAST_PIXELS, SAME_JOINT
from ..decision import Decision, DecisionChecks, Pair
from ..details import joint_checks

_USUAL_CELL_PIXELS = 2 * SAME_JOINT  # A heatmap's stride, unless `scale` gives it.


class KeypointsDecision(Decision):
    """Two joints agree if they are within some pixels of each other.

    One row of the output is either a heatmap for each joint, whose peak is the joint's position,
    or the joints' coordinates, as [joints, 2 or 3] or as a flat list. Its shape tells which.
    """

    pixels = SAME_JOINT  # How far a joint may move.
    # Pixels in one cell of a heatmap, or in one unit of the coordinates: a number, or an x and a y.
    scale: float | Sequence[float] | None = None
    channels_last = False  # For heatmaps of [height, width, joints].
    joint_size = 2  # For a flat list of coordinates: 3 if each joint has a score too.

    def misfit(self, outputs: np.ndarray) -> str:
        """Return why the output is neither heatmaps nor coordinates in pixels, if it is not."""
        first_row = outputs[0]
        if self._are_heatmaps(first_row):
            return ""
        is_flat = first_row.ndim == 1 and first_row.size % self.joint_size == 0
        if not (is_flat or first_row.shape[-1:] in ((2,), (3,))):
            return "keypoints are heatmaps of [joints, height, width], or joints of 2 or 3 numbers"
        largest = max(np.abs(self._coordinates(row)[:, :2]).max(initial=0) for row in outputs)
        if self.scale is None and largest < LEAST_PIXELS:
            return "its coordinates are not in pixels. Give the decision scale=(width, height)"
        return ""

    def joints(self, row: np.ndarray) -> np.ndarray:
        """Return each joint's x and y in pixels, and its score if it has one."""
        if not self._are_heatmaps(row):
            return self._coordinates(row)
        cells, width = self._flattened(row)
        return np.column_stack([self._position_of(cells.argmax(-1), width), cells.max(-1)])

    def heatmap_size(self, row: np.ndarray) -> np.ndarray | None:
        """Return the width and height that the heatmaps span in pixels, or None for coordinates."""
        if not self._are_heatmaps(row):
            return None
        cells, width = self._flattened(row)
        return np.array([width, cells.shape[-1] // width]) * self._cell_size

    def decide(self, row: np.ndarray) -> Any:
        return self.joints(row)

    def decision_checks(self, pair: Pair) -> DecisionChecks:
        """Return a check for each joint of each row."""
        if self._are_heatmaps(pair.wanted[0]):
            return self._check_heatmaps(pair)
        # A third number may be a depth or a logit, so it is only compared by value.
        wanted = np.stack([self._coordinates(row) for row in pair.wanted])[..., :2]
        got = np.stack([self._coordinates(row) for row in pair.got])[..., :2]
        rows, joints = np.indices(wanted.shape[:2]).reshape(2, -1)
        checks = joint_checks(np.arange(len(wanted)), wanted, got, self.pixels, band=0)
        return checks._replace(place=np.column_stack([rows, joints]))

    def _check_heatmaps(self, pair: Pair) -> DecisionChecks:
        """Return a check for each heatmap's peak. It is tied if PyTorch scores both peaks alike."""
        wanted, width = self._flattened(np.where(pair.valid, pair.wanted, -np.inf))
        got, _ = self._flattened(np.where(pair.valid, pair.got, -np.inf))
        limits, _ = self._flattened(np.broadcast_to(pair.limit, pair.wanted.shape))
        wanted_peaks = wanted.argmax(-1)
        got_peaks = got.argmax(-1)
        # Unless the task has set `pixels` on this instance, a joint may not leave its cell.
        pixels = vars(self).get("pixels", self._cell_size.min() / 2)
        checks = joint_checks(
            np.arange(len(wanted)),
            self._position_of(wanted_peaks, width),
            self._position_of(got_peaks, width),
            pixels,
            band=0,
        )
        rows, joints = np.indices(wanted.shape[:2]).reshape(2, -1)
        at_wanted_peak = (rows, joints, wanted_peaks.ravel())
        at_got_peak = (rows, joints, got_peaks.ravel())
        score_gap = wanted[at_wanted_peak] - wanted[at_got_peak]
        return checks._replace(
            place=np.column_stack([rows, joints]),
            margin=np.where(checks.differs, score_gap, np.inf),
            tied=score_gap <= limits[at_wanted_peak],
        )

    def _are_heatmaps(self, row: np.ndarray) -> bool:
        # A last axis of up to 3 numbers is taken for an x, a y and a score.
        return row.ndim == 3 and (self.channels_last or row.shape[-1] > 3)

    def _flattened(self, heatmaps: np.ndarray) -> tuple[np.ndarray, int]:
        """Return the heatmaps as [..., joints, cells], and their width in cells."""
        maps = np.moveaxis(heatmaps, -1, -3) if self.channels_last else heatmaps
        return maps.reshape(*maps.shape[:-2], -1), maps.shape[-1]

    @property
    def _cell_size(self) -> np.ndarray:
        """The pixels in one cell of a heatmap: a number, or an x and a y."""
        return np.asarray(_USUAL_CELL_PIXELS if self.scale is None else self.scale, float)

    def _position_of(self, cells: np.ndarray, width: int) -> np.ndarray:
        """Return the x and y in pixels of each of these indices into a flattened heatmap."""
        return np.stack([cells % width, cells // width], axis=-1) * self._cell_size

    def _coordinates(self, row: np.ndarray) -> np.ndarray:
        """Return a row of coordinates as [joints, 2 or 3], in pixels."""
        joint_size = row.shape[-1] if row.ndim > 1 else self.joint_size
        joints = row.reshape(-1, joint_size).astype(float)
        if self.scale is not None:
            joints[:, :2] *= np.asarray(self.scale)
        return joints
