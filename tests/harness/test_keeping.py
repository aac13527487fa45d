"""A run loses nothing that cannot be made again, and the deploy gate heeds what is kept."""

import json
import shutil

import pytest
from project import classifier
from test_replay import ORIN, edit_json

from qualify import Entry
from qualify.cli.main import main
from qualify.portable import junit
from qualify.portable.files import hash_folder, sha256
from qualify.portable.replay.history import shelve_result, terms_of
from qualify.report import publishing
from qualify.report.earlier import bring_back_device, set_aside
from qualify.report.ledger import Ledger


@pytest.fixture
def bundle(copied):
    return copied.reports / "tiny"


def shelved(project):
    return sorted(project.reports.glob("_earlier/tiny/*"))


def begin(bundle, **keys):
    entry = Entry(name="tiny", file=bundle.parents[1] / "models.toml", **keys)
    ledger = Ledger(entry, bundle, "standard", 0)
    publishing.begin(ledger)
    ledger.wait()
    return ledger


def sign_engine(bundle, **changes):
    """What a replay on the target's Jetson leaves."""
    host, device = json.loads((bundle / "signoff.json").read_text()), bundle / "device"
    device.mkdir(exist_ok=True)
    (device / "model.engine").write_text("an hour's work")
    cases = [name[6:-4] for name in host["files"] if name.startswith("cases/")]
    result = {key: host[key] for key in ("format", "verdict", "files")} | {
        "host_terms": terms_of(host),
        "caveats": [],
        "machine": ORIN,
        "provider": "tensorrt",
        "engine": {"sha256": sha256(device / "model.engine"), "tensorrt": "8.5.2"},
        "tests": [{"name": f"case[{name}]", "outcome": "passed"} for name in cases],
    }
    (device / "signoff.json").write_text(json.dumps(result | changes))
    checks = [junit.Check("replay", test["name"]) for test in result["tests"]]
    (device / "junit.xml").write_bytes(junit.render(junit.Suite("", checks, "qualified", [], [])))


def verify(bundle, *args):
    return main(["verify", str(bundle), *map(str, args)])


@pytest.mark.slow
def test_device_result_outlasts_a_mistake_a_narrowed_run_and_a_rerun(copied, bundle):
    sign_engine(bundle)
    before, entries = hash_folder(bundle), (copied.root / "models.toml").read_text()
    copied.write("models.toml", f"{entries}\n[models.other]\nchekpoint = 'x'")
    told = copied.pytest("--model=tiny").stdout
    (aside,) = shelved(copied)
    assert f"moved the last bundle to reports/_earlier/tiny/{aside.name}" in told
    copied.write("models.toml", entries)
    assert copied.pytest("-k", "checker", "-p", "no:cacheprovider").returncode == 0
    assert copied.verdict("tiny") == "incomplete" and not (bundle / "device").exists()
    assert hash_folder(aside) == before and verify(aside, "--require-device") == 0
    assert "device/ is kept" in copied.pytest().stdout
    assert verify(bundle, "--engine", bundle / "device/model.engine") == 0
    assert shelved(copied) == [aside]


@pytest.mark.parametrize(
    "change",
    [
        lambda host: host["replay"].update(budget={"latency_ms": 1}),
        lambda host: host["files"].update({"model/model.onnx": "0"}),
        lambda host: host["files"].update({"cases/new.npz": "0"}),
        lambda host: host.update(verdict="rejected"),
    ],
)
def test_device_result_stays_aside_when_its_terms_change(copied, bundle, change):
    sign_engine(bundle)
    host = copied.signoff("tiny")
    aside = begin(bundle).aside
    change(host)
    assert not bring_back_device(bundle, host) and (aside / "device/model.engine").exists()


@pytest.mark.parametrize(
    "name", [None, "device/model.engine", "model/mine.txt", "model/config.json", ".notes"]
)
def test_only_what_a_run_can_make_again_is_pruned(signed_off, copied, bundle, name):
    if name:
        copied.write(f"reports/tiny/{name}", "mine")
    first = set_aside(bundle, model_stays=False)
    shutil.copytree(signed_off.reports / "tiny", bundle, dirs_exist_ok=True)
    second = begin(bundle).aside
    assert begin(bundle).aside is None
    assert shelved(copied) == ([first, second] if name else [second])
    assert not name or (first / name).read_text() == "mine"


