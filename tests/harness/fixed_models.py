"""Models of one fixed shape, as most Jetsons run, and files of them that are seldom wrong."""

from itertools import pairwise

import numpy as np
import torch
from exporting import export

from qualify import Output, Task


class Policy(torch.nn.Module):
    """Seven joint angles from a robot's state."""

    shape, decision = (32,), "none"

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inner, self.outer = torch.nn.Linear(32, 64), torch.nn.Linear(64, 7)

    def forward(self, x):
        return 4 * self.outer(self.inner(x).tanh())


class Gated(Policy):
    """It switches between two answers, so rounding can move an output by a lot."""

    def forward(self, x):
        joints = super().forward(x)
        return torch.where(joints.flip(1) > 0.3, joints, 2 - joints)


class Stepped(Policy):
    """It gives whole steps of a motor, so rounding can move an output by a step."""

    def forward(self, x):
        return (8 * super().forward(x)).round()


class Peaks(Policy):
    """Its local maxima, as CenterNet finds them, in whole steps and above a threshold."""

    def forward(self, x):
        heat = (self.inner(x) / 20).sigmoid()[:, None]
        peaks = torch.nn.functional.max_pool1d(heat, 3, 1, 1) == heat
        return (heat * peaks * (torch.tensor(0.49) < heat) + (heat * 50).long())[:, 0]


class Overflowing(Policy):
    """Its larger layer's values do not fit FP16."""

    def forward(self, x):
        return self.outer((self.inner(x * 1e5) / 1e5).tanh()) * 4


class Cloud(Policy):
    """It picks its points in numpy, which tracing freezes."""

    shape, decision = (40, 32), "argmax"

    def forward(self, x):
        farthest = np.argsort(np.square(x.detach().numpy()).sum((0, 2)))[-8:]
        return super().forward(x[:, farthest.tolist()]).amax(1)


class Pose(torch.nn.Module):
    """Joints from heatmaps. FP16 cannot hold a flat index above 2,048."""

    shape, decision = (4, 64, 64), "none"

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.heat = torch.nn.Conv2d(4, 4, 1)

    def forward(self, x):
        index = self.heat(x).flatten(2).argmax(2).float()
        row = (index / 64).floor()
        return torch.stack([index - 64 * row, row], -1)


class WholePose(Pose):
    def forward(self, x):
        index = self.heat(x).flatten(2).argmax(2)
        return torch.stack([index % 64, index // 64], -1).float()


class Convolutional(torch.nn.Sequential):
    shape, decision = (3, 16, 16), "argmax"

    def __init__(self):
        torch.manual_seed(0)
        widths = (3, 8, 16, 16, 16, 16)  # The first weights are small, and still stored apart.
        layers = [torch.nn.Conv2d(*pair, 3, padding=1) for pair in pairwise(widths)]
        for layer in layers:
            torch.nn.init.kaiming_normal_(layer.weight)
        steps = [step for layer in layers for step in (layer, torch.nn.ReLU())]
        super().__init__(*steps, torch.nn.Flatten(), torch.nn.Linear(16**3, 5))


class Separable(Convolutional):
    """One of its convolutions filters each channel by itself."""

    def __init__(self):
        super().__init__()
        self[6] = torch.nn.Conv2d(16, 16, 3, padding=1, groups=16)
        torch.nn.init.kaiming_normal_(self[6].weight)


class Pixels(Convolutional):
    """A picture in whole grey levels. Among so many, some lie exactly between two."""

    shape, decision = (3, 32, 32), "none"

    def forward(self, x):
        return (self[2](self[0](x)).sigmoid() * 255).round().to(torch.uint8)


class Fixed(Task):
    inputs = {"x": ("batch",)}
    axes = {"batch": (1, 1)}

    def load(self):
        model = globals()[self.options["model"]]()
        self.outputs, self.shape = {"y": Output(decision=model.decision)}, model.shape
        return model

    def generate(self, sizes, content, rng):
        if choices := self.options.get("choices"):  # So many different rows can be made.
            rng = np.random.default_rng(rng.integers(choices))
        return {"x": rng.standard_normal(self.shape, np.float32)}

    def samples(self):
        shape = self.options.get("samples", 0), *self.shape
        return list(np.random.default_rng(1).standard_normal(shape, np.float32))


def entry(root, model, options=None, **keys):
    (root / "weights").touch()
    options = {"model": model} | (options or {})
    return {"checkpoint": "weights", "task": "fixed_models:Fixed", "options": options} | keys


def supplied(root, model, change=lambda y, x: y, options=None, **keys):
    """The keys for a file of that model, whose output passes through `change`."""
    module = globals()[model]().eval()
    path = export(
        root / "file/m.onnx",
        module,
        {"x": torch.randn(2, *module.shape)},
        lambda module, x: change(module(x), x),
        {"y": {0: "batch"}},
        {0: "batch"},
    )
    return entry(root, model, options, onnx=path, **keys)
