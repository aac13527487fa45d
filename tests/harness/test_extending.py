"""What users build on the public interface: their own tasks, decisions and tests."""

import ast
import json
import shutil
import subprocess
import sys

import pytest
from exporting import export, load, logits, text_example
from project import REPOSITORY, classifier

import qualify

SUITE = sorted(REPOSITORY.glob("qualify/suite/test_*.py"))
HEAT = """
    import numpy as np
    import torch

    from qualify import Axis, Decision, Output, Task

    SIDES = ["top"]
    SIDES.append("bottom")


    def warmer_half(picture: torch.Tensor):
        return int(picture[len(picture) // 2 :].mean() > picture[: len(picture) // 2].mean())


    class Hotspot(Decision):
        def __init__(self, prefix):
            self.prefixes = {0: prefix}

        def decide(self, row):
            return self.prefixes[0] + SIDES[warmer_half(np.abs(row))]


    def network():
        torch.manual_seed(0)
        return torch.nn.Conv2d(1, 1, 3, padding=1)


    class Heat(Task):
        inputs = {"picture": ("batch", "height", "width")}
        outputs = {"heat": Output(("batch", "height", "width"), Hotspot("at the "))}
        axes = {"batch": (1, 3), "height": Axis(8, 64, step=4), "width": (3, 70)}

        def load(self):
            return network()

        def forward(self, model, inputs):
            return model(inputs["picture"][:, None])[:, 0]

        def generate(self, sizes, content, rng):
            return {"picture": rng.standard_normal((sizes["height"], sizes["width"]), np.float32)}

        def samples(self):
            return [np.arange(96.0).reshape(12, 8)[::order] * 9 for order in (1, -1)]


    class WrongWhenWide(Heat):
        def forward_for_export(self, model, inputs):
            width = torch._shape_as_tensor(inputs["picture"])[2]
            return self.forward(model, inputs) * (1 + 0.1 * (width == 32))


    class Torchy(Decision):
        def decide(self, row):
            return torch.tensor(row).argmax()


    class NeedsTorch(Heat):
        outputs = {"heat": Output(("batch", "height", "width"), Torchy())}
"""
SOFTMAX = """
    from qualify.tasks import TextClassification


    class Probabilities(TextClassification):
        axes = {"sequence": (2, 20)}

        def forward(self, model, inputs):
            return super().forward(model, inputs).softmax(-1)
"""
CASES = """
    import numpy as np
    import pytest

    @pytest.fixture
    def samples():
        return "mine"

    @pytest.fixture
    def entry():
        return "mine"

    @pytest.mark.model("heat")
    def test_own_decision(export, samples, entry):
        ramp = np.arange(96.0).reshape(12, 8) * 9
        assert export.predict([ramp, ramp[::-1]]) == ["at the bottom", "at the top"]
        assert samples == entry == "mine"

    @pytest.mark.model("softmax")
    def test_probabilities(export):
        assert export.compare(["ok"]).actual["logits"].sum() == pytest.approx(1)
"""


@pytest.fixture(scope="module")
def judged(new_project, checkpoints):
    project, bert = new_project(), checkpoints["bert"]
    for name, text in {"heat": HEAT, "softmax": SOFTMAX, "test_cases": CASES}.items():
        project.write(f"{name}.py", text)
    heat = {"checkpoint": project.write("weights.txt", "none")}
    softmax = classifier(bert, task="softmax:Probabilities", axes={"batch": [1, 3]})
    plain = export(project.root / "plain/m.onnx", load(bert), text_example(True), logits)
    project.models(
        {
            "heat": heat | {"task": "heat:Heat"},
            "wide": heat | {"task": "heat:WrongWhenWide"},
            "torchy": heat | {"task": "heat:NeedsTorch"},
            "softmax": softmax,
            "no-softmax": softmax | {"onnx": plain},
            "bad-option": softmax | {"options": {"layer": 1}},
        }
    ).pytest()
    return project


@pytest.mark.slow
def test_task_with_two_ranged_axes_is_explored_along_both(judged):
    judged.assert_qualified("heat")
    shapes = judged.signoff("heat")["shapes"]
    assert {shape["height"] for shape in shapes} <= set(range(8, 65, 4))
    assert min(len({shape[axis] for shape in shapes}) for axis in ("height", "width")) > 12
    judged.assert_rejected("wide", "fails at width 32; 31 and 33 pass")


