"""Small tasks that carry state."""

import numpy as np
import torch

from qualify import Output, Task


class Floor(torch.nn.Module):
    """It tells frames that stand out from a noise floor, which it follows very slowly."""

    def __init__(self):
        super().__init__()
        self.inner, self.outer = torch.nn.Linear(16, 32), torch.nn.Linear(32, 4)

    def forward(self, frame, floor):
        floor = floor + 0.0002 * (frame - floor)
        return self.outer(self.inner(frame - floor).relu()), floor


class Detector(Task):
    inputs = {"frame": ("batch",)}
    outputs = {"logits": Output()}
    carried = {"state": "state_out"}
    axes = {"batch": (1, 2), "steps": (1, 3000)}

    def load(self):
        return Floor()

    def start(self, batch):
        return torch.full((batch, 16), 4.0)

    def generate(self, sizes, content, rng):
        return {"frame": rng.normal(6, 1, 16).astype(np.float32)}

    def samples(self):
        return list(np.random.default_rng(0).normal(6, 1, (90, 12, 16)))


class Recurrent(Detector):
    """Its state is layers x batch x hidden, in a pair, and its output is one number."""

    inputs = {"frame": ("batch", "time")}
    outputs = {"level": Output(decision="none")}
    carried = {"h": "h_out", "c": "c_out"}
    axes = {"batch": (1, 3), "time": (1, 5), "steps": (1, 40)}

    def load(self):
        return torch.nn.LSTM(16, 8, num_layers=2, batch_first=True)

    def start(self, batch):
        return {"c": np.ones((2, batch, 8)), "h": np.zeros((2, batch, 8))}

    def forward(self, model, inputs):
        steps, state = model(inputs["frame"], (inputs["h"], inputs["c"]))
        return steps[:, -1, 0], state

    def generate(self, sizes, content, rng):
        return {"frame": rng.standard_normal((sizes["time"], 16), np.float32)}

    def samples(self):
        return []


class Growing(Detector):
    """It keeps the last six frames, and starts with none."""

    axes = {"batch": (1, 2), "steps": (1, 20)}

    def start(self, batch):
        return torch.zeros(batch, 0, 16)

    def forward(self, model, inputs):
        seen = torch.cat([inputs["state"], inputs["frame"][:, None]], 1)
        return model(inputs["frame"], seen.mean(1))[0], seen[:, -6:]


class Windowed(Growing):
    """It keeps six frames and reads four, so a file that keeps more or fewer gives its values."""

    def forward(self, model, inputs, kept=6):
        seen = torch.cat([inputs["state"], inputs["frame"][:, None]], 1)
        return model(inputs["frame"], seen[:, -4:].mean(1))[0], seen[:, -kept:]

    def forward_for_export(self, model, inputs):
        return self.forward(model, inputs, self.options["kept"])


class InPlace(Detector):
    """It changes its state in place, and returns that as its output too."""

    outputs = {"sum": Output(decision="none")}
    axes = {"batch": (1, 2), "steps": (1, 9)}

    def forward(self, model, inputs):
        inputs["state"] *= 0.5
        inputs["state"] += model.inner(inputs["frame"])[:, :16]
        return inputs["state"], inputs["state"]


class Forgetful(Detector):
    def start(self, batch):
        return ()


class Remembering(Task):
    inputs, outputs, generate = Detector.inputs, Detector.outputs, Detector.generate

    def load(self):
        model = Floor()
        model.register_buffer("floor", torch.zeros(16))
        return model

    def forward(self, model, inputs):
        logits, floor = model(inputs["frame"], model.floor)
        model.floor = floor.mean(0)
        return logits
