"""What the people who deploy a bundle get: interface.json, a known answer, and Triton's files."""

import errno
import json
import os
import runpy
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import transformers as tf
from google.protobuf import text_format
from in_process import judge
from PIL import Image
from test_engine import replay, saved_engine
from tokenizers import Tokenizer

from qualify.cli.main import main
from qualify.errors import ConfigError
from qualify.handoff import triton


def tensors(bundle, listed):
    return {
        name: np.fromfile(bundle / own["file"], own["dtype"]).reshape(own["shape"])
        for name, own in listed.items()
    }


def test_known_answer_follows_from_the_text_and_the_file_gives_it(signed_off):
    bundle = signed_off.reports / "tiny"
    interface = json.loads((bundle / "interface.json").read_text())
    known, ids = interface["known_answer"], interface["parts"]["model"]["inputs"][0]
    inputs, text = tensors(bundle, known["inputs"]), (bundle / known["input"]).read_text()
    tokenizer = Tokenizer.from_file(str(bundle / interface["preprocessing"]["tokenizer"]))
    assert inputs["input_ids"].tolist() == [tokenizer.encode(text).ids]
    assert (ids["dtype"], ids["engine_dtype"]) == ("int64", str(inputs["input_ids"].dtype))
    assert (ids["shape"], ids["profile"]["max"]) == (["batch", "sequence"], [3, 24])
    session = onnxruntime.InferenceSession(bundle / "model/model.onnx")
    (logits,) = session.run(None, {name: array.astype(int) for name, array in inputs.items()})
    error = np.abs(logits - tensors(bundle, known["outputs"])["logits"]).max()
    assert error < known["outputs"]["logits"]["most_error"] < np.abs(logits).max() / 100
    assert interface["preprocessing_checked"]
    assert interface["labels"] == ["red", "green", "blue"]


@pytest.mark.parametrize("has_engine", [True, False])
def test_trtexec_gets_the_signed_engine_or_builds_one(copied, has_engine):
    bundle, tool = copied.reports / "tiny", copied.root / "trtexec"
    known = json.loads((bundle / "interface.json").read_text())["known_answer"]
    tool.write_text('#!/bin/sh\necho "$@"')
    tool.chmod(0o755)
    if has_engine:
        (bundle / "device").mkdir(exist_ok=True)
        (bundle / "device/model.engine").touch()
    path = {"PATH": f"{copied.root}:{os.environ['PATH']}"}
    done = subprocess.run(known["trtexec"], shell=True, cwd=bundle, env=path, capture_output=True)
    *builds, run = done.stdout.decode().splitlines()
    assert ["--saveEngine=model.engine" in line for line in builds] == [True] * (not has_engine)
    assert run.startswith(f"--loadEngine={'device/' * has_engine}model.engine")
    assert all(f"{name}:{own['file']}" in run for name, own in known["inputs"].items())
    assert "/usr/src/tensorrt/bin" in known["trtexec"]


@pytest.mark.parametrize("kind", ["segformer", pytest.param("uncropped", marks=pytest.mark.slow)])
def test_plain_numbers_are_enough_to_prepare_a_picture(tmp_path, checkpoints, kind):
    task = "semantic-segmentation" if kind == "segformer" else "image-classification"
    bundle = judge(tmp_path, checkpoint=checkpoints[kind], task=task).bundle
    interface = json.loads((bundle / "interface.json").read_text())
    how, known = interface["preprocessing"], interface["known_answer"]
    picture = Image.open(bundle / known["input"]).convert(how["channel_order"])
    sides = how["resize"]
    size = [int(side * sides.get("shortest_edge", 0) / min(picture.size)) for side in picture.size]
    size = (sides["width"], sides["height"]) if "width" in sides else size
    picture = picture.resize(size, Image.Resampling[how["resample"].split(",")[0].upper()])
    pixels = (np.asarray(picture) * how["scale"] - how["mean"]) / how["deviation"]
    assert interface["parts"]["model"]["inputs"][0]["layout"] == [
        "batch",
        "channels",
        "height",
        "width",
    ]
    wanted = tensors(bundle, known["inputs"])["pixel_values"][0]
    np.testing.assert_allclose(pixels.transpose(2, 0, 1), wanted, atol=1e-4)
    dims = onnx.load(bundle / "model/model.onnx").graph.output[0].type.tensor_type.shape.dim
    shape = [dim.dim_value or dim.dim_param for dim in dims]
    assert shape == interface["parts"]["model"]["outputs"][0]["shape"]
    assert shape == (["batch", 4, 16, 16] if kind == "segformer" else ["batch", 5])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processor", "settings", "is_claimed"),
    [
        ("ViT", {"size": {"height": 32, "width": 32}}, True),
        ("Bit", {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}, True),
        ("ConvNext", {"size": {"shortest_edge": 32}}, True),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}, False),
        ("TextNet", {"size": {"shortest_edge": 40}}, False),
    ],
)
def test_recipe_is_claimed_only_if_it_works(tmp_path, checkpoints, processor, settings, is_claimed):
    shutil.copytree(checkpoints["uncropped"], folder := tmp_path / "checkpoint")
    getattr(tf, f"{processor}ImageProcessorPil")(**settings).save_pretrained(folder)
    found = judge(tmp_path, checkpoint=folder, task="image-classification", axes={"batch": [1, 1]})
    interface = json.loads((found.bundle / "interface.json").read_text())
    assert found.verdict == "qualified", found.told
    assert interface["preprocessing_checked"] == bool(interface["preprocessing"]) == is_claimed
    assert ("has no recipe" in found.caveats) != is_claimed


