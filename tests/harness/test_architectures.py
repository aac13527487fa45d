"""Architectures that need the other exporter, or a rewrite, on tiny random checkpoints."""

import json
import tomllib

import pytest
import torch
from architectures import Architecture, all_model_types, save_checkpoint
from project import REPOSITORY

from qualify.candidate import complex_pairs
from qualify.candidate.export_settings import ExportSettings, other_settings
from qualify.cli.inference import guess
from qualify.config.models_file import ModelsFile
from qualify.errors import ConfigError

TASK = """
    import numpy as np
    import torch
    from qualify import Output, Task

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(6, 6)

        def forward(self, x):
            y = self.layer(x)
            return {result}

    class Own(Task):
        inputs = {{"x": ("batch",)}}
        outputs = {{"y": Output(decision="none")}}
        axes = {{"batch": (1, 4)}}

        def load(self):
            torch.manual_seed(0)
            network = Network()
            network.load_state_dict(torch.load(self.checkpoint / "weights.pt"))
            return network

        def generate(self, sizes, content, rng):
            return {{"x": rng.normal(size=6).astype(np.float32)}}
"""
ONLY_DYNAMO = "torch.sinc(y)"
NEITHER = "torch.special.zeta(y.abs() + 2, 2)"
TRACED_WRONG = "y + len(x)"  # TorchScript freezes the length, and dynamo does not.


def run_own(project, result, **keys):
    project.write("own.py", TASK.format(result=result))
    (project.root / "saved").mkdir(exist_ok=True)
    weights = {"layer.weight": torch.eye(6) + 0.1, "layer.bias": torch.zeros(6)}
    torch.save(weights, project.root / "saved/weights.pt")
    project.models({"m": {"checkpoint": "saved", "task": "own:Own"} | keys})
    return project.pytest()


def run_architecture(project, name, task):
    save_checkpoint(Architecture(name, task), project.root / "checkpoint")
    assert project.qualify("init", "checkpoint", "--name=m").returncode == 0
    return project.pytest()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task", "exporter", "caveat"),
    [
        ("qwen3_moe", "text-generation", "torchscript", "export-form"),
        ("gpt_oss", "text-generation", "torchscript", "export-form"),
        ("deepseek_v2", "text-generation", "torchscript", "export-form"),
        ("qwen3_next", "text-generation", "torchscript", "export-form"),
        ("falcon_h1", "text-generation", "torchscript", "host-only"),
        ("ergo", "text-generation", "torchscript", "host-only"),
        ("cohere", "text-generation", "torchscript", "host-only"),
        ("trocr", "text-generation", "torchscript", "task"),
        ("falcon+alibi", "text-generation", "dynamo", "other-exporter"),
        ("efficientnet", "image-classification", "torchscript", "host-only"),
        ("esm", "text-classification", "torchscript", "host-only"),
    ],
)
def test_architecture_qualifies_from_init(project, name, task, exporter, caveat):
    run_architecture(project, name, task)
    project.assert_qualified("m")
    assert project.signoff("m")["export"]["exporter"] == exporter
    assert caveat in project.signoff("m")["caveat_ids"]


@pytest.mark.slow
def test_other_exporter_is_tried_once_and_recorded(project):
    first = run_own(project, ONLY_DYNAMO)
    project.assert_qualified("m")
    assert "trying dynamo" in first.stdout
    assert "aten::sinc" in project.signoff("m")["export"]["fallback"]
    warm = project.pytest()
    assert "exporting at" not in warm.stdout
    assert "other-exporter" in project.signoff("m")["caveat_ids"]


@pytest.mark.slow
def test_written_exporter_is_the_only_one_tried(project):
    run_own(project, ONLY_DYNAMO, exporter="torchscript")
    project.assert_rejected("m", "The export failed", "both exporters are tried")


@pytest.mark.slow
def test_failure_gives_the_error_of_each_exporter(project):
    run_own(project, NEITHER)
    project.assert_rejected("m", "error torchscript:", "error dynamo:")


