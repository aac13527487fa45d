"""What a healthy run prints and leaves behind."""

import hashlib
import json
import shutil

import onnx
import pytest
from project import classifier

WATCH_IMPORTS = """
    import sys

    def pytest_unconfigure():
        heavy = {"onnx", "sympy", "torch", "transformers"} & set(sys.modules)
        print("imported:", sorted(heavy))
"""


def test_terminal_shows_progress_and_ends_with_the_table(signed_off):
    output = signed_off.first_run.stdout
    assert output.count("tiny: exporting") == 1
    assert "Warning" not in output
    assert output.splitlines()[-3].split()[:2] == ["model", "verdict"]
    assert output.splitlines()[-2].split()[:2] == ["tiny", "qualified"]


def test_signoff_lists_every_file_and_the_evidence(signed_off):
    signoff, folder = signed_off.signoff("tiny"), signed_off.reports / "tiny"
    on_disk = {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in folder.rglob("*")
        if path.is_file() and path.name not in ("signoff.json", "report.html")
    }
    assert signoff["files"] == on_disk
    assert {"model/model.onnx", "model/tokenizer.json", "replay.pyz", "junit.xml"} <= set(on_disk)
    assert (signoff["format"], signoff["seed"], signoff["provider"]) == (
        2,
        0,
        "CPUExecutionProvider",
    )
    assert (
        len({tuple(shape.items()) for shape in signoff["shapes"]}) == len(signoff["shapes"]) >= 50
    )
    assert {"batch": 3, "sequence": 24} in signoff["shapes"]
    assert 0 < signoff["worst_errors"]["logits"] < 1e-5
    assert signoff["tolerances"]["logits"]["rtol"] > 0
    assert signoff["checkpoint"]["revision"] and signoff["versions"]["torch"]


def test_export_defaults_to_what_the_target_accepts(signed_off):
    model = onnx.load(signed_off.reports / "tiny/model/model.onnx")
    assert model.opset_import[0].version == 16
    assert "LayerNormalization" not in {node.op_type for node in model.graph.node}


def test_junit_holds_the_regression_case_once_and_no_case_properties(signed_off):
    root = signed_off.junit("tiny")
    names = [(case.get("classname"), case.get("name")) for case in root.iter("testcase")]
    assert len(set(names)) == len(names) == int(root[0].get("tests"))
    assert ("tests.test_cases", "test_short_beside_long[tiny]") in names
    assert not root.findall(".//testcase/properties")
    assert "test_short_beside_long" in (signed_off.root / "own.xml").read_text()


def test_warm_serial_run_agrees_and_needs_no_torch(signed_off, copied):
    copied.write("conftest.py", WATCH_IMPORTS)
    summary = copied.root / "summary.md"
    result = copied.pytest(env={"CI": "true", "GITHUB_STEP_SUMMARY": str(summary)})
    assert result.returncode == 0
    assert "imported: []" in result.stdout
    for key in ("shapes", "worst_error", "agreement"):
        assert copied.signoff("tiny")[key] == signed_off.signoff("tiny")[key]
    assert "| tiny | qualified |" in summary.read_text()


@pytest.mark.parametrize("args", [["--collect-only"], ["--help"], ["--model=nope"]])
def test_looking_loads_nothing_and_leaves_results_alone(signed_off, copied, args):
    copied.write("conftest.py", WATCH_IMPORTS)
    assert "imported: []" in copied.pytest(*args, env={}).stdout
    assert copied.signoff("tiny") == signed_off.signoff("tiny")


@pytest.mark.slow
def test_bundle_can_be_qualified_in_place(copied):
    file = copied.reports / "tiny/model/model.onnx"
    before = file.read_bytes()
    assert copied.pytest("--onnx", file).returncode == 0
    assert file.read_bytes() == before
    other = shutil.copy(file, file.with_name("mine.onnx"))
    result = copied.pytest("--onnx", other)
    assert result.returncode == 4 and "which this run rewrites" in result.stdout


