"""What is learnt from example calls, and the rows that are made from them."""

import inspect

import numpy as np
import plain_modules
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from qualify import CheckError, record
from qualify.one_call.inputs import read_calls
from qualify.one_call.selection import MOST_CALLS
from qualify.tasks._module.arguments import signature_of
from qualify.tasks._module.layout import Layout
from qualify.tasks._module.learning import learn
from qualify.tasks._module.mixing import Mixer
from qualify.tasks._module.padding import Padding
from qualify.tasks._module.running import Caller


def learnt(model, inputs):
    torch.manual_seed(0)
    calls = read_calls(inputs, signature_of(model))
    found = learn(Caller(model.eval(), calls.form), calls.arrays)
    ranges = {name: (axis.low, axis.high, axis.step) for name, axis in found.axes.items()}
    return found, dict(found.layout.dims), ranges


def rows_of(kind):
    found, _, _ = learnt(kind(), kind.calls())
    return [row for call in found.calls for row in found.layout.rows_of(call)], found.layout


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


LAYOUTS = {
    "Policy": (
        {"timestep": [], "obs_image": ["batch", 3, 16, 16], "obs_state": ["batch", 5]},
        {"batch": (1, 4, 1)},
    ),
    "Stereo": (
        {"right": ["batch", 3, "height", "width"]},
        {"batch": (1, 1, 1), "height": (16, 32, 4), "width": (16, 48, 4)},
    ),
    "Cloud": ({"points": ["points_length", 4]}, {"points_length": (50, 400, 1)}),
    "Tagger": ({"ids": ["batch", "sequence"]}, {"batch": (3, 3, 1), "sequence": (12, 12, 1)}),
    "Fusion": (
        {"image": ["batch", 3, "2 * depth_height", "2 * depth_width"]},
        {"batch": (1, 1, 1), "depth_height": (4, 8, 1), "depth_width": (6, 12, 1)},
    ),
    "Graph": (
        {"edges": [2, "edges_length"]},
        {"nodes_length": (5, 40, 1), "edges_length": (9, 64, 1)},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_axes_and_ranges_are_learnt(name):
    kind = getattr(plain_modules, name)
    _, dims, ranges = learnt(kind(), kind.calls())
    assert dims.items() >= LAYOUTS[name][0].items() and ranges == LAYOUTS[name][1]


def test_first_axis_is_a_batch_only_if_its_rows_are_apart():
    calls = [torch.randn(size, 4) for size in (3, 9)]
    assert learnt(nn.Linear(4, 2), calls)[1] == {"input": ["batch", 4]}
    assert learnt(Applied(lambda x: x - x.mean(0)), calls)[1] == {"x": ["x_length", 4]}
    steps_first = [torch.randn(size, 2, 4) for size in (3, 9)]
    assert learnt(nn.GRU(4, 3), steps_first)[1] == {"input": ["input_length", 2, 4]}


def test_sizes_whose_rule_is_not_found_stay_fixed():
    model = Applied(lambda grid, flat: grid.flatten(1) + flat)
    calls = [(torch.rand(1, n, n), torch.rand(1, n * n)) for n in (2, 3, 3, 5)]
    found, dims, _ = learnt(model, calls)
    assert dims == {"grid": ["batch", 3, 3], "flat": ["batch", 9]}
    assert "2 calls are left out" in found.notes[0]


POLICY, GRAPH, TAGGER = map(
    rows_of, (plain_modules.Policy, plain_modules.Graph, plain_modules.Tagger)
)


@given(st.integers(0, 2**32))
def test_each_column_keeps_its_units(seed):
    rows, layout = POLICY
    row = Mixer(rows, layout).row({}, np.random.default_rng(seed))
    for name in ("obs_state", "timestep", "actions"):
        recorded = np.stack([own[name] for own in rows])
        assert row[name].dtype == recorded.dtype and (recorded == row[name]).any(axis=0).all()


@given(st.integers(0, 2**32), st.integers(5, 40), st.integers(9, 64))
def test_indices_stay_inside_what_they_point_into(seed, nodes, edges):
    sizes = {"nodes_length": nodes, "edges_length": edges}
    row = Mixer(*GRAPH).row(sizes, np.random.default_rng(seed))
    assert row["edges"].shape == (2, edges) and row["edges"].max() < len(row["nodes"]) == nodes


@given(st.integers(0, 2**32), st.integers(1, 12))
def test_padding_is_never_mixed_into_a_row(seed, length):
    rows, layout = TAGGER
    padding = Padding(rows, layout)
    mixer = Mixer(list(map(padding.removed, rows)), layout)
    row = mixer.row({"sequence": length}, np.random.default_rng(seed))
    assert padding.values == {"ids": 1, "padding": 1}
    assert not row["padding"].any() and row["ids"].min() >= 2


@given(st.integers(0, 2**32), st.integers(1, 30))
def test_mask_with_no_telling_name_always_keeps_a_live_position(seed, length):
    rows = [{"x": np.random.rand(9), "m": np.arange(9) < live} for live in (1, 4, 9)]
    mixer = Mixer(rows, Layout({"x": ["batch", "n"], "m": ["batch", "n"]}))
    mask = mixer.row({"n": length}, np.random.default_rng(seed))["m"]
    assert mask[0] and (np.diff(mask.astype(int)) <= 0).all()


@pytest.mark.parametrize(
    ("shape", "count", "least"), [((3, 32, 32), 1, 90), ((8,), 4, 60), ((1,), 2, 40), ((64,), 1, 1)]
)
def test_few_rows_give_many_unless_that_would_mix_units(shape, count, least):
    rows = [{"x": np.random.default_rng(at).random(shape)} for at in range(count)]
    mixer = Mixer(rows, Layout({"x": ["batch", *shape]}))
    made = {mixer.row({}, np.random.default_rng(seed))["x"].tobytes() for seed in range(100)}
    assert len(made) >= least if least > 1 else len(made) == 1


def forward(image, mask=None, scale=1): ...


X, Y = torch.zeros(2, 3), torch.zeros(2, dtype=torch.int64)
BAD_INPUTS = {
    "labels by key": ([{"image": X, "label": Y}], "batch[key] for key in ['image']"),
    "varying constant": ([(X, None, 2), (X, None, 3)], "differ in scale: 2, and 3"),
    "optional input": ([X, (X, X)], "only one of calls 1 and 2 gives mask"),
    "other rank": ([X, X[0]], "float32 with 2 axes, and float32 with 1 axes"),
    "object": ([(X, object())], "mask is a object"),
    "no tensor": ([3], "holds no tensor"),
    "spent generator": (iter(()), "holds no call"),
    "path": ("data/", "`inputs` is a str"),
}


@pytest.mark.parametrize(("inputs", "told"), BAD_INPUTS.values(), ids=BAD_INPUTS)
def test_bad_inputs_get_their_fix(inputs, told):
    with pytest.raises(CheckError) as caught:
        read_calls(inputs, inspect.signature(forward))
    assert told in " ".join(str(caught.value).split()) and isinstance(caught.value, ValueError)


def test_one_call_may_be_spelt_in_any_way():
    calls = [X, (X,), [X], {"image": X}, (X, None), {"image": X.double().numpy(), "scale": 1}]
    found = read_calls(calls, inspect.signature(forward))
    assert [(*call, call["image"].dtype) for call in found.arrays] == [("image", np.float32)] * 6
    assert read_calls(X, inspect.signature(forward)).arrays[0]["image"].shape == (2, 3)


def test_rare_id_is_among_the_calls_that_are_kept():
    calls = [torch.tensor([2 if at == 444 else at % 2 * 5]) for at in range(900)]
    kept = read_calls(calls, inspect.signature(forward)).arrays
    assert {call["image"].item() for call in kept} == {0, 2, 5}


def test_record_copies_inputs_and_keeps_the_ends_of_a_long_run():
    model = nn.ReLU(inplace=True)
    with record(model) as calls:
        for size in [*range(5, 500), 1, 900, *range(5, 500)]:
            model(-torch.ones(size))
    model(torch.ones(2000))
    sizes = [len(call.args[0]) for call in calls]
    assert len(calls) == MOST_CALLS and (min(sizes), max(sizes)) == (1, 900)
    assert all((call.args[0] == -1).all() for call in calls) and not model._forward_pre_hooks
