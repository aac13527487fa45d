"""Every fault is stopped and explained, and every healthy twin passes, at default settings."""

import re
import shlex
import shutil

import pytest
import torch
from catalogue import CATALOGUE

pytestmark = pytest.mark.slow

FAULTS = [name for name, item in CATALOGUE.items() if item.phrases]


@pytest.fixture(scope="module")
def judged(new_project, checkpoints):
    project = new_project()
    torch.manual_seed(checkpoints.seed)
    files = project.root / "files"
    project.models(
        {name: item.entry(checkpoints, files / name) for name, item in CATALOGUE.items()}
    )
    project.result = project.pytest("--sweep-seed", checkpoints.seed)
    return project


@pytest.mark.parametrize("name", [name for name in CATALOGUE if name not in FAULTS])
def test_healthy_export_qualifies(judged, name):
    judged.assert_qualified(name)
    signoff = judged.signoff(name)
    assert len(signoff["shapes"]) >= min(50, signoff["regimes"]["shapes"])


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_rejected_with_its_cause(judged, name):
    judged.assert_rejected(name, *CATALOGUE[name].phrases)


def test_a_cause_is_told_once_and_fits_a_screen(judged):
    assert judged.result.returncode == 1
    assert "Traceback" not in judged.result.stdout
    for name in FAULTS:
        messages = [test["message"] for test in judged.signoff(name)["tests"]]
        assert max(message.count("\n") for message in messages) < 30
        assert sum("rerun" in message for message in messages) <= 2  # A crash and a mismatch.


def test_printed_command_and_regression_test_follow_the_file(judged, project):
    message = next(
        t["message"] for t in judged.signoff("mask_ignored")["tests"] if "rerun" in t["message"]
    )
    shutil.copy(judged.root / "models.toml", project.root)
    shutil.copytree(judged.reports / "_failures", project.reports / "_failures")
    project.write("tests/regressions/test_pasted.py", message.partition("tests/regressions/:\n")[2])
    mended = f"--onnx={judged.root}/files/eager/model.onnx"
    rerun = shlex.split(re.search(r"rerun +pytest (.*)", message)[1])
    for args in (rerun, ["--model=mask_ignored", "tests/regressions"]):
        assert "1 failed" in project.pytest(*args).stdout
        assert "1 passed" in project.pytest(*args, mended).stdout
        assert project.verdict("mask_ignored") == "incomplete"


@pytest.mark.parametrize(
    ("name", "drawn"),
    [("boxes_transposed", '<rect class="box"'), ("mask_mirrored", "data:image/png")],
)
def test_page_draws_both_sides(judged, checkpoints, name, drawn):
    if checkpoints.seed and not judged.signoff(name)["agreement"]["total"]:
        pytest.skip("the detector of this seed finds nothing")
    page = (judged.reports / name / "report.html").read_text()
    assert page.count('<div class="sides">') == 4 and drawn in page and "<img src=" in page