@pytest.mark.slow
def test_path_after_a_space_keeps_the_project_root(copied, tmp_path):
    copied.write("pytest.ini", "[pytest]\naddopts = --junitxml=from-ini.xml")
    elsewhere = shutil.copytree(copied.reports / "tiny/model", tmp_path / "other project")
    (elsewhere / "pytest.ini").write_text("[pytest]")
    (elsewhere / "conftest.py").write_text("raise RuntimeError('not this project')")
    result = copied.pytest("-n", "2", "--onnx", elsewhere / "model.onnx", "--reports", tmp_path)
    assert result.returncode == 0, result.stdout
    assert (copied.root / "from-ini.xml").exists()
    assert json.loads((tmp_path / "tiny/signoff.json").read_text())["verdict"] == "qualified"


def test_path_on_the_command_line_is_recorded_from_the_project(copied):
    shutil.copytree(copied.reports / "tiny/model", copied.root / "mine")
    assert copied.pytest("--onnx", "mine/model.onnx", "-k", "checker").returncode == 0
    assert copied.signoff("tiny")["entry"]["onnx"] == "mine/model.onnx"
    assert str(copied.root) not in (copied.reports / "tiny/report.html").read_text()


@pytest.mark.parametrize("models", ["", '[models.mine]\ncheckpoint = "a"\ntask = "b"'])
def test_other_projects_keep_their_own_model_option(project, models):
    if models:
        project.write("models.toml", models)
    project.write(
        "conftest.py",
        WATCH_IMPORTS + '\n    def pytest_addoption(parser): parser.addoption("--model")',
    )
    project.write(
        "test_own.py", 'def test_own(pytestconfig): assert pytestconfig.option.model == "x"'
    )
    result = project.pytest("--model", "x", env={})
    assert "1 passed" in result.stdout and "imported: []" in result.stdout


@pytest.fixture(scope="module")
def several(new_project, checkpoints):
    project = new_project()
    (project.root / "empty").mkdir()
    headless = classifier(checkpoints["masked"])
    project.models(
        {
            "unloadable": classifier("empty"),
            "headless": headless,
            "seeded": headless | {"untrained": ["classifier.*", "bert.pooler.*"]},
            "child": {"extends": "seeded"},
            "too-long": classifier(checkpoints["bert"], axes={"sequence": [2, 5000]}),
            "other-opset": classifier(checkpoints["bert"], opset=7),
            "unselected": classifier("nowhere"),
        }
    )
    project.write(
        "test_cases.py",
        """
        import pytest

        @pytest.mark.model("seeded")
        def test_inherited(export):
            assert export.predict(["ok"])[0].startswith("LABEL_")

        @pytest.mark.model("child")
        def test_wrong_belief(export):
            assert export.compare(["ok"]).actual["logits"].shape == (7, 7)

        @pytest.mark.model("unselected")
        def test_left_out():
            raise AssertionError
        """,
    )
    project.result = project.pytest(
        "-n", "2", "--model=unloadable,head*,seeded,child", "--model=*o-*,other*"
    )
    return project


@pytest.mark.slow
def test_failed_export_is_told_once_and_others_carry_on(several):
    assert several.result.returncode == 1
    assert several.verdict("unloadable") == "incomplete"
    assert "cannot load empty" in several.told("unloadable")
    several.assert_rejected("other-opset", "The export failed")
    assert len(several.junit("other-opset").findall(".//failure")) == 2  # And the signoff case.
    several.assert_qualified("seeded")
    assert "test_left_out" not in several.result.stdout


@pytest.mark.slow
def test_missing_weights_are_rejected_unless_named(several):
    several.assert_rejected("headless", "classifier.weight", "untrained")
    assert "classifier.weight" in several.caveats("seeded")
    assert "was weak" in several.caveats("seeded")


@pytest.mark.slow
def test_regression_cases_count_and_are_inherited(several):
    several.assert_rejected("child", "test_wrong_belief")
    assert any("test_inherited" in test["id"] for test in several.signoff("child")["tests"])


@pytest.mark.slow
def test_range_past_the_positions_blames_the_axes(several):
    assert several.verdict("too-long") == "incomplete"
    assert "axes.sequence is wrong: 5000 is past the model's 320" in several.told("too-long")


@pytest.mark.parametrize("workers", ["0", "2"])
def test_unknown_name_in_a_marker_is_a_usage_error(copied, workers):
    copied.write(
        "test_typo.py", "import pytest\n@pytest.mark.model('tinny')\ndef test_x(export): ..."
    )
    result = copied.pytest("-n", workers)
    assert result.returncode == 4 and "Did you mean 'tiny'?" in result.stdout
