"""A file passes only under the name of the precision that it really has."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from exporting import edit, plain_fp16
from fixed_models import entry, supplied
from in_process import judge


def with_weights_in(path, dtype, largest):
    def store(model):
        model.opset_import[0].version, model.ir_version = 21, 10
        weight = next(tensor for tensor in model.graph.initializer if len(tensor.dims) == 2)
        values, name = onnx.numpy_helper.to_array(weight), weight.name
        scale = np.float32(np.abs(values).max() / largest)
        narrow = values / scale if dtype is ml_dtypes.float8_e4m3fn else (values / scale).round()
        weight.CopyFrom(onnx.numpy_helper.from_array(narrow.astype(dtype), "q"))
        model.graph.initializer.append(onnx.numpy_helper.from_array(scale, "scale"))
        model.graph.node.insert(
            0, onnx.helper.make_node("DequantizeLinear", ["q", "scale"], [name])
        )

    edit(path, store)


@pytest.mark.parametrize(
    ("name", "dtype", "largest", "lacking", "having"),
    [
        ("fp8", ml_dtypes.float8_e4m3fn, 448, "jetpack-6.2", "jetpack-7.1"),
        ("int4", ml_dtypes.int4, 7, "jetpack-6.0", "jetpack-6.2"),
    ],
)
@pytest.mark.slow
def test_fp8_and_int4_go_by_their_names_and_need_a_target_that_runs_them(
    tmp_path, monkeypatch, name, dtype, largest, lacking, having
):
    monkeypatch.setattr("qualify.builder.host_build.version_of", lambda _: None)
    keys = supplied(tmp_path, "Policy", options={"samples": 60}, runtime="tensorrt")
    with_weights_in(keys["onnx"], dtype, largest)
    found = judge(tmp_path, **keys, target=having)
    assert found.verdict == "qualified", found.told
    assert json.loads((found.bundle / "signoff.json").read_text())["precision"] == name
    found = judge(tmp_path, True, **keys, target=lacking)
    assert found.verdict == "rejected"
    assert f"the file is {name.upper()}, which {lacking} cannot run" in found.told
    assert f"The file is {name}, but" in judge(tmp_path, **keys, precision="int8").told


@pytest.mark.slow
def test_conversion_that_stays_mostly_fp32_needs_keep_fp32_to_ask_for_that(tmp_path):
    for more, verdict in (({}, "rejected"), ({"keep_fp32": ["inner"]}, "qualified")):
        found = judge(tmp_path, **entry(tmp_path, "Overflowing", precision="fp16", **more))
        assert found.verdict == verdict, found.told
        assert ("mostly FP32" in found.told) == (verdict == "rejected")
    found = judge(tmp_path, **entry(tmp_path, "Overflowing", precision="fp16", keep_fp32=["Mul"]))
    assert found.verdict == "rejected" and "/model/inner/Gemm" in found.told


def test_supplied_file_that_is_mostly_fp32_is_not_fp16(tmp_path):
    keys = supplied(tmp_path, "Policy", precision="fp16")
    keys["onnx"] = plain_fp16(
        keys["onnx"], tmp_path / "half.onnx", node_block_list=["/model/inner/Gemm"]
    )
    found = judge(tmp_path, **keys)
    assert found.verdict == "rejected" and "82% of this file's multiply-adds" in found.told
    assert judge(tmp_path, **keys, keep_fp32=["inner"]).verdict == "qualified"


def test_nodes_may_be_out_of_order_but_must_all_be_there(tmp_path):
    def reverse(model):
        nodes = list(model.graph.node)[::-1]
        model.graph.ClearField("node")
        model.graph.node.extend(nodes)

    keys = supplied(tmp_path, "Policy")
    edit(keys["onnx"], reverse)
    found = judge(tmp_path, **keys)
    assert found.verdict == "qualified", found.told
    edit(keys["onnx"], lambda model: model.graph.node.pop())
    found = judge(tmp_path, **keys)
    assert found.verdict == "rejected" and "is not valid ONNX" in found.told
