"""Pictures of any size, detectors, segmenters, and files as people export them for a Jetson."""

import re
import runpy
import tomllib

import catalogue
import numpy as np
import pytest
import torch
import transformers as tf
from exporting import dynamic_int8, export
from in_process import judge
from PIL import Image
from project import REPOSITORY
from tiny import SIZES

from qualify import Axis, Output, Task
from qualify.config.models_file import ModelsFile
from qualify.errors import ConfigError
from qualify.evidence import ShownRow
from qualify.tasks._shared.images import make_picture

SIDES = ("batch", None, "height", "width")
STEPS = {"min": 16, "max": 96, "step": 8}


class UNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.down = torch.nn.Conv2d(3, 8, 8, stride=8)
        self.up = torch.nn.ConvTranspose2d(8, 3, 8, stride=8)
        self.head = torch.nn.Conv2d(6, 4, 1)
        self.head.bias.data = torch.tensor([0, 0, -1.1, 0])  # Class 2 is rare.

    def forward(self, image):
        return self.head(torch.cat([self.up(self.down(image).relu()), image], 1))


class Segmenter(Task):
    inputs = {"image": SIDES}
    axes = {"batch": (1, 2), "height": (16, 96), "width": (16, 96)}

    def load(self):
        self.outputs = {"logits": Output(SIDES, class_axis=self.options.get("class_axis"))}
        return UNet()

    def generate(self, sizes, content, rng):
        return {"image": rng.standard_normal((3, sizes["height"], sizes["width"]), np.float32)}

    def samples(self):
        return list(np.random.default_rng(1).standard_normal((80, 3, 32, 48), np.float32))


@pytest.fixture
def unet(tmp_path):
    (tmp_path / "weights").touch()
    keys = {
        "checkpoint": "weights",
        "task": "test_pictures:Segmenter",
        "options": {"class_axis": 1},
    }
    return lambda **more: judge(
        tmp_path, **keys | {"axes": {"height": STEPS, "width": STEPS}} | more
    )


@pytest.mark.slow
def test_refusal_gives_the_steps_and_they_qualify(unet):
    found = unet(axes={})
    lines = re.search(r"write (height = .*? width = .*?})", found.told)[1]
    axes = tomllib.loads(f"axes = {{ {lines} }}")["axes"]
    assert found.verdict == "incomplete" and axes == {"height": STEPS, "width": STEPS}

    found = unet(axes=axes)
    assert found.verdict == "qualified" and "spatial" not in found.caveats, found.told
    sides = np.array([[r.shape["height"], r.shape["width"]] for r in found.evidence.results])
    assert not (sides % 8).any() and all(len(set(along)) == 11 for along in sides.T)
    leanings = [np.sign(height - width) for height, width in np.unique(sides, axis=0)]
    assert min(map(leanings.count, (-1, 0, 1))) >= 5  # Wide, square and tall.


@pytest.mark.slow
def test_argmax_over_a_side_gets_a_caveat(unet):
    assert "class_axis=1" in unet(options={}).caveats
    assert "class_axis is 4" in unet(options={"class_axis": 4}).told


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1.2])
def test_int8_segmenter_may_not_lose_a_small_class(unet, tmp_path, lost):
    def forward(model, image):
        scores = model(image)
        wins = (scores.argmax(1, keepdim=True) == 2) & (torch.arange(4) == 2)[:, None, None]
        return scores - lost * wins * (scores[:, 2:3] - scores[:, :1])

    axes, example = dict(zip((0, 2, 3), filter(None, SIDES))), {"image": torch.randn(2, 3, 16, 24)}
    path = export(tmp_path / "file/m.onnx", UNet().eval(), example, forward, {"logits": axes}, axes)
    found = unet(onnx=str(dynamic_int8(path, tmp_path / "file/q.onnx")))
    assert found.verdict == ("rejected" if lost else "qualified"), found.told
    assert ("disagree in class 2" in found.told) == bool(lost)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (
            "{ min = 32, max = 100, step = 32 }",
            "axes.height: steps of 32 from 32 miss 100. Write max = 96",
        ),
        ("{ min = 32, max = 64, stride = 32 }", "axes.height: unknown key 'stride'"),
        ("{ min = 32, step = 32 }", "axes.height.max: missing"),
        ("{ min = 32, max = 64, step = 0 }", "axes.height.step: must be at least 1"),
    ],
)
def test_mistake_in_a_stepped_axis(tmp_path, written, message):
    file = tmp_path / "models.toml"
    file.write_text(f'[models.m]\ncheckpoint = "a"\ntask = "a:B"\naxes.height = {written}')
    with pytest.raises(ConfigError, match=message):
        ModelsFile(file)


