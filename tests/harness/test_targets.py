"""The static checks against JetPack profiles, on small hand-written graphs."""

from pathlib import Path

import onnx
import pytest

from qualify.config.targets import load_targets
from qualify.graph.footprint import footprint
from qualify.graph.model_file import ModelFile
from qualify.graph.target_checks import TargetChecks

TARGETS = load_targets({}, Path("models.toml"))
RELU = "y = Relu(x)"
NORM = "s = Constant<value_floats=[1.0]>() y = LayerNormalization(x, s)"
HIDDEN = """c = Constant<value=bool{1}>()
    y = If(c) <then_branch = a () => (float[n,m] t) { t = Det(x) },
               else_branch = b () => (float[n,m] e) { e = Relu(x) }>"""
FUNCTION = '<domain: "own", opset_import: ["": 16]> F (a) => (b) { b = Det(a) }'
# The size is computed in the graph, where ONNX's own inference loses it.
SQUARE = """s = Shape(x) i = Constant<value_ints=[1]>() m = Gather(s, i) big = Concat<axis=0>(m, s)
    wide = Expand(x, big) y = ReduceMax<axes=[0], keepdims=0>(wide)"""


def top_k(k):
    return f"k = Constant<value_ints=[{k}]>() y, i = TopK(x, k)"


def qdq(zero="int8{0}", scale="float{0.1}", more=""):
    given = f"s = Constant<value={scale}>() z = Constant<value={zero or 'int8{0}'}>()"
    operands = "s, z" if zero else "s"
    return f"{given} {more} q = QuantizeLinear(x, {operands}) y = DequantizeLinear(q, {operands})"


BIAS = (
    "b = Constant<value=int32[1]{3}>() o = Constant<value=int32{0}>() d = DequantizeLinear(b, s, o)"
)
BYTE_TABLE = "t = Constant<value=uint8[2]{1, 2}>() u = Identity(t) f = Cast<to=1>(u) y = Add(x, f)"
ARG_MAX = "i = Cast<to=7>(x) a = ArgMax(i) y = Cast<to=1>(a)"
FED_SHAPE = "s = Cast<to=7>(x) y = ConstantOfShape(s)"
NON_ZERO = "i = NonZero(x) y = Relu(x)"


def findings(
    tmp_path, check, target, body, opset=16, ir=8, functions="", dims=(2, 8), runtime=None
):
    header = f'<ir_version: {ir}, opset_import: ["": {opset}, "own": 1, "com.microsoft": 1]>'
    text = f"{header} g (float[n,m] x) => (float[n,m] y) {{ {body} }} {functions}"
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    file = ModelFile(tmp_path / "m.onnx")
    checks = TargetChecks(
        file,
        TARGETS[f"jetpack-{target}"],
        lambda: footprint(file.model, {"x": list(dims)}, {}),
        runtime,
    )
    return list(getattr(checks, check)())