def engine_with(tensors, *profiles):
    """Each tensor is its name, type and shape. The first is the input, with these batch ranges."""
    listed = [
        {"name": name, "side": "output" if at else "input", "dtype": dtype, "shape": shape}
        | {"is_shape_tensor": False}
        for at, (name, dtype, shape) in enumerate(tensors)
    ]
    ranges = [{"x": {"min": [low, 4], "max": [high, 4]}} for low, high in profiles]
    return {"tensors": listed, "profiles": ranges}


def parsed(text):
    schema = metadata.distribution("tritonclient").locate_file(
        "tritonclient/grpc/model_config_pb2.py"
    )
    return text_format.Parse(text, runpy.run_path(schema)["ModelConfig"]())


X, Y = ("x", "float32", [-1, 4]), ("y", "float32", [-1, 3])
PART = {
    "inputs": [{"name": "x", "shape": ["batch", 4], "engine_dtype": "float32"}],
    "outputs": [{"name": "y", "shape": ["batch", 3], "engine_dtype": "float32"}],
}


def test_config_has_the_engines_own_outputs_types_and_profiles():
    engine = engine_with([X, Y], (1, 2), (3, 8))
    config = parsed(triton.config("m", engine, PART, []))
    assert (config.max_batch_size, config.instance_group[0].profile) == (8, ["0", "1"])
    engine = engine_with([("x", "float16", [-1, 4]), Y, ("spare", "int32", [7])], (1, 2))
    config = parsed(triton.config("m", engine, PART, []))
    assert [(own.name, own.dims) for own in config.output] == [("y", [-1, 3]), ("spare", [7])]
    assert config.max_batch_size == 0 and "TYPE_FP16" in str(config.input[0])


def test_device_result_without_tensors_goes_by_the_interface():
    part = PART | {"inputs": [PART["inputs"][0] | {"profile": {"min": [1, 4], "max": [5, 4]}}]}
    config = parsed(triton.config("m", {"sha256": ""}, part, []))
    assert (config.max_batch_size, config.output[0].dims) == (5, [3])


@pytest.mark.parametrize(
    ("dtype", "shape", "is_labelled"),
    [("float32", [-1, 3], True), ("float16", [-1, 3], False), ("float32", [-1, -1, 3], False)],
)
def test_labels_go_only_with_one_row_of_fp32_scores(dtype, shape, is_labelled):
    config = triton.config("m", engine_with([X, ("y", dtype, shape)], (1, 2)), PART, [*"abc"])
    assert bool(parsed(config).output[0].label_filename) == is_labelled


def test_scalar_is_refused_since_triton_would_refuse_it():
    with pytest.raises(ConfigError, match="count is a scalar"):
        triton.config("m", engine_with([X, ("count", "int64", [])], (1, 2)), PART, [])


def test_package_is_whole_or_absent_and_holds_a_bare_plan(copied, monkeypatch, capsys):
    replay(copied)
    plan, header = saved_engine(copied).read_bytes(), b'{"author": "Ultralytics"}'
    (theirs := copied.root / "theirs.engine").write_bytes(
        len(header).to_bytes(4, "little") + header + plan
    )
    replay(copied, "--engine", str(theirs))
    repository = copied.root / "served"
    command = ["package", str(copied.reports / "tiny"), "--for", "triton", "--out", str(repository)]

    def fill_the_disk(path, *_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(Path, "write_text", fill_the_disk)
        assert main(command) and not [*repository.iterdir()]
    assert "No space left on device" in "".join(capsys.readouterr())
    assert main(command) == 0 and (repository / "tiny/1/model.plan").read_bytes() == plan


def test_package_needs_a_signed_engine_and_meets_tritons_schema(copied):
    def package():
        return copied.qualify("package", "reports/tiny", "--for", "triton")

    assert "no engine that a replay signed" in package().stdout
    replay(copied)
    assert "No server was run" in package().stdout
    served = copied.root / "model_repository/tiny"
    assert (served / "1/model.plan").read_bytes() == saved_engine(copied).read_bytes()
    schema = metadata.distribution("tritonclient").locate_file(
        "tritonclient/grpc/model_config_pb2.py"
    )
    names = runpy.run_path(schema)
    config = text_format.Parse((served / "config.pbtxt").read_text(), names["ModelConfig"]())
    assert (config.name, config.platform, config.max_batch_size) == ("tiny", "tensorrt_plan", 3)
    assert [(own.data_type, own.dims) for own in config.input] == [(names["TYPE_INT32"], [-1])] * 2
    assert (served / config.output[0].label_filename).read_text().split() == [
        "red",
        "green",
        "blue",
    ]
    assert config.output[0].dims == [3] and "exists, so nothing was written" in package().stdout
    saved_engine(copied).write_bytes(b"another")
    assert "Nothing was written" in package().stdout
