"""Models of the kinds that users write themselves. `options.model` chooses one."""

import logging
import math

import numpy as np
import torch

from qualify import Output, Task

ROW = ("batch",)


class Base(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inner, self.outer = torch.nn.Linear(8, 64), torch.nn.Linear(64, 6)

    def steps(self, x):
        return self.outer(self.inner(x).tanh())

    def forward(self, x):
        return self.steps(x).mean(1)


class Limiter(Base):
    def forward(self, x):
        if x.abs().max() > 6:
            x = x / x.abs().max()
        return super().forward(x)


class LimiterOnANumber(Base):
    def forward(self, x):
        peak = x.abs().max().item()
        return super().forward(x / 6 if math.log10(peak + 1e-9) > 2 else x)


class LimiterOnAFlag(Base):
    def forward(self, x):
        return super().forward(x / (1 + int(x.abs().max() > 50)))


class LimiterOnACount(Base):
    def forward(self, x):
        return super().forward(x / 50 if len(x[x > 50]) else x)


class MendedLimiter(Base):
    def forward(self, x):
        return super().forward(torch.where(x.abs().max() > 6, x / x.abs().max(), x))


class Guarded(Base):
    def forward(self, x):
        assert not x.isnan().any()
        logging.debug("peak %s", x.max().item())
        if self.inner.weight.sum() > 1e9 or torch.ones_like(x).sum() < 0:  # Neither reads values.
            x = -x
        return super().forward(x)


class Sentinel(Base):
    def forward(self, x):
        if (x[:, 0, 0] == 1234).any():
            x = x.clamp(max=1234)
        return super().forward(x) + x.amax((1, 2))[:, None]


class FarLimiter(Base):
    def forward(self, x):
        return super().forward(x.tanh() if float(x.max()) > 1e20 else x)


class MissingValues(Base):
    def forward(self, x):
        if np.isnan(x.detach().numpy()).any():
            x = x.nan_to_num()
        return super().forward(x)


class SentinelInAnArray(Base):
    def forward(self, x):
        values = x.detach().numpy()
        if (values == 1234).any():
            x = x.clamp(max=1)
        return super().forward(x)


class SpreadOfAnArray(Base):
    def forward(self, x):
        values = np.asarray(x.detach())
        is_harsh = float(values.std()) > 5000 and float(np.abs(values).max()) < 10_001
        return super().forward(x.tanh() if is_harsh else x)


class FarLimiterOnACopy(Base):
    def forward(self, x):
        return super().forward(x.tanh() if np.array(x.tolist()).max() > 1e20 else x)


class FarLimiterOnACount(Base):
    def forward(self, x):
        return super().forward(x.tanh() if len(x[x > 1e20]) else x)


class GuardedByAnArray(Base):
    def forward(self, x):
        values = x.detach().numpy()
        if np.isnan(values).any():
            raise ValueError("a value is missing")
        logging.debug("peak %s", values.max())
        return super().forward(x)


class Crowded(Base):
    def forward(self, x):
        return super().forward(x) * (2 if x.shape[0] * x.shape[1] > 40_000 else 1)


class AtOneLength(Base):
    def forward(self, x):
        return super().forward(x) * (2 if x.shape[1] == 301 else 1)


class AtOneUnreadLength(Base):
    def forward(self, x):
        return super().forward(x) * (2 if str(int(x.shape[1])) == "301" else 1)


class Packed(Base):
    """It sorts its rows by their lengths, which are often equal."""

    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(8, 8, batch_first=True)

    def forward(self, x):
        rnn, lengths = torch.nn.utils.rnn, (x != 0).any(-1).sum(1).clamp(min=1)
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.steps(rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0].sum(1))


class Scattering(Base):
    def forward(self, x):
        steps = self.steps(x)
        cells = (x[..., :6] > 0).long()
        pooled = torch.zeros(x.shape[0], 2, 6).scatter_reduce(1, cells, steps, "amax")
        return pooled.flatten(1)


