"""FP16 under simulated rounding, INT8 by decisions, and targets from end to end."""

import catalogue
import numpy as np
import onnx
import onnx_ir
import pytest
from exporting import dynamic_int8, edit, load, plain_fp16, static_int8, text_example
from project import classifier

from qualify.candidate.variant import require_live_rounding
from qualify.errors import Unjudged
from qualify.graph import simulation

pytestmark = pytest.mark.slow


def add_quantised_zero(model):
    model.graph.node[-1].output[0] = "plain"
    stored = {"q": np.zeros(3, np.int8), "step": np.float32(1)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in stored.items())
    node = onnx.helper.make_node
    model.graph.node.extend(
        [
            node("DequantizeLinear", ["q", "step"], ["zero"]),
            node("Cast", ["zero"], ["half"], to=onnx.TensorProto.FLOAT16),
            node("Add", ["plain", "half"], ["logits"]),
        ]
    )


@pytest.fixture(scope="module")
def judged(new_project, checkpoints):
    project, large, bert = new_project(), checkpoints["large-activations"], checkpoints["bert"]
    files = project.root / "files"
    sources = {n: catalogue.text(large, files / f"{n}.onnx", opset_version=n) for n in (16, 18)}
    int8 = dynamic_int8(catalogue.text(bert, files / "bert.onnx"), files / "int8.onnx")
    turned = load(bert)
    turned.classifier.weight.data *= -1
    wrong_int8 = dynamic_int8(
        catalogue.text(bert, files / "turned.onnx", model=turned), files / "bad.onnx"
    )
    static = {
        name: static_int8(
            files / "bert.onnx", files / f"{name}.onnx", text_example(True), name == "tensorrt"
        )
        for name in ("default", "tensorrt")
    }
    both = edit(plain_fp16(sources[16], files / "both.onnx"), add_quantised_zero)
    mask_axes = {"batch": [1, 2], "sequence": [2, 64]}
    project.models(
        {
            "plain-16": classifier(large, onnx=plain_fp16(sources[16], files / "half16.onnx")),
            "plain-18": classifier(large, onnx=plain_fp16(sources[18], files / "half18.onnx")),
            "ours-5": classifier(large, precision="fp16", target="jetpack-5.1", axes=mask_axes),
            "ours-6": classifier(large, precision="fp16", target="jetpack-6.2", memory_gb=8),
            "audio": {
                "checkpoint": checkpoints["group-norm"],
                "task": "ctc",
                "precision": "fp16",
                "axes": {"time": [105, 4000]},
            },
            "flag-16": classifier(large, engine="fp16", target="jetpack-5.1"),
            "flag-18": classifier(bert, engine="fp16", target="jetpack-6.2"),
            "no-flag": classifier(large, target="jetpack-5.1"),
            "static-default": classifier(bert, onnx=static["default"], target="jetpack-6.2"),
            "static-tensorrt": classifier(bert, onnx=static["tensorrt"], target="jetpack-6.2"),
            "int8-and-fp16": classifier(large, onnx=both),
            "mislabelled": classifier(large, onnx=sources[18], precision="fp16", opset=17),
            "too-new": classifier(large, onnx=sources[18], target="jetpack-5.1"),
            "int8": classifier(bert, onnx=int8),
            "int8-wrong": classifier(bert, onnx=wrong_int8),
            "int8-few": classifier(bert, onnx=int8, samples=project.write("few.txt", "ok\nword\n")),
        }
    ).pytest()
    return project


def test_decomposed_norm_in_fp16_is_rejected_at_the_first_harmful_overflow(judged):
    judged.assert_rejected(
        "plain-16", "FP16 overflows first at '/model/model/layers.2/attn_norm/Pow'"
    )


def test_fused_norm_in_fp16_qualifies_with_its_headroom(judged):
    judged.assert_qualified("plain-18")
    assert 1 < judged.signoff("plain-18")["fp16"]["headroom"] < 100
    assert "simulated" in judged.caveats("plain-18")


@pytest.mark.parametrize("name", ["ours-5", "ours-6", "audio"])
def test_own_fp16_export_qualifies(judged, name):
    judged.assert_qualified(name)
    weights = onnx.load(judged.reports / name / "model/model.onnx").graph.initializer
    assert (
        max(weights, key=lambda tensor: np.prod(tensor.dims)).data_type == onnx.TensorProto.FLOAT16
    )
    assert not judged.signoff(name)["fp16"]["mask_overflows"]


def test_written_precision_and_opset_are_checked(judged):
    judged.assert_rejected("mislabelled", "The file is fp32", "opset 18, not 17")


def test_fused_norm_is_rejected_for_jetpack_5(judged):
    judged.assert_rejected("too-new", "no LayerNormalization", "Export at opset 16")


def test_int8_needs_enough_agreeing_samples(judged):
    judged.assert_qualified("int8")
    assert judged.signoff("int8")["int8"]["interval"][0] > 0.9
    judged.assert_rejected("int8-wrong", "confidence interval", "at least 95.0% must")
    assert judged.verdict("int8-few") == "incomplete"


def test_fp32_file_built_with_the_fp16_flag(judged):
    judged.assert_rejected("flag-16", "overflows first at '/model/model/layers.2/attn_norm/Pow'")
    assert 'precision = "fp16"' in judged.told("flag-16")
    judged.assert_qualified("flag-18")
    signoff = judged.signoff("flag-18")
    assert signoff["precision"] == "fp32" and signoff["worst_error"] > 1e-6
    assert "--fp16" in signoff["trtexec"] and "--stronglyTyped" not in signoff["trtexec"]
    judged.assert_qualified("no-flag")
    for name, covered in (("no-flag", False), ("flag-18", True)):
        assert ("An engine built with --fp16 is not covered" in judged.caveats(name)) != covered


def test_typed_build_keeps_the_fp32_parts(judged):
    old, new = (judged.signoff(name)["trtexec"] for name in ("ours-5", "ours-6"))
    assert "--precisionConstraints=obey" in old and "attn_norm/Pow:fp32" in old
    assert "Wqkv/MatMul:fp32" not in old
    assert "--stronglyTyped" in new and "--fp16" not in new


def test_static_quantisation_must_be_in_tensorrts_form(judged):
    judged.assert_rejected("static-default", "zero point that is not 0", "QuantizeBias=False")
    judged.assert_qualified("static-tensorrt")


def test_int8_file_with_fp16_is_simulated_too(judged):
    judged.assert_rejected("int8-and-fp16")
    assert "overflows first" in judged.signoff("int8-and-fp16")["fp16"]["first_harm"]


def test_canary_notices_dropped_rounding(monkeypatch):
    def widen_only(model):
        for value in (*model.graph.inputs, *model.graph.outputs):
            value.dtype = onnx_ir.DataType.FLOAT

    require_live_rounding()
    monkeypatch.setattr(simulation, "simulate_half", widen_only)
    with pytest.raises(Unjudged, match="hides FP16 overflow"):
        require_live_rounding()
