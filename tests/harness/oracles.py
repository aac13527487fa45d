"""Models that are right by construction: they find the red and the green in their input."""

import numpy as np
import torch
from PIL import Image, ImageOps

from qualify import Decision, Output, Task

SIDE = 96


class Finder(torch.nn.Module):
    """A raw head. Three cells fire on each colour, with its box in the input's pixels."""

    def forward(self, image):
        present = (image[:, :2] - image[:, 2:] > 0.5).float()
        places = torch.arange(SIDE, dtype=torch.float32)
        edges = []
        for line in (present.amax(2), present.amax(3)):
            edges.append([(places + SIDE * (1 - line)).amin(2), ((places + 1) * line).amax(2)])
        boxes = torch.stack([edges[0][0], edges[1][0], edges[0][1], edges[1][1]], 2)
        scores = torch.eye(2) * (0.8 + 0.19 * present.mean((2, 3)))[..., None]
        cells = [torch.cat([boxes + at / 4, scores - at / 1000], 2) for at in range(3)]
        return torch.cat(cells, 1)


class Letterboxed(Task):
    inputs = {"image": ("batch",)}
    axes = {"batch": (1, 1)}
    labels = ["red", "green"]
    sample_form = "file"
    objects = Decision.named("objects", boxes="pred[0:4]", scores="pred[4:]")
    outputs = {"pred": Output(("batch",), objects)}

    def load(self):
        return Finder()

    def generate(self, sizes, content, rng):
        image = np.zeros((3, SIDE, SIDE), np.float32)
        for channel, (x, y, right, bottom) in enumerate(np.sort(rng.integers(SIDE, size=(2, 4)))):
            image[channel, y : bottom + 1, x : right + 1] = 1
        return {"image": image}

    def encode(self, sample):
        """It ignores an EXIF turn, as Pillow does unless it is asked."""
        picture = ImageOps.pad(Image.open(sample).convert("RGB"), (SIDE, SIDE), color="grey")
        return {"image": np.moveaxis(np.asarray(picture, np.float32), -1, 0) / 255}
