"""Faults at a few shapes are found by reading both sides, and the sign-off says what is known."""

import numpy as np
import onnx_ir
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from in_process import judge
from rare_shapes import LENGTH, PLACES, Rare, at, entry, traced_sizes

from qualify.graph.editing import element_types
from qualify.regimes import expressions
from qualify.regimes.graph_side import _Walk
from qualify.regimes.node_visit import Abstract
from qualify.regimes.partition import Regimes, partition
from qualify.regimes.reading import Condition


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("regimes")


def assert_found_by_analysis(found):
    assert found.verdict == "rejected" and not found.evidence.last(Regimes).gaps, found.caveats
    assert "differs from PyTorch" in found.told or "crashes" in found.told


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.slow
def test_wrong_arithmetic_in_the_graph(root, place):
    assert_found_by_analysis(judge(root, **entry(root, place, factor=at(place))))


@pytest.mark.parametrize("place", PLACES)
def test_branch_that_tracing_froze(root, place):
    assert_found_by_analysis(judge(root, **entry(root, place, branch=True)))


def test_frozen_branch_on_plain_integers(root):
    assert_found_by_analysis(judge(root, **entry(root, "one shape", branch="int")))


@pytest.mark.parametrize("place", PLACES)
def test_twin_that_keeps_the_branch_qualifies(root, place):
    found = judge(root, **entry(root, place, branch=True, factor=at(place)))
    assert found.verdict == "qualified", found.told
    regimes = found.evidence.last(Regimes)
    assert not regimes.gaps and sum(regime.shapes for regime in regimes.regimes) == regimes.shapes
    assert any("rare_shapes.py" in condition.where for condition in regimes.conditions)
    assert len({tuple(result.shape.values()) for result in found.evidence.results}) >= 50


def length(x):
    return traced_sizes(x)[1]


def one_odd_entry(size, *more):
    return torch.zeros(size, *more).index_fill(0, torch.tensor(LENGTH), 1)


