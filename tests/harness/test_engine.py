"""The real replay.pyz against a double of TensorRT, and the gate on the engine that it signs."""

import hashlib
import json
import os
import shlex
import subprocess
import sys

import pytest
from doubles import VERSIONS, engine_settings, tensorrt_environment, user_engine
from test_replay import ORIN, edit_json

from qualify.portable.files import sha256
from qualify.portable.jetson import jetpack_of

# JetPack 5's Python where .ci/run has built it.
PYTHON = os.environ.get("QUALIFY_TEST_PYTHON38", sys.executable)


def replay(project, *args, version="8.5", status=0, python=PYTHON, **switches):
    bundle = project.reports / "tiny"
    environment = os.environ | (tensorrt_environment(version, **switches) if version else {})
    command = [python, bundle / "replay.pyz", *args]
    done = subprocess.run(
        command, cwd=project.root, env=environment, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    device = json.loads((bundle / "device/signoff.json").read_text())
    assert "Traceback" not in done.stdout + done.stderr + json.dumps(device)
    return device | {"printed": done.stdout}


def saved_engine(project):
    return project.reports / "tiny/device/model.engine"


def on_a_jetson(project, **machine):
    path = project.reports / "tiny/device/signoff.json"
    edit_json(path, lambda device: device.update(machine=ORIN | machine, caveats=[]))


def verify(project, *args):
    return project.qualify("verify", "reports/tiny", "--require-device", *args)


@pytest.mark.parametrize("version", VERSIONS)
def test_engine_is_built_judged_and_saved(copied, version):
    device = replay(copied, version=version)  # No onnxruntime here can serve TensorRT.
    engine = saved_engine(copied).read_bytes()
    assert (device["verdict"], device["runtime"]) == ("qualified", "tensorrt")
    assert device["engine"]["sha256"] == hashlib.sha256(engine).hexdigest()
    assert device["engine"]["tensorrt"] == VERSIONS[version] and "power_mode" in device
    built, words = engine_settings(engine), shlex.split(device["trtexec"])
    assert built["profiles"] == [copied.signoff("tiny")["replay"]["profile"]]
    assert built["strongly_typed"] == ("--stronglyTyped" in words) == (version[0] == "1")
    assert "FP16" not in built["flags"] and "--fp16" not in words
    shapes = {name: [*timed["shape"].values()] for name, timed in device["latencies"].items()}
    assert (shapes["smallest"], shapes["largest"]) == ([1, 2], [3, 24])
    assert device["latency_ms"] == device["latencies"]["typical"]["ms"]
    assert ("in the target" in " ".join(device["caveats"])) == (version != "8.5")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"parser_error": "no importer for Frob"}, "no importer for Frob"),
        ({"build_error": "no tactic"}, "no tactic"),
        ({"scale": 1.01}, "against a limit"),
        ({"refuse": "execute_async_v3"}, "execute_async_v3"),
    ],
)
def test_failure_is_reported_with_its_cause(copied, options, cause):
    device = replay(copied, "--runtime=tensorrt", status=1, **options)
    assert device["verdict"] == "rejected" and cause in device["reasons"][0]


# The real onnxruntime, which the double needs too, with another answer to the replay's probe.
TRIED_ONNXRUNTIME = """
    import os, sys
    sys.path.remove(os.path.dirname(__file__))
    del sys.modules["onnxruntime"]
    import onnxruntime
    onnxruntime.get_available_providers = lambda: {}
"""


@pytest.mark.parametrize(
    ("providers", "told"),
    [("os.abort()", "died of SIGABRT"), ("['TensorrtExecutionProvider']", "fell back")],
)
def test_a_failed_trial_of_onnxruntime_leaves_no_trace(copied, monkeypatch, providers, told):
    copied.write("site/onnxruntime.py", TRIED_ONNXRUNTIME.format(providers))
    monkeypatch.setenv("PYTHONPATH", str(copied.root / "site"))
    device = replay(copied)
    assert device["runtime"] == "tensorrt" and told in device["printed"]
    assert engine_settings(saved_engine(copied).read_bytes())["tf32_override"] is None
    assert "provider_options" not in device and "TF32" not in str(device["caveats"])


@pytest.mark.parametrize(
    ("machine", "args", "told"),
    [
        ({"version": None}, [], "cannot be imported"),
        ({"no_gpu": 1}, [], "may use the GPU"),
        ({"build_signal": 9}, [], "builder did not finish: it died of SIGKILL"),
        ({"no_gpu": 1}, ["--engine=models.toml"], "may use the GPU"),
    ],
)
def test_machine_that_cannot_run_an_engine_does_not_reject_the_file(copied, machine, args, told):
    device = replay(copied, "--runtime=tensorrt", *args, status=1, **machine)
    assert device["verdict"] == "incomplete" and told in device["printed"]
    assert copied.qualify("verify", "reports/tiny").returncode == 0
    on_a_jetson(copied)
    assert verify(copied).returncode == 1


