"""Joints as a decision, from heatmaps, as coordinates, and as parts of detected objects."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rules import rule_of

from qualify import Decision
from qualify.portable.judge.boxes import overlaps
from qualify.portable.judge.compare import compare
from qualify.portable.judge.policy import FP16
from qualify.portable.judge.rule import Expectation

CELLS = st.tuples(st.integers(0, 7), st.integers(0, 6))


def agreement(wanted, got, decision="keypoints", **settings):
    """The decisions alone, since the values get a limit that any of these tests would meet."""
    rule = rule_of(decision, FP16, settings)
    sides = [{"y": np.float32(side)} for side in (wanted, got)]
    found = compare(Expectation(sides[0], {}), sides[1], {"y": rule}).agreement
    return found.flips, found.ties


def heatmap(*peaks):
    maps = np.zeros((1, 1, 8, 8))
    for (row, column), height in peaks:
        maps[0, 0, row, column] = height
    return maps


@given(CELLS)
def test_joint_that_moves_by_a_cell_is_a_fault(cell):
    beside = cell[0], cell[1] + 1
    assert agreement(heatmap((cell, 1)), heatmap((cell, 0.999))) == (0, 0)
    assert agreement(heatmap((cell, 1)), heatmap((beside, 1))) == (1, 0)
    assert agreement(heatmap((cell, 1)), heatmap((beside, 1)), scale=4, pixels=5) == (0, 0)


def test_two_equal_peaks_are_a_tie():
    wanted = heatmap(((1, 1), 1), ((6, 6), 0.9999))
    assert agreement(wanted, heatmap(((1, 1), 0.9999), ((6, 6), 1))) == (0, 1)


@pytest.mark.parametrize(("scale", "moved", "flips"), [(None, 1, 0), (None, 4, 1), (640, 0.01, 1)])
def test_limit_on_coordinates_is_in_pixels(scale, moved, flips):
    wanted = np.array([[[600, 300], [20, 30]]]) / (scale or 1)
    got = wanted + np.array([[moved, 0], [0, 0]])
    assert agreement(wanted, got, scale=scale) == (flips, 0)


def test_coordinates_that_are_not_in_pixels_need_their_scale():
    shares = np.full((1, 17, 2), 0.4)
    assert "scale=" in Decision.named("keypoints").misfit(shares)
    assert not Decision.named("keypoints", scale=(192, 256)).misfit(shares)


@pytest.mark.parametrize(("score", "flips"), [(0.9, 1), (0.1, 0)])
def test_only_a_shown_joint_of_an_object_must_stay_in_place(score, flips):
    settings = {"boxes": "y[0:4]", "scores": "y[4]", "classes": "y[5]", "keypoints": "y[6:]"}
    wanted = np.array([[500, 500, 600, 640, 0.9, 0, 550, 520, score]])
    got = wanted + np.eye(9)[6] * 8
    assert agreement(wanted, got, "objects", **settings, nms=0.7)[0] == flips


@given(st.floats(-3, 3))
def test_oriented_box_overlaps_itself_and_not_its_quarter_turn(angle):
    bar = np.array([[0, 0, 100, 10, angle]])
    turned = bar + np.array([0, 0, 0, 0, np.pi / 2])
    assert overlaps(bar, bar).item() > 0.99 and overlaps(bar, turned).item() < 0.3
