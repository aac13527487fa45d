"""What users' own models do: branch on values, tie, keep state, and return unusual outputs."""

import json
import re

import numpy as np
import pytest
import torch
from exporting import plain_fp16, static_int8
from in_process import judge
from own_models import Base, entry, supplied

from qualify.portable.judge.compare import compare
from qualify.portable.judge.constants import FP32_EPSILON
from qualify.portable.replay import main as replay
from qualify.portable.replay.options import Options
from qualify.portable.replay.plan import ReplayPlan
from qualify.portable.replay.saved_cases import unpack
from qualify.reference.noise import jittered

pytestmark = pytest.mark.slow


def assert_qualifies(root, **keys):
    found = judge(root, **keys)
    assert found.verdict == "qualified", found.told
    return found


@pytest.mark.parametrize(
    "model", ["Limiter", "LimiterOnANumber", "LimiterOnAFlag", "LimiterOnACount"]
)
def test_frozen_branch_is_turned_and_named(tmp_path, model):
    found = judge(tmp_path, True, **supplied(tmp_path, model))
    assert found.verdict == "rejected", found.told
    assert re.search(r"cause own_models.py:\d+ branches on values", found.told), found.told


@pytest.mark.parametrize("model", ["MendedLimiter", "Guarded"])
def test_model_without_a_frozen_branch_qualifies(tmp_path, model):
    assert_qualifies(tmp_path, **supplied(tmp_path, model))


def test_branch_that_nothing_turns_needs_a_case_or_a_waiver(tmp_path):
    keys = supplied(tmp_path, "Sentinel")
    found = judge(tmp_path, **keys)
    place = re.search(r'waived_branches = \["(own_models.py:\d+)"\]', found.told)
    assert found.verdict == "incomplete" and place, found.told
    assert place[1] in assert_qualifies(tmp_path, **keys, waived_branches=[place[1]]).caveats
    for other, verdict in ((1.0, "qualified"), (2000.0, "rejected")):  # The clamp matters or not.
        (tmp_path / "rows.jsonl").write_text(json.dumps({"x": [[1234.0] * 8, [other] * 8]}))
        assert judge(tmp_path, **keys, samples="rows.jsonl").verdict == verdict


def test_number_that_no_input_takes_far_enough_is_in_doubt(tmp_path):
    found = judge(tmp_path, **supplied(tmp_path, "FarLimiter"))
    assert found.verdict == "incomplete" and "waived_branches" in found.told


def test_noise_shows_a_plateau_that_a_function_rounds_unevenly():
    def peaks():
        heat = torch.full((1, 1, 8, 8), 0.1).sigmoid()
        return torch.nn.functional.max_pool2d(heat, 3, 1, 1) == heat

    assert not jittered(torch.nn.Identity(), peaks, FP32_EPSILON).all()


@pytest.mark.parametrize("model", ["Best", "Peaks", "Unsorted", "Votes"])
def test_ties_in_topk_may_be_broken_either_way(tmp_path, model):
    assert_qualifies(tmp_path, **supplied(tmp_path, model))
    turned = supplied(tmp_path, model, lambda scores, ids: (scores, ids.flip(1)))
    assert judge(tmp_path, **turned).verdict == "rejected"


def test_device_may_break_ties_in_its_own_way(tmp_path):
    bundle = assert_qualifies(tmp_path, **supplied(tmp_path, "Best")).bundle
    plan = ReplayPlan.read(json.loads((bundle / "signoff.json").read_text())["replay"])
    ties = 0
    for _, expected, _ in (unpack(bundle, case) for case in plan.cases):
        scores, ids = expected.outputs["scores"], expected.outputs["ids"]
        tied = (scores == 0) & (scores[:, 2:3] == 0)
        ties += tied.sum()
        assert not compare(expected, {"scores": scores, "ids": ids + tied}, plan.rules).fault
        wrong = compare(expected, {"scores": scores, "ids": ids + (scores > 0)}, plan.rules)
        assert bool(wrong.fault) == (scores > 0).any()
    assert ties


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_argmax_inside_a_graph_of_low_precision(tmp_path, precision):
    def lowered(keys):
        if precision == "fp16":
            return keys | {"onnx": plain_fp16(keys["onnx"], tmp_path / "file/low.onnx")}
        example = {"x": torch.randn(8, 24, 8)}
        return keys | {"onnx": static_int8(keys["onnx"], tmp_path / "file/low.onnx", example, True)}

    found = assert_qualifies(tmp_path, **lowered(supplied(tmp_path, "Labeller")))
    assert replay._replay(found.bundle, Options(provider="cpu")) == 0
    merged = supplied(tmp_path, "Labeller", lambda labels: labels.clamp(max=4))
    assert judge(tmp_path, **lowered(merged)).verdict == "rejected"


