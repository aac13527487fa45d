"""Detections after suppression, where the two sides may differ in number and order."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rules import rule_of

from qualify.portable.judge.compare import compare
from qualify.portable.judge.policy import FP16, FP32
from qualify.portable.judge.pooled import unmet_requirements
from qualify.portable.judge.rule import Expectation

SETTINGS = {"boxes": "det[0:4]", "scores": "det[4]", "classes": "det[5]", "nms": 0.45}
FOUND = np.array(
    [
        [0, 10, 100, 120, 0.9, 0],
        [200, 200, 300, 340, 0.8, 1],
        [400, 50, 480, 90, 0.7, 1],
        [20, 300, 90, 400, 0.6, 2],
        [500, 400, 600, 470, 0.5004, 0],
    ],
    np.float32,
)


def rules(policy=FP32):
    return {"det": rule_of("objects", policy, SETTINGS)}


def judged(got, wanted=FOUND, policy=FP32):
    return compare(Expectation({"det": wanted}, {}), {"det": np.float32(got)}, rules(policy))


def changed(row, column, value):
    got = FOUND.copy()
    got[row, column] = value
    return got


@given(order=st.permutations(range(5)), padding=st.integers(0, 3))
def test_order_and_padding_do_not_matter(order, padding):
    result = judged(np.pad(FOUND[order], [(0, padding), (0, 0)]))
    assert (result.fault, str(result.agreement)) == ("", "5/5")


def test_score_at_the_threshold_is_a_tie():
    for got, wanted in ((FOUND[:4], FOUND), (FOUND, FOUND[:4])):
        result = judged(got, wanted)
        assert (result.fault, result.agreement.ties) == ("", 1)


@pytest.mark.parametrize("policy", [FP32, FP16], ids=["fp32", "fp16"])
@pytest.mark.parametrize(
    "got",
    [
        FOUND[1:],
        FOUND[:0],
        [*FOUND, [300, 20, 380, 60, 0.7, 1]],
        [*FOUND, [2, 12, 101, 121, 0.75, 0]],
        FOUND * [1, 1, 1, 1, 0.85, 1],
        np.add(FOUND, [15, 0, 15, 0, 0, 0]),
        np.add(FOUND, [0, 0, 0, 0, 0, 1]),
        FOUND[:, [1, 0, 3, 2, 4, 5]],
        changed(4, 2, np.nan),
    ],
    ids=["lost", "none", "added", "duplicate", "low", "shifted", "classes", "transposed", "nan"],
)
def test_wrong_objects_fail(got, policy):
    assert judged(got, policy=policy).fault


def test_a_neighbour_may_survive_instead_only_in_reduced_precision():
    got = changed(1, slice(0, 4), [215, 200, 315, 340])
    assert judged(got).fault and not judged(got, policy=FP16).fault
    results = [judged(changed(3, slice(0, 4), [32, 300, 102, 400]), policy=FP16)] * 20
    assert [found.title for found in unmet_requirements(results, rules(FP16), 0)] == [
        "Decisions on det disagree in class 2"
    ]


def test_no_objects_are_no_evidence():
    (found,) = unmet_requirements([judged(FOUND[:0], FOUND[:0])], rules(), 0)
    assert not found.requirement.rejects and "nothing was compared" in found.title


@pytest.mark.parametrize("lowest", [0.53, 0.5004])
def test_band_narrows_to_the_error_that_the_file_shows(lowest):
    result = judged(FOUND[:4], changed(4, 4, lowest), FP16)
    assert bool(result.fault) == (lowest == 0.53)


def test_list_that_was_cut_at_a_lower_threshold():
    more = [[700 + 50 * at, 0, 740 + 50 * at, 40, 0.1 * at, 1] for at in range(1, 5)]
    assert judged([*FOUND, *more]).fault and not judged([*FOUND, more[0]]).fault


@pytest.mark.parametrize(
    ("count", "fails"), [(5, False), (4, False), (3, True), (6, True), (99, True)]
)
def test_count_is_that_of_the_list(count, fails):
    padded = np.pad(FOUND, [(0, 3), (0, 0)])[None]
    counting = {"det": replace(rules()["det"], settings=SETTINGS | {"count": "n"})}
    expected = Expectation({"det": padded, "n": np.array([5])}, {})
    assert bool(compare(expected, {"det": padded, "n": np.array([count])}, counting).fault) == fails


def test_rounding_may_move_a_box_without_area_but_not_flatten_one():
    point = np.float32([[300, 42, 300, 42, 0.95, 1]])
    wanted, moved = (np.concatenate([FOUND, point + by]) for by in (0, [0, 1, 0, 1, 0, 0]))
    assert not judged(moved, wanted, FP16).fault
    moved[1, 2:4] = moved[1, :2]
    assert judged(moved, wanted, FP16).fault


def test_picks_that_repeat_are_not_followed():
    import torch

    from qualify.reference import ties

    def order(picks):
        choose = partial(ties.follow, [np.array(picks)], 0.01)
        return ties.choosing(choose, None, lambda: torch.ones(3).argsort()).tolist()

    assert (order([2, 0, 1]), order([1, 1, 1])) == ([2, 0, 1], [0, 1, 2])


@pytest.mark.parametrize("error", [[3, 0, 0], [0, 0, -0.3], [0, 0, 4]], ids=str)
@pytest.mark.parametrize(("objects", "rejected"), [(1, False), (5, True)])
def test_joint_may_be_off_on_a_neighbour_but_not_on_most_objects(error, objects, rejected):
    posed = {"det": rule_of("objects", FP16, SETTINGS | {"keypoints": "det[6:]", "pixels": 4})}
    joint = np.column_stack([FOUND[:, :2] + 20, np.full(5, 0.9)])
    wanted = np.float32(np.hstack([FOUND, joint, joint]))
    got = wanted.copy()
    got[:objects, -3:] += error
    result = compare(Expectation({"det": wanted}, {}), {"det": got}, posed)
    titles = [found.title for found in unmet_requirements([result] * 20, posed, 0)]
    assert not result.fault
    assert titles == (["Decisions on det disagree in joint 1"] if rejected else [])
