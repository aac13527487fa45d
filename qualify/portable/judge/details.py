"""Checks the details of an object that both PyTorch and the file found: its joints and its mask.

In each function, `wanted` is PyTorch's and `got` is the file's. `places` has each object's index
in the output, and `band` is how far rounding may move a score between 0 and 1.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np

from .constants import CLASS_AGREEMENT, MARGIN, VISIBLE
from .decision import DecisionChecks

FIRST_JOINT_CLASS = 10**9  # In the tally by class, the joints come after any model's classes.


def visible(joints: np.ndarray) -> np.ndarray:
    """Return which joints are shown. Each is an x, a y and a score. Without scores, all are."""
    if joints.shape[-1] > 2:
        return joints[..., 2] >= VISIBLE
    return np.ones(joints.shape[:-1], bool)


def joint_checks(
    places: np.ndarray, wanted: np.ndarray, got: np.ndarray, pixels: float, band: float
) -> DecisionChecks:
    """Return a check for each joint that either side shows.

    `wanted` and `got` are [objects, joints, 2 or 3]. A joint differs if it has moved by more than
    `pixels`, or if only one side shows it.

    Each joint is also tallied as a class of its own, in which it counts only if it is well within
    those limits. Rounding, or a neighbouring box that suppression kept instead, moves a joint here
    and there. What moves it on most objects is a fault.
    """
    shown_in_wanted = visible(wanted)
    shown_in_got = visible(got)
    objects, numbers = np.nonzero(shown_in_wanted | shown_in_got)
    wanted_joints = wanted[objects, numbers]
    got_joints = got[objects, numbers]
    shift = wanted_joints[:, :2] - got_joints[:, :2]
    distance = np.hypot(shift[:, 0], shift[:, 1])
    moved = distance > pixels
    scores = wanted_joints[:, 2:]  # Empty if joints have none.
    score_errors = np.abs(scores - got_joints[:, 2:]) / np.maximum(np.abs(scores), 1)
    is_alike = (distance <= pixels / 2) & (score_errors <= 2 * band).all(axis=1)
    class_ids = FIRST_JOINT_CLASS + numbers
    comes_or_goes = (shown_in_wanted != shown_in_got)[objects, numbers]
    score_is_borderline = np.abs(wanted_joints[:, -1] - VISIBLE) <= band
    return DecisionChecks(
        place=places[objects],
        expected=_describe_joints(numbers, wanted_joints),
        actual=_describe_joints(numbers, got_joints),
        margin=np.full(len(numbers), np.inf),
        differs=moved | comes_or_goes,
        tied=~moved & comes_or_goes & score_is_borderline,
        classes=np.column_stack([class_ids, np.where(is_alike, class_ids, -1)]),
    )


def _describe_joints(numbers: np.ndarray, joints: np.ndarray) -> np.ndarray:
    texts = []
    for number, joint, is_shown in zip(numbers, joints, visible(joints)):
        text = f"joint {number} at ({joint[0]:.1f}, {joint[1]:.1f})"
        texts.append(text if is_shown else f"{text}, hidden")
    return np.array(texts, str)


def mask_checks(
    places: np.ndarray, wanted: Sequence[np.ndarray], got: Sequence[np.ndarray], band: float
) -> DecisionChecks:
    """Return a check for each object's mask, from each side's logits within the object's box.

    A mask differs if too large a share of its cells has clearly changed.
    """
    expected = []
    actual = []
    differs = []
    for wanted_logits, got_logits in zip(wanted, got):
        wanted_mask = wanted_logits > 0
        got_mask = got_logits > 0
        # A sigmoid's slope is a quarter, so smaller logits give scores within `band` of a half.
        is_clear = np.abs(wanted_logits) > MARGIN * band
        changed_cells = ((wanted_mask != got_mask) & is_clear).sum()
        covered_cells = int((wanted_mask | got_mask).sum())
        expected.append(f"a mask of {int(wanted_mask.sum())} cells")
        actual.append(f"one that differs in {int(changed_cells)}")
        differs.append(changed_cells > max((1 - CLASS_AGREEMENT) * covered_cells, 1))
    return DecisionChecks(
        place=places,
        expected=np.array(expected, str),
        actual=np.array(actual, str),
        margin=np.full(len(differs), np.inf),
        differs=np.array(differs, bool),
        tied=np.zeros(len(differs), bool),
    )


def concatenated(first: DecisionChecks, *others: DecisionChecks) -> DecisionChecks:
    """Return all the checks as one set."""
    parts = (first, *others)
    classes = np.concatenate(
        [
            np.full((len(part.differs), 2), -1) if part.classes is None else part.classes
            for part in parts
        ]
    )
    return DecisionChecks(
        place=np.concatenate([part.place for part in parts]),
        expected=np.concatenate([part.expected for part in parts]),
        actual=np.concatenate([part.actual for part in parts]),
        margin=np.concatenate([part.margin for part in parts]),
        differs=np.concatenate([part.differs for part in parts]),
        tied=np.concatenate([part.tied for part in parts]),
        classes=classes,
    )
