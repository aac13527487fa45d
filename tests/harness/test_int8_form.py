"""Where qualify's INT8 files have their pairs, and what NVIDIA's builder makes of them."""

import numpy as np
import onnx_ir
import pytest
from fixed_models import entry
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import judge
from project import classifier

from qualify.cli.main import main
from qualify.conversion import layer_groups, scales, smoothing
from qualify.conversion.activations import Activations
from qualify.graph import editing, half
from qualify.graph.arithmetic import full_nodes
from qualify.graph.sessions import open_copy
from qualify.report.precisions import against_int8


def graph(shape, body, **weights):
    model = onnx_ir.from_onnx_text(
        f'<ir_version: 8, opset_import: ["": 18]> g (float{shape} x, '
        f"{', '.join(f'float{dims} {name}' for name, dims in weights.items())})"
        f" => (float y) {{ {body} }}"
    )
    model.graph.outputs[0].shape, rng = None, np.random.default_rng(0)
    for name in reversed(weights):
        stored = model.graph.inputs.pop()
        values = rng.standard_normal(weights[name], np.float32)
        stored.const_value = onnx_ir.tensor(values, name=name)
        model.graph.register_initializer(stored)
    return model


NORM = "n = LayerNormalization(x, g, b)"
EVENED = {
    "plain": ([3, 5, 4], "y = MatMul(x, w)", False),
    "norm": ([3, 5, 4], f"{NORM} q = MatMul(n, w) k = MatMul(n, v) y = Mul(q, k)", True),
    "norm-with-a-skip": ([3, 5, 4], f"{NORM} q = MatMul(n, w) y = Add(q, n)", False),
    "spelt-out-norm": ([3, 4], "m = Mul(g, x) n = Add(m, b) p = MatMul(n, w) y = Add(b, p)", True),
    "relu": ([3, 4], "h = Gemm(x, v, b) n = Relu(h) y = Gemm<transB=1, alpha=2.0>(n, w, b)", True),
    "pool": (
        [2, 4, 6, 6],
        "h = Conv(x, c, b) r = Relu(h) n = MaxPool<kernel_shape=[2,2]>(r)"
        " y = Conv<pads=[1,1,1,1]>(n, c)",
        True,
    ),
}


@pytest.mark.parametrize("name", EVENED)
def test_smoothing_changes_no_value_and_folds_where_it_can(name):
    shape, body, folds = EVENED[name]
    model = graph(shape, body, g=[4], b=[4], w=[4, 4], v=[4, 4], c=[4, 4, 3, 3])
    rng = np.random.default_rng(1)
    x = {"x": rng.standard_normal(shape, np.float32)}
    before, group = open_copy(model, 1).run(x)["y"], layer_groups.find(model.graph, set(), {})[-1]
    factors, centre = rng.uniform(1, 9, (2, 4)).astype(np.float32)
    assert smoothing.folds(group) == folds
    smoothing.smooth(group, scales.Quantisation(1, factors, None if group.convolves else centre))
    assert any("smoothed" in editing.name_of(node) for node in model.graph) != folds
    np.testing.assert_allclose(open_copy(model, 1).run(x)["y"], before, rtol=1e-3, atol=2e-3)


def test_skip_and_pool_get_pairs_and_small_layers_none():
    body = """s = Conv(x, narrow) a = Conv(s, w) b = Conv(s, w) r = Relu(a) c = Conv(r, w)
        j = Add(c, b) k = Relu(j) p = GlobalAveragePool(k) f = Flatten(p) y = Gemm(f, head)"""
    model = graph([1, 3, 8, 8], body, narrow=[16, 3, 1, 1], w=[16, 16, 1, 1], head=[16, 16])
    found = layer_groups.find(model.graph, set(), {"y": 256})
    assert [[edge.tensor.name for edge in group.edges] for group in found] == [
        ["s", "s"],
        ["r", "b", "k"],
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("target", "source"), [("5.1", "float"), ("6.2", "DequantizeLinear")])
def test_depthwise_convolutions_are_int8_only_from_tensorrt_10(tmp_path, target, source):
    keys = {"target": f"jetpack-{target}", "precision": "int8"}
    found = judge(tmp_path, **entry(tmp_path, "Separable", {"samples": 120}, **keys))
    assert found.verdict == "qualified", found.told
    nodes = onnx_ir.load(found.bundle / "model/model.onnx").graph
    (node,) = (node for node in nodes if node.attributes.get_int("group", 1) > 1)
    producer = node.inputs[1].producer()
    assert (producer.op_type if producer else "float") == source


def test_one_outlier_does_not_set_the_range():
    rows = np.random.default_rng(0).standard_normal((400_000, 1), np.float32)
    rows[0] = 12
    seen = Activations(rows, np.full(len(rows), 1 / len(rows)), np.float32([[-12], [12]]))
    assert 4 < 127 * scales.best_quantisation(seen, [], False, False).scale < 12


