"""A voice activity detector that is called once a frame. Run this file to train it."""

import numpy as np
import torch

from qualify import Output, Task

BANDS = 16


class Net(torch.nn.Module):
    """It compares each frame with a noise floor, which it follows very slowly."""

    def __init__(self):
        super().__init__()
        self.inner, self.outer = torch.nn.Linear(BANDS, 32), torch.nn.Linear(32, 2)

    def forward(self, frame, floor):
        floor = floor + 0.0002 * (frame - floor)
        return self.outer(self.inner(frame - floor).relu()), floor


class Activity(Task):
    inputs = {"frame": ("batch",)}
    outputs = {"logits": Output()}
    carried = {"floor": "floor_out"}
    axes = {"batch": (1, 2), "steps": (1, 3000)}
    labels = ["quiet", "speech"]

    def load(self):
        model = Net()
        model.load_state_dict(torch.load(self.checkpoint, weights_only=True))
        return model

    def start(self, batch):
        return torch.full((batch, BANDS), 4.0)

    def generate(self, sizes, content, rng):
        loudness = rng.choice([4.5, 6.5])
        return {"frame": rng.normal(loudness, 1, BANDS).astype(np.float32)}


if __name__ == "__main__":
    torch.manual_seed(0)
    net = Net()
    optimiser = torch.optim.Adam(net.parameters(), lr=0.01)
    for _ in range(100):
        speaks = torch.randint(2, (64,))
        frames = 4 + 2 * speaks[:, None] + torch.randn(64, BANDS)
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(net(frames, torch.tensor(4.0))[0], speaks).backward()
        optimiser.step()
    torch.save(net.state_dict(), "activity.pt")