def test_model_that_was_qualified_in_place_is_the_users(signed_off, copied, bundle):
    onnx, model = "reports/tiny/model/model.onnx", hash_folder(bundle / "model")
    edit_json(bundle / "signoff.json", lambda host: host["entry"].update(onnx=onnx))
    aside = begin(bundle, onnx=onnx).aside
    assert hash_folder(bundle / "model") == model
    shutil.copytree(signed_off.reports / "tiny", bundle, dirs_exist_ok=True)
    begin(bundle)
    assert hash_folder(aside / "model") == model


def test_bundle_that_cannot_be_moved_is_withdrawn_and_not_overwritten(copied, bundle):
    copied.write("reports/_earlier", "a file in the way")
    before = set(hash_folder(bundle).values())
    signoff = publishing.publish(begin(bundle))
    assert copied.verdict("tiny") == "incomplete" and "not be written" in signoff["reasons"][0]
    assert before <= set(hash_folder(bundle).values())


def test_folder_that_is_not_qualifys_is_left_as_it_is(copied):
    copied.write("work/tiny/model/weights.bin", "mine")
    index = copied.write("work/index.html", "<title>mine</title>")
    before = hash_folder(index.parent)
    result = copied.pytest("--reports=work")
    assert result.returncode == 4 and "not a bundle of qualify's" in result.stdout
    assert hash_folder(index.parent) == before
    begin(index.with_name("another"))
    publishing.publish_overview(index.parent, [])
    assert index.read_text() == "<title>mine</title>"


@pytest.mark.parametrize("workers", ["0", pytest.param("1", marks=pytest.mark.slow)])
def test_kill_does_not_undo_a_model_that_finished(copied, checkpoints, workers):
    entry = classifier(checkpoints["modernbert"], target="jetpack-5.1")
    copied.models({"tiny": entry, "later": entry}).write(
        "conftest.py",
        """
        import os

        def pytest_runtest_logstart(nodeid):
            if "later" in nodeid and "PYTEST_XDIST_WORKER" not in os.environ:
                os._exit(9)
        """,
    )
    assert copied.pytest("-n", workers).returncode == 9
    assert verify(copied.reports / "tiny") == 0 and copied.verdict("later") == "incomplete"


def test_gate_refuses_seeded_weights(copied, bundle, capsys):
    signoff = copied.signoff("tiny") | {"untrained": ["classifier.bias"]}
    (bundle / "signoff.json").write_text(json.dumps(signoff))
    assert verify(bundle) == 1
    assert "weights are untrained, such as classifier.bias" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("result", "files", "told"),
    [
        ({"verdict": "rejected"}, {}, "the device's verdict is rejected"),
        ({}, {"model.engine": "another model's"}, "is not the engine that was replayed"),
        ({}, {"model.engine": None}, "model.engine is missing"),
        ({}, {"signoff.json": None}, "no passing replay of this bundle signed"),
        ({}, {"signoff.json": "{"}, "the device result is damaged"),
        ({}, {"junit.xml": None}, "junit.xml is missing, cut or not this result's"),
        ({}, {"junit.xml": "<testsuites><testsuite"}, "junit.xml is missing, cut or not"),
        ({"host_terms": "", "files": {}}, {}, "no passing replay of this bundle signed"),
    ],
)
def test_plain_gate_heeds_the_device(bundle, capsys, result, files, told):
    sign_engine(bundle, **result)
    for name, text in files.items():
        path = bundle / "device" / name
        path.write_text(text) if text else path.unlink()
    assert verify(bundle) == verify(bundle, "--require-device") == 1
    assert capsys.readouterr().out.count(told) == 2


def test_engine_may_be_kept_elsewhere_if_it_is_named(bundle, tmp_path):
    sign_engine(bundle)
    engine = shutil.move(bundle / "device/model.engine", tmp_path)
    assert verify(bundle, "--engine", engine) == 0


@pytest.mark.parametrize(
    ("later", "status"),
    [({}, 0), ({"provider": "cpu"}, 1), ({"machine": {"jetson": False}}, 1)],
)
def test_only_a_pass_on_a_jetson_answers_its_rejection(bundle, later, status):
    sign_engine(bundle, verdict="rejected")
    shelve_result(bundle / "device")
    sign_engine(bundle, **later)
    assert verify(bundle) == status
