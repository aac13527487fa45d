"""The tokenizer that ships beside a file gives it no more tokens than `axes` allows."""

import shutil

import pytest
import transformers as tf
from tokenizers import Tokenizer

from qualify.tasks.text_classification import TextClassification

LONG = "word " * 99


@pytest.fixture
def task(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["bert"], tmp_path / "checkpoint")
    raw = Tokenizer.from_file(str(folder / "tokenizer.json"))
    raw.enable_padding(length=40)
    raw.save(str(folder / "tokenizer.json"))
    task = TextClassification(folder, {})
    task.load()
    task.axes = task.axes | {"sequence": (2, 24)}
    return task


def test_saved_one_cuts_where_axes_does(task, tmp_path):
    task.save_processor(tmp_path)
    raw = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    wanted = task.encode(LONG)["input_ids"].tolist()
    assert raw.encode(LONG).ids == wanted and len(wanted) == 24 and len(raw.encode("ok")) == 3
    assert tf.AutoTokenizer.from_pretrained(tmp_path)(LONG, truncation=True).input_ids == wanted
    assert task.processor_differences(tmp_path) == task.processor_caveats(tmp_path) == []


def test_supplied_one_is_left_alone_and_its_caller_is_told(task):
    told = " ".join(task.processor_caveats(task.checkpoint))
    assert "enable_truncation(24)" in told and "enable_padding()" in told
    assert "truncation=True and max_length=24" in told
