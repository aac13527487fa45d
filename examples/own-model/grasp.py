"""Trains a network that picks a gripper for a cloud of points, and qualifies its export."""

import torch
from torch import nn

import qualify

GRIPPERS = ["pinch", "wrap", "suction"]
EXTENTS = torch.tensor([[1.0, 0.2, 0.2], [0.5, 0.5, 0.5], [1.0, 1.0, 0.1]])


class Grasp(nn.Module):
    def __init__(self):
        super().__init__()
        self.each = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 64), nn.ReLU())
        self.head = nn.Linear(64, len(GRIPPERS))

    def forward(self, points):
        return {"gripper": self.head(self.each(points).amax(0))}


def scans(count):
    """Clouds of x, y, z and intensity, each with the gripper that suits its shape."""
    for label in torch.randint(len(GRIPPERS), (count,)):
        size = int(torch.randint(10, 2000, ()))
        yield torch.cat([torch.randn(size, 3) * EXTENTS[label], torch.rand(size, 1)], 1), label


def train(model):
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for points, label in scans(400):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(points)["gripper"], label).backward()
        optimiser.step()


def evaluate(model):
    right = [model(points)["gripper"].argmax() == label for points, label in scans(100)]
    print(f"accuracy: {sum(right) / len(right):.0%}")


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Grasp()
    train(model)

    with qualify.record(model) as calls:
        evaluate(model)
    options = {"decisions": {"gripper": "argmax"}, "labels": GRIPPERS}
    result = qualify.check(model, calls, name="grasp", precision="fp16", options=options)
    print(result.verdict, result.bundle)
    raise SystemExit(result.verdict != "qualified")