@settings(max_examples=15, derandomize=True, deadline=None)
@given(size=st.floats(1e-3, 1e3))
def test_weight_steps_cancel_the_bias_of_rounding(size):
    layer = graph([1, 256], "y = MatMul(x, w)", w=[256, 64]).graph[0]
    weight, mean = scales.weight_of(layer) * np.float32(size), np.ones(256, np.float32)
    plain = np.abs(weight).max(axis=0) / 127
    chosen = scales.weight_scales(layer, weight, mean, mean / 10)
    before, after = (np.std(mean @ (scales.rounded(weight, s) - weight)) for s in (plain, chosen))
    assert after < before / 2 and (chosen.astype(np.float16) == chosen).all()


def plan(kernels, fused=6, size=50, **products):
    found = {"kernels": kernels, "fused_attentions": fused, "products": products}
    return {"plan": found, "weight_bytes": size}


@pytest.mark.parametrize(
    ("share", "built", "why"),
    [
        (0.95, plan(80, size=43), ""),
        (0.3, plan(67, size=43), "only 30%"),
        (0.95, plan(80, fused=0, size=43), "fewer attentions"),
        (0.95, plan(80, size=43, fp32=12), "12 matmuls and convolutions run in FP32"),
        (0.6, plan(110, size=43), "110 kernels"),
        (0.95, plan(80, size=64), "no less memory"),
    ],
)
def test_int8_must_beat_fp16(share, built, why):
    signoff = {"precision": "int8", "multiply_adds": {"shares": {"int8": share}}}
    advice = against_int8(signoff | {"engine_build": built | {"in_fp16": plan(67)}})
    assert why in advice and bool(advice) == bool(why)


def test_file_that_is_partly_in_fp16_can_be_halved_for_the_comparison():
    model = graph([2, 64], "h = MatMul(x, w) y = Relu(h)", w=[64, 64])
    for _ in range(2):
        half.to_half(model, set())
    names = [value.name for node in model.graph for value in node.outputs]
    assert len(names) == len(set(names))


@pytest.fixture(scope="module")
def family(new_project, checkpoints):
    project = new_project()
    project.env["QUALIFY_CACHE"] = str(project.root / ".cache")  # Its exports are counted.
    words = np.random.default_rng(0).choice(["ok", "word", "a", "the", "it", "is"], (90, 9))
    samples = project.write("samples.txt", "\n".join(map(" ".join, words)))
    keys = classifier(checkpoints["bert"], samples=samples, runtime="tensorrt")
    project.models(
        {
            "m": keys | {"target": "jetpack-6.2", "precision": ["int8", "fp32", "fp16"]},
            "old": keys | {"target": "jetpack-5.1", "precision": "int8"},
        }
    )
    return project, project.pytest().stdout


@pytest.mark.slow
def test_a_list_of_precisions_gives_one_table_on_the_same_samples(family, capsys):
    (project, output), names = family, ["m-fp32", "m-fp16", "m-int8"]
    for name in names:
        project.assert_qualified(name)
    assert len({project.signoff(name)["sample_agreement"][-3:] for name in names}) == 1
    assert sum(line.startswith("m-") and "exporting at" in line for line in output.split("\n")) == 1
    table = output.rpartition("\nm ")[2].splitlines()
    assert [line.split()[0] for line in table[:4]] == ["verdict", "fp32", "fp16", "int8"]
    assert project.replay("m-int8").returncode == 0
    main(["verify", str(project.reports / "m-int8")])
    index = (project.reports / "index.html").read_text()
    assert index.count("not replayed") == 2 and "ms on cpu" in index
    assert main(["compare", *(str(project.reports / name) for name in names)]) == 0
    assert capsys.readouterr().out.count("shared samples changed") == 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("m-int8", "FLOAT16"), ("old", "FLOAT")])
def test_each_tensorrt_gets_its_own_form(family, name, steps):
    family[0].assert_qualified(name)
    signoff, model = (
        family[0].signoff(name),
        editing.load(family[0].reports / name / "model/model.onnx"),
    )
    quantisers = [node for node in model.graph if node.op_type == "QuantizeLinear"]
    assert {editing.constant(node.inputs[1]).dtype.name for node in quantisers} == {steps}
    assert len({node.inputs[0] for node in quantisers}) == len(quantisers)
    assert signoff["multiply_adds"]["shares"].keys() == {"int8", "fp16"}
    pinned = full_nodes(model, editing.element_types(model))
    assert pinned and not any(node.endswith("MatMul") for node in pinned)
    assert ("--fp16 --int8" in signoff["trtexec"]) == (name == "old")
