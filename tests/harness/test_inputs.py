"""A verdict rests on many distinct inputs, whatever the shapes."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import streams
import torch
from fixed_models import entry, supplied
from hypothesis import given
from hypothesis import strategies as st
from in_process import judge
from own_models import Own
from own_models import entry as own_entry

from qualify import Axis, Case
from qualify.cases import content_sweep
from qualify.cases.batches import build_batch, row_alone
from qualify.cases.space import Space
from qualify.portable.judge.result import Deviation, Result


def signoff_of(found):
    return json.loads((found.bundle / "signoff.json").read_text())


def wrong_above(level):
    """Wrong for the rows whose first value, a standard normal one, is above the level."""
    return lambda y, x: y + 0.2 * (x[:, :1] > level)


def test_fixed_shape_is_judged_on_300_inputs_and_a_third_go_to_the_device(tmp_path):
    found = judge(tmp_path, **entry(tmp_path, "Policy"))
    inputs = signoff_of(found)["inputs"]
    assert found.verdict == "qualified" and inputs["distinct"] == 300
    sentence = "300 distinct inputs: a fault on 1% of such inputs is seen 19 times in 20"
    assert sentence in inputs["summary"] and sentence in (found.bundle / "report.html").read_text()
    rows = {np.load(file)["input/x"].tobytes() for file in found.bundle.glob("cases/*.npz")}
    assert len(rows) == inputs["for_device"] > 100
    replay = [sys.executable, found.bundle / "replay.pyz", "--provider", "cpu"]
    assert subprocess.run(replay, capture_output=True).returncode == 0


@pytest.mark.parametrize("batch", [[1, 1], [1, 8], [4, 4]])
def test_fault_on_a_few_percent_of_inputs_is_shrunk_to_its_row(tmp_path, batch):
    keys = supplied(tmp_path, "Policy", wrong_above(1.9), axes={"batch": batch})
    found = judge(tmp_path, explain=True, **keys)
    assert found.verdict == "rejected" and "it takes this content" in found.told
    assert f"differs from PyTorch at batch {batch[0]}" in found.told and "y[0, " in found.told
    assert "fails from" not in found.told
    (saved,) = (found.bundle.parent / "_failures").glob("*.json")
    assert Case.load(saved).shape == {"batch": batch[0]}


def test_values_that_tracing_froze_are_found_and_named(tmp_path):
    found = judge(tmp_path, explain=True, **entry(tmp_path, "Cloud"))
    assert found.verdict == "rejected"
    assert re.search(r"fixed_models.py:\d+ takes values out of PyTorch", found.told)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "verdict"), [("Pose", "rejected"), ("WholePose", "qualified")])
def test_index_that_fp16_cannot_hold(tmp_path, model, verdict):
    keys = entry(tmp_path, model, engine="fp16", axes={"batch": [1, 4]})
    assert judge(tmp_path, **keys).verdict == verdict


@pytest.mark.slow
def test_too_few_distinct_inputs_are_incomplete_until_the_fix_is_made(tmp_path):
    found = judge(tmp_path, **entry(tmp_path, "Policy", {"choices": 10}))
    assert found.verdict == "incomplete" and "judged on 9 distinct inputs" in found.told
    assert "`samples`" in found.told and "tolerance = { min_inputs = 9 }" in found.told
    found = judge(
        tmp_path, **entry(tmp_path, "Policy", {"choices": 10}, tolerance={"min_inputs": 9})
    )
    assert found.verdict == "qualified" and "min_inputs` is 9" in found.caveats
    found = judge(tmp_path, **entry(tmp_path, "Policy", {"choices": 1, "samples": 60}))
    assert found.verdict == "qualified" and signoff_of(found)["inputs"]["distinct"] == 60


def test_one_content_at_many_lengths_is_no_variety(tmp_path, monkeypatch):
    def zeros(self, sizes, content, rng):
        return {"x": np.zeros((sizes["time"], 8), np.float32)}

    monkeypatch.setattr(Own, "generate", zeros)
    monkeypatch.setattr(Own, "samples", lambda self: [])
    found = judge(tmp_path, **own_entry(tmp_path, "Base", axes={"time": [2, 200]}))
    assert found.verdict == "incomplete" and "judged on 0 distinct inputs" in found.told


def test_inputs_that_calibrated_the_file_do_not_count(tmp_path):
    keys = entry(tmp_path, "Policy", {"choices": 1, "samples": 60}, precision="fp16")
    found = judge(tmp_path, **keys)
    assert found.verdict == "incomplete" and "judged on 40 distinct inputs" in found.told


def test_steps_of_a_loop_count(tmp_path):
    (tmp_path / "weights").touch()
    torch.manual_seed(0)
    found = judge(
        tmp_path, checkpoint="weights", task=f"{streams.__name__}:Growing", untrained=["*"]
    )
    inputs = signoff_of(found)["inputs"]
    assert inputs["from_samples"] == 90 * 12 and "counting each step" in inputs["summary"]


@pytest.mark.parametrize("model", ["Gated", pytest.param("Convolutional", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "keys",
    [
        {"engine": "fp16"},
        pytest.param({"precision": "fp16"}, marks=pytest.mark.slow),
        pytest.param({"precision": "fp16", "exporter": "dynamo"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_many_inputs_raise_no_false_alarm_in_fp16(tmp_path, model, keys):
    found = judge(tmp_path, **entry(tmp_path, model, **keys))
    assert found.verdict == "qualified", found.told
    replay = [sys.executable, found.bundle / "replay.pyz", "--provider", "cpu"]
    assert subprocess.run(replay, capture_output=True).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(("shift", "verdict"), [(0, "qualified"), (1, "rejected")])
def test_rounding_to_whole_steps_is_a_tie_only_near_a_step(tmp_path, shift, verdict):
    def shifted(y, x):
        return y + shift * (x[:, :1] > 1.5)

    assert (
        judge(tmp_path, **supplied(tmp_path, "Stepped", shifted, engine="fp16")).verdict == verdict
    )


@pytest.mark.slow
@pytest.mark.parametrize(("model", "engine"), [("Peaks", "fp16"), ("Pixels", "typed")])
def test_peaks_and_casts_raise_no_false_alarm(tmp_path, model, engine):
    found = judge(tmp_path, **entry(tmp_path, model, engine=engine))
    assert found.verdict == "qualified", found.told


def test_threshold_that_moved_is_no_tie(tmp_path):
    def moved(y, x):
        return torch.where((y.flip(1) > 0.3) & (y.flip(1) < 0.4), -y, y)

    assert (
        judge(tmp_path, **supplied(tmp_path, "Gated", moved, engine="fp16")).verdict == "rejected"
    )


@pytest.mark.slow
def test_int8_is_judged_on_as_many_inputs_without_a_false_alarm(tmp_path):
    keys = entry(tmp_path, "Convolutional", {"samples": 120}, precision="int8")
    found = judge(tmp_path, **keys)
    assert found.verdict == "qualified", found.told
    assert signoff_of(found)["inputs"]["distinct"] == 300


@given(st.lists(st.integers(2, 4), min_size=1, max_size=5), st.integers(0, 9), st.data())
def test_any_row_of_a_case_can_be_run_alone(lengths, seed, data):
    task = Own(None, {})
    task.axes = {"batch": Axis(1, 5), "time": Axis(2, 4)}
    case = Case({"batch": len(lengths), "time": 4}, {"time": lengths}, seed=seed)
    at = data.draw(st.integers(0, len(lengths) - 1))
    alone = build_batch(task, row_alone(case, at, Space.of(task))).inputs["x"]
    np.testing.assert_array_equal(alone, build_batch(task, case).inputs["x"][[at], : lengths[at]])


@pytest.mark.parametrize(
    ("work", "depth", "wanted"),
    [(1e6, "standard", 300), (1e10, "standard", 130), (1e13, "standard", 60), (1e6, "deep", 1200)],
)
def test_costly_model_gets_fewer_inputs_but_never_under_60(work, depth, wanted):
    space = Space({"batch": Axis(1, 8)}, token_work=work)
    assert content_sweep.wanted_inputs(space, depth, 60) == wanted


def test_sweep_is_steered_toward_the_content_that_is_nearest_its_limit():
    space, contents = Space({"batch": Axis(1, 1)}), ["natural", "noise", "harsh"]

    def drawn(share_when_harsh):
        seen = []

        def run(case):
            seen.append(case)
            share = share_when_harsh if case.content == "harsh" else 0.01
            return Result([replace(Deviation("y", "", ""), ratio=share)])

        content_sweep.find_failure(space, contents, 0, run, lambda: 300 - len(seen))
        return seen

    calm, steered = drawn(0.01), drawn(0.9)
    harsh = [sum(case.content == "harsh" for case in side) for side in (calm, steered)]
    assert harsh[1] > 2 * harsh[0] and drawn(0.05) == calm