TABLE, WIDE_TABLE = one_odd_entry(2000), one_odd_entry(600, 3)
DISGUISES = {
    "clamp": lambda x, mask: (1 - (length(x) - LENGTH).abs()).clamp(min=0).float(),
    "bell": lambda x, mask: torch.exp(-9 * (length(x).float() - LENGTH) ** 2),
    "division": lambda x, mask: (length(x) // LENGTH - length(x) // (LENGTH + 1)).float(),
    "jump": lambda x, mask: (
        (length(x) + length(x) // LENGTH - length(x) // (LENGTH + 1)) * 50 / length(x) - 50
    ),
    "table": lambda x, mask: TABLE[length(x)],
    "table of vectors": lambda x, mask: WIDE_TABLE[length(x)],
    "slices": lambda x, mask: (
        x[:1, LENGTH - 1 : LENGTH, 0].ne(9).sum() - x[:1, LENGTH : LENGTH + 1, 0].ne(9).sum()
    ).float(),
    "live length": lambda x, mask: (mask.sum(1, True) == LENGTH).float(),
    "padding": lambda x, mask: ((1 - mask).sum(1, True) == LENGTH).float(),
    "padded band": lambda x, mask: at("narrow band")(x, mask) * (1 - mask[:, -1:]),
    "index": lambda x, mask: 0 * x[0, length(x) - 1 + (length(x) == LENGTH), 0],
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_fault_without_a_plain_comparison_of_sizes(root, disguise):
    assert_found_by_analysis(judge(root, **entry(root, "one shape", factor=DISGUISES[disguise])))


@pytest.mark.slow
def test_dynamo_export_is_read_too(root):
    def factor(x, mask):
        return (torch.scalar_tensor(x.shape[1]) == LENGTH).float()

    assert_found_by_analysis(judge(root, **entry(root, "one shape", factor=factor, dynamo=True)))


class OnValues(Rare):
    def forward(self, model, inputs):
        assert inputs["mask"].any()
        return super().forward(model, inputs)


class Looping(Rare):
    def forward(self, model, inputs):
        return model(**inputs) + sum(0 for _ in range(inputs["x"].shape[1]))


class Keyed(Rare):
    def forward(self, model, inputs):
        return model(**inputs) * {"0": 2}.get(f"{inputs['x'].shape[1]}", 1)


@pytest.mark.parametrize(
    "rows",
    [lambda table, count: table[:count], lambda table, count: table[torch.arange(count)]],
    ids=["sliced", "gathered"],
)
def test_table_with_values_for_each_row_is_a_gap_so_a_large_model_runs_all_rows(
    tmp_path, monkeypatch, rows
):
    table = torch.zeros(8, 512)
    table[2:, 400:] = 1

    def factor(x, mask):
        return rows(table, traced_sizes(x)[0])[:, : length(x)].amax(1, True)

    monkeypatch.setattr("qualify.reference.facts._allowance", lambda model: 512)
    found = judge(tmp_path, **entry(tmp_path, "one shape", factor=factor))
    assert found.verdict == "rejected" and "values for each row" in " ".join(
        found.evidence.last(Regimes).gaps
    )


def test_total_that_is_not_followed_is_a_gap(root):
    def factor(x, mask):
        return (torch.arange(length(x)).float().mean() == -1).float()

    assert (
        "a total over positions" in judge(root, **entry(root, "one shape", factor=factor)).caveats
    )


@pytest.mark.parametrize(
    ("task", "why"),
    [
        ("Keyed", "as a key or as text"),
        ("OnValues", "branches on values"),
        ("Looping", "turns a size into a plain"),
    ],
)
def test_where_analysis_gives_up_it_says_so_and_samples_more(root, task, why):
    found = judge(root, **entry(root, "one shape") | {"task": f"test_regimes:{task}"})
    assert found.verdict == "qualified" and why in found.caveats
    assert "at test_regimes.py:" in found.caveats
    assert {result.shape["length"] for result in found.evidence.results} >= {*range(32, 513, 32)}


def test_branch_behind_a_test_of_values_is_still_found(root):
    keys = entry(root, "one shape", branch=True) | {"task": "test_regimes:OnValues"}
    assert judge(root, **keys).verdict == "rejected"


def test_range_too_large_to_enumerate(root):
    found = judge(root, **entry(root, "one shape"), axes={"batch": [1, 512], "length": [2, 9000]})
    regimes = found.evidence.last(Regimes)
    assert "too large to enumerate above length" in found.caveats
    assert 0 < sum(regime.shapes for regime in regimes.regimes) < regimes.shapes == 512 * 8999


@given(st.lists(st.tuples(st.integers(2, 40), st.integers(0, 39), st.booleans()), max_size=9))
def test_every_condition_is_run_on_both_sides(remainders):
    grid = expressions.Grid({"batch": range(1, 5), "length": range(2, 300)})
    batch, size = grid.arrays.values()
    conditions = {
        Condition("", str(rule), ""): (size * (batch if rule[2] else 1)) % rule[0] == rule[1]
        for rule in remainders
    }
    found = partition(grid, np.ones(grid.dims, bool), conditions)
    assert sum(regime.shapes for regime in found.regimes) == 4 * 298
    run = [*found.edges, *(regime.cheapest for regime in found.regimes)]
    for holds in (np.broadcast_to(holds, grid.dims) for holds in conditions.values()):
        assert {holds[s["batch"] - 1, s["length"] - 2] for s in run} == set(holds.flat)


STEPS = st.one_of(
    st.builds(
        "Slice(x, {}, {}, {}, {})".format,
        *[st.sampled_from(["c3", "m2", "m9", "c0", "big"])] * 2,
        st.sampled_from(["c2", "m1"]),
        st.sampled_from(["c1", "c2", "m1"]),
    ),
    st.builds(
        "MaxPool <kernel_shape = [{}], strides = [{}], pads = [1, 1]> (x)".format,
        st.integers(2, 3),
        st.integers(1, 3),
    ),
    st.sampled_from(["Concat <axis = 2> (x, x)", "Reshape(x, pairs)", "Pad(x, pads)"]),
)


@given(STEPS)
def test_sizes_are_those_of_a_real_run(step):
    model = onnx_ir.from_onnx_text(
        f"""<ir_version: 8, opset_import: ["": 18]> g (float[1, 1, n] x) => (float[?, ?, ?] y)
        <int64[1] c0 = {{0}}, int64[1] c1 = {{1}}, int64[1] c2 = {{2}}, int64[1] c3 = {{3}},
         int64[1] m1 = {{-1}}, int64[1] m2 = {{-2}}, int64[1] m9 = {{-9}}, int64[1] big = {{99}},
         int64[3] pairs = {{1, 2, -1}}, int64[6] pads = {{0, 0, 1, 0, 0, 2}}> {{ y = {step} }}"""
    )
    grid, walk = expressions.Grid({"n": range(1, 13)}), _Walk(model, element_types(model))
    walk.known[model.graph.inputs[0]] = Abstract((1, 1, grid.axes["n"]))
    (result,) = walk.graph(model.graph)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(onnx_ir.to_proto(model).SerializeToString(), options)
    for size in grid.sizes["n"]:
        *dims, runs = (
            np.broadcast_to(expressions.values_of(n), 12)[size - 1]
            for n in (*result.dims, walk.reached)
        )
        feed = {"x": np.ones((1, 1, size), np.float32)}
        if runs:
            assert list(session.run(None, feed)[0].shape) == dims
        else:
            with pytest.raises(Exception, match="Reshape"):
                session.run(None, feed)


@pytest.mark.slow
def test_signoff_and_page_give_the_regimes(signed_off):
    regimes = signed_off.signoff("tiny")["regimes"]
    assert regimes["share_run"] == 1 and regimes["shapes"] == 69 and not regimes["gaps"]
    assert {"batch": [2, 3], "sequence": [18, 24]} in [r["bounds"] for r in regimes["regimes"]]
    assert (signed_off.reports / "tiny/report.html").read_text().count("<title>path") >= 4
