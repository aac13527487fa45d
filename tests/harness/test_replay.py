"""The bundle on another machine, and the deploy gate."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from qualify.portable import jetson
from qualify.portable.replay.plan import ReplayPlan
from qualify.portable.runners import providers

BLOCK_HOST_PACKAGES = """
    import sys
    for name in ("torch", "pytest", "onnx", "qualify", "transformers"):
        sys.modules[name] = None
"""
ORIN = {"jetson": True, "l4t": "35.4.1", "jetpack": "5.1", "board": "NVIDIA Orin Nano"}


def replay(project, *args, python=sys.executable, patch=""):
    prelude = f"import os; from onnxruntime import InferenceSession as S; {patch}" if patch else ""
    project.write("site/sitecustomize.py", f"{BLOCK_HOST_PACKAGES}    {prelude}")
    bundle = project.reports / "tiny"
    result = subprocess.run(
        [python, bundle / "replay.pyz", *args],
        cwd=project.root / "site",
        env=os.environ | {"PYTHONPATH": str(project.root / "site")},
        capture_output=True,
        text=True,
    )
    device = json.loads((bundle / "device/signoff.json").read_text())
    last = ElementTree.parse(bundle / "device/junit.xml").findall(".//testcase")[-1]
    assert (
        (result.returncode == 0)
        == (device["verdict"] == "qualified")
        == (last.find("failure") is None)
    )
    assert "Traceback" not in result.stderr
    return device


def other_python(variable):
    if variable not in os.environ:
        pytest.skip(f"{variable} is not set; .ci/run builds that interpreter")
    return os.environ[variable]


def edit_json(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


def test_replay_passes_on_the_cpu_and_says_where_it_ran(copied):
    device = replay(copied, "--provider=cpu")
    assert device["verdict"] == "qualified" and not device["machine"]["jetson"]
    assert device["node_shares"]["CPUExecutionProvider"]["nodes"] == 1
    assert (
        0 < device["latency_ms"]["p50"] <= device["latency_ms"]["p99"] and device["peak_memory_mb"]
    )
    assert any("regressions" in test["name"] for test in device["tests"])
    assert "--maxShapes=input_ids:3x24,attention_mask:3x24" in device["trtexec"]
    result = copied.qualify("verify", "reports/tiny", "--require-device")
    assert result.returncode == 1 and "did not run on a Jetson" in result.stdout
    assert "not a Jetson" in (copied.reports / "tiny/report.html").read_text()


def test_default_provider_is_the_targets_and_fallback_fails(copied):
    device = replay(copied)
    assert (device["provider"], device["verdict"]) == ("tensorrt", "rejected")
    assert "fell back to CPUExecutionProvider" in device["reasons"][0]


@pytest.mark.parametrize(
    ("patch", "reason"),
    [
        ("S.run = lambda *args, run=S.run: [out * 1.01 for out in run(*args)]", "against a limit"),
        (
            "S.get_providers = lambda s, seen=[]: "
            "seen.append(1) or ['CPUExecutionProvider', 'X'][len(seen) > 2:]",
            "provider_after_last_run",
        ),
    ],
)
def test_misbehaving_runtime_gives_a_failed_report(copied, patch, reason):
    device = replay(copied, "--provider=cpu", patch=patch)
    assert device["verdict"] == "rejected" and reason in device["reasons"][0]


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [("os.abort()", "died of SIGABRT"), ("__import__('time').sleep(600)", "took over 5 s")],
)
@pytest.mark.slow
def test_runtime_that_dies_or_hangs_is_incomplete(copied, monkeypatch, trouble, reason):
    monkeypatch.setenv("QUALIFY_WATCHDOG_SECONDS", "5")
    device = replay(copied, "--provider=cpu", patch=f"S.run = lambda *args: {trouble}")
    assert device["verdict"] == "incomplete" and reason in device["reasons"][0]
    assert "after provider_after_load" in device["reasons"][0]


def test_latency_is_timed_after_a_warm_up(copied):
    """Each change of shape is slow, and so are the first runs at the first shape that is timed."""
    cases = len(copied.signoff("tiny")["replay"]["cases"])
    patch = (
        "import time; S.run = lambda s, names, feed, run=S.run, seen=[]: ("
        "seen.append(feed['input_ids'].shape), "
        f"time.sleep(0.05 * ({cases} < len(seen) <= {cases} + 3 or "
        f"len(seen) > {cases} and seen[-1] != seen[-2])), run(s, names, feed))[-1]"
    )
    timed = replay(copied, "--provider=cpu", patch=patch)["latencies"]
    assert all(one["runs"] == 30 and one["ms"]["p99"] < 35 for one in timed.values())


def test_budgets(copied):
    budget = {"latency_ms": 1e-9, "memory_mb": 1}
    edit_json(
        copied.reports / "tiny/signoff.json", lambda host: host["replay"].update(budget=budget)
    )
    assert [
        reason.partition(":")[0] for reason in replay(copied, "--provider=cpu")["reasons"]
    ] == list(budget)


@pytest.mark.parametrize("name", ["model/model.onnx", "model/added_tokens.json", "junit.xml"])
def test_changed_file_stops_both_replay_and_verify(copied, name):
    with open(copied.reports / "tiny" / name, "ab") as file:
        file.write(b" ")
    assert name in replay(copied, "--provider=cpu")["reasons"][0]
    result = copied.qualify("verify", "reports/tiny")
    assert result.returncode == 1 and name in result.stdout


def test_verify_prints_caveats_and_imports_nothing_heavy(copied):
    result = copied.qualify("verify", "reports/tiny", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0 and "caveat: " in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stdout.splitlines()}
    assert not imported & {"torch", "onnx", "pytest", "filelock", "pydantic"}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"format": 2}',
        '{"format": 1, "verdict": "qualified", "files": {}, "caveats": []}',
    ],
)
def test_verify_refuses_what_is_not_a_signoff(project, text):
    project.write("bundle/signoff.json", text)
    result = project.qualify("verify", "bundle")
    assert result.returncode == 1 and "Traceback" not in result.stdout


def test_require_device_wants_these_files_on_that_jetpack_and_provider(copied):
    good = replay(copied, "--provider=cpu") | {"machine": ORIN, "provider": "tensorrt"}
    changes = [
        {},
        {"provider": "cuda"},
        {"files": {}, "host_terms": ""},
        {"verdict": "rejected"},
        {"machine": ORIN | {"l4t": "36.3.0"}},
    ]
    for change in changes:
        (copied.reports / "tiny/device/signoff.json").write_text(json.dumps(good | change))
        assert copied.qualify("verify", "reports/tiny", "--require-device").returncode == bool(
            change
        )


def test_jetson_is_identified(project):
    project.write(
        "etc/nv_tegra_release", "# R36 (release), REVISION: 4.4, GCID: 1, BOARD: generic\n# more"
    )
    project.write("proc/device-tree/model", "NVIDIA Jetson Orin Nano Developer Kit\0")
    found = jetson.identify(project.root)
    assert (found["l4t"], found["jetpack"], found["module"]) == ("36.4.4", "6.2", "Orin Nano")


def test_tensorrt_options(signed_off, tmp_path):
    build = replace(
        ReplayPlan.read(signed_off.signoff("tiny")["replay"]).builds()["model"], has_half=True
    )
    (_, tensorrt), (_, old_cuda), _ = providers.provider_list(
        "tensorrt", build, tmp_path, "1.16.3", "8.5"
    )
    assert tensorrt["trt_fp16_enable"] is True and old_cuda == {}
    assert tensorrt["trt_profile_min_shapes"] == "input_ids:1x2,attention_mask:1x2"
    assert providers.provider_list("cuda", build, tmp_path, "1.20.0", "")[0][1] == {"use_tf32": 0}
    assert "--fp16" in build.trtexec("8.5")
    assert "--fp16" not in build.trtexec("10.3") + build.trtexec("11.4")


@pytest.mark.slow
def test_replay_on_jetpack_5s_python_and_onnxruntime(copied):
    device = replay(copied, "--provider=cpu", python=other_python("QUALIFY_TEST_PYTHON38"))
    assert device["verdict"] == "qualified"
    assert (
        device["versions"]["python"].startswith("3.8.")
        and device["versions"]["onnxruntime"] == "1.16.3"
    )


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_gpu_wheel_without_a_gpu_is_caught_falling_back(copied, provider):
    python = other_python("QUALIFY_TEST_PYTHON_GPU")
    listing = [python, "-c", "import onnxruntime; print(onnxruntime.get_available_providers())"]
    assert providers.PROVIDERS[provider] in subprocess.check_output(listing, text=True)
    assert "fell back" in replay(copied, f"--provider={provider}", python=python)["reasons"][0]
