"""The manual's examples run, and it covers what there is."""

import ast
import graphlib
import json
import re
import runpy
import shutil

import pytest
import torch
from project import REPOSITORY, classifier

from qualify.config.keys import TASKS, EntryKeys, FileKeys, TargetKeys
from qualify.config.models_file import ModelsFile

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", *sorted(DOCS.glob("*.md"))]
EXAMPLES = sorted(path.parent for path in REPOSITORY.glob("examples/*/README.md"))
EXAMPLES.remove(REPOSITORY / "examples/yolo")  # test_yolo.py runs it, where Ultralytics is.


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_toml_is_valid_and_links_lead_somewhere(page, tmp_path):
    for text in blocks(page, "toml"):
        (tmp_path / "models.toml").write_text(text)
        assert ModelsFile(tmp_path / "models.toml").names
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            assert re.search(rf"^#+ {anchor.replace('-', '.')}$", path.read_text(), re.I | re.M)


def test_schema_file_is_current():
    assert json.loads((DOCS / "models.schema.json").read_text()) == FileKeys.model_json_schema(), (
        "run `make schema`"
    )


def test_every_key_option_and_task_is_documented():
    options = re.findall(r'"(--[a-z-]+)"', (REPOSITORY / "qualify/plugin/main.py").read_text())
    pages = {
        "configuration": [*EntryKeys.model_fields, *options],
        "jetson": TargetKeys.model_fields,
        "tasks": TASKS,
    }
    for page, names in pages.items():
        assert [name for name in names if f"`{name}" not in (DOCS / f"{page}.md").read_text()] == []


def test_make_models_runs_every_checkpoint_that_the_manual_says_has_been_run():
    section = (DOCS / "tasks.md").read_text().partition("## Checkpoints that have been run")[2]
    files = ("models.toml", "tests/checkpoints.toml", "Makefile")
    run = "".join((REPOSITORY / name).read_text() for name in files)
    named = set(re.findall(r"`([\w-]+/[\w.-]+)`", section)) - {"onnx/model.onnx"}
    assert len(named) > 20 and [name for name in named if name not in run] == []


def test_every_caveat_has_an_entry_and_no_entry_is_left_over():
    source = "".join(file.read_text() for file in REPOSITORY.glob("qualify/**/*.py"))
    used = re.findall(r'(?:[Cc]aveat\(\s*(?:[\w.]*report,\s*)?|yield )"([a-z0-9-]+)",', source)
    used += re.findall(r'^ +"\[([a-z-]+)\]"$', source, re.M)
    listed = re.findall(r"^\| `([a-z0-9-]+)` \|", (DOCS / "caveats.md").read_text(), re.M)
    assert set(used) - set(listed) == set(listed) - set(used) == set()


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_example_runs_as_it_is(project, checkpoints, example):
    folder = shutil.copytree(example, project.root / "examples" / example.name)
    shutil.copytree(REPOSITORY / "samples", project.root / "samples")
    for script in re.findall(r"^python (\w+)\.py", (folder / "README.md").read_text(), re.M):
        assert project.run(script, cwd=folder).returncode == 0
    tiny = {"classifier": "bert", "whisper": "whisper"}.get(example.name)
    result = project.pytest(*[f"--checkpoint={checkpoints[tiny]}"] if tiny else [], cwd=folder)
    assert result.returncode == 0, result.stdout


def test_imports_run_the_way_that_the_architecture_says():
    layers = re.findall(r"^\| `(\w+)` \|", (DOCS / "architecture.md").read_text(), re.M)
    for at, layer in enumerate(layers):
        for file in [
            *REPOSITORY.glob(f"qualify/{layer}/**/*.py"),
            *REPOSITORY.glob(f"qualify/{layer}.py"),
        ]:
            imports = [
                n for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, ast.ImportFrom)
            ]
            used = {
                node.module.split(".")[1]
                for node in imports
                if (node.module or "").startswith("qualify.")
            }
            assert used <= set(layers[: at + 1]), file


def test_no_modules_import_each_other_in_a_circle():
    needs = {}
    for file in REPOSITORY.glob("qualify/*/*.py"):
        found = [n for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, ast.ImportFrom)]
        names = (
            name for n in found for a in n.names for name in (n.module, f"{n.module}.{a.name}")
        )
        needs[f"qualify.{file.parent.name}.{file.stem}"] = set(names)
    assert len([*graphlib.TopologicalSorter(needs).static_order()]) > len(needs)


@pytest.mark.slow
def test_custom_task_example_and_ways_to_break_it(project):
    page = DOCS / "custom-tasks.md"
    (source,), (entry,) = blocks(page, "python"), blocks(page, "toml")
    net = runpy.run_path(project.write("vibration.py", source))["Net"]()
    torch.save(net.state_dict(), project.root / "vibration.pt")
    pooled = "self.conv(signal).relu().mean(-1)"
    variants = {
        "frozen": source.replace(pooled, f"{pooled} * (2 if signal.shape[2] > 300 else 1)"),
        "unloaded": source.replace("model.load_state_dict(", "("),
        "unsteady": source.replace(pooled, f"torch.nn.functional.dropout({pooled})"),
        "narrow": source.replace("(5, 400)", "(4, 400)"),
        "one_row": source.replace(pooled, f"{pooled}.reshape(1, self.conv.out_channels)"),
        "unfit": source.replace("self.conv(signal)", "self.conv(signal[:, :1])"),
    }
    for name, text in variants.items():
        project.write(f"{name}.py", text)
    others = [
        entry.replace(".vibration]", f".{n}]").replace("vibration:", f"{n}:") for n in variants
    ]
    project.write("models.toml", "\n".join([entry, *others]))
    project.pytest()
    project.assert_qualified("vibration")
    project.assert_rejected("frozen", "fails from time 301; 300 passes", "frozen.py:14")
    project.assert_rejected("unloaded", "lacks weights", "head.weight")
    project.assert_rejected("unsteady", "Two PyTorch runs on one batch differ")
    assert project.verdict("narrow") == "incomplete"
    assert "axes is wrong: PyTorch itself cannot run batch 1, time 4" in project.told("narrow")
    assert "axes is wrong: PyTorch itself cannot run batch 3" in project.told("one_row")
    assert "It does run batch 1, time 5." in project.told("one_row")
    assert project.verdict("unfit") == "incomplete" and "axes" not in project.told("unfit")
    assert len(project.signoff("narrow")["reasons"]) == 1
    (reason,) = project.signoff("unfit")["reasons"]
    assert "unfit.task: PyTorch ran no shape" in reason

    project.write("vibration.py", variants["frozen"])  # The cache must notice.
    assert project.pytest("--model=vibration").returncode == 1


@pytest.mark.slow
def test_regression_examples_on_the_real_checkpoint(project):
    checkpoint = ModelsFile(REPOSITORY / "models.toml").entry("distilbert-sst2").checkpoint
    project.models({"distilbert-sst2": classifier(checkpoint, axes={})})
    examples = [*blocks(DOCS / "regression-cases.md", "python"), *blocks(PAGES[0], "python")]
    paths = [project.write(f"test_{at}.py", text) for at, text in enumerate(examples)]
    result = project.pytest(*paths, env={"HF_HUB_OFFLINE": "0"})
    assert result.returncode == 0 and "4 passed" in result.stdout
