"""Every rule on attributes, types, ranks and constant inputs, on a node that breaks it."""

from types import SimpleNamespace

import onnx
import pytest
from test_targets import TARGETS

from qualify.candidate.export_settings import ExportSettings, export_settings
from qualify.config.parser_rules import parser_limits
from qualify.errors import Failure
from qualify.graph.model_file import ModelFile
from qualify.graph.target_checks import TargetChecks

GIVEN = """(float[1,1,4,4] x, float[4,4] m, float[1,1,4,4,4] v, int64[1] fed, float[4] scales,
    int64[4,4] i, int8[4] c, bool[1,1,4,4] b, float16 h, uint8[4] u) => (float[] y)
    <int64[1] k = {1}, int64[8] many = {0,1,2,3,4,5,6,7}, float[1] w = {1}, bool no = {0}>"""
POOL = "kernel_shape=[2,2]"
COMPUTED = "t = Identity(k) f = Identity(w) n = Identity(no) y = "
# A node, words of its finding, whether that rejects it, a JetPack that has it, and what passes:
# another JetPack, or another node.
CASES = [
    ('ScatterND<reduction="none">(m, i, m)', 'even "none"', True, "6.2", "7.0"),
    ('ScatterND<reduction="none">(m, i, m)', 'even "none"', True, "6.1", "6.0"),
    ('ScatterND<reduction="add">(m, i, m)', "a `reduction`", True, "7.2", "ScatterND(m, i, m)"),
    ('ScatterElements<reduction="add">(m, i, m)', "overwrites", True, "6.0", "6.2"),
    ('ScatterElements<reduction="mean">(m, i, m)', "a mean", False, "7.2", "Relu(m)"),
    (f"MaxPool<{POOL}, dilations=[1,2]>(x)", "dilated", True, "6.2", "MaxPool<dilations=[1,1]>(x)"),
    ("LpNormalization<p=3>(x)", "p = 1 or 2", True, "6.2", "LpNormalization<p=1>(x)"),
    ("BatchNormalization<training_mode=1>(x,w,w,w,w)", "training", True, "6.2", "4.6"),
    ("Resize<antialias=1>(x,,w)", "antialiasing", True, "6.2", "Resize<antialias=0>(x,,w)"),
    (
        'Resize<keep_aspect_ratio_policy="not_larger">(x,,,k)',
        "aspect",
        True,
        "6.2",
        "Resize(x,,,k)",
    ),
    (
        'Resize<coordinate_transformation_mode="tf_crop_and_resize">(x,,w)',
        *("transformation", True, "6.2"),
        'Resize<coordinate_transformation_mode="asymmetric">(x,,w)',
    ),
    ('Resize<mode="cubic">(x,,w)', "cubic", True, "4.6", "5.1"),
    ("Resize<axes=[3]>(x,,w)", "ignores `axes`", False, "6.0", "6.2"),
    ('Pad<mode="wrap">(x, many)', "circular", True, "6.0", "6.2"),
    ("Split<num_outputs=1>(x)", "remainder", False, "6.0", "6.2"),
    ("Constant<value_int=1>()", "`value_int`", True, "6.0", "6.2"),
    ("Constant<value_ints=[1]>()", "`value_ints`", True, "6.0", "6.2"),
    ("LSTM<input_forget=1>(x, x, x)", "coupled", True, "6.2", "LSTM<input_forget=0>(x, x, x)"),
    ("GRU<layout=1>(x, x, x)", "`layout`", False, "6.2", "GRU<layout=0>(x, x, x)"),
    ("Attention<softcap=2.0>(x,x,x)", "softcap", True, "7.2", "Attention<softcap=0.0>(x,x,x)"),
    ("Attention<softmax_precision=1>(x,x,x)", "precision", False, "7.2", "Attention(x,x,x)"),
    ("Attention<is_causal=1>(x,x,x,b)", "is_causal", False, "7.2", "Attention<is_causal=1>(x,x,x)"),
    ('TensorScatter<mode="circular">(x, x)', "circular", False, "7.2", "TensorScatter(x, x)"),
    (f"y, at = MaxPool<{POOL}>(x)", "indices", True, "6.2", f"MaxPool<{POOL}>(x)"),
    ("y, mean = LayerNormalization(x, w)", "the mean", True, "6.2", "LayerNormalization(x, w)"),
    ("y, key = Attention(x,x,x)", "the scores", True, "7.2", "Attention(x,x,x)"),
    ("Attention(x,x,x,,x,x)", "no cache", True, "7.2", "Attention(x,x,x,b)"),
    ("Attention(x,x,x,,,,k)", "nonpad", False, "7.2", "Attention(x,x,x,b)"),
    ("ReduceMean(x, k)", "reduces them all", True, "6.0", "6.2"),
    ("ReduceMax(x, k)", "reduces them all", True, "5.1", "ReduceSum(x, k)"),
    ("MatMul(i, i)", "integers", True, "6.2", "MatMul(m, m)"),
    ("Pow(i, w)", "integer base", True, "6.2", "7.0"),
    ("Pow(x, k)", "integer exponent", True, "6.2", "7.0"),
    ("Relu(i)", "integers", True, "6.0", "Relu(x)"),
    ("Clip(c, c)", "INT8 bounds", True, "6.2", "Clip(i, fed)"),
    ("Range(h, h, h)", "counts only", True, "6.2", "Range(k, k, k)"),
    ("Mod<fmod=0>(m, m)", "fmod = 0", True, "6.2", "Mod<fmod=1>(m, m)"),
    ("Resize(b,,w)", "booleans", True, "6.2", "Resize(x,,w)"),
    ("ReduceMax(b)", "booleans", True, "6.2", "ReduceMax(i)"),
    ("Gather(b, k)", "booleans", True, "4.6", "5.1"),
    ("Where(b, b, b)", "booleans", True, "4.6", "5.1"),
    ("t = Unsqueeze(scales, many) y = Size(t)", "at most 8", True, "6.2", "Unsqueeze(w, k)"),
    ("Trilu(x)", "at most 3", True, "5.1", "6.0"),
    ("Gemm(x, m)", "only matrices", True, "6.2", "Gemm(m, m)"),
    ("GridSample(v, v)", "4-D", True, "6.2", "GridSample(x, x)"),
    ("GridSample(v, v)", "4-D", False, "7.2", "GridSample(x, x)"),
    ("TensorScatter(m, m)", "4-D", True, "7.2", "TensorScatter(x, x)"),
    (COMPUTED + "ReduceSum(x, t)", "constant axes", True, "6.2", "ReduceSum(x, k)"),
    (COMPUTED + "Squeeze(x, t)", "constant axes", True, "6.2", "7.0"),
    ("Unsqueeze(x, fed)", "depend on an input", True, "6.2", COMPUTED + "Unsqueeze(x, t)"),
    (COMPUTED + "CumSum(x, t)", "constant axis", True, "6.2", "7.0"),
    ("Slice(x, k, k, fed)", "depend on an input", True, "6.0", "6.2"),
    ("Pad(x, many,, fed)", "constant axes", True, "6.2", "7.0"),
    (COMPUTED + "Dropout(x, w, n)", "training_mode", True, "6.2", "Dropout(x, w, no)"),
    ("STFT(x, fed)", "constant step", True, "7.2", "STFT(x, k, w)"),
    ("OneHot(i, fed, w)", "depth", True, "6.2", "OneHot(i, k, w)"),
    (COMPUTED + "InstanceNormalization(x, f, w)", "constant scale", True, "6.0", "6.2"),
    (COMPUTED + "Conv(x, x, f)", "constant bias", False, "4.6", "5.1"),
    ("Resize(x,,scales)", "scales", False, "6.2", "Resize(x,,w)"),
    ("Upsample(x, scales)", "scales", False, "6.2", "Upsample(x, w)"),
]


