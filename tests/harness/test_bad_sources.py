"""A checkpoint or file that cannot be had gets one clear message."""

import contextlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from project import classifier

from qualify.reference.hub import Request, Unavailable, fetch

pytestmark = pytest.mark.slow

POINTER = "version https://git-lfs.github.com/entry/v1\noid sha256:0\nsize 1\n"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if "unreachable" in self.path:
            return
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture(scope="module")
def judged(new_project, checkpoints):
    project, good = new_project(), checkpoints["modernbert"]
    shutil.copytree(good, project.root / "lfs")
    project.write("lfs/model.safetensors", POINTER)
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    project.write("remote/config.json", json.dumps(config))
    project.write("remote/own.py", f"open({str(project.root / 'ran')!r}, 'w')")
    entries = {name: classifier(name) for name in ("lfs", "remote")}
    entries |= {name: classifier(f"org/{name}") for name in ("gated", "absent", "unreachable")}
    entries |= {
        "no-folder": classifier("./gone"),
        "no-file": classifier(good, onnx="gone.onnx"),
        "lfs-file": classifier(good, onnx=project.write("pointer.onnx", POINTER)),
        "not-onnx": classifier(good, onnx=good / "model.safetensors"),
        "empty-file": classifier(good, onnx=project.write("empty.onnx", "")),
        "no-samples": classifier(good, samples="gone.csv"),
        "dynamo": classifier(good, exporter="dynamo", target="jetpack-5.1"),
    }
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        project.result = project.models(entries).pytest(
            env=env | {"HF_HOME": str(project.root / "hf")}
        )
        hub.shutdown()
    return project


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lfs", "git lfs pull"),
        ("remote", "set trust_remote_code = true"),
        ("gated", "It is gated"),
        ("absent", "Check the spelling"),
        ("unreachable", "cannot be reached"),
        ("no-folder", "does not exist"),
        ("no-file", "is not a file"),
        ("lfs-file", "git lfs pull"),
        ("not-onnx", "is not an ONNX model"),
        ("empty-file", "is not an ONNX model"),
        ("no-samples", "gone.csv cannot be read"),
        ("dynamo", "It writes IR version 10"),
    ],
)
def test_one_message(judged, name, message):
    broken = name in ("not-onnx", "empty-file", "dynamo")
    assert judged.verdict(name) == ("rejected" if broken else "incomplete")
    told = [
        test["message"]
        for test in judged.signoff(name)["tests"]
        if test["outcome"] in ("failure", "error", "repeat")
    ]
    assert len(told) == 1 and message in told[0] and f"models.{name}." in told[0]
    assert "Traceback" not in told[0]


def test_remote_code_is_not_run(judged):
    assert not (judged.root / "ran").exists()


@pytest.mark.parametrize(
    ("files", "whole"),
    [
        (["config.json"], False),
        (["config.json", "model-00001-of-00002.safetensors"], False),
        (["config.json", "model.safetensors"], True),
    ],
)
def test_only_a_whole_copy_serves_when_the_hub_refuses(tmp_path, monkeypatch, files, whole):
    def refuse(*args, **keys):
        error = OSError("token lapsed")
        error.response = SimpleNamespace(status_code=401)
        raise error

    monkeypatch.setattr("huggingface_hub.HfApi.model_info", refuse)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    folder = tmp_path / "models--org--m/snapshots" / ("0" * 40)
    folder.mkdir(parents=True)
    for name in files:
        (folder / name).touch()
    with contextlib.nullcontext() if whole else pytest.raises(Unavailable):
        found, caveat = fetch(Request("org/m", "0" * 40), print)
        assert found == folder and "answered 401" in caveat
