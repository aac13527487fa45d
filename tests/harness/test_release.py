"""A weekly release: the gates on accuracy, `compare`, and what `verify` will not believe."""

import json
import shutil
import subprocess
import time

import pytest
from exporting import load
from hypothesis import given
from hypothesis import strategies as st
from project import REPOSITORY, classifier
from scipy.stats import binom
from test_replay import ORIN, edit_json
from tiny import tokenizer

from qualify.comparison.baseline import chance_of
from qualify.report.git import commit_of


@pytest.fixture(scope="module")
def weeks(new_project, checkpoints):
    """Last week's model gives every label, and this week's has its classes turned round."""
    project, good = new_project(), checkpoints["modernbert"]
    texts = (REPOSITORY / "samples/reviews.txt").read_text().replace('"', "").splitlines()[:40]
    model, encode = load(good), tokenizer(types=False)
    rows = (encode(text, truncation=True, max_length=24, return_tensors="pt") for text in texts)
    labels = [model(**row).logits.argmax().item() for row in rows]
    lines = (f'{at},"{text}",{label}' for at, (text, label) in enumerate(zip(texts, labels)))
    project.write("dev.csv", "\n".join([",text,label", *lines, "40,,1"]))
    project.write("named.csv", "text,label\nok,happy")
    worse = shutil.copytree(good, project.root / "worse")
    model.classifier.weight.data = model.classifier.weight.roll(1, 0)
    model.save_pretrained(worse)

    renamed = shutil.copytree(good, project.root / "renamed")
    names = {"id2label": dict(enumerate("123")), "label2id": None}
    edit_json(renamed / "config.json", lambda config: config.update(names))
    floats = (f'"{text}",{label + 1}.0' for text, label in zip(texts, labels))
    project.write("stars.csv", "\n".join(["text,label", *floats]))
    project.write("few.csv", "\n".join(["text,label", f'"{texts[0]}",{labels[0]}', "ok,", "word,"]))

    entry = classifier(good, samples="dev.csv")
    project.first = project.models({"m": entry | {"min_accuracy": 0.5}}).pytest("--reports=last")
    against = {"baseline": "last/m"}
    project.models(
        {
            "same": entry | against | {"min_accuracy": 1, "tolerance": {"atol": 100}},
            "renamed": entry
            | against
            | {"checkpoint": renamed, "samples": "stars.csv", "min_accuracy": 1},
            "few": entry | {"samples": "few.csv", "min_accuracy": 0.5},
            "worse": entry | against | {"checkpoint": worse},
            "allowed": entry | against | {"checkpoint": worse, "max_accuracy_drop": 1},
            "low": entry | {"checkpoint": worse, "min_accuracy": 0.5},
            "unlabelled": classifier(good, min_accuracy=0.5),
            "strangers": entry | {"samples": "named.csv", "min_accuracy": 0.5},
            "no-baseline": entry | {"baseline": "gone"},
        }
    ).pytest()
    return project


@pytest.mark.slow
def test_accuracy_gates(weeks):
    weeks.assert_qualified("same")
    weeks.assert_qualified("allowed")
    weeks.assert_qualified("renamed")
    assert weeks.signoff("renamed")["baseline"]["before"] == 1
    weeks.assert_rejected("worse", "fell from 100.0% to 0.0% on 40 shared samples")
    weeks.assert_rejected("low", "Accuracy is 0.0%", "the model itself falls short")


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("unlabelled", "No sample has a label"),
        ("strangers", "are happy"),
        ("no-baseline", "gone"),
        ("few", "only 1 have one"),
    ],
)
@pytest.mark.slow
def test_gate_without_evidence_is_incomplete(weeks, name, why):
    assert weeks.verdict(name) == "incomplete" and why in weeks.told(name)


@given(lost=st.integers(0, 300), won=st.integers(0, 300))
def test_chance_is_the_binomial_tail(lost, won):
    assert chance_of(lost, won) == pytest.approx(binom.cdf(won, lost + won, 0.5))


@pytest.mark.slow
def test_what_the_signer_is_shown(weeks):
    assert "the text is column 'text', the label is column 'label'; 1 skipped" in weeks.first.stdout
    assert "100.0% of 40" in weeks.first.stdout.splitlines()[-2]
    signoff, page = weeks.signoff("same"), (weeks.reports / "same/report.html").read_text()
    assert signoff["caveats"][0].startswith("`tolerance.atol` is 100")
    assert (
        signoff["entry"]["tolerance"] == {"atol": 100} and len(signoff["samples"]["sha256"]) == 64
    )
    assert "<code>tolerance.atol</code>" in page and "`" not in page
    assert "100.0%" in page.partition("</header>")[0]
    told = weeks.qualify("verify", "reports/same").stdout
    assert "accuracy 100.0%" in told and signoff["date"][:10] in told and "modernbert at" in told


