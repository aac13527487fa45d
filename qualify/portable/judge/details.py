"""Rulings on what belongs to an object that both sides found: its joints, and its mask."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from .constants import CLASS_AGREEMENT, MARGIN, VISIBLE
from .decision import DecisionChecks


def visible(joints: np.ndarray) -> np.ndarray:
    """For joints that are an x, a y and perhaps a score."""
    return joints[..., 2] >= VISIBLE if joints.shape[-1] > 2 else np.ones(joints.shape[:-1], bool)


def joint_rulings(
    places: np.ndarray, wanted: np.ndarray, got: np.ndarray, pixels: float, band: float
) -> DecisionChecks:
    """One for each joint that either side shows. `wanted` and `got` are [objects, joints, 2 or 3].

    `places` has each object's place in the output, and `band` is how far rounding moves a score.
    """
    shown = visible(wanted), visible(got)
    objects, joints = np.nonzero(shown[0] | shown[1])
    ours, theirs = wanted[objects, joints], got[objects, joints]
    moved = np.hypot(*(ours[:, :2] - theirs[:, :2]).T) > pixels
    comes_or_goes = (shown[0] != shown[1])[objects, joints]
    tied = ~moved & comes_or_goes & (np.abs(ours[:, -1] - VISIBLE) <= band)
    expected, actual = (_joint_texts(joints, side) for side in (ours, theirs))
    margin = np.full(len(joints), np.inf)
    return DecisionChecks(places[objects], expected, actual, margin, moved | comes_or_goes, tied)


def _joint_texts(numbers: np.ndarray, joints: np.ndarray) -> np.ndarray:
    texts = [
        f"joint {number} at ({joint[0]:.1f}, {joint[1]:.1f})" + ("" if is_shown else ", hidden")
        for number, joint, is_shown in zip(numbers, joints, visible(joints))
    ]
    return np.array(texts, str)


def mask_rulings(
    places: np.ndarray, wanted: Sequence[np.ndarray], got: Sequence[np.ndarray], band: float
) -> DecisionChecks:
    """One for each object, from each side's logits within its box."""
    expected, actual, differs = [], [], []
    for ours, theirs in zip(wanted, got):
        # The slope of a sigmoid is a quarter, so these logits are within the band of 0.5.
        changed = ((ours > 0) != (theirs > 0)) & (np.abs(ours) > MARGIN * band)
        covered = int(((ours > 0) | (theirs > 0)).sum())
        expected.append(f"a mask of {int((ours > 0).sum())} cells")
        actual.append(f"one that differs in {int(changed.sum())}")
        differs.append(changed.sum() > max((1 - CLASS_AGREEMENT) * covered, 1))
    texts = np.array(expected, str), np.array(actual, str)
    margin, tied = np.full(len(differs), np.inf), np.zeros(len(differs), bool)
    return DecisionChecks(places, *texts, margin, np.array(differs, bool), tied)


def together(first: DecisionChecks, *others: DecisionChecks) -> DecisionChecks:
    """All the rulings as one set. Only those of `first` count for a class."""
    columns = [np.concatenate(column) for column in zip(*(own[:6] for own in (first, *others)))]
    classless = np.full((sum(len(own.differs) for own in others), 2), -1)
    classes = None if first.classes is None else np.concatenate([first.classes, classless])
    return DecisionChecks._make([*columns, classes])
