"""Replays over a real ssh connection, with the TensorRT double at its far end."""

import json
import os
import signal
from xml.etree import ElementTree

import pytest
from jetsons import AGX, NANO, Fleet, Sshd, free_port, wait_until
from project import classifier

from qualify.cli.main import main
from qualify.portable.files import hash_folder

pytestmark = pytest.mark.slow
NO_SAMPLES = {"model", "replay.pyz"}


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    server = Sshd(tmp_path_factory.mktemp("sshd"))
    yield server
    server.close()


@pytest.fixture
def fleet(sshd, tmp_path, monkeypatch, project):
    devices = Fleet(sshd, tmp_path / "fleet")
    devices.add("nano", NANO)
    devices.add("agx", AGX)
    monkeypatch.setenv("PATH", devices.path)
    project.env["PATH"] = devices.path
    return devices


@pytest.fixture
def bundle(copied):
    return copied.reports / "tiny"


@pytest.fixture
def qualify(capsys, bundle):
    """Runs a command on the bundle, checks its exit code, and gives what it printed."""

    def run(command, *args, status=0):
        found = main([command, str(bundle), *map(str, args)])
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return " ".join(printed.split())

    return run


def suites(file):
    """The kinds of problem in each suite of a JUnit file."""
    return {
        suite.get("name"): {part.tag for part in suite.iter()} & {"failure", "error"}
        for suite in ElementTree.parse(file).getroot()
    }


@pytest.mark.parametrize("workers", ["0", "1"])
def test_one_command_qualifies_on_the_host_and_on_each_device(
    fleet, copied, checkpoints, bundle, qualify, workers
):
    keys = {"target": "jetpack-5.1", "runtime": "tensorrt", "modules": [NANO, AGX]}
    copied.models({"tiny": classifier(checkpoints["modernbert"], **keys)})
    command = "-n", workers, "--device", "nano", "--device", "agx", "--junitxml=own.xml"
    run = copied.pytest(*command)
    assert run.returncode == 0, run.stdout
    assert "tiny on nano: replaying" in run.stdout and "15W (mode 0)" in run.stdout
    names = "tiny", "tiny on nano", "tiny on agx"
    assert suites(bundle / "junit.xml") == {name: set() for name in names}
    assert 'classname="device.agx" name="load[tiny]"' in (copied.root / "own.xml").read_text()
    assert {path.name for path in (bundle / "device").iterdir()} == {NANO, AGX}
    assert fleet.left_on("nano") == fleet.left_on("agx") == NO_SAMPLES
    assert f"passed on {AGX}" in qualify("verify", "--require-device")

    fleet.add("nano", NANO, scale=1.01)
    run = copied.pytest(*command)
    assert run.returncode == 1 and "against a limit" in run.stdout
    found = suites(bundle / "junit.xml")
    assert (found["tiny"], found["tiny on nano"], found["tiny on agx"]) == (
        set(),
        {"failure"},
        set(),
    )
    assert suites(copied.root / "own.xml") == {"pytest": {"failure"}}
    assert f"{NANO}: the device's verdict is rejected" in qualify("verify", status=1)
    qualify("verify", "--require-device", "--module", AGX)


def test_device_that_is_off_fails_the_run_and_rejects_nothing(fleet, copied, bundle, qualify):
    fleet.add("nano", NANO, ssh={"Port": free_port()})
    run = copied.pytest("--device=nano,agx", "--junitxml=own.xml")
    assert run.returncode == 1 and "Connection refused" in run.stdout
    assert "error" in suites(bundle / "junit.xml")["tiny on nano"]
    assert suites(copied.root / "own.xml") == {"pytest": {"error"}}
    assert f"passed on {AGX}" in qualify("verify")


def test_model_that_the_host_did_not_qualify_goes_to_no_device(fleet, copied):
    assert copied.pytest("--device=nano", "-k", "checker").returncode == 4
    copied.write("tests/test_more.py", "def test_no(export):\n    assert False")
    run = copied.pytest("--device=nano")
    assert run.returncode == 1 and "not sent to any device" in run.stdout
    assert not fleet.left_on("nano")


def test_only_what_the_device_lacks_is_sent_and_samples_stay_only_if_asked(fleet, copied, qualify):
    files = len(copied.signoff("tiny")["files"]) + 1
    told = qualify("replay", "--device=nano", "--keep-on-device")
    assert f"sending {files} of {files} files" in told and "cases" in fleet.left_on("nano")
    (graph,) = fleet.home("nano").rglob("model.onnx")
    graph.write_text("damaged on the device")
    assert f"sending 1 of {files} files" in qualify("replay", "--device=nano")
    assert fleet.left_on("nano") == NO_SAMPLES


def test_replays_options_reach_the_device(fleet, bundle, qualify):
    qualify("replay", "--device=nano", "--tf32")
    assert json.loads((bundle / f"device/{NANO}/signoff.json").read_text())["tf32"]
    fleet.add("nano", NANO, build_error="nothing may be built")
    qualify("replay", "--device=nano", "--engine", bundle / "device/model.engine")
    assert not list(bundle.rglob("candidate.engine"))
    qualify("verify", "--engine", bundle / f"device/{NANO}/model.engine")


