"""qualify's own FP16 and INT8 files, and the search that makes them."""

import tomllib

import numpy as np
import onnx
import onnx_ir
import pytest
import small_tasks
from exporting import dynamic_int8, load
from in_process import judge
from project import classifier

from qualify.evidence import FileUnderTest, SampleCount, WorkShares
from qualify.graph import half
from qualify.graph.footprint import multiply_adds
from qualify.portable.judge.scale import Sizes

OWN = {"checkpoint": "weights", "task": "small_tasks:Small", "options": {"head": "cosine"}}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "weights").touch()
    return tmp_path


def flawed(flaw):
    return OWN | {"options": {"head": "cosine", **flaw}}


def outcome(found):
    assert found.verdict == "qualified", found.told
    spared = {item.part: item.why for item in found.evidence.last(FileUnderTest).origin.spared}
    return found.evidence.last(WorkShares).shares, spared


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_tame_network_is_converted_whole(root, precision):
    found = judge(root, **OWN, precision=precision)
    assert outcome(found) == ({precision: 1.0}, {})
    assert found.evidence.last(SampleCount).used == {"fp16": 100, "int8": 67}[precision]
    assert "still in FP32" not in found.caveats


def test_layer_that_would_overflow_is_kept_in_fp32(root):
    shares, spared = outcome(judge(root, **flawed({"huge": 1e5}), precision="fp16"))
    assert shares == {"fp16": 0.8, "fp32": 0.2} and "FP16 ends at" in spared["/model/inner/MatMul"]


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "size"), [("fp16", 1000), ("int8", 200)])
def test_layer_that_loses_most_is_spared(root, precision, size):
    found = judge(root, **flawed({"cancelling": size}), precision=precision)
    (spared,) = found.evidence.last(FileUnderTest).origin.spared
    assert spared.part == "/model/outer/MatMul" and "moves the outputs" in spared.why
    assert found.evidence.last(WorkShares).shares[precision] == 0.2
    assert found.verdict == "rejected" and "mostly FP32" in found.told  # It holds most of the work.


@pytest.mark.parametrize(
    "pattern",
    ["inner", *(pytest.param(p, marks=pytest.mark.slow) for p in ("inn*", "/model/inner/*"))],
)
def test_keep_fp32(root, pattern):
    shares, spared = outcome(judge(root, **OWN, precision="int8", keep_fp32=[pattern]))
    assert shares == {"int8": 0.8, "fp32": 0.2} and "keep_fp32" in spared[pattern]


def test_pattern_that_matches_nothing(root):
    found = judge(root, **OWN, precision="fp16", keep_fp32=["iner"])
    assert found.verdict == "incomplete" and "keep_fp32: 'iner' matches no" in found.told
    assert "Did you mean 'inner'?" in found.told


@pytest.mark.slow
def test_calibration_inputs_never_judge(root):
    rows = [str(row.tolist()) for row in small_tasks.Small(root, {}).samples()]
    (root / "all.jsonl").write_text("\n".join(rows))
    (root / "some.jsonl").write_text("\n".join(rows[:30]))
    keys = {"samples": "all.jsonl", "calibration": "some.jsonl", "precision": "int8"}
    assert judge(root, **OWN, **keys).evidence.last(SampleCount).used == 70
    found = judge(root, **OWN, **keys | {"calibration": "all.jsonl"})
    assert found.verdict == "incomplete" and "There are 0 and 100" in found.told
    assert not found.evidence.last(FileUnderTest)


def graph(text):
    return onnx_ir.from_onnx_text(f'<ir_version: 8, opset_import: ["": 16]> g {text}')


def test_large_constant_is_a_number_and_a_huge_one_a_mask():
    model = graph(
        """(float[n] x) => (float[n] y) <float air = {-101325}, float mask = {-1e9}> {
            shifted = Add(x, air) y = Add(shifted, mask) }"""
    )
    assert list(map(half.largest_constant, half.prepare(model, set()))) == [101325, 1e4]


