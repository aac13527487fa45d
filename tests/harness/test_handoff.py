"""What the people who deploy a bundle get: interface.json, a known answer, and Triton's files."""

import json
import runpy
import shlex
from importlib import metadata

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import text_format
from in_process import judge
from PIL import Image
from test_engine import replay, saved_engine
from tokenizers import Tokenizer

from qualify.cli.package import _config
from qualify.errors import ConfigError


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
    (loads,) = (word for word in shlex.split(known["trtexec"]) if "loadInputs" in word)
    assert all(f"{name}:{own['file']}" in loads for name, own in known["inputs"].items())
    assert interface["labels"] == ["red", "green", "blue"]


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


def test_scalar_is_refused_since_triton_would_refuse_it():
    counter = {"name": "count", "shape": [], "engine_dtype": "int64"}
    with pytest.raises(ConfigError, match="count is a scalar"):
        list(_config("m", {"inputs": [counter], "outputs": []}, False))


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
