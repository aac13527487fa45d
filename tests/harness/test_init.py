"""`qualify init`, and the files that it writes."""

import json
import os
import subprocess
import tomllib

import pytest
import yaml
from project import REPOSITORY

from qualify.cli.inference import guess
from qualify.cli.pipelines import install_source
from qualify.cli.writing import render
from qualify.config.models_file import ModelsFile
from qualify.errors import ConfigError


@pytest.mark.parametrize(
    ("kind", "task", "axis", "bounds"),
    [
        ("bert", "text-classification", "sequence", (2, 320)),
        ("tagger", "token-classification", "sequence", (2, 320)),
        ("masked", "hidden-state", "sequence", (2, 320)),
        ("splade", "splade", "sequence", (2, 320)),
        ("sentence", "sentence-embedding", "sequence", (2, 320)),
        ("laya", "laya", "markers", (1, 32)),
        ("group-norm", "ctc", "time", (105, 40000)),
        ("vit", "image-classification", "batch", (1, 8)),
        ("dinov2", "image-embedding", "batch", (1, 8)),
        ("detr", "object-detection", "batch", (1, 2)),
        ("segformer", "semantic-segmentation", "batch", (1, 2)),
        ("reader", "question-answering", "sequence", (2, 320)),
    ],
)
def test_task_and_ranges_are_inferred(checkpoints, kind, task, axis, bounds):
    found = guess(checkpoints[kind], kind, None)
    assert (found.task, found.axes[axis]) == (task, bounds)


@pytest.mark.slow
def test_printed_command_qualifies(project, checkpoints):
    result = project.qualify("init", checkpoints["bert"])
    assert result.stdout.endswith("Next: pytest -n auto --model bert\n")
    assert project.pytest("-n", "auto", "--model", "bert").returncode == 0
    assert any("tests/regressions" in test["id"] for test in project.signoff("bert")["tests"])
    assert (project.root / ".gitignore").read_text() == "/reports/\n"


def test_nothing_is_overwritten(project, checkpoints):
    old = '\ufeff# mine\r\n[models.bert]\r\ncheckpoint = "x"\r\ntask = "ctc"'.encode()
    file = project.root / "models.toml"
    file.write_bytes(old)
    test = project.write("tests/regressions/test_new.py", "# mine")
    for bad in ([], ["--name=new", "--target=nope"], ["--name=../x"]):
        assert project.qualify("init", checkpoints["bert"], *bad).returncode == 4
        assert file.read_bytes() == old
    for _ in range(2):
        assert project.qualify("init", checkpoints["bert"], "--name=new").returncode == 0
    assert file.read_bytes().startswith(old) and ModelsFile(file).names == ["bert", "new"]
    assert test.read_text() == "# mine"
    assert (project.root / ".gitignore").read_text().count("reports") == 1


def test_awkward_folder_name_stays_text(project, checkpoints):
    name = 'my "best" $(model)\\'
    (project.root / name).symlink_to(checkpoints["bert"])
    assert project.qualify("init", name).returncode == 0
    (entry,) = tomllib.loads((project.root / "models.toml").read_text())["models"].values()
    assert entry["checkpoint"] == name


@pytest.mark.parametrize(
    ("ci", "path"), [("github", ".github/workflows/qualify.yml"), ("gitlab", ".gitlab-ci.yml")]
)
def test_pipeline(project, checkpoints, ci, path):
    source = "git+https://example.com/qualify.git@v1"
    project.qualify("init", checkpoints["bert"], "--ci", ci, "--install-from", source)
    pipeline = str(yaml.safe_load((project.root / path).read_text()))
    for step in (
        f"pytest-qualify[tensorrt] @ {source}",
        "--model bert",
        "junit.xml",
        " replay reports/bert --runtime tensorrt --device",
        "--require-device",
    ):
        assert step in pipeline
    schema = "vendor.github-workflows" if ci == "github" else "vendor.gitlab-ci"
    checked = project.run("check_jsonschema", "--builtin-schema", schema, path)
    assert checked.returncode == 0, checked.stdout
    if ci == "github" and "QUALIFY_TEST_ACTIONLINT" in os.environ:
        subprocess.run([os.environ["QUALIFY_TEST_ACTIONLINT"], project.root / path], check=True)


