"""Which cases are tried."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from qualify import Axis, Case
from qualify.cases import boundaries, sweep
from qualify.cases.case import case_id, serialise
from qualify.cases.space import Space
from qualify.portable.files import write_json

MODERNBERT = Space({"batch": Axis(1, 8), "sequence": Axis(2, 512, window=128)})


def ranges(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2).map(sorted).map(tuple)


def planned(space):
    return [case for group in boundaries.plan(space, "standard", True).values() for case in group]


@given(ranges(1, 40), ranges(1, 3000), st.sampled_from([1, 320]))
def test_plan_stays_inside_the_axes_and_reaches_their_ends(batch, length, stride):
    space = Space({"batch": Axis(*batch), "length": Axis(*length, stride=stride)})
    shapes = {tuple(case.shape.values()) for case in planned(space)}
    for sizes, (low, high) in zip(zip(*shapes), (batch, length)):
        assert (min(sizes), max(sizes)) == (low, high)
    possible = math.prod(high - low + 1 for low, high in (batch, length))
    assert len(shapes) >= min(50, possible) or boundaries.gaps(space)


@given(ranges(1, 60), st.integers(300, 600))
def test_coupled_axes_give_only_rows_that_can_be_built(markers, longest):
    sequence = Axis(8, longest, shortest_row=16, needs=("markers", 4, 12))
    axes = {"batch": Axis(1, 4), "sequence": sequence, "markers": Axis(*markers, shortest_row=1)}
    space = Space(axes)
    for case in planned(space):
        rows = [
            case.rows.get(a, [case.shape[a]] * case.shape["batch"]) for a in ("sequence", "markers")
        ]
        assert all(length >= 12 + 4 * count for length, count in zip(*rows))
        assert markers[0] <= case.shape["markers"] <= markers[1]


@given(ranges(1, 20), ranges(1, 20), st.sampled_from([1, 8, 32]))
def test_two_axes_are_explored_alike_and_stay_on_their_step(height, width, step):
    ends = {"height": height, "width": width}
    axes = {name: Axis(low * step, high * step, step) for name, (low, high) in ends.items()}
    space = Space({"batch": Axis(1, 2)} | axes)
    cases = planned(space)
    for name, axis in axes.items():
        sizes = {case.shape[name] for case in cases}
        assert {*axis.sizes[:9], axis.high} <= sizes <= set(axis.sizes)
        assert all(size in axis.sizes for case in cases for size in case.rows.get(name, ()))


def test_special_lengths_are_planned():
    cases = planned(MODERNBERT)
    lengths = {case.shape["sequence"] for case in cases}
    assert lengths >= {2, 3, 63, 64, 65, 66, 127, 128, 129, 511, *range(32, 513, 32)}
    assert all(any(length % divisor == 0 for length in lengths) for divisor in range(2, 65))
    assert {"batch": 8, "sequence": 512} in [case.shape for case in cases]
    assert not boundaries.gaps(MODERNBERT)
    padded = {case.shape["sequence"] for case in cases if case.rows}
    assert padded >= set(range(32, 513, 32))


def test_corner_past_the_budget_is_split_and_said():
    space = Space({"batch": Axis(1, 64), "sequence": Axis(2, 8192)})
    assert max(space.tokens(case.shape) for case in planned(space)) == 8192
    assert "tested separately" in boundaries.about_largest_corner(space)


def test_sweep_follows_its_seed():
    first, again, other = (sweep.drawn(MODERNBERT, "standard", seed) for seed in (0, 0, 1))
    assert first == again
    assert [case.shape for case in first] != [case.shape for case in other]
    assert any(case.rows for case in first) and len({case.shape["batch"] for case in first}) > 2


def test_sweep_shrinks_a_failure_within_its_budget():
    tried = []

    def fails(case):
        tried.append(case)
        return case.shape["sequence"] > 40

    smallest = sweep.find_failure(MODERNBERT, "standard", 0, fails)
    assert smallest.shape["batch"] == 1 and 40 < smallest.shape["sequence"] < 80
    assert len(tried) <= sweep.EXAMPLES["standard"] + sweep.MOST_SHRINK_RUNS


def test_saved_case_reads_back(tmp_path):
    case = Case(inputs=["a\x00<b>", ("x", "y"), np.arange(3.0), {"state": 1}])
    data, arrays = serialise(case)
    write_json(tmp_path / "case.json", data)
    (tmp_path / "case.npz").write_bytes(arrays)
    assert case_id(Case.load(tmp_path / "case.json")) == case_id(case)
