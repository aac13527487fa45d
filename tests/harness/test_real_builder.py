"""The replay's parsing, profile and build code, against NVIDIA's TensorRT-RTX on a CPU.

No engine is run: that needs a GPU, and is left to the double.
"""

import sys
import types
from unittest.mock import Mock

import onnx
import pytest
from test_tensorrt_runner import MASKED, models, span  # noqa: F401

from qualify.portable.runners import tensorrt_builder
from qualify.portable.runners.build import Build
from qualify.portable.runners.runner import RuntimeFault
from qualify.portable.runners.tensorrt import build_engine

rtx = pytest.importorskip("tensorrt_rtx")
pytestmark = pytest.mark.filterwarnings("ignore:Use del obj")  # The module says it to itself.
MODULE = types.ModuleType("tensorrt")  # One, because the runner keeps a logger for each module.


@pytest.fixture
def told(monkeypatch):
    """Puts TensorRT-RTX in the place of `tensorrt`, and lists what each build was given."""
    builds = []

    class Builder(rtx.Builder):
        def build_serialized_network(self, network, config):
            config.num_compute_capabilities = 1  # With no GPU, one must be named.
            config.set_compute_capability(rtx.ComputeCapability.SM86, 0)
            builds.append((config.get_flag(rtx.BuilderFlag.TF32), config.num_optimization_profiles))
            return super().build_serialized_network(network, config)

    vars(MODULE).update(vars(rtx), __version__="10.16", Builder=Builder)
    monkeypatch.setitem(sys.modules, "tensorrt", MODULE)
    monkeypatch.setattr(tensorrt_builder, "Gpu", Mock())
    return builds


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("masked", MASKED),
        ("static", Build(tf32=True)),
        ("half", Build(has_half=True)),
        ("int8", Build(has_int8=True)),
    ],
)
def test_it_builds(told, models, name, build):  # noqa: F811
    assert len(build_engine(models[name], build, print)) > 1000
    assert told == [(build.tf32, bool(build.profile))]


@pytest.mark.parametrize(
    ("name", "profile", "message"),
    [
        ("image", {}, "x is dynamic but has no range"),
        ("image", span([2, 2], [1, 1], "x"), "refuses the range of x"),
        ("image", span([1], [2], "x"), "cannot build the engine.*dimensions"),
        ("reshape", {}, "values of input to decide a shape"),
    ],
)
def test_bad_ranges(told, models, name, profile, message):  # noqa: F811
    with pytest.raises(RuntimeFault, match=message):
        build_engine(models[name], Build(profile), print)


def test_external_weights_are_found_and_a_refusal_names_its_node(told, tmp_path):
    def saved(body):
        header = '<ir_version: 8, opset_import: ["": 17]> g (float[1,1,8,8] x) => (float[] y)'
        model = onnx.parser.parse_model(f"{header} {{ {body} }}")
        model.graph.node[0].name = "culprit"
        model.graph.initializer.append(onnx.helper.make_tensor("w", 1, [8], bytes(32), raw=True))
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
        return tmp_path / "m.onnx"

    assert build_engine(saved("y = Add(x, w)"), Build(), print)
    with pytest.raises(RuntimeFault, match=r"cannot parse m\.onnx.*culprit.*dilations"):
        build_engine(saved("y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x)"), Build(), print)