@pytest.mark.slow
def test_compare(weeks):
    result = weeks.qualify("compare", "last/m", "reports/worse")
    assert result.returncode == 0 and len(result.stdout.splitlines()) < 30
    for fact in (
        "qualified",
        "rejected",
        "100.0% of 40",
        "40 of 40 shared samples",
        "40 now wrong",
    ):
        assert fact in result.stdout
    assert "limit logits atol" in weeks.qualify("compare", "last/m", "reports/same").stdout
    shutil.unpack_archive(REPOSITORY / "tests/harness/format_1.zip", weeks.root)
    result = weeks.qualify("compare", "vibration", "last/m")
    assert result.returncode == 0 and "does not record" in result.stdout and "p95" in result.stdout


@pytest.mark.slow
def test_verify_derives_the_verdict(weeks, project):
    bundle = shutil.copytree(weeks.reports / "low", project.root / "low")
    edit_json(bundle / "signoff.json", lambda signoff: signoff.update(verdict="qualified"))
    result = project.qualify("verify", bundle)
    assert result.returncode == 1 and "makes it rejected" in result.stdout


EDITS = {
    "axes": lambda signoff: signoff["axes"].update(batch=[1, 64]),
    "caveats": lambda signoff: signoff["caveats"].pop(0),
    "replay": lambda signoff: signoff["replay"]["cases"].pop(),
    "junit.xml": lambda signoff: signoff["files"].pop("junit.xml"),
    "date": lambda signoff: signoff.pop("date"),
}


@pytest.mark.parametrize("bundle", ["reports/tiny", "vibration"])
@pytest.mark.parametrize("key", EDITS)
def test_edited_signoff_is_refused(copied, bundle, key):
    shutil.unpack_archive(REPOSITORY / "tests/harness/format_1.zip", copied.root)
    edit_json(copied.root / bundle / "signoff.json", EDITS[key])
    result = copied.qualify("verify", bundle)
    assert result.returncode == 1 and key in result.stdout and "Traceback" not in result.stdout


def test_device_result_is_bound_to_the_whole_signoff(copied):
    host, device = (copied.reports / f"tiny/{part}signoff.json" for part in ("", "device/"))
    signed = host.read_bytes()
    edit_json(host, lambda signoff: signoff["replay"]["rules"]["logits"].update(atol=100))
    assert copied.replay("tiny").returncode == 0
    host.write_bytes(signed)
    edit_json(device, lambda found: found.update(machine=ORIN, provider="tensorrt"))
    gate = ("verify", "reports/tiny", "--require-device")
    assert "for another signoff.json" in copied.qualify(*gate).stdout
    device.write_bytes(device.read_bytes()[:500])
    assert "the device result is damaged" in copied.qualify(*gate).stdout


def test_verify_is_brief_in_any_locale(copied):
    assert copied.qualify("verify", "reports/tiny", "--model=tiny").returncode == 0
    shutil.rmtree(copied.reports / "tiny/cases")
    ascii_only = {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    result = copied.qualify("verify", "reports/tiny", "--model=é", env=ascii_only)
    assert "is for tiny, not \\xe9" in result.stdout and len(result.stdout.splitlines()) < 16


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("tests/test_cases.py", "import nothing_of_the_kind"),
        ("tests/test_cases.py", "import os; os._exit(3)"),
        ("conftest.py", "def broken(:"),
        ("models.toml", '[models.tiny]\ncheckpoint = "a"\ntask = "ctc'),
    ],
    ids=["collection", "killed", "conftest", "models"],
)
def test_run_that_stops_before_its_tests(copied, file, text):
    copied.write(file, text)
    assert copied.pytest().returncode and copied.verdict("tiny") == "incomplete"


def test_baseline_that_the_run_would_rewrite_is_kept(copied):
    result = copied.pytest("--baseline", "reports/tiny")
    assert result.returncode == 4 and "Move it elsewhere" in result.stdout
    copied.assert_qualified("tiny")


def test_another_run_is_kept_out_of_the_folder(copied):
    waits = "while not os.path.exists('go'): open('ready', 'w'); time.sleep(0.1)"
    copied.write("test_x.py", f"import os, time\ndef test_x(export):\n    {waits}")
    with copied.start("pytest") as first:
        while first.poll() is None and not (copied.root / "ready").exists():
            time.sleep(0.1)
        second = copied.pytest("--target=jetpack-6.2")
        copied.write("go", "")
        first.communicate()
    assert second.returncode == 4 and "another run is writing" in second.stdout
    assert first.returncode == 0 and copied.signoff("tiny")["target"]["name"] == "jetpack-5.1"


def test_commit_and_dirty_tree(project):
    def git(*words):
        who = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        return subprocess.check_output(["git", *who, *words], cwd=project.root, text=True).strip()

    def found():
        return commit_of.__wrapped__(project.root, project.reports)

    assert found() is None
    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "Start")
    project.write("reports/m/signoff.json", json.dumps({}))
    project.write("tests/__pycache__/a.pyc", "")
    assert found() == {"commit": git("rev-parse", "HEAD"), "dirty": False}
    project.write("models.toml", "")
    assert found()["dirty"]