def test_work_of_every_kind_is_counted():
    model = graph(
        """(float[5,2,3] x, float[3,4] w, float[1,8,3] a, float[1,8,2] b, bool c) => (float y) {
            e = Einsum<equation = "...i,io->...o">(x, w)
            h = LSTM<hidden_size = 2>(x, a, b)
            y = If(c) <then_branch = t () => (float m) { m = MatMul(x, w) },
                       else_branch = u () => (float i) { i = Identity(e) }> }"""
    )
    inputs = {value.name: list(value.shape) for value in model.graph.inputs}
    assert [work.count for work in multiply_adds(model, inputs)] == [120, 400, 120]


def test_dead_feature_is_not_held_to_its_own_size():
    sizes = [1e-9, *[2.0] * 40]
    wide, narrow = (Sizes(2, [own]).raised_to_median(one_unit=False) for own in (sizes, sizes[:5]))
    assert (wide.by_position, narrow.by_position) == ([[2.0] * 41], [sizes[:5]])


def test_operator_without_fp16_keeps_fp32():
    model = onnx_ir.from_onnx_text(
        """<ir_version: 8, opset_import: ["": 16]>
        g (float[1,n,4] boxes, float[1,1,n] logits) => (int64[k,3] kept) {
            scores = Sigmoid(logits) kept = NonMaxSuppression(boxes, scores) }"""
    )
    half.to_half(model, set())
    onnx.checker.check_model(onnx_ir.to_proto(model), full_check=True)
    assert sum(node.op_type == "Cast" for node in model.graph) == 2


@pytest.fixture(scope="module")
def judged(new_project, checkpoints):
    import catalogue

    project, bert = new_project(), checkpoints["bert"]
    words = np.random.default_rng(0).choice(["ok", "word", "a", "the", "it", "is"], (90, 9))
    samples = project.write("samples.txt", "\n".join(map(" ".join, words)))
    turned = load(bert)
    turned.classifier.weight.data *= -1
    wrong = dynamic_int8(
        catalogue.text(bert, project.root / "m.onnx", model=turned), project.root / "q.onnx"
    )
    int8 = classifier(bert, precision="int8", samples=samples)
    project.models(
        {
            "new": int8 | {"target": "jetpack-6.2", "keep_fp32": ["encoder.layer.1.output"]},
            "old": int8 | {"target": "jetpack-5.1"},
            "dynamo": int8 | {"exporter": "dynamo", "keep_fp32": ["encoder.layer.1.output"]},
            "few": classifier(bert, precision="int8"),
            "wrong": classifier(bert, onnx=wrong, samples=samples),
        }
    ).pytest()
    return project


@pytest.mark.slow
@pytest.mark.parametrize("name", ["new", "old", "dynamo"])
def test_int8_transformer_qualifies_for_tensorrt(judged, name):
    judged.assert_qualified(name)
    signoff = judged.signoff(name)
    assert signoff["precision"] == "int8" and signoff["multiply_adds"]["shares"]["int8"] > 0.5
    assert "stored as INT8" not in judged.caveats(name) and "other rows" not in judged.caveats(name)
    assert "Precision by layer" in (judged.reports / name / "report.html").read_text()


@pytest.mark.slow
def test_too_few_samples_stop_before_the_export(judged):
    assert judged.verdict("few") == "incomplete" and "Give at least 75" in judged.told("few")
    assert "export" not in judged.signoff("few")


@pytest.mark.slow
def test_rejected_file_ends_with_an_entry_that_converts(judged):
    message = next(
        t["message"] for t in judged.signoff("wrong")["tests"] if t["outcome"] == "failure"
    )
    (entry,) = tomllib.loads(message.rpartition("in models.toml:")[2])["models"].values()
    assert entry["precision"] == "int8" and "onnx" not in entry and entry["samples"]["path"]