@pytest.mark.parametrize("source", ["a\nb: c", "${{ secrets.HF_TOKEN }}"])
def test_source_that_would_not_stay_text_is_refused(project, checkpoints, source):
    result = project.qualify("init", checkpoints["bert"], "--ci=github", "--install-from", source)
    assert result.returncode == 4 and not (project.root / "models.toml").exists()


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ("git+https://me:SECRET@example.com/q.git@v1", "git+https://example.com/q.git@v1"),
        ("git+https://SECRET@example.com:8443/q.git@v1", "git+https://example.com:8443/q.git@v1"),
        ("https://me:SE@CRET@example.com/q.whl", "https://example.com/q.whl"),
        ("git+ssh://git:SECRET@example.com/q.git@v1", "git+ssh://git@example.com/q.git@v1"),
        ("https://example.com/q.zip?private_token=SECRET&ref=1", "https://example.com/q.zip?ref=1"),
        ("https://example.com/q.zip?token=SECRET#a=b", "https://example.com/q.zip#a=b"),
        ("git+ssh://git@example.com:22/q.git@v1", None),
        ("git+https://example.com:8443/q.git@v1", None),
        ("git+file:///srv/q@v1", None),
        ("vendor/q", None),
    ],
)
def test_no_password_is_written(capsys, given, written):
    assert install_source(given) == (written or given)
    assert ("left out" in capsys.readouterr().out) == bool(written)


@pytest.mark.parametrize("password", ["SECRET/x", "SECRET\n"])
def test_refusal_does_not_show_the_password(password):
    with pytest.raises(ConfigError) as refusal:
        install_source(f"https://me:{password}@example.com/q\n")
    assert "SECRET" not in str(refusal.value)


def test_github_keeps_junit_always_and_the_rest_for_a_release():
    jobs = yaml.safe_load(render("github.yml", name="m", install="."))["jobs"]
    uploads = {
        step["with"]["name"]: (job.get("if", step["if"]), step["with"]["retention-days"])
        for job in jobs.values()
        for step in job["steps"]
        if "upload-artifact" in step.get("uses", "")
    }
    release = "startsWith(github.ref, 'refs/tags/v')"
    assert uploads == {
        "junit": ("${{ !cancelled() }}", 30),
        "bundle": (release, 7),
        "device": (f"vars.JETSON_DEVICES != '' && {release}", 7),
    }


def test_gitlab_uploads_only_a_release_and_deletes_only_that(tmp_path):
    def calls(script, **variables):
        stubs = 'put() { echo "$1"; }; registry() { [ "$3" ] && echo "$*" || echo "$LIST"; }'
        command, env = ["bash", "-ec", f"{stubs}\n{script}"], os.environ | variables
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).strip()

    jobs = yaml.safe_load(render("gitlab.yml", name="m", install="."))
    gate, expire = jobs["qualify-gate-m"], jobs["qualify-expire-m"]
    assert gate["artifacts"]["paths"] == ["reports/*/junit.xml"]
    assert (gate["artifacts"]["expire_in"], expire["rules"][0]["start_in"]) == ("30 days", "7 days")
    assert [calls(gate["script"][-1], CI_COMMIT_TAG=tag) for tag in ("", "v1")] == ["", "bundle-m"]
    found = [("qualify", "0.0.70"), ("qualify", "0.0.7"), ("qualify-own", "0.0.7")]
    listed = json.dumps([{"id": at, "name": n, "version": v} for at, (n, v) in enumerate(found)])
    place = {"CI_API_V4_URL": "api", "CI_PROJECT_ID": "5", "PACKAGE": "generic/qualify/0.0.7"}
    deleted = calls(expire["script"][0], LIST=listed, **place)
    assert deleted == "--request DELETE api/projects/5/packages/1"


def test_each_model_gets_jobs_of_its_own(project, checkpoints):
    for name in "abc":
        project.qualify("init", checkpoints["bert"], "--name", name, "--ci=gitlab")
    files = [project.root / ".gitlab-ci.yml", *project.root.glob(".gitlab/*")]
    assert len({job for file in files for job in yaml.safe_load(file.read_text())}) == 1 + 3 * 4


def test_this_repository_uses_the_same_workflow():
    own = (REPOSITORY / ".github/workflows/qualify.yml").read_text()
    assert own == render("github.yml", name="modernbert", install="'.[tensorrt]'")
