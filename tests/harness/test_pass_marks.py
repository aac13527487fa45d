"""Faulty files that a careless pass mark would let through, each beside its healthy twin."""

import onnx
import pytest
import small_tasks
import torch
from exporting import edit
from in_process import judge
from test_mutations import from_length

from qualify.evidence import Criteria, FileUnderTest

pytestmark = pytest.mark.slow


def times(*factors):
    return lambda y, x: y * torch.tensor(factors, dtype=y.dtype)


def never_above(level):
    return lambda y, x: torch.cat([y[..., :1], torch.minimum(y[..., 1:], y[..., :1] + level)], -1)


LOW_SCORE = times(1, 1, 1, 1, 0.85)
FAULTS = {
    "reranker returns 0": ("ranking", "one-int8", times(0), "differs from PyTorch"),
    "rare class never wins": ("rare", "one-int8", never_above(-1e-2), "that need the input"),
    "only blanks": ("blanks", "one-int8", never_above(-1e-2), "that need the input"),
    "zeros past the samples": ("argmax", "int8", from_length(41, lambda y: y * 0), "differs"),
    "one head always wrong": (
        "two-heads",
        "one-int8",
        lambda y, x: y.flip(-1),
        "differs from PyTorch",
    ),
    "offset": ("argmax", "int8", lambda y, x: y + torch.tensor(4.0), "a limit of 45%"),
    "half the size": ("cosine", "int8", times(0.5), "off by 50%"),
    "3% large in FP16": ("argmax", "fp16", times(1.03), "PyTorch"),
    "low score": ("box", "fp32", LOW_SCORE, ", 4]: PyTorch"),
    "low score in FP16": ("box", "fp16", LOW_SCORE, ", 4]: PyTorch"),
    "low score in INT8": ("box", "int8", LOW_SCORE, "position 4 is 0.8"),
    "low row of scores": (
        "box-rows",
        "fp32",
        lambda y, x: LOW_SCORE(y.transpose(1, 2), x).transpose(1, 2),
        "4, ",
    ),
    "id off by one": (
        "ids",
        "fp32",
        lambda y, x: y + torch.tensor([0, 0, 1]),
        ", 2]: PyTorch 3000",
    ),
    "beside -inf": ("-inf", "fp32", times(1.01), "against a limit"),
    "beside a mask": ("masked", "fp32", lambda y, x: y + 0.05, "against a limit"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("earned")


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_rejected_and_its_twin_qualifies(root, fault):
    head, precision, change, phrase = FAULTS[fault]
    healthy = judge(root, **small_tasks.entry(root, head, precision))
    assert healthy.verdict == "qualified", healthy.told
    faulty = judge(root, **small_tasks.entry(root, head, precision, change))
    assert faulty.verdict == "rejected" and phrase in faulty.told, faulty.told


def test_loose_tolerance_does_not_let_a_dead_file_through(root):
    keys = {"tolerance": {"atol": 100.0}}
    assert judge(root, **small_tasks.entry(root, "none"), **keys).verdict == "qualified"
    dead = judge(root, **small_tasks.entry(root, "none", after=lambda y, x: y * 0 + 1), **keys)
    assert dead.verdict == "rejected" and "does not follow its input" in dead.told


@pytest.mark.parametrize("precision", ["fp16", "one-int8"])
@pytest.mark.parametrize("change", [lambda y: y * 0, lambda y: -y], ids=["constant", "mirrored"])
def test_small_variation_must_be_followed(root, precision, change):
    assert judge(root, **small_tasks.entry(root, "steady", precision)).verdict == "qualified"
    mean = small_tasks.STEADY
    found = judge(
        root, **small_tasks.entry(root, "steady", precision, lambda y, x: mean + change(y - mean))
    )
    assert found.verdict == "rejected" and "does not follow its input" in found.told, found.told


@pytest.mark.parametrize(("factor", "verdict"), [(1, "qualified"), (300, "rejected")])
def test_square_inside_a_norm_overflows_under_the_fp16_flag(root, factor, verdict):
    keys = small_tasks.entry(
        root, "unit", after=lambda y, x: torch.nn.functional.normalize(y * factor * 9)
    )
    assert judge(root, **keys).verdict == "qualified"
    assert judge(root, **keys, engine="fp16").verdict == verdict


def test_quantised_file_says_what_it_was_judged_on(root):
    dynamic = judge(root, **small_tasks.entry(root, "argmax", "int8")).caveats
    assert "depend on the other rows in its batch" in dynamic and "built-in samples" in dynamic
    assert "other rows" not in judge(root, **small_tasks.entry(root, "argmax", "one-int8")).caveats


@pytest.mark.parametrize(
    ("nodes", "outputs", "precision"),
    [
        ([("Cast", ["x"], ["stray"], {"to": 10})], [], "fp32"),
        ([("Cast", ["x"], ["stray"], {"to": 10})], ["stray"], "fp32"),
        ([("DynamicQuantizeLinear", ["x"], ["q", "step", "zero"], {})], [], "fp32"),
    ],
)
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "qualified"), (1.03, "rejected")])
def test_stray_node_earns_nothing(root, nodes, outputs, precision, factor, verdict):
    def add(model):
        model.graph.node.extend(onnx.helper.make_node(*node[:3], **node[3]) for node in nodes)
        declared = (
            onnx.helper.make_tensor_value_info(n, 10, [*small_tasks.STEPS, 8]) for n in outputs
        )
        model.graph.output.extend(declared)

    keys = small_tasks.entry(root, "argmax", after=times(factor))
    edit(root / keys["onnx"], add)
    found = judge(root, **keys)
    assert (found.verdict, found.evidence.last(FileUnderTest).policy.precision) == (
        verdict,
        precision,
    )


def test_one_rounding_earns_little_and_only_for_its_own_output(root):
    keys = small_tasks.entry(root, "two-heads", after=lambda y, x: y.half().float())
    found = judge(root, **keys)
    rules = found.evidence.last(Criteria).plan.rules
    assert found.verdict == "qualified" and [rules[name].limit.rtol for name in ("y", "tags")] == [
        5e-3,
        3e-4,
    ]


@pytest.mark.parametrize("form", ["MatMulBnb4", "MatMulNBits"])
def test_four_bit_weights_count_as_quantised(root, form):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    keys = small_tasks.entry(root, "none")
    model = onnx.load(keys["onnx"])
    tool = (
        MatMulBnb4Quantizer(model, 1, 16)
        if "Bnb" in form
        else MatMulNBitsQuantizer(model, block_size=16)
    )
    tool.process()
    tool.model.save_model_to_file(keys["onnx"])
    found = judge(root, **keys)
    assert found.evidence.last(FileUnderTest).policy.quantised
    assert found.verdict == "qualified", found.told
