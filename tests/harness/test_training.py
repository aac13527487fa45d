"""Checkpoints as training leaves them, from `init` to a verdict."""

import json
import shutil
import tomllib

import catalogue
import pytest
from exporting import export, load, text_example
from in_process import judge
from project import SMALL

from qualify.cli.main import main

pytestmark = pytest.mark.slow


@pytest.fixture
def init(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*args):
        status, printed = main(["init", *map(str, args)]), "".join(capsys.readouterr())
        written = tomllib.loads((tmp_path / "models.toml").read_text()) if not status else {}
        return [{}, *written.get("models", {}).values()][-1], printed

    return run


def test_trainer_folder_names_its_best_step(init, tmp_path, checkpoints):
    for step in (500, 1000, 1500):
        load(checkpoints["bert"]).save_pretrained(tmp_path / f"run/checkpoint-{step}")
    state = {"best_model_checkpoint": "D:\\out\\checkpoint-1000", "best_metric": 0.91}
    (tmp_path / "run/checkpoint-1500/trainer_state.json").write_text(json.dumps(state))
    keys = {"task": "text-classification", "axes": SMALL}
    for told in (init("run")[1], judge(tmp_path, checkpoint="run", **keys).told):
        assert "checkpoint-500, checkpoint-1000, checkpoint-1500" in told
        assert "Use run/checkpoint-1000, which is the best" in told

    entry, told = init("run/checkpoint-1000")
    assert "--model run" in told and "add tokenizer =" in told
    found = judge(tmp_path, **entry)
    assert found.verdict == "incomplete" and "tokenizer =" in found.told
    found = judge(tmp_path, **entry | keys, tokenizer=str(checkpoints["bert"]))
    assert found.verdict == "qualified", found.told


def test_lora_adapter_is_merged_with_its_head(init, tmp_path, checkpoints):
    import peft

    shutil.copytree(checkpoints["masked"], tmp_path / "base")
    config = peft.LoraConfig(
        task_type="SEQ_CLS", init_lora_weights=False, modules_to_save=["pooler"]
    )
    trained = peft.get_peft_model(load("base", num_labels=5), config).eval()
    trained.save_pretrained(tmp_path / "out/adapter")
    entry = init("out/adapter")[0] | {"axes": SMALL}
    assert entry["task"] == "text-classification"

    right = catalogue.text(None, tmp_path / "right/m.onnx", model=trained.base_model.model)
    with trained.disable_adapter():
        plain = catalogue.text(None, tmp_path / "plain/m.onnx", model=trained.base_model.model)
    for file, verdict in ((right, "qualified"), (plain, "rejected")):
        found = judge(tmp_path, **entry, onnx=str(file))
        assert found.verdict == verdict, found.told


def test_fixed_file_gets_axes_and_a_first_test_that_fit(project, checkpoints):
    good = checkpoints["modernbert"]
    export(project.root / "m.onnx", load(good), text_example(batch=1), dynamic_axes={})
    assert project.qualify("init", good, "--onnx", "m.onnx").returncode == 0
    assert "batch = [1, 1], sequence = [12, 12]" in (project.root / "models.toml").read_text()
    result = project.pytest()
    assert result.returncode == 0, result.stdout
