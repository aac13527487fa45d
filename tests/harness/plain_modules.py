"""Small networks as people write them, with no task, and the calls that their loaders yield."""

import torch
import torch.nn.functional as F
from torch import nn


class Policy(nn.Module):
    """One denoising step of a diffusion policy. All rows share the timestep."""

    def __init__(self):
        super().__init__()
        self.eye = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.GELU(), nn.AdaptiveAvgPool2d(1))
        self.film = nn.Linear(8 + 5 + 8, 32)
        self.first, self.last = nn.Conv1d(2, 16, 3, padding=1), nn.Conv1d(16, 2, 3, padding=1)
        self.norm = nn.GroupNorm(4, 16)

    def forward(self, actions, timestep, obs, guidance=1.0):
        angles = timestep.float() * torch.exp(-torch.arange(4) * 1.5)
        clock = torch.cat([angles.sin(), angles.cos()]).expand(actions.shape[0], 8)
        seen = torch.cat([self.eye(obs["image"]).flatten(1), obs["state"] / 100, clock], 1)
        scale, shift = self.film(seen)[..., None].chunk(2, 1)
        hidden = self.norm(self.first(actions.transpose(1, 2))) * scale + shift
        return guidance * self.last(F.mish(hidden)).transpose(1, 2)

    @staticmethod
    def calls():
        units = torch.tensor([500.0, 500.0, 3.0, 1.0, 0.01])
        return [
            {
                "actions": torch.randn(batch, 16, 2),
                "timestep": torch.randint(100, ()),
                "obs": {
                    "image": torch.rand(batch, 3, 16, 16),
                    "state": torch.rand(batch, 5) * units,
                },
                "guidance": 1.5,
            }
            for batch in (1, 2, 4, 4, 3, 4)
        ]


class Stereo(nn.Module):
    """It runs only sides that are multiples of 4."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU())
        self.match = nn.Conv2d(16, 1, 3, padding=1)
        self.refine = nn.Conv2d(4, 1, 3, padding=1)

    def forward(self, left, right):
        coarse = self.match(torch.cat([self.features(left), self.features(right)], 1))
        shift = F.interpolate(coarse, scale_factor=4.0).tanh()
        ones = torch.ones_like(shift)
        x = ones.cumsum(3) / ones.sum(3, keepdim=True) + 0.1 * shift
        y = ones.cumsum(2) / ones.sum(2, keepdim=True)
        grid = torch.cat([x, y], 1).permute(0, 2, 3, 1) * 2 - 1
        warped = F.grid_sample(right, grid, align_corners=False)
        return {"disparity": shift + self.refine(torch.cat([left - warped, shift], 1))}

    @staticmethod
    def calls():
        sizes = [(16, 32), (32, 32), (24, 48), (32, 16)]
        return [(torch.rand(1, 3, *size), torch.rand(1, 3, *size)) for size in sizes]


class Cloud(nn.Module):
    """PointNet on one cloud of [N, 4], with no batch axis."""

    def __init__(self):
        super().__init__()
        self.each = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 16))
        self.whole, self.part = nn.Linear(16, 3), nn.Linear(32, 5)

    def forward(self, points):
        features = self.each(points)
        pooled = features.amax(0)
        return self.whole(pooled), self.part(torch.cat([features, pooled.expand_as(features)], 1))

    @staticmethod
    def calls():
        return [torch.randn(size, 4) * torch.tensor([9, 9, 1, 0.1]) for size in (50, 400, 170, 333)]


class Tagger(nn.Module):
    """PyTorch's fused encoder gives zeros at padding, and an export does not."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 16)
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 1), nn.Linear(16, 4)

    def forward(self, ids, padding):
        return self.head(self.encoder(self.table(ids), src_key_padding_mask=padding))

    @staticmethod
    def calls():
        lengths = [torch.tensor(own) for own in ([12, 5, 9], [3, 12, 7], [12, 12, 2])]
        paddings = [torch.arange(12) >= own[:, None] for own in lengths]
        return [(torch.randint(2, 50, (3, 12)).masked_fill(own, 1), own) for own in paddings]


class Fusion(nn.Module):
    """Its depth map has half of the picture's size."""

    def __init__(self):
        super().__init__()
        self.down, self.head = nn.Conv2d(3, 4, 2, 2), nn.Conv2d(5, 2, 1)

    def forward(self, image, depth):
        return self.head(torch.cat([self.down(image).relu(), depth], 1))

    @staticmethod
    def calls():
        sizes = [(4, 9), (8, 6), (6, 12)]
        return [(torch.rand(1, 3, 2 * h, 2 * w), torch.rand(1, 1, h, w)) for h, w in sizes]


class Graph(nn.Module):
    """Its edges point into its nodes."""

    def __init__(self):
        super().__init__()
        self.message = nn.Linear(6, 4)

    def forward(self, nodes, edges):
        return self.message(torch.cat([nodes[edges[0]], nodes[edges[1]]], 1)).tanh()

    @staticmethod
    def calls():
        sizes = [(5, 9), (40, 30), (21, 64)]
        return [(torch.randn(nodes, 3), torch.randint(nodes, (2, edges))) for nodes, edges in sizes]


class Chooser(nn.Module):
    """It scores candidates, bars those that are not valid, and changes its input in place."""

    def __init__(self):
        super().__init__()
        self.score = nn.utils.parametrizations.weight_norm(nn.Linear(3, 1))

    def forward(self, candidates, valid):
        candidates -= 0.5
        return self.score(candidates.nan_to_num())[..., 0].masked_fill(~valid, -1e4)

    @staticmethod
    def calls():
        valid = [torch.arange(max(own)) < torch.tensor(own)[:, None] for own in ([9, 2], [3, 14])]
        calls = [(torch.rand(*own.shape, 3) * own[..., None], own) for own in valid]
        calls[0][0][0, 1, 2] = torch.nan
        return calls


def classifier():
    layers = nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(), nn.Linear(8, 4))