def test_state_is_named_as_the_cause(tmp_path):
    found = judge(tmp_path, True, **entry(tmp_path, "Stateful"))
    assert found.verdict == "rejected" and "keeps state in past" in found.told, found.told


@pytest.mark.parametrize("model", ["Named", "Score"])
def test_outputs_by_name_and_without_axes(tmp_path, model):
    found = assert_qualifies(tmp_path, **entry(tmp_path, model))
    assert replay._replay(found.bundle, Options(provider="cpu")) == 0


def test_faint_outputs_are_held_to_their_own_size(tmp_path):
    assert_qualifies(tmp_path, **supplied(tmp_path, "Faint"))
    assert judge(tmp_path, **supplied(tmp_path, "Faint", lambda y: y * 1.5)).verdict == "rejected"


@pytest.mark.parametrize(("step", "verdict"), [(1 / 400, "qualified"), (1, "rejected")])
def test_channel_that_int8_kills(tmp_path, step, verdict):
    steps, zeros = torch.tensor([1, 1, step, 1, 1, 1]) / 64, torch.zeros(6, dtype=torch.int32)
    keys = supplied(
        tmp_path,
        "Regression",
        lambda y: torch.fake_quantize_per_channel_affine(y, steps, zeros, 1, -128, 127),
    )
    found = judge(tmp_path, **keys)
    assert found.verdict == verdict, found.told
    assert verdict == "qualified" or (", 2]: PyTorch" in found.told and "too coarse" in found.told)


@pytest.mark.parametrize(("offset", "verdict"), [(1000, "qualified"), (0, "rejected")])
def test_large_offset_does_not_excuse_losing_the_answer(tmp_path, offset, verdict):
    def rounded(y):
        step = (1002 - offset) / 127
        return torch.fake_quantize_per_tensor_affine(y - offset, step, 0, -128, 127) + offset

    found = judge(tmp_path, **supplied(tmp_path, "Pressure", rounded))
    assert found.verdict == verdict, found.told


def test_copies_count_once_and_order_changes_nothing(tmp_path):
    rng = np.random.default_rng(0)
    rows = [json.dumps({"x": rng.standard_normal((6, 8)).tolist(), "id": n}) for n in range(90)]
    files = {"ordered": rows, "shuffled": [*rng.permutation(rows), *rows[:9]]}
    files["copies"] = [rows[0].replace('"id": 0', f'"id": {n}') for n in range(60)]
    found = {}
    for name, lines in files.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
        keys = {"calibration": "ordered.jsonl"} if name == "copies" else {}
        keys = entry(tmp_path, "Base", precision="int8", samples=f"{name}.jsonl", **keys)
        judged = judge(tmp_path, **keys)
        signoff = json.loads((judged.bundle / "signoff.json").read_text())
        found[name] = judged.verdict, signoff["files"].get("model/model.onnx"), signoff["runs"]
    assert found["ordered"] == found["shuffled"] and found["ordered"][0] == "qualified"
    assert found["copies"][0] == "incomplete" and "Copies count once" in judged.told


def test_gate_on_accuracy_scores_every_row_and_names_none_by_content(tmp_path):
    inputs = np.random.default_rng(0).standard_normal((200, 3, 8)).round(3).astype(np.float32)
    labels = Base()(torch.from_numpy(inputs)).argmax(1).numpy()
    labels[-24:] = (labels[-24:] + 1) % 6
    rows = [json.dumps({"x": x.tolist(), "label": int(n)}) for x, n in zip(inputs, labels)]
    (tmp_path / "dev.jsonl").write_text("\n".join([*rows, *rows[:50]]))
    keys = supplied(tmp_path, "Base") | {"samples": {"path": "dev.jsonl", "limit": 10}}
    found = judge(tmp_path, **keys, min_accuracy=0.9)
    assert found.verdict == "rejected" and "Accuracy is 88.0% on 200 samples" in found.told
    assert re.search(r"dev.jsonl, row \d+", found.told) and "[[" not in found.told
    saved = json.loads((found.bundle / "answers.json").read_text())["answers"]
    assert sum(row["sample"] != row["place"] for row in saved) == 10
    assert_qualifies(tmp_path, **keys, min_accuracy=0.88)
