"""The task `yolo`, on the smallest networks that learn the example's shapes.

Ultralytics needs torchvision, so `make yolo` runs these in an environment of their own.
"""

import contextlib
import importlib.util
import json
import os
import runpy
import shutil
import sys
import tomllib
from functools import cache
from unittest import mock

import numpy as np
import onnx
import pytest
import yaml
from exporting import edit
from in_process import judge
from project import REPOSITORY, Project

from qualify.cli.main import main

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("ultralytics"), reason="`make yolo` runs it"),
]
SIZE = 64
HEADS = {
    "detect": [[-1], 1, "Detect", ["nc"]],
    "segment": [[-1], 1, "Segment", ["nc", 8, 16]],
    "pose": [[-1], 1, "Pose", ["nc", "kpt_shape"]],
    "obb": [[-1], 1, "OBB", ["nc", 1]],
    "classify": [-1, 1, "Classify", ["nc"]],
}


class Trained:
    """A folder with best.pt and its data set."""

    def __init__(self, folder, task):
        self.folder, self._task = folder, task
        layers = [[-1, 1, "Conv", [32, 3, stride]] for stride in (2, 2, 2, 1, 1)]
        network = {"nc": 3, "kpt_shape": [3, 3], "backbone": layers, "head": [HEADS[task]]}
        (folder / "tiny.yaml").write_text(yaml.safe_dump(network))
        options = f"--task={task} --network=tiny.yaml --size={SIZE} --epochs=12 --pictures=160"
        with contextlib.chdir(folder), mock.patch.object(sys, "argv", ["", *options.split()]):
            runpy.run_path(f"{REPOSITORY}/examples/yolo/shapes.py", run_name="__main__")
        self.samples = folder / ("shapes/val" if task == "classify" else "shapes/data.yaml")

    def model(self):
        from ultralytics import YOLO

        return YOLO(self.folder / "best.pt")

    def exported(self, folder, **settings):
        """Ultralytics' own export."""
        file = self.model().export(format="onnx", imgsz=SIZE, simplify=False, **settings)
        return shutil.move(file, folder / "best.onnx")

    def entry(self, folder, *options):
        """The keys that `qualify init` writes."""
        with contextlib.chdir(folder):
            assert main(["init", str(self.folder / "best.pt"), *map(str, options)]) == 0
        (keys,) = tomllib.loads((folder / "models.toml").read_text())["models"].values()
        return keys


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    settings = {"YOLO_CONFIG_DIR": str(tmp_path_factory.mktemp("settings"))}
    with mock.patch.dict(os.environ, settings | {"YOLO_AUTOINSTALL": "false"}):
        yield cache(lambda task: Trained(tmp_path_factory.mktemp(task), task))


def then(operator, constant, output=0, **attributes):
    """An edit that puts one more node before an output."""

    def change(model):
        name = model.graph.output[output].name
        for node in model.graph.node:
            node.output[:] = ["before" if own == name else own for own in node.output]
        model.graph.initializer.append(onnx.numpy_helper.from_array(constant, "change"))
        last = onnx.helper.make_node(operator, ["before", "change"], [name], **attributes)
        model.graph.node.append(last)

    return change


def column(*values):
    return np.float32(values)[:, None]


BREAKS = {
    "detect": then("Gather", np.array([0, 1, 2, 3, 5, 4, 6]), axis=1),
    "segment": then("Mul", np.float32(-1), output=1),
    "pose": then("Add", column(*[0] * 7, 8, *[0] * 8)),  # One joint moves by a cell.
    "obb": then("Mul", column(*[1] * 7, -1)),
    "classify": then("Gather", np.array([1, 0, 2]), axis=1),
}


@pytest.mark.parametrize("task", HEADS)
def test_ultralytics_export_qualifies_with_its_figure_and_a_broken_one_is_rejected(
    trained, tmp_path, task
):
    project = trained(task)
    file = project.exported(tmp_path)
    keys = project.entry(tmp_path, "--onnx", file, "--samples", project.samples)
    found = judge(tmp_path, **keys)
    assert found.verdict == "qualified", found.told
    data = project.samples.parent if task == "classify" else project.samples
    scored = project.model().val(
        data=str(data), imgsz=SIZE, rect=False, plots=False, workers=0, project=tmp_path
    )
    theirs = scored.top1 if task == "classify" else scored.box.map
    ours = json.loads((found.bundle / "signoff.json").read_text())["metrics"][0]["onnx"]
    assert theirs > 0.1 and ours == pytest.approx(theirs, abs=0.01)
    sheet = json.loads((found.bundle / "interface.json").read_text())
    assert sheet["preprocessing_checked"]
    assert task == "classify" or sheet["known_answer"]["objects"]
    edit(file, BREAKS[task])
    assert judge(tmp_path, **keys).verdict == "rejected"