def test_a_task_may_write_its_steps_as_a_table():
    assert Axis.of(STEPS) == Axis(16, 96, step=8)


@pytest.mark.slow
def test_printed_options_make_the_file_qualify(tmp_path, checkpoints):
    path = catalogue.camera_frames(checkpoints["vit"], tmp_path / "file/m.onnx")
    keys = {
        "checkpoint": str(checkpoints["vit"]),
        "task": "image-classification",
        "onnx": str(path),
    }
    for _ in range(2):
        told = judge(tmp_path, explain=True, **keys).told
        keys |= tomllib.loads(re.search(r"options = {.*?}", told)[0])
    assert keys["options"] == {"pixels": "uint8", "channels_last": True, "activation": "softmax"}
    assert judge(tmp_path, **keys).verdict == "qualified"


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize(
    ("kind", "task", "keys"),
    [
        ("detr", "object-detection", {}),
        (
            "segformer",
            "semantic-segmentation",
            {"axes": {"width": {"min": 32, "max": 96, "step": 32}}},
        ),
        ("dinov2", "image-embedding", {"options": {"pixels": "uint8", "channels_last": True}}),
        ("reader", "question-answering", {"samples": "questions.csv"}),
    ],
)
def test_each_task_from_checkpoint_to_replay(project, checkpoints, kind, task, keys, precision):
    rng, folder = np.random.default_rng(0), project.root / "pictures"
    folder.mkdir()
    lines = (REPOSITORY / "samples/reviews.txt").read_text().splitlines()
    project.write(
        "questions.csv", "\n".join(["question|context", *(f"What?|{line}" for line in lines)])
    )
    for at in range(90):
        Image.fromarray(make_picture("natural", *rng.integers(40, 90, 2), rng)).save(
            folder / f"{at}.png"
        )
    entry = {"checkpoint": checkpoints[kind], "task": task, "samples": "pictures"} | keys
    project.models({"m": entry | {"precision": precision, "target": "jetpack-6.2"}}).pytest()
    project.assert_qualified("m")
    assert project.signoff("m")["agreement"]["total"] >= 60
    assert project.replay("m").returncode == 0


@pytest.fixture
def yolo(tmp_path):
    """The manual's detector, with weights that find a few objects in each picture."""
    page = (REPOSITORY / "docs/detectors.md").read_text()
    source, entries = (
        re.search(rf"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("python", "toml")
    )
    (tmp_path / "yolo.py").write_text(source)
    torch.manual_seed(0)
    net = runpy.run_path(tmp_path / "yolo.py")["Net"]()
    net.stem.weight.data -= net.stem.weight.mean((1, 2, 3), keepdim=True)
    net.head.weight.data *= 20
    net.head.bias.data[4:] = -1
    torch.save(net.state_dict(), tmp_path / "yolo.pt")
    pictures = np.random.default_rng(0).random((90, 3, 48, 64)).round(2)
    (tmp_path / "s.jsonl").write_text("\n".join(str(picture.tolist()) for picture in pictures))
    return tomllib.loads(entries)["models"]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("name", ["raw", "suppressed"])
@pytest.mark.slow
def test_detector_of_the_manual(yolo, tmp_path, name, precision):
    samples = {"samples": "s.jsonl"} if precision == "int8" else {}
    found = judge(tmp_path, **yolo[name], **samples, precision=precision)
    assert found.verdict == "qualified", found.told
    assert sum(result.agreement.total for result in found.evidence.results) > 300
    assert all(item.picture for item in found.evidence.all(ShownRow))


@pytest.mark.slow
def test_projection_of_a_vision_tower_is_kept(tmp_path, checkpoints):
    config = tf.CLIPVisionConfig(image_size=32, patch_size=8, num_hidden_layers=1, **SIZES)
    model = tf.CLIPVisionModelWithProjection(config).eval()
    model.save_pretrained(tmp_path / "clip")
    example = {"pixel_values": torch.randn(2, 3, 32, 32)}
    path = export(
        tmp_path / "file/m.onnx", model, example, lambda m, **x: m(**x)[0], axes={0: "batch"}
    )
    keys = {"checkpoint": "clip", "tokenizer": str(checkpoints["vit"]), "onnx": str(path)}
    found = judge(tmp_path, task="image-embedding", **keys)
    assert found.verdict == "qualified", found.told
