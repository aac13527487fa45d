"""A cause is stated only when it is true, and the sign-off says what a caller must add."""

import json
import shutil

import onnx
import pytest
import small_tasks
import torch
import transformers as tf
from exporting import export, load, logits, text_example
from in_process import judge
from onnxruntime.transformers.float16 import convert_float_to_float16
from project import SMALL
from test_reference import saved, sentence_model
from tiny import SIZES, VOCABULARY, tokenizer

from qualify.portable.runners.onnxruntime import OnnxRuntimeRunner
from qualify.portable.runners.runner import RuntimeFault

pytestmark = pytest.mark.slow

GUESSES = ("axes dynamic", "axis is fixed", "was frozen", "not in the file", "is wrong:")


def told(folder, checkpoint, path, task="text-classification", verdict="rejected", **keys):
    keys = {"axes": SMALL} | keys
    found = judge(folder, True, checkpoint=str(checkpoint), task=task, onnx=str(path), **keys)
    assert found.verdict == verdict, found.told
    assert not [guess for guess in GUESSES if guess in found.told], found.told
    return found


@pytest.mark.parametrize(
    ("forward", "phrase"),
    [
        (lambda model, **inputs: model.bert(**inputs)[0], "PyTorch's is float32 ['batch', 3]"),
        (
            lambda model, **inputs: model.bert(**inputs)[1],
            "has shape [1, 32]; PyTorch gives [1, 3]",
        ),
    ],
)
def test_file_without_its_head(tmp_path, checkpoints, forward, phrase):
    path = export(tmp_path / "m.onnx", load(checkpoints["bert"]), text_example(True), forward)
    assert phrase in told(tmp_path, checkpoints["bert"], path).told


def test_other_rope_base_is_not_blamed_on_equal_weights(tmp_path, checkpoints):
    model = load(checkpoints["modernbert"])
    for layer in model.model.layers:
        layer.attn.Wqkv.weight.data *= 30
    folder = saved(tmp_path / "c", model, tokenizer(types=False))
    other = {
        kind: keys | {"rope_theta": 50.0} for kind, keys in model.config.rope_parameters.items()
    }
    path = export(tmp_path / "m.onnx", load(folder, rope_parameters=other), text_example())
    assert "differs from PyTorch" in told(tmp_path, folder, path).told


def test_module_that_does_not_reach_the_output_is_not_blamed(tmp_path, checkpoints):
    def pooled(model, **inputs):
        mask = inputs["attention_mask"][..., None]
        return torch.nn.functional.normalize((model(**inputs)[0] * mask).sum(1))

    sentence_model(checkpoints["bert"], tmp_path / "c", dense={"out_features": 32})
    outputs = {"sentence_embedding": {0: "batch"}}
    path = export(
        tmp_path / "m.onnx", load(checkpoints["bert"], ""), text_example(True), pooled, outputs
    )
    found = judge(tmp_path, True, checkpoint="c", task="sentence-embedding", onnx=path, axes=SMALL)
    assert found.verdict == "rejected" and "is the first to differ" in found.told
    assert "pooler" not in found.told and "permuted" not in found.told


def test_file_that_takes_uint8_pictures(tmp_path, checkpoints):
    path = export(
        tmp_path / "m.onnx",
        load(checkpoints["vit"], "ForImageClassification"),
        {"image": torch.ones(2, 32, 32, 3, dtype=torch.uint8)},
        lambda model, image: model(image.permute(0, 3, 1, 2) / 127.5 - 1).logits,
        axes={0: "batch"},
    )
    found = told(tmp_path, checkpoints["vit"], path, "image-classification", axes={})
    assert "image is uint8 ['batch', 32, 32, 3]; PyTorch's is float32" in found.told


def test_bfloat16_file(tmp_path, checkpoints):
    path = export(tmp_path / "m.onnx", load(checkpoints["bert"]).bfloat16(), text_example(True))
    assert (
        "computes in bfloat16"
        in told(tmp_path, checkpoints["bert"], path, verdict="incomplete").told
    )


def test_encoder_of_longt5_is_loaded_without_a_decoder(tmp_path):
    config = tf.LongT5Config(
        vocab_size=VOCABULARY,
        d_model=32,
        d_kv=16,
        d_ff=64,
        num_layers=1,
        num_heads=2,
        local_radius=7,
    )
    folder = saved(
        tmp_path / "c", model := tf.LongT5EncoderModel(config).eval(), tokenizer(types=False)
    )
    outputs = {"hidden_states": {0: "batch", 1: "sequence"}}
    path = export(
        tmp_path / "m.onnx", model, text_example(), lambda model, **i: model(**i)[0], outputs
    )
    axes = {"batch": [1, 2], "sequence": [2, 40]}
    found = judge(tmp_path, True, checkpoint=folder, task="hidden-state", onnx=str(path), axes=axes)
    assert found.verdict == "qualified", found.told


def test_axis_from_zero_is_not_blamed_on_pytorch(tmp_path, monkeypatch):
    keys = small_tasks.entry(tmp_path, "argmax")
    monkeypatch.setattr(small_tasks.Small, "axes", {"time": (0, 9)})
    found = judge(tmp_path, **keys)
    assert (
        found.verdict == "incomplete"
        and "Write [1, 9]" in found.told
        and "PyTorch" not in found.told
    )


