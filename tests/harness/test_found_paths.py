"""A path or a branch that qualify has found is run, or the verdict is `incomplete`."""

import re

import pytest
import torch
from exporting import export
from in_process import judge
from own_models import Crowded, entry, supplied

from qualify.comparison import plan

pytestmark = pytest.mark.slow

LARGE = {"batch": [1, 64], "time": [2, 1024]}


def mended_crowded(root):
    def forward(model, x):
        batch, time, _ = torch._shape_as_tensor(x)
        return model.steps(x).mean(1) * (1 + (batch * time > 40_000))

    example, axes = {"x": torch.randn(2, 11, 8)}, {0: "batch", 1: "time"}
    path = export(root / "m.onnx", Crowded(), example, forward, {"y": {0: "batch"}}, axes)
    return entry(root, "Crowded", axes=LARGE, onnx=path)


def test_large_path_of_a_cheap_model_is_run(tmp_path):
    assert judge(tmp_path, **entry(tmp_path, "Crowded", axes=LARGE)).verdict == "rejected"
    assert judge(tmp_path, **mended_crowded(tmp_path)).verdict == "qualified"


def test_path_that_is_too_costly_needs_a_regression_test_or_a_waiver(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_MOST_WORK", 1)
    keys = entry(tmp_path, "Crowded", axes=LARGE)
    found = judge(tmp_path, **keys)
    assert found.verdict == "incomplete" and "too large to run unasked" in found.told
    case, waiver = re.search(r'(Case\(.*?\)).*waived_paths = \["(.*?)"\]', found.told).groups()
    found = judge(tmp_path, **keys, waived_paths=[waiver])
    assert found.verdict == "qualified" and waiver in found.caveats
    test = f"from qualify import Case\ndef test_it(export): export.compare({case}).assert_parity()"
    (tmp_path / "project/test_large_path.py").write_text(test)
    assert judge(tmp_path, **keys).verdict == "rejected"
    found = judge(tmp_path, **mended_crowded(tmp_path), waived_paths=["batch 64, *"])
    assert found.verdict == "qualified", found.told  # Its graph has one more large path.


def test_every_size_is_run_where_cheap_code_cannot_be_read(tmp_path):
    found = judge(tmp_path, **entry(tmp_path, "AtOneUnreadLength", axes={"time": [2, 400]}))
    assert found.verdict == "rejected" and "time 301" in found.told


@pytest.mark.parametrize(
    "model",
    [
        "MissingValues",
        "SentinelInAnArray",
        "FarLimiterOnACopy",
        "FarLimiterOnACount",
        "SpreadOfAnArray",
    ],
)
def test_branch_on_an_array_or_a_count_that_never_turned_needs_a_waiver(tmp_path, model):
    keys = supplied(tmp_path, model)
    found = judge(tmp_path, **keys)
    places = re.findall(r'waived_branches = \["(own_models.py:\d+)"\]', found.told)
    assert found.verdict == "incomplete" and len(places) == 1, found.told
    assert judge(tmp_path, **keys, waived_branches=places).verdict == "qualified"


@pytest.mark.parametrize("model", ["GuardedByAnArray", "Packed"])
def test_array_that_only_guards_or_sorts_is_no_alarm(tmp_path, model):
    found = judge(tmp_path, **entry(tmp_path, model))
    assert found.verdict == "qualified", found.told
