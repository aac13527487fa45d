"""The reference is the trained model, whatever ran before and whatever the cache holds."""

import hashlib
import json
import os
import shutil
import time

import numpy as np
import pytest
import torch
import transformers as tf
from exporting import export, load, text_example
from in_process import judge
from project import SMALL
from tiny import SIZES, VOCABULARY, tokenizer

from qualify.cache import digest, known_hashes
from qualify.tasks import SentenceEmbedding

TEXTS = ["ok", "Word word, and a longer one.", "a b c"]


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def supplied(folder, model, types=True, **keys):
    path = export(folder / "file/m.onnx", model.eval(), text_example(types), **keys)
    return {"task": "text-classification", "onnx": str(path), "axes": SMALL}


@pytest.mark.parametrize(
    ("attention", "verdict"), [("original_full", "qualified"), ("block_sparse", "rejected")]
)
@pytest.mark.slow
def test_short_input_does_not_change_later_answers(tmp_path, attention, verdict):
    config = tf.BigBirdConfig(
        vocab_size=VOCABULARY, num_hidden_layers=2, attention_type=attention, block_size=8,
        num_random_blocks=1, initializer_range=0.3, sep_token_id=3, **SIZES,
    )  # fmt: skip
    torch.manual_seed(0)
    folder = saved(
        tmp_path / "c", model := tf.BigBirdForSequenceClassification(config), tokenizer()
    )
    keys = supplied(tmp_path, model) | {"axes": {"batch": [1, 2], "sequence": [2, 80]}}
    assert judge(tmp_path, checkpoint=folder, **keys).verdict == verdict


@pytest.mark.slow
def test_weights_that_go_unused_reject_unless_they_are_another_heads_or_named(
    tmp_path, checkpoints
):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(checkpoints["bert"], tmp_path / "c")
    keys = supplied(tmp_path, load(folder)) | {"checkpoint": "c"}
    for name, named in (
        ("cls.predictions.bias", False),
        ("bert.encoder.layer.0.attention.self.distance_embedding.weight", True),
    ):
        weights = load_file(checkpoints["bert"] / "model.safetensors") | {name: torch.ones(3, 2)}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        found = judge(tmp_path, **keys)
        assert (found.verdict == "rejected") == (name in found.told) == named
    assert judge(tmp_path, **keys, unused=["*.distance_embedding.*"]).verdict == "qualified"


@pytest.mark.slow
def test_head_that_shares_a_part_with_the_models_own_is_another_head(tmp_path, checkpoints):
    """BERT's published checkpoints hold both heads of its pre-training, under `cls`."""
    torch.manual_seed(0)
    model = tf.BertForPreTraining(tf.AutoConfig.from_pretrained(checkpoints["masked"]))
    folder = saved(tmp_path / "c", model, tokenizer())
    found = judge(tmp_path, checkpoint=folder, task="splade", axes=SMALL)
    assert found.verdict == "qualified", found.told


def test_layer_that_the_config_leaves_out_rejects(tmp_path, checkpoints):
    folder = shutil.copytree(checkpoints["bert"], tmp_path / "c")
    config = tf.AutoConfig.from_pretrained(folder, num_hidden_layers=1)
    config.save_pretrained(folder)
    found = judge(tmp_path, checkpoint="c", **supplied(tmp_path, load(folder)))
    assert found.verdict == "rejected" and "bert.encoder.layer.1." in found.told


def sentence_model(source, folder, pooling="mean", dense=None, include_prompt=True, **keys):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    steps = [modules.Transformer(str(source)), modules.Pooling(32, pooling, include_prompt)]
    if dense:
        steps += [modules.Dense(32, **dense), modules.Normalize()]
    SentenceTransformer(modules=steps, **keys).save(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder))