@pytest.mark.parametrize(
    ("owner", "method", "error"),
    [
        (small_tasks.Small, "load", MemoryError()),
        (small_tasks.Small, "forward", RuntimeError("DefaultCPUAllocator: can't allocate memory")),
        (OnnxRuntimeRunner, "run", RuntimeFault("Failed to allocate memory for requested buffer")),
        (small_tasks.Small, "load", ModuleNotFoundError("No module named 'timm'")),
    ],
)
def test_fault_of_the_machine_is_not_the_files(tmp_path, monkeypatch, owner, method, error):
    def fail(*args):
        raise error

    keys = small_tasks.entry(tmp_path, "argmax")
    monkeypatch.setattr(owner, method, fail)
    found = judge(tmp_path, **keys)
    assert found.verdict == "incomplete" and "axes" not in found.told
    assert ("library is missing" if "timm" in str(error) else "ran out of memory") in found.told


@pytest.mark.parametrize(
    ("method", "error"),
    [
        ("load", RuntimeError("Cannot use weights_only=True with TorchScript archives")),
        ("forward", AssertionError("cannot allocate more than 8 tracks")),
        ("forward", RuntimeError("Failed to allocate a slot: memory allocation table is full")),
    ],
)
def test_error_in_the_users_code_is_told_in_its_own_words(tmp_path, monkeypatch, method, error):
    def fail(*args):
        raise error

    keys = small_tasks.entry(tmp_path, "argmax")
    monkeypatch.setattr(small_tasks.Small, method, fail)
    found = judge(tmp_path, **keys)
    assert found.verdict == "incomplete" and str(error) in found.told
    assert "ran out of memory" not in found.told


def test_nan_in_a_weight_is_named(tmp_path, checkpoints):
    model = load(checkpoints["bert"])
    model.classifier.bias.data[1] = float("nan")
    folder = saved(tmp_path / "c", model, tokenizer())
    path = export(tmp_path / "m.onnx", model, text_example(True))
    found = told(tmp_path, folder, path, verdict="incomplete")
    assert "holds NaN in classifier.bias" in found.told and "lacks" not in found.told


@pytest.mark.parametrize(
    ("padding", "cut", "problem"),
    [
        ({"length": 10}, None, "pads to a fixed 10 tokens, and lets a text reach 24"),
        ({"length": 24}, 24, ""),
        ({"pad_id": 1}, 24, "pads with id 1, not 0"),
        ({"direction": "left"}, 24, "pads on the left"),
    ],
)
def test_padding_inside_tokenizer_json_must_give_a_right_batch(
    tmp_path, checkpoints, padding, cut, problem
):
    from tokenizers import Tokenizer

    path = export(tmp_path / "file/m.onnx", load(checkpoints["bert"]), text_example(True))
    raw = Tokenizer.from_file(str(checkpoints["bert"] / "tokenizer.json"))
    raw.enable_padding(**padding)
    if cut:
        raw.enable_truncation(cut)
    raw.save(str(path.with_name("tokenizer.json")))
    verdict = "rejected" if problem else "qualified"
    assert problem in told(tmp_path, checkpoints["bert"], path, verdict=verdict).told


def test_checkpoint_without_a_tokenizer(tmp_path, checkpoints):
    folder = saved(tmp_path / "c", model := load(checkpoints["bert"]))
    path = export(tmp_path / "m.onnx", model, text_example(True))
    assert "Name one with tokenizer =" in told(tmp_path, folder, path, verdict="incomplete").told


@pytest.mark.parametrize(("kind", "start"), [("GPT2", "from 0"), ("Roberta", "from 1")])
def test_inputs_that_follow_from_the_others_are_fed_and_named(tmp_path, kind, start):
    sizes = {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "pad_token_id": 0, **SIZES}
    model = getattr(tf, f"{kind}ForSequenceClassification")(getattr(tf, f"{kind}Config")(**sizes))
    folder = saved(tmp_path / "c", model, tokenizer(types=False))
    example = text_example() | {"position_ids": text_example()["input_ids"] % 12}
    spare = example | {"token_type_ids": example["input_ids"] * 0} if kind == "Roberta" else example
    path = export(tmp_path / "m.onnx", load(folder, use_cache=False), spare, logits)
    caveats = told(tmp_path, folder, path, verdict="qualified").caveats
    assert "takes position_ids, which the caller must add" in caveats and start in caveats
    assert ("token_type_ids, which the caller must add: zeros" in caveats) == (kind == "Roberta")


@pytest.mark.parametrize("cut", [16, 24])
def test_truncation_inside_tokenizer_json_is_told(tmp_path, checkpoints, cut):
    path = export(tmp_path / "file/m.onnx", load(checkpoints["bert"]), text_example(True))
    file = shutil.copy(checkpoints["bert"] / "tokenizer.json", path.parent / "tokenizer.json")
    truncation = {"direction": "Right", "max_length": cut, "strategy": "LongestFirst", "stride": 0}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"truncation": truncation}))
    caveats = told(tmp_path, checkpoints["bert"], path, verdict="qualified").caveats
    assert ("enable_truncation(24)" in caveats) == (cut < 24)


def test_range_too_short_for_the_special_tokens_is_not_blamed_on_the_file(tmp_path, checkpoints):
    keys = {"checkpoint": checkpoints["bert"], "task": "text-classification"}
    found = judge(tmp_path, **keys, axes={"sequence": [1, 1]})
    assert found.verdict == "incomplete" and "sequence" in found.told, found.told


def test_small_fault_in_fp16_is_not_placed_after_the_last_module(tmp_path, checkpoints):
    model = load(checkpoints["bert"])
    model.classifier.weight.data *= 1.07  # Past FP16's limit, and too little to locate.
    path = export(tmp_path / "m.onnx", model, text_example(True))
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)
    found = told(tmp_path, checkpoints["bert"], path)
    assert "differs from PyTorch" in found.told and "after the last module" not in found.told