def test_suppression_in_the_graph_is_read_from_the_file_and_held_to_the_entry(trained, tmp_path):
    project = trained("detect")
    file = project.exported(tmp_path, nms=True, conf=0.3, iou=0.5)
    keys = project.entry(tmp_path, "--onnx", file, "--samples", project.samples)
    assert keys["options"] == {"head": "nms", "conf": 0.3, "iou": 0.5, "max_det": mock.ANY}
    found = judge(tmp_path, **keys)
    assert found.verdict == "qualified", found.told
    for other in ({"conf": 0.6}, {"iou": 0.55}, {"max_det": 10}, {"agnostic_nms": True}):
        project.exported(tmp_path, **{"nms": True, "conf": 0.3, "iou": 0.5} | other)
        found = judge(tmp_path, **keys)
        ((key, value),) = other.items()
        assert found.verdict == "rejected" and f"{key} = {str(value).lower()}" in found.told
    assert 'head = "nms"' in judge(tmp_path, **keys | {"options": {}}).told


@pytest.mark.parametrize("is_agnostic", [False, True])
def test_suppression_of_oriented_boxes_is_read_from_the_file(trained, tmp_path, is_agnostic):
    settings = {"conf": 0.3, "iou": 0.45, "max_det": 20, "agnostic_nms": is_agnostic}
    file = trained("obb").exported(tmp_path, nms=True, **settings)
    options = trained("obb").entry(tmp_path, "--onnx", file)["options"]
    assert {"agnostic_nms": False} | options == {"head": "nms"} | settings


def test_half_export_with_suppression_qualifies_unless_its_joints_are_off(trained, tmp_path):
    project = trained("pose")
    settings = {"conf": 0.4, "iou": 0.45, "agnostic_nms": True}
    file = project.exported(tmp_path, nms=True, half=True, **settings)
    keys = project.entry(tmp_path, "--onnx", file, "--samples", project.samples)
    assert keys["options"] == {"head": "nms", "max_det": mock.ANY} | settings
    del keys["options"]["max_det"]  # The default is more than there are cells, and so the same.
    found = judge(tmp_path, **keys)
    assert found.verdict == "qualified", found.told
    edit(file, then("Mul", np.float32([*[1] * 8, 0.7, *[1] * 6])))
    found = judge(tmp_path, **keys)
    assert found.verdict == "rejected" and "joint 0" in found.told


def test_file_that_takes_blue_first_is_told_so(trained, tmp_path):
    def swap_colours(model):
        for node in model.graph.node:
            node.input[:] = ["swapped" if name == "images" else name for name in node.input]
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([2, 1, 0]), "order"))
        swap = onnx.helper.make_node("Gather", ["images", "order"], ["swapped"], axis=1)
        model.graph.node.insert(0, swap)

    project = trained("detect")
    file = project.exported(tmp_path)
    edit(file, swap_colours)
    found = judge(tmp_path, explain=True, **project.entry(tmp_path, "--onnx", file))
    assert found.verdict == "rejected" and "red and blue swapped" in found.told, found.told


def test_ultralytics_own_half_export_qualifies(trained, tmp_path):
    project = trained("detect")
    keys = project.entry(tmp_path, "--onnx", project.exported(tmp_path, half=True))
    found = judge(tmp_path, **keys)
    assert found.verdict == "qualified", found.told


def test_int8_covers_most_of_the_work_and_keeps_the_map(trained, tmp_path):
    project = trained("detect")
    keys = project.entry(tmp_path, "--samples", project.samples)
    found = judge(tmp_path, **keys, precision="int8")
    assert found.verdict == "qualified", found.told
    signoff = json.loads((found.bundle / "signoff.json").read_text())
    figure = signoff["metrics"][0]
    assert signoff["multiply_adds"]["shares"]["int8"] >= 0.75
    assert figure["onnx"] == pytest.approx(figure["pytorch"], abs=0.01)
    assert "The pictures that differ most" in (found.bundle / "report.html").read_text()


def test_model_that_finds_nothing_asks_for_samples(trained, tmp_path):
    model = trained("detect").model()
    for branch in model.model.model[-1].cv3:
        branch[-1].bias.data -= 50
    keys = trained("detect").entry(tmp_path) | {"checkpoint": tmp_path / "blind.pt"}
    model.save(keys["checkpoint"])
    found = judge(tmp_path, **keys)
    assert found.verdict == "incomplete" and "samples" in found.told


def test_entry_runs_as_it_is_and_reaches_for_no_network_or_installer(trained, tmp_path):
    project = Project(tmp_path / "project", tmp_path / "cache")
    project.write(
        "site/sitecustomize.py",
        f"""
        import sys

        def refuse(event, args):
            installs = event == "subprocess.Popen" and "install" in str(args[1]).split()
            if installs or event in ("socket.getaddrinfo", "socket.connect"):
                print(event, args, file=open({str(tmp_path / "reached")!r}, "a"))
                raise OSError("refused")

        sys.addaudithook(refuse)
        """,
    )
    checkpoint = trained("detect").folder / "best.pt"
    project.env = {key: own for key, own in project.env.items() if not key.startswith("YOLO")}
    project.env |= {"PYTHONPATH": str(project.root / "site"), "YOLO_CONFIG_DIR": str(tmp_path)}
    assert project.qualify("init", checkpoint, "--name=shapes").returncode == 0
    run = project.pytest(env={})
    assert run.returncode == 0, run.stdout
    assert not (tmp_path / "reached").exists()