@pytest.mark.slow
def test_wrong_file_is_rejected_though_the_other_exporter_would_pass(project):
    run_own(project, TRACED_WRONG)
    project.assert_rejected("m", "dynamo's file")
    assert project.signoff("m")["export"]["exporter"] == "torchscript"


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ({}, ExportSettings("dynamo", 18)),
        ({"target": "jetpack-6.2"}, ExportSettings("dynamo", 18)),
        ({"target": "jetpack-5.1"}, None),
        ({"opset": 14}, None),
    ],
)
def test_dynamo_is_tried_only_where_its_file_can_load(project, keys, wanted):
    project.models({"m": {"checkpoint": "c", "task": "text-classification"} | keys})
    entry = ModelsFile(project.root / "models.toml").entry("m")
    assert other_settings(entry, "torchscript") == wanted


def test_complex_pairs_rotate_as_complex_numbers_do():
    values, angles = torch.randn(3, 4, 2), torch.randn(4)

    def rotated(library):
        turn = library.polar(torch.ones(4), angles) * 0.5
        return library.view_as_real(library.view_as_complex(values) * turn.view(1, 4).conj())

    torch.testing.assert_close(rotated(complex_pairs), rotated(torch))


@pytest.mark.parametrize(
    ("config", "axes"),
    [
        ({"model_type": "esm", "max_position_embeddings": 66}, {"sequence": (2, 64)}),
        ({"model_type": "bert", "max_position_embeddings": 66}, {"sequence": (2, 66)}),
    ],
)
def test_init_leaves_out_the_positions_that_no_token_gets(project, config, axes):
    project.write("config.json", json.dumps(config))
    assert guess(project.root, "m", "text-classification").axes.items() >= axes.items()


def test_init_finds_no_task_for_a_language_model_that_hears(project):
    project.write("config.json", '{"architectures": ["Qwen2AudioForConditionalGeneration"]}')
    with pytest.raises(ConfigError, match="no built-in task fits"):
        guess(project.root, "m", None)


def test_init_warns_of_each_architecture_that_the_manual_lists(project):
    listed = tomllib.loads((REPOSITORY / "qualify/cli/unqualified_architectures.toml").read_text())
    manual = (REPOSITORY / "docs/tasks.md").read_text()
    names = [name for kind in listed.values() for name in kind["architectures"]]
    assert names and set(names) <= set(all_model_types())
    for name in names:
        assert f"`{name}`" in manual
        project.write("config.json", f'{{"model_type": "{name}"}}')
        assert "did not qualify" in guess(project.root, "m", "text-generation").notes[0]


POOLING = """
    import numpy as np
    import torch
    from qualify import Output, Task

    class Own(Task):
        inputs = {"x": ("batch", None, "height", None)}
        outputs = {"y": Output(("batch", None, "rows"), "none")}
        axes = {"batch": (1, 1), "height": (8, 400)}

        def load(self):
            return torch.nn.Sequential(torch.nn.AvgPool2d(320, ceil_mode=True))

        def generate(self, sizes, content, rng):
            return {"x": rng.normal(rng.normal(), size=(2, sizes["height"], 8)).astype(np.float32)}
"""


@pytest.mark.slow
def test_huge_pool_stays_a_pool_if_some_input_is_larger_than_its_window(project):
    project.write("own.py", POOLING)
    project.write("saved/empty.txt", "")
    project.models({"m": {"checkpoint": "saved", "task": "own:Own"}}).pytest()
    project.assert_qualified("m")


@pytest.mark.slow
def test_default_exporter_is_tried_again_once_the_code_that_stopped_it_changes(project):
    while_tracing = '__import__("traced").act(y) if torch.jit.is_tracing() else torch.asinh(y)'
    project.write("traced.py", "def act(y): return y.asinh()")
    run_own(project, while_tracing)
    assert project.signoff("m")["export"]["exporter"] == "dynamo"
    project.write("traced.py", "def act(y): return (y.abs() + (y * y + 1).sqrt()).log() * y.sign()")
    project.pytest()
    assert project.signoff("m")["export"]["exporter"] == "torchscript"


@pytest.mark.slow
def test_right_layer_is_not_called_wrong_under_too_tight_a_tolerance(project):
    run_own(project, "y", tolerance={"atol": 1e-12, "rtol": 1e-12})
    project.assert_rejected("m", "differs from PyTorch")
    assert "wrong layer" not in project.told("m")