def test_memory_leaves_out_the_build_and_the_users_override_is_a_caveat(copied, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    device = replay(copied, build_megabytes=400)
    assert device["peak_memory_mb"] < 400
    assert "NVIDIA_TF32_OVERRIDE is 0 here" in str(device["caveats"])


def test_entry_chooses_the_runtime_and_the_command_line_overrides_it(copied):
    edit_json(
        copied.reports / "tiny/signoff.json",
        lambda host: host["replay"].update(runtime="onnxruntime"),
    )
    assert "fell back" in replay(copied, status=1)["reasons"][0]
    assert "building" in replay(copied, "--runtime=tensorrt")["printed"].lower()
    edit_json(
        copied.reports / "tiny/signoff.json", lambda host: host["replay"].update(runtime="tensorrt")
    )
    assert replay(copied, "--provider=cpu")["runtime"] == "onnxruntime"
    assert not saved_engine(copied).exists()
    (kept,) = copied.reports.glob("tiny/device/earlier/*/model.engine")
    assert json.loads(kept.with_name("signoff.json").read_text())["runtime"] == "tensorrt"


@pytest.mark.parametrize(
    ("longest", "scale", "reason"),
    [(24, 1, ""), (16, 1, "engine_covers_axes"), (24, 1.01, "case[")],
)
def test_engine_that_the_user_built(copied, longest, scale, reason):
    bounds = {"min": [1, 2], "opt": [1, 8], "max": [3, longest]}
    profile = dict.fromkeys(("input_ids", "attention_mask"), bounds)
    mine = copied.root / "my engine"
    mine.write_bytes(user_engine(copied.reports / "tiny/model/model.onnx", "8.5", [profile], scale))
    device = replay(copied, "--engine", mine.name, status=bool(reason))
    assert "".join(device["reasons"][:1]).startswith(reason) and not device["engine"]["built_here"]
    on_a_jetson(copied)
    assert verify(copied, "--engine", mine).returncode == bool(reason)


@pytest.mark.slow
def test_gate_passes_only_the_engine_that_was_replayed(copied):
    replay(copied)
    earlier = saved_engine(copied).rename(copied.root / "earlier.engine")
    replay(copied)
    replay(copied, "--engine", saved_engine(copied))
    on_a_jetson(copied)
    assert verify(copied, "--engine", saved_engine(copied)).returncode == 0
    assert "model.engine</dt><dd>SHA-256" in (copied.reports / "tiny/report.html").read_text()
    assert "is not the engine that was replayed" in verify(copied, "--engine", earlier).stdout
    earlier.replace(saved_engine(copied))
    assert verify(copied).returncode == 1
    replay(copied, "--provider=cpu")
    on_a_jetson(copied)
    assert "judged no engine" in verify(copied, "--engine", "models.toml").stdout


@pytest.mark.slow
def test_failed_replays_leave_the_good_engine_and_lose_none(copied):
    def hashes(pattern):
        return [sha256(path) for path in sorted(copied.reports.glob(f"tiny/device/{pattern}"))]

    good = replay(copied)["engine"]["sha256"]
    bad = [replay(copied, status=1, scale=scale)["engine"]["sha256"] for scale in (1.01, 1.02)]
    assert hashes("model.engine") == [good] and hashes("**/candidate.engine") == bad[::-1]
    assert copied.qualify("verify", "reports/tiny").returncode == 1
    candidate = saved_engine(copied).with_name("candidate.engine")
    assert replay(copied, "--engine", candidate, status=1)["engine"]["sha256"] == bad[1]
    assert [replay(copied)["engine"]["sha256"]] == hashes("model.engine") != [good]
    assert hashes("earlier/001_*/model.engine") == [good]
    assert len(hashes("earlier/*/signoff.json")) == 4


@pytest.mark.parametrize(
    ("l4t", "status"), [("35.4.1", 0), ("35.7.0", 0), ("35.1.0", 1), ("36.5.0", 1)]
)
def test_later_patch_release_passes_with_a_caveat(copied, l4t, status):
    replay(copied)
    on_a_jetson(copied, l4t=l4t)
    result = verify(copied)
    assert result.returncode == status
    assert ("a later patch release" in result.stdout) == (l4t == "35.7.0")


def test_l4t_names_its_jetpack():
    names = {"36.3.0": "6.0", "36.4.2": "6.1", "36.5.2": "6.2", "38.4.0": "7.1", "37.1": None}
    assert {l4t: jetpack_of(l4t) for l4t in names} == names