@pytest.mark.parametrize(
    ("check", "target", "body", "options", "fatal", "phrase"),
    [
        ("ir_version", "6.0", RELU, {"ir": 10}, True, "TorchScript"),
        ("opset", "4.6", RELU, {"opset": 17}, True, "Export at opset 13"),
        ("opset", "4.6", RELU, {"opset": 17, "runtime": "tensorrt"}, False, "promises opsets"),
        ("quantisation", "6.0", qdq(scale="float16{11878}"), {"opset": 19}, True, "not FP32"),
        ("data_dependent_shapes", "6.2", FED_SHAPE, {"runtime": "tensorrt"}, True, "of input x"),
        ("data_dependent_shapes", "6.2", FED_SHAPE, {}, False, "decide a shape"),
        ("dtypes", "7.2", "h = Cast<to=19>(x) y = Cast<to=1>(h)", {"opset": 19}, True, "E5M2"),
        ("opset", "6.0", RELU, {"opset": 18}, False, "promises opsets 7 to 17"),
        ("operators", "5.1", NORM, {"opset": 17}, True, "no LayerNormalization"),
        ("operators", "7.2", HIDDEN, {}, True, "no Det"),
        ("operators", "6.2", "y = own.F(x)", {"functions": FUNCTION}, True, "no Det"),
        ("dtypes", "6.2", "h = Cast<to=5>(x) y = Cast<to=1>(h)", {}, True, "INT16"),
        ("dtypes", "6.2", "h = Cast<to=11>(x) y = Cast<to=1>(h)", {}, False, "narrows DOUBLE"),
        ("data_dependent_shapes", "4.6", "i = NonZero(x) y = Relu(x)", {}, True, "dense"),
        ("data_dependent_shapes", "6.2", "i = NonZero(x) y = Relu(x)", {}, False, "falls back"),
        ("data_dependent_shapes", "6.2", HIDDEN, {}, False, "branches"),
        (
            "data_dependent_shapes",
            "6.2",
            NON_ZERO,
            {"runtime": "onnxruntime"},
            True,
            "fails to load",
        ),
        ("operators", "6.2", "y = com.microsoft.FastGelu(x)", {}, True, "onnxruntime's own"),
        ("dtypes", "6.0", "h = Cast<to=17>(x) y = Cast<to=1>(h)", {"opset": 19}, True, "FLOAT8"),
        ("dtypes", "6.2", "h = Cast<to=2>(x) y = Cast<to=1>(h)", {}, True, "cannot hold UINT8"),
        ("quantisation", "6.2", qdq("int8{3}"), {}, True, "ActivationSymmetric=True"),
        ("quantisation", "6.2", qdq("uint8{0}"), {}, True, "UINT8"),
        ("quantisation", "6.2", qdq(scale="float{0}"), {}, True, "not positive"),
        ("quantisation", "6.2", qdq(more=BIAS), {}, True, "QuantizeBias=False"),
        ("top_k", "7.0", top_k(3841), {}, True, "K = 3841"),
        ("top_k", "5.1", "k = Shape<start=1>(x) y, i = TopK(x, k)", {}, True, "needs a constant"),
        (
            "top_k",
            "6.2",
            "k = Shape<start=1>(x) y, i = TopK(x, k)",
            {"dims": (1, 5000)},
            True,
            "5000",
        ),
        ("tensor_volume", "6.0", SQUARE, {"dims": (32, 8192)}, True, "2,147,483,648 elements"),
        ("tensor_volume", "6.2", SQUARE, {"dims": (32, 8192)}, False, "Lower the maxima"),
    ],
)
def test_finding(tmp_path, check, target, body, options, fatal, phrase):
    (found,) = findings(tmp_path, check, target, body, **options)
    assert found.fatal == fatal and phrase in found.text
    assert not findings(tmp_path, check, target, RELU, opset=13)


@pytest.mark.parametrize(
    ("check", "target", "body", "options"),
    [
        ("ir_version", "6.2", RELU, {"ir": 10}),
        ("ir_version", "5.1", RELU, {"ir": 10, "runtime": "tensorrt"}),
        ("quantisation", "6.1", qdq(scale="float16{11878}"), {"opset": 19}),
        ("data_dependent_shapes", "6.2", "s = Shape(x) y = Reshape(x, s)", {}),
        ("data_dependent_shapes", "6.2", FED_SHAPE, {"runtime": "onnxruntime"}),
        ("operators", "6.0", NORM, {"opset": 17}),
        ("top_k", "5.1", top_k(3839), {}),
        ("quantisation", "5.1", qdq(), {}),
        ("dtypes", "5.1", BYTE_TABLE, {}),
        ("dtypes", "6.2", ARG_MAX, {}),
        ("data_dependent_shapes", "6.2", NON_ZERO, {"runtime": "tensorrt"}),
        ("data_dependent_shapes", "6.0", NON_ZERO, {}),
        ("data_dependent_shapes", "7.1", NON_ZERO, {}),
        ("tensor_volume", "6.0", SQUARE, {"dims": (31, 8192)}),
    ],
)
def test_just_inside_the_limit(tmp_path, check, target, body, options):
    assert not findings(tmp_path, check, target, body, **options)


@pytest.mark.parametrize(
    ("check", "body", "phrase"),
    [
        ("dtypes", ARG_MAX, "needs a float input"),
        (
            "dtypes",
            "i = Cast<to=6>(x) b = Cast<to=2>(i) y = Cast<to=1>(b)",
            "only to and from floats",
        ),
    ],
)
def test_what_only_tensorrt_8_5_refuses(tmp_path, check, body, phrase):
    for target, refused in (("5.1", True), ("6.1", False)):
        found = findings(tmp_path, check, target, body)
        assert any(finding.fatal and phrase in finding.text for finding in found) == refused


@pytest.mark.parametrize(("target", "refused"), [("5.1", True), ("6.0", True), ("6.1", False)])
def test_tensorrt_8_needs_a_zero_point(tmp_path, target, refused):
    found = findings(tmp_path, "quantisation", target, qdq(zero=None))
    assert (
        any(finding.fatal and "missing zero point" in finding.text for finding in found) == refused
    )
