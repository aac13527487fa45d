"""NVIDIA's real builder, as the standard test uses it."""

import json

import onnx
import pytest
import torch
from exporting import export
from in_process import judge
from own_models import Base, entry

from qualify.builder import host_build, process
from qualify.builder.knowledge import advice
from qualify.builder.log import compiled_plan, plain
from qualify.evidence import EngineBuild
from qualify.portable.children import Child

pytest.importorskip("tensorrt_rtx")
TARGET = {"target": "jetpack-6.2", "runtime": "tensorrt"}


def built(path, plugins=(), **profile):
    job = {"path": str(path), "gpu": "SM86", "plugins": plugins, "is_qualifys_export": False}
    running = process.BuilderProcess([job | {"profile": profile}])
    try:
        return running.result()
    finally:
        running.close()


def saved(path, text):
    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 16, "my": 1]> {text}'), path
    )
    return path


def test_plan_is_shown_and_cached_and_tuned_for_the_typical_sample(tmp_path, monkeypatch):
    keys = entry(tmp_path, "Base", **TARGET)
    found = judge(tmp_path, **keys)
    signoff = json.loads((found.bundle / "signoff.json").read_text())
    assert found.verdict == "qualified" and "SM86, but no engine was run" in found.caveats
    assert signoff["engine_build"]["plan"]["products"] == {"fp32": 2}
    assert "Compiled plan" in (found.bundle / "report.html").read_text()
    assert 10 <= signoff["replay"]["profile"]["x"]["opt"][1] <= 14  # Samples have 4 to 20 steps.
    monkeypatch.setattr(process, "BuilderProcess", None)
    assert judge(tmp_path, **keys).evidence.last(EngineBuild) == found.evidence.last(EngineBuild)


def test_without_the_builder_the_test_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setattr(host_build, "version_of", lambda name: None)
    axes = {"time": {"min": 2, "max": 24, "opt": 7}}
    found = judge(tmp_path, **entry(tmp_path, "Base", **TARGET, axes=axes))
    signoff = json.loads((found.bundle / "signoff.json").read_text())
    assert found.verdict == "qualified" and "[tensorrt]" in signoff["tests"][-1]["not_applicable"]
    assert signoff["replay"]["profile"]["x"]["opt"] == [1, 7, 8]
    axes["time"]["opt"] = 99
    assert "Write 24" in judge(tmp_path, **entry(tmp_path, "Base", axes=axes)).told


def test_refusal_rejects_and_names_the_module(tmp_path, monkeypatch):
    from qualify.candidate.candidate import Candidate

    monkeypatch.setattr(Candidate, "target_problems", lambda *_: [])  # The tables know it too.
    found = judge(tmp_path, **entry(tmp_path, "Dilated", **TARGET))
    assert found.verdict == "rejected" and "builder refuses" in found.told
    assert "module pool reason This version of TensorRT does not support dilations" in found.told
    assert "instead Pool without a dilation" in found.told and "&&" not in found.told


@pytest.mark.slow
def test_own_dynamo_export_of_a_slice_assignment_fits_jetpack_6(tmp_path):
    found = judge(tmp_path, **entry(tmp_path, "Assigning", **TARGET, exporter="dynamo"))
    nodes = onnx.load(found.bundle / "model/model.onnx").graph.node
    assert found.verdict == "qualified" and "ScatterND" in {node.op_type for node in nodes}


def test_file_that_parses_and_does_not_build(tmp_path):
    def forward(model, x):
        return model(x.reshape(x.shape[0], 12, 8))

    path = export(
        tmp_path / "m.onnx", Base(), {"x": torch.ones(2, 12, 8)}, forward, axes={0: "n", 1: "t"}
    )
    refusal = built(path, x={"min": [1, 2, 8], "opt": [1, 5, 8], "max": [2, 12, 8]}).refusal
    assert "Reshape" in refusal.node and "every shape of `axes`" in refusal.advice
    assert "Error Code" not in refusal.reason and "_src" not in refusal.reason


DIFFERENCES = {
    "NonZero": "(int64[3,k] y) { {} y = NonZero(h) }",
    "NonMaxSuppression": """(int64[k,3] y) <int64[1] most = {9}, float[1,1,4] box = {0,0,1,1},
        int64[1] axis = {2}> { {} s = ReduceSum(h, axis) y = NonMaxSuppression(box, s, most) }""",
    "ScatterElements": """(float[1,1,k] y) { {} i = ArgMax<axis = 2>(h) u = ReduceMax(h)
        y = ScatterElements<axis = 2, reduction = "add">(h, i, u) }""",
    "Mine": "(float[1,1,k] y) { {} z = my.Mine(h) y = Relu(z) }",
}


@pytest.mark.parametrize("operator", DIFFERENCES)
def test_known_difference_is_no_alarm_and_hides_nothing_before_it(tmp_path, operator):
    def before(step):
        text = "g (float[1,1,8] x) => " + DIFFERENCES[operator].replace("{}", step)
        return built(saved(tmp_path / "m.onnx", text), ["Mine"])

    found = before("h = Tanh(x)")
    assert not found.refusal and found.engine_bytes and operator in found.left_out[0]
    if operator == "Mine":
        assert (
            "dilations"
            in before("h = MaxPool<kernel_shape = [2], dilations = [2]>(x)").refusal.reason
        )


@pytest.mark.parametrize("bound", [{"seconds": 0}, {"memory_share": 1e-6}], ids=str)
def test_builder_that_is_stopped_says_nothing_of_the_file(tmp_path, monkeypatch, bound):
    monkeypatch.setattr(process, "BOUNDS", process.BOUNDS._replace(**bound))
    found = judge(tmp_path, **entry(tmp_path, "Base", **TARGET))
    assert found.verdict == "incomplete" and "did not finish: it took over" in found.told


@pytest.mark.slow
def test_crash_of_the_fp16_comparison_says_nothing_of_an_int8_file(tmp_path, monkeypatch):
    run, crashing = Child.run, "import os, qualify.builder.child as c, pathlib, sys;"
    crashing += "c._in_fp16 = lambda *_: os.abort(); c._main(pathlib.Path(sys.argv[1]))"

    def run_crashing(child, command, *more):
        builds = "qualify.builder.child" in command
        run(child, [command[0], "-c", crashing, command[-1]] if builds else command, *more)

    keys = entry(tmp_path, "Base", **TARGET, precision="int8")
    with monkeypatch.context() as patch:
        patch.setattr(Child, "run", run_crashing)
        found = judge(tmp_path, **keys)
    assert found.verdict == "qualified" and "could not be built in FP16" in found.caveats
    assert judge(tmp_path, **keys).evidence.last(EngineBuild).in_fp16


def test_scatter_that_reduces_is_left_out_even_behind_a_branch(tmp_path):
    found = judge(tmp_path, **entry(tmp_path, "Scattering", **TARGET))
    assert found.verdict == "qualified", found.told
    assert "only as far as ScatterElements" in found.caveats
    assert "Cast" not in advice("ScatterElements", "Unsupported reduction type")


def test_log_of_another_form_gives_no_plan_and_noise_is_dropped():
    assert compiled_plan("Layer 1: something new") is None
    assert plain("[a.cpp::b::1] Error Code 1: Cuda Runtime (cudaError 35: no driver)") == ""