@pytest.fixture
def found(tmp_path):
    def find(body, jetpack, runtime="tensorrt", check="operators"):
        body = body if " = " in body else f"y = {body}"
        text = f'<ir_version: 10, opset_import: ["": 24]> g {GIVEN} {{ {body} }}'
        onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
        file, target = ModelFile(tmp_path / "m.onnx"), TARGETS[f"jetpack-{jetpack}"]
        return list(getattr(TargetChecks(file, target, None, runtime), check)())

    return find


@pytest.mark.parametrize(("body", "phrase", "fatal", "jetpack", "healthy"), CASES)
def test_rule(found, body, phrase, fatal, jetpack, healthy):
    (finding,) = found(body, jetpack)
    assert finding.fatal == fatal and phrase in finding.text and " node '" in finding.text
    assert not (found(body, healthy) if healthy[0].isdigit() else found(healthy, jetpack))


def test_every_rule_has_a_case_and_real_names(found):
    told = [found(body, jetpack)[0].text for body, _, _, jetpack, _ in CASES]
    for rule in parser_limits().rules:
        assert any(
            text.endswith(f"{rule.problem}. {rule.fix}") and text.split()[0] in rule.operators
            if rule.operators
            else rule.problem in text
            for text in told
        ), rule
        assert set(rule.operators) <= TARGETS["jetpack-7.2"].parser.operators
        assert set(rule.types) <= parser_limits().types.keys()


def test_what_onnxruntime_would_fold_is_a_caveat(found):
    for body, fatal in ((COMPUTED + "ReduceSum(x, t)", False), ("ReduceSum(x, fed)", True)):
        assert [finding.fatal for finding in found(body, "6.2", None)] == [fatal]


def test_arithmetic_on_bytes(found):
    for body, refused in (("Less(u, u)", True), ("Cast<to=1>(u)", False)):
        texts = [finding.text for finding in found(body, "6.2", check="dtypes")]
        assert any("takes no UINT8" in text for text in texts) == refused


@pytest.mark.parametrize(
    ("runtime", "provider", "binds"),
    [("tensorrt", "tensorrt", False), (None, "tensorrt", True), ("tensorrt", "cuda", True)],
)
def test_the_dynamo_exporter_is_refused_only_for_onnxruntime(runtime, provider, binds):
    target = TARGETS["jetpack-6.0"].model_copy(update={"provider": provider})
    entry = SimpleNamespace(profile=target, exporter="dynamo", opset=0, runtime=runtime, where=str)
    if binds:
        with pytest.raises(Failure):
            export_settings(entry)
    else:
        assert export_settings(entry) == ExportSettings("dynamo", 18)
