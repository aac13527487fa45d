"""Where each joint is, from its heatmap or from its coordinates. The limit is in pixels."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..constants import LEAST_PIXELS, SAME_JOINT
from ..decision import Decision, DecisionChecks, Pair
from ..details import joint_rulings


class KeypointsDecision(Decision):
    pixels = SAME_JOINT  # How far a joint may move.
    # Pixels in one cell of a heatmap, or in one unit of the coordinates: a number, or an x and a y.
    scale: float | Sequence[float] | None = None
    channels_last = False  # For heatmaps of [height, width, joints].
    joint_size = 2  # For a flat list of coordinates: 3 if each joint has a score too.

    def _are_heatmaps(self, row: np.ndarray) -> bool:
        return row.ndim == 3 and (self.channels_last or row.shape[-1] > 3)

    def _cells(self, rows: np.ndarray) -> tuple[np.ndarray, int]:
        """Heatmaps as [..., joints, cells], and their width."""
        maps = np.moveaxis(rows, -1, -3) if self.channels_last else rows
        return maps.reshape(*maps.shape[:-2], -1), maps.shape[-1]

    @property
    def _cell_size(self) -> np.ndarray:
        return np.asarray(2 * SAME_JOINT if self.scale is None else self.scale, float)

    def _peak_at(self, cells: np.ndarray, width: int) -> np.ndarray:
        return np.stack([cells % width, cells // width], axis=-1) * self._cell_size

    def _coordinates(self, row: np.ndarray) -> np.ndarray:
        """As [joints, 2 or 3], in pixels."""
        joints = row.reshape(-1, row.shape[-1] if row.ndim > 1 else self.joint_size).astype(float)
        joints[:, :2] *= 1 if self.scale is None else np.asarray(self.scale)
        return joints

    def misfit(self, outputs: np.ndarray) -> str:
        row = outputs[0]
        if self._are_heatmaps(row):
            return ""
        is_flat = row.ndim == 1 and row.size % self.joint_size == 0
        if not (is_flat or row.shape[-1:] in ((2,), (3,))):
            return "keypoints are heatmaps of [joints, height, width], or joints of 2 or 3 numbers"
        largest = max(np.abs(self._coordinates(own)[:, :2]).max(initial=0) for own in outputs)
        if self.scale is None and largest < LEAST_PIXELS:
            return "its coordinates are not in pixels. Give the decision scale=(width, height)"
        return ""

    def joints(self, row: np.ndarray) -> np.ndarray:
        """Each joint's x and y in pixels, and its score if it has one."""
        if not self._are_heatmaps(row):
            return self._coordinates(row)
        cells, width = self._cells(row)
        return np.column_stack([self._peak_at(cells.argmax(-1), width), cells.max(-1)])

    def heatmap_size(self, row: np.ndarray) -> np.ndarray | None:
        """The width and height that the heatmaps span, in pixels. None for coordinates."""
        if not self._are_heatmaps(row):
            return None
        cells, width = self._cells(row)
        return np.array([width, cells.shape[-1] // width]) * self._cell_size

    def decide(self, row: np.ndarray) -> Any:
        return self.joints(row)

    def decision_checks(self, pair: Pair) -> DecisionChecks:
        if self._are_heatmaps(pair.wanted[0]):
            return self._of_heatmaps(pair)
        # A third number may be a depth or a logit, so it is only compared by value.
        wanted, got = (np.stack([self._coordinates(row) for row in side]) for side in pair[:2])
        rows, joints = np.indices(wanted.shape[:2]).reshape(2, -1)
        found = joint_rulings(np.arange(len(wanted)), wanted[..., :2], got[..., :2], self.pixels, 0)
        return found._replace(place=np.column_stack([rows, joints]))

    def _of_heatmaps(self, pair: Pair) -> DecisionChecks:
        """A joint may go to another peak if PyTorch scores the two alike."""
        (wanted, width), (got, _) = (
            self._cells(np.where(pair.valid, side, -np.inf)) for side in pair[:2]
        )
        limits, _ = self._cells(np.broadcast_to(pair.limit, pair.wanted.shape))
        rows, joints = np.indices(wanted.shape[:2]).reshape(2, -1)
        best, taken = wanted.argmax(-1), got.argmax(-1)
        ours, theirs = self._peak_at(best, width), self._peak_at(taken, width)
        # Unless the task says how far a joint may move, it may not leave its cell.
        pixels = vars(self).get("pixels", self._cell_size.min() / 2)
        found = joint_rulings(np.arange(len(wanted)), ours, theirs, pixels, 0)
        gap = wanted[rows, joints, best.ravel()] - wanted[rows, joints, taken.ravel()]
        return found._replace(
            place=np.column_stack([rows, joints]),
            margin=np.where(found.differs, gap, np.inf),
            tied=gap <= limits[rows, joints, best.ravel()],
        )
