"""What only the real ModernBERT-base shows: its activations nearly fill FP16's range."""

import shutil

import pytest
from exporting import dynamic_int8, plain_fp16
from project import REPOSITORY, full_size

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def real(new_project):
    project = new_project()
    project.env["HF_HUB_OFFLINE"] = "0"
    shutil.copy(REPOSITORY / "models.toml", project.root)
    yield project
    shutil.rmtree(project.root)


def converted(project, convert, opset):
    target = {16: "jetpack-5.1", 18: "jetpack-6.2"}[opset]
    result = project.pytest("--target", target, "-k", "test_export", "--reports", f"opset-{opset}")
    assert result.returncode == 0, result.stdout
    source = project.root / f"opset-{opset}/modernbert/model/model.onnx"
    return convert(source, project.root / "converted/model.onnx")


def test_plain_fp16_at_opset_16_is_rejected_at_layer_5(real):
    real.pytest("--onnx", converted(real, plain_fp16, 16), "-x")
    real.assert_rejected("modernbert", "overflows first at '/model/model/layers.5/attn_norm/Pow'")


@full_size
def test_plain_fp16_at_opset_18_qualifies_with_little_headroom(real):
    real.pytest("--onnx", converted(real, plain_fp16, 18))
    real.assert_qualified("modernbert")
    fp16 = real.signoff("modernbert")["fp16"]
    assert 1 < fp16["headroom"] < 2 and fp16["mask_overflows"]


@full_size
def test_own_fp16_qualifies_for_jetpack_5(real):
    real.pytest("--model", "modernbert-fp16", "--target", "jetpack-5.1")
    real.assert_qualified("modernbert-fp16")


@full_size
def test_dynamic_int8_is_rejected_by_its_decisions(real):
    real.pytest("--onnx", converted(real, dynamic_int8, 18), "-k", "argmax")
    real.assert_rejected("modernbert", "confidence interval")
