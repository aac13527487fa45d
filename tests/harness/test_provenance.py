"""Where a model comes from: it is the right revision, and the shipped files do not tell where."""

import json
import re
import shutil
import sys
from types import SimpleNamespace

import onnx
import pytest
from project import REPOSITORY, classifier

from qualify import Entry
from qualify.candidate.artifact import ExportSettings
from qualify.candidate.exporters import export
from qualify.reference import checkpoint


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_shipped_files_hold_no_path_of_this_machine(checkpoints, tmp_path, exporter):
    trained = shutil.copytree(checkpoints["bert"], tmp_path / "trained")
    for name, noted in {
        "config.json": {"teacher": {"_name_or_path": str(trained)}, "kind": "/m/09x0r"},
        "tokenizer_config.json": {"vocab_file": str(trained), "merges_file": str(trained)},
    }.items():
        (trained / name).write_text(json.dumps(json.loads((trained / name).read_text()) | noted))
    entry = Entry(name="m", file=tmp_path / "models.toml", **classifier(str(trained)))
    (folder := tmp_path / "model").mkdir()
    source = checkpoint.Checkpoint(trained, "", {}, set())
    export(entry, source, ExportSettings(exporter, 18), folder)
    places = "|".join(re.escape(f"{place}/") for place in (tmp_path, REPOSITORY, sys.prefix))
    assert [f.name for f in folder.iterdir() if re.search(places.encode(), f.read_bytes())] == []
    assert json.loads((folder / "config.json").read_text())["kind"] == "/m/09x0r"
    onnx.checker.check_model(folder / "model.onnx", full_check=True)


def test_adapters_base_is_taken_at_its_revision(tmp_path, monkeypatch):
    for name in ("adapter", "main", "v1"):
        (tmp_path / name).mkdir()
    config = {"base_model_name_or_path": "org/base", "revision": "v1"}
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(config))
    monkeypatch.setattr(
        checkpoint, "fetch", lambda request, _: (tmp_path / (request.revision or "main"), "")
    )
    entry = Entry(name="m", file=tmp_path / "models.toml", **classifier("adapter"))
    run = SimpleNamespace(progress=print, hash_notes=None)
    assert checkpoint.resolve(entry, run).base == tmp_path / "v1"
