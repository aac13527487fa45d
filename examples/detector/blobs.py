"""A detector of red and blue squares. Run this file to train it, and to draw labelled pictures."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from qualify import Axis, Decision, Output, Task

CELL = 16
SIDES = Axis(32, 128, step=CELL)


class Net(torch.nn.Module):
    """For each cell: a box's centre and size in pixels, and a score for each class."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = torch.nn.Conv2d(3, 64, CELL, CELL), torch.nn.Conv2d(64, 6, 1)

    def forward(self, image):
        cells = self.head(self.stem(image).relu()).sigmoid()
        ones = torch.ones_like(cells[:, :1])
        centres = torch.cat([ones.cumsum(3), ones.cumsum(2)], 1) - cells[:, :2]
        return torch.cat([centres * CELL, cells[:, 2:4] * CELL, cells[:, 4:]], 1).flatten(2)


def draw(height, width, rng):
    """A picture with one square, and that square's class, centre and side."""
    picture = rng.uniform(0, 0.1, (3, height, width)).astype(np.float32)
    kind, side = rng.integers(2), rng.integers(8, 14)
    top, left = (CELL * rng.integers(n // CELL) + rng.integers(3) for n in (height, width))
    picture[2 * kind, top : top + side, left : left + side] = 1
    return picture, kind, [left + side / 2, top + side / 2, side, side]


class Blobs(Task):
    inputs = {"image": ("batch", None, "height", "width")}
    axes = {"batch": (1, 2), "height": SIDES, "width": SIDES}
    labels = ["red", "blue"]
    objects = Decision.named("objects", boxes="pred[0:4]", scores="pred[4:]", box_format="cxcywh")
    outputs = {"pred": Output(("batch", None, "cells"), objects, class_axis=1)}

    def load(self):
        model = Net()
        model.load_state_dict(torch.load(self.checkpoint, weights_only=True))
        return model

    def generate(self, sizes, content, rng):
        return {"image": draw(sizes["height"], sizes["width"], rng)[0]}

    def encode(self, sample):
        pixels = np.asarray(Image.open(sample).convert("RGB").resize((64, 64)), np.float32)
        return {"image": pixels.transpose(2, 0, 1) / 255}

    def preprocessing(self):
        return {"channel_order": "RGB", "resize": {"height": 64, "width": 64}, "scale": 1 / 255}


def train(rng):
    net = Net()
    optimiser, rows = torch.optim.Adam(net.parameters(), lr=0.003), torch.arange(32)
    for _ in range(400):
        drawn = zip(*(draw(32, 32, rng) for _ in rows))
        pictures, kinds, boxes = (torch.tensor(np.array(column)) for column in drawn)
        cells, found = (boxes[:, 1] // CELL * 2 + boxes[:, 0] // CELL).long(), net(pictures)
        scores = torch.zeros(len(rows), 2, 4)
        scores[rows, kinds, cells] = 1
        loss = torch.nn.functional.binary_cross_entropy(found[:, 4:], scores)
        optimiser.zero_grad()
        (loss + (found[rows, :4, cells] - boxes).abs().mean() / 4).backward()
        optimiser.step()
    return net


if __name__ == "__main__":
    torch.manual_seed(0)
    generator = np.random.default_rng(0)
    torch.save(train(generator).state_dict(), "blobs.pt")
    for folder in ("images", "labels"):
        Path(folder).mkdir(exist_ok=True)
    for at in range(40):
        picture, kind, box = draw(64, 64, generator)
        image = Image.fromarray(np.uint8(picture.transpose(1, 2, 0) * 255))
        image.resize((192, 128)).save(f"images/{at}.png")
        Path(f"labels/{at}.txt").write_text(" ".join(map(str, [kind, *np.divide(box, 64)])))
