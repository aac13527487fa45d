"""An INT8 file's graph is judged apart from its rounding, and a failure says which is wrong."""

import json

import onnx
import onnx_ir
import pytest
import small_tasks
import torch
from exporting import static_int8
from in_process import judge
from test_mutations import from_length

from qualify.graph.unrounding import remove_pairs


def on_a_grid(top):
    return lambda x: torch.fake_quantize_per_tensor_affine(x, top / 127, 0, -128, 127)


def test_small_fault_at_long_lengths_is_not_hidden_by_rounding(tmp_path):
    healthy = judge(tmp_path, **small_tasks.entry(tmp_path, "cosine", before=on_a_grid(5)))
    assert healthy.verdict == "qualified", healthy.told
    signoff = json.loads((healthy.bundle / "signoff.json").read_text())
    assert signoff["graph_tolerances"]["y"]["rtol"] == 3e-4 and signoff["precision"] == "int8"
    slip = from_length(65, lambda y: y * 1.005)
    found = judge(
        tmp_path, True, **small_tasks.entry(tmp_path, "cosine", "fp32", slip, on_a_grid(5))
    )
    assert found.verdict == "rejected" and "its graph is wrong" in found.told
    assert "fails from time 65; 64 passes" in found.told and "pairs taken out" in found.told


def test_range_that_only_long_inputs_leave_is_a_fault_of_the_rounding(tmp_path):
    def saturating(y, x):
        stretch = 1 + 99.0 * (torch._shape_as_tensor(x)[1] > 50)
        return on_a_grid(30)(y * stretch) / stretch

    found = judge(tmp_path, True, **small_tasks.entry(tmp_path, "cosine", after=saturating))
    assert found.verdict == "rejected" and "rounding is too coarse" in found.told, found.told
    assert "graph is wrong" not in found.told


def test_stored_weights_leave_a_limit_from_the_samples(tmp_path):
    def quantised(change):
        keys = small_tasks.entry(tmp_path, "cosine", after=change)
        example = {"x": torch.randn(8, 40, 8)}
        return keys | {"onnx": static_int8(keys["onnx"], tmp_path / "file/q.onnx", example, False)}

    healthy = judge(tmp_path, **quantised(None))
    assert healthy.verdict == "qualified" and "limit from the samples" in healthy.caveats
    found = judge(tmp_path, **quantised(from_length(65, lambda y: y * 0.85)))
    assert found.verdict == "rejected" and "its graph is wrong" in found.told


def test_own_file_keeps_float_weights(tmp_path):
    (tmp_path / "weights").touch()
    keys = {"checkpoint": "weights", "task": "small_tasks:Small", "options": {"head": "cosine"}}
    found = judge(tmp_path, **keys, precision="int8")
    weights = onnx.load(found.bundle / "model/model.onnx").graph.initializer
    assert found.verdict == "qualified" and "limit from the samples" not in found.caveats
    assert {weight.data_type for weight in weights if len(weight.dims) > 1} == {
        onnx.TensorProto.FLOAT16
    }


@pytest.mark.parametrize(("second", "pairs"), [("0.5", 1), ("0.25", 0)])
def test_two_steps_of_different_sizes_are_no_pair(second, pairs):
    model = onnx_ir.from_onnx_text(
        f"""<ir_version: 8, opset_import: ["": 16]>
        g (float[n] x) => (float[n] y)
        <float a = {{0.5}}, float b = {{{second}}}, int8 z = {{0}}> {{
            q = QuantizeLinear(x, a, z) y = DequantizeLinear(q, b, z) }}"""
    )
    assert remove_pairs(model) == pairs
    assert ("QuantizeLinear" in {node.op_type for node in model.graph}) == (not pairs)