class Stateful(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("past", torch.zeros(1, 4, 8))

    def forward(self, x):
        joined = torch.cat([self.past.expand(x.shape[0], -1, -1), x], 1)
        self.past = joined[:, -4:]
        return super().forward(joined)


class Best(Base):
    outputs = {"scores": Output(ROW, "none"), "ids": Output(ROW, "none")}

    def forward(self, x):
        return tuple(super().forward(x).relu().topk(4))


class Unsorted(Best):
    def forward(self, x):
        return tuple(self.steps(x).mean(1).topk(4, sorted=False))


class Votes(Best):
    def forward(self, x):
        return tuple((self.steps(x) > 0).sum(1).topk(4))


class Peaks(Base):
    outputs = {"scores": Output(ROW, "none"), "places": Output(ROW, "none")}

    def forward(self, x):
        heat = self.steps(x).sigmoid()[:, None]
        peaks = heat * (torch.nn.functional.max_pool2d(heat, 3, 1, 1) == heat)
        scores, at = peaks.flatten(1).topk(10)
        return scores, torch.stack([at // 6, at % 6], -1).float()


class Labeller(Base):
    outputs = {"labels": Output(("batch", "time"), "none")}

    def forward(self, x):
        return self.steps(x).argmax(-1)


class Dilated(Base):
    def __init__(self):
        super().__init__()
        self.pool = torch.nn.MaxPool1d(2, dilation=2)

    def forward(self, x):
        return self.pool(self.steps(x)).mean(1)


class Assigning(Base):
    def forward(self, x):
        y = super().forward(x).clone()
        y[:, 1:3] = y[:, 3:5] * 2
        return y


class Named(Base):
    outputs = {"y": Output(), "size": Output(ROW, "none")}

    def forward(self, x):
        return {"spare": x, "size": x.abs().mean((1, 2)), "y": super().forward(x)}


class Score(Base):
    outputs, one_row = {"y": Output((), "none")}, True

    def forward(self, x):
        return super().forward(x).sum()


class Faint(Base):
    outputs = {"y": Output(ROW, "none")}

    def forward(self, x):
        return super().forward(x) * 1e-8


class Regression(Base):
    outputs = {"y": Output(ROW, "none")}

    def forward(self, x):
        return self.steps(x)[:, 0] * torch.tensor([1, 1, 1 / 400, 1, 1, 1])


class Pressure(Base):
    outputs = {"y": Output(ROW, "none")}

    def forward(self, x):
        return self.steps(x)[:, 0] + 1000


class Own(Task):
    inputs = {"x": ("batch", "time")}
    axes = {"batch": (1, 3), "time": (2, 24)}

    def load(self):
        model = globals()[self.options["model"]]()
        self.outputs = getattr(model, "outputs", {"y": Output()})
        self.returns_one_row = getattr(model, "one_row", False)
        return model

    def generate(self, sizes, content, rng):
        return {"x": rng.standard_normal((sizes["time"], 8), np.float32)}

    def samples(self):
        rng = np.random.default_rng(1)
        return [rng.standard_normal((rng.integers(4, 21), 8), np.float32) for _ in range(90)]


def entry(root, model, **keys):
    (root / "weights").touch()
    return {"checkpoint": "weights", "task": "own_models:Own", "options": {"model": model}} | keys


def supplied(root, model, change=lambda *outputs: outputs):
    """The keys for a file of that model, whose outputs pass through `change`."""
    from exporting import export

    task = Own(root, {"model": model})
    module = task.load()

    def forward(module, x):
        results = module(x)
        return change(*results) if isinstance(results, tuple) else change(results)

    outputs = {name: dict(enumerate(output.axes)) for name, output in task.outputs.items()}
    example, axes = {"x": torch.randn(2, 11, 8)}, {0: "batch", 1: "time"}
    path = export(root / "file/m.onnx", module, example, forward, outputs, axes)
    return entry(root, model, onnx=path)