FULL_DISK = "import shutil; shutil.disk_usage = lambda path: shutil._ntuple_diskusage(9, 9, 0)"


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        (lambda fleet: {"ssh": {"Port": free_port()}}, "Connection refused"),
        (lambda fleet: {"ssh": {"HostKeyAlias": "other"}}, "Connect once with `ssh nano`"),
        (lambda fleet: {"ssh": {"IdentityFile": "none"}}, "`ssh-copy-id nano`"),
        (lambda fleet: {"ssh": fleet.cut_after(sent=1000)}, "ssh ended before the replay"),
        (lambda fleet: {"ssh": fleet.cut_after(sent=60_000)}, "while the bundle was sent"),
        (lambda fleet: {"ssh": fleet.cut_after(received=60_000)}, "while the result came back"),
        (lambda fleet: {"patch": FULL_DISK}, "its disk is full"),
        (lambda fleet: {"no_gpu": 1}, "no CUDA-capable device"),
        (lambda fleet: {"build_signal": 9}, "died of SIGKILL"),
    ],
    ids=["off", "host key", "password", "login", "upload", "download", "full", "no GPU", "killed"],
)
def test_device_in_trouble_is_incomplete_and_loses_no_result(
    fleet, bundle, qualify, trouble, cause
):
    qualify("replay", "--device=nano")
    before = hash_folder(bundle / "device")
    fleet.add("nano", NANO, **trouble(fleet))
    told = qualify("replay", "--device=nano", status=1)
    assert cause in told and "tiny on nano incomplete" in told
    assert before.items() <= hash_folder(bundle / "device").items()
    qualify("verify", "--require-device")
    wait_until(lambda: fleet.left_on("nano") == NO_SAMPLES)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_build_ends_with_the_host_and_leaves_no_samples(fleet, copied, qualify, ending):
    fleet.add("nano", NANO, build_seconds=600)
    # A shell's background job starts with the interrupt ignored.
    heeding = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with copied.start("qualify", "replay", "reports/tiny", "--device=nano", **heeding) as host:
        assert any("replaying" in line for line in host.stdout)
        os.kill(host.pid, ending)
        assert "Traceback" not in host.stdout.read()
    wait_until(lambda: fleet.left_on("nano") == NO_SAMPLES)
    fleet.add("nano", NANO)
    qualify("replay", "--device=nano")  # It would wait for a build that had gone on.


def test_device_that_falls_silent_is_given_up(fleet, qualify, monkeypatch):
    monkeypatch.setattr("qualify.portable.children.MOST_IDLE_SECONDS", 1)
    fleet.add("nano", NANO, ssh={"ProxyCommand": "sleep 600"})
    assert "stopped answering" in qualify("replay", "--device=nano", status=1)


def test_jump_host_works(fleet, qualify, tmp_path):
    fleet.add("nano", NANO, ssh={"ProxyJump": "agx"})
    qualify("replay", "--device=nano")


def test_devices_run_side_by_side_but_one_gpu_takes_one_replay(fleet, qualify, tmp_path):
    # Each waits until the other has begun.
    meet = (
        "import time; open('{0}/{1}', 'w')\nwhile not os.path.exists('{0}/{2}'): time.sleep(0.05)"
    )
    fleet.add("nano", NANO, patch=meet.format(tmp_path, "a", "b"))
    fleet.add("agx", AGX, patch=meet.format(tmp_path, "b", "a"))
    assert "waiting" not in qualify("replay", "--device=nano,agx")
    fleet.add("nano", NANO, build_seconds=3)
    fleet.add("alias", NANO, home="nano", build_seconds=3)
    assert "waiting for another replay" in qualify("replay", "--device=nano,alias")


@pytest.mark.parametrize("order", ["nano,twin", "twin,nano"])
def test_rejection_outweighs_a_pass_on_the_same_module_in_one_command(fleet, qualify, order):
    fleet.add("twin", NANO, scale=1.01)
    qualify("replay", "--device", order, status=1)
    qualify("verify", status=1)
    qualify("replay", "--device=nano")
    qualify("verify", "--require-device")


def test_device_with_another_jetpack_does_not_pass(fleet, qualify):
    qualify("replay", "--device=nano")
    fleet.add("nano", NANO, l4t="36.3.0")
    assert "has L4T 36.3.0" in qualify("replay", "--device=nano", status=1)
    qualify("verify", "--require-device")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"file": "junit.xml"', '"file": "../../junit.xml"', "no part of a result"),
        ('"file": "junit.xml"', '"file": "junit.xml", "bytes": 1e12, "x": "', "no message"),
        (f'"module_name": "{NANO}"', '"module_name": "../../../../x"', "there is no module"),
        ('"host_signoff": "', '"host_signoff":"x', "another bundle"),
        ('"outcome": "passed"', '"outcome": "broken"', "do not bear out"),
        ('"sha256": "', '"sha256":"x', "not the one that it judged"),
    ],
)
def test_what_comes_back_is_checked(fleet, bundle, qualify, old, new, cause):
    patch = f"""
import sys, types
if sys.argv[0] == "-c":
    out = open(1, "wb")
    write = lambda data: out.write(data.replace({old.encode()!r}, {new.encode()!r}))
    buffer = types.SimpleNamespace(write=write, flush=out.flush)
    sys.stdout = types.SimpleNamespace(buffer=buffer, flush=out.flush)
"""
    before = hash_folder(bundle).keys()
    fleet.add("nano", NANO, patch=patch)
    assert cause in qualify("replay", "--device=nano", status=1)
    assert hash_folder(bundle).keys() == before


@pytest.mark.parametrize("name", ["-oProxyCommand=x", "", "a b"])
def test_destination_cannot_be_an_option(qualify, name):
    assert "is no ssh destination" in qualify("replay", f"--device={name}", status=4)


def test_replay_needs_only_what_the_pipelines_install(fleet, copied):
    timed = {"PYTHONPROFILEIMPORTTIME": "1"}
    run = copied.qualify("replay", "reports/tiny", "--device=nano", env=timed)
    imported = {line.rpartition("|")[2].strip() for line in run.stdout.splitlines()}
    assert run.returncode == 0 and not imported & {"torch", "onnx", "pytest", "pydantic", "psutil"}