PROMPT = {"prompts": {"query": "ok word: "}, "default_prompt_name": "query"}
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@pytest.mark.parametrize(
    "settings",
    [
        {"pooling": MODES},
        {"pooling": MODES, "include_prompt": False, **PROMPT},
        {"truncate_dim": 8, **PROMPT},
        {"dense": {"out_features": 32, "use_residual": True}},
        {"dense": {"out_features": 16, "use_residual": True, "bias": False}, "truncate_dim": 4},
    ],
)
def test_embedding_is_what_sentence_transformers_gives(tmp_path, checkpoints, settings):
    wanted = sentence_model(checkpoints["masked"], tmp_path, **settings).encode(TEXTS)
    task = SentenceEmbedding(tmp_path, {})
    model = task.load().eval()
    for text, vector in zip(TEXTS, wanted):
        row = {name: torch.from_numpy(array)[None] for name, array in task.encode(text).items()}
        np.testing.assert_allclose(task.forward(model, row).detach()[0], vector, atol=1e-5)
    assert ("prompts" in settings) == any("prompt" in text for text in task.signoff_caveats)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("1_Pooling/config.json", "weights_by_rank", True),
        ("sentence_bert_config.json", "query_length", 8),
        ("config_sentence_transformers.json", "model_type", "SparseEncoder"),
    ],
)
def test_setting_that_is_not_implemented_is_refused(tmp_path, checkpoints, file, key, value):
    sentence_model(checkpoints["masked"], tmp_path / "c")
    path = tmp_path / "c" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    path = export(tmp_path / "m.onnx", load(checkpoints["bert"]), text_example(True))
    found = judge(tmp_path, checkpoint="c", task="sentence-embedding", onnx=str(path))
    assert found.verdict == "incomplete" and f"sets {key} = " in found.told


TASK = """
    import json, sys
    import numpy as np
    import torch
    from safetensors.torch import load_file
    from qualify import Output, Task

    class Mine(Task):
        inputs, outputs = {"x": ("batch",)}, {"y": Output()}
        axes = {"batch": (1, 2)}

        def load(self):
            model = torch.nn.Linear(3, 2)
            model.load_state_dict(load_file(self.checkpoint / "checkpoint-500/w.safetensors"))
            return model

        def forward(self, model, inputs):
            sys.path.insert(0, "elsewhere")
            return __import__("net").after(model(inputs["x"])) * json.load(open("factor.json"))

        def generate(self, sizes, content, rng):
            return {"x": rng.standard_normal(3, np.float32)}
"""


@pytest.mark.slow
def test_cache_notices_every_file_that_the_task_used(project):
    from safetensors.torch import save_file

    def train():
        folder = project.write("run/checkpoint-500/notes", "").parent
        save_file(torch.nn.Linear(3, 2).state_dict(), folder / "w.safetensors")

    def run():
        assert project.pytest().returncode == 0
        signoff = project.signoff("m")
        return signoff["export"]["cached"], signoff["files"]["model/model.onnx"]

    train()
    for name, text in {
        "mine.py": TASK,
        "factor.json": "2",
        "elsewhere/net.py": "after = abs",
    }.items():
        project.write(name, text)
    project.models({"m": {"checkpoint": "run", "task": "mine:Mine"}})
    files = [run()[1]]
    project.write("test_new.py", "def test_new(export): assert export.name")
    assert run() == (True, files[0])
    for change in (
        train,
        lambda: project.write("factor.json", "3"),
        lambda: project.write("elsewhere/net.py", "after = lambda y: -y"),
    ):
        change()
        cached, file = run()
        assert not cached and file not in files
        files.append(file)


def test_known_hash_sees_a_change_under_the_same_name_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr(known_hashes, "_LARGE", 0)
    monkeypatch.setattr(digest, "_SETTLED_NS", 0)
    file = tmp_path / "weights"
    for content in (b"old", b"new"):
        time.sleep(0.02)
        file.write_bytes(content)
        os.utime(file, (1, 1))
        found = {known_hashes.known_hash(file, tmp_path) for _ in range(2)}
        assert found == {hashlib.sha256(content).hexdigest()}
    assert len(list(tmp_path.glob("hashes/*"))) == 1