@pytest.mark.slow
def test_own_decision_works_in_the_replay(judged, tmp_path):
    def replay(patch):
        blocked = "import sys; sys.modules.update(torch=None, qualify=None, heat=None)"
        run = "import runpy; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
        command = [sys.executable, "-c", f"{blocked}; {patch}; {run}", bundle / "replay.pyz"]
        subprocess.run(command, cwd=tmp_path)
        return json.loads((bundle / "device/signoff.json").read_text())

    bundle = judged.reports / "heat"
    device = replay("pass")
    assert device["verdict"] == "qualified" and device["agreement"] != "0/0"
    upside_down = replay(
        "from onnxruntime import InferenceSession as S; "
        "S.run = lambda *args, run=S.run: [out[:, ::-1] for out in run(*args)]"
    )
    assert "PyTorch decides at the bottom, ONNX at the top" in " ".join(upside_down["reasons"])


@pytest.mark.slow
def test_decision_that_the_device_cannot_run_is_refused_on_the_host(judged):
    assert judged.verdict("torchy") == "incomplete"
    assert "Torchy cannot go to the device" in judged.told("torchy")
    assert "import torch" in judged.told("torchy")


@pytest.mark.slow
def test_subclass_of_a_built_in_task_keeps_its_tokenizer_samples_and_options(judged):
    judged.assert_qualified("softmax")
    signoff = judged.signoff("softmax")
    assert "model/tokenizer.json" in signoff["files"] and signoff["samples"]["used"] > 50
    assert signoff["axes"] == {"batch": [1, 3], "sequence": [2, 20]}
    judged.assert_rejected("no-softmax", "differs from PyTorch")
    assert "options: unknown key 'layer'" in judged.told("bad-option")


@pytest.mark.slow
def test_check_that_does_not_apply_says_so_in_every_report(judged):
    reason = "there is no table of tokens to compare"
    (test,) = [test for test in judged.signoff("heat")["tests"] if "rare_tokens" in test["id"]]
    assert test["not_applicable"] == reason
    skipped = judged.junit("heat").find(".//testcase[@name='test_rare_tokens[heat]']/skipped")
    assert skipped.get("type") == "not-applicable" and reason in skipped.text
    assert reason in (judged.reports / "heat/report.html").read_text()
    assert all(t["outcome"] == "passed" for t in judged.signoff("softmax")["tests"])
    assert reason not in (judged.reports / "softmax/report.html").read_text()


@pytest.mark.parametrize(
    "file", [*SUITE, *REPOSITORY.glob("qualify/tasks/**/*.py")], ids=lambda file: file.stem
)
def test_suite_and_built_in_tasks_use_only_public_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("qualify"):
            names = {alias.name for alias in node.names} - {"Row"}
            # A task of several files is described in private terms.
            inside = ("qualify.tasks", "qualify.calls", "qualify.errors", "qualify.portable")
            inside += ("qualify.array_files", "qualify.model_state", "qualify.users_files")
            allowed = file not in SUITE and node.module.startswith(inside)
            assert allowed or names <= set(qualify.__all__)
        if file in SUITE and isinstance(node, ast.Attribute | ast.arg):
            assert not getattr(node, "attr", getattr(node, "arg", "")).startswith("_")


@pytest.mark.slow
def test_every_standard_test_runs_as_a_copy(copied):
    for file in SUITE:
        copied.write(f"tests/regressions/{file.name}", file.read_text())
    result = copied.pytest()
    assert result.returncode == 0, result.stdout
    outcomes = {"qualify": set(), "tests": set()}
    for test in copied.signoff("tiny")["tests"]:
        name = test["id"].partition("::")[2]
        outcomes[test["id"].partition("/")[0]].add((name, test.get("not_applicable")))
    assert len(outcomes["qualify"]) > 40 and outcomes["qualify"] < outcomes["tests"]


EXITS = {
    "import": ("raise SystemExit(2)", "exits when it is imported"),
    "load": (
        "from own_models import Own as Base\nclass Own(Base):\n  def load(self): raise SystemExit",
        "exits_at_load.py:3",
    ),
}


@pytest.mark.parametrize("when", EXITS)
@pytest.mark.slow
def test_task_that_exits_is_told_so_and_spoils_no_other_model(project, when):
    project.write("weights", "")
    project.write(f"exits_at_{when}.py", EXITS[when][0])
    shutil.copy(REPOSITORY / "tests/harness/own_models.py", project.root)
    own = {"checkpoint": "weights", "options": {"model": "Base"}}
    entries = {"a": own | {"task": f"exits_at_{when}:Own"}, "b": own | {"task": "own_models:Own"}}
    project.models(entries).pytest()
    assert project.verdict("a") == "incomplete" and EXITS[when][1] in project.told("a")
    project.assert_qualified("b")


def test_every_file_of_the_suite_is_collected():
    from qualify.plugin.collection import _MODULES

    names = {file.stem.removeprefix("test_") for file in REPOSITORY.glob("qualify/suite/test_*.py")}
    assert names == {*_MODULES, "saved_case"}
