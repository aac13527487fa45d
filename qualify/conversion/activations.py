"""What the calibration inputs make of the tensors that may be quantised."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qualify.conversion.calibration import Calibration
from qualify.graph import editing
from qualify.graph.sessions import open_copy

_KEPT_VALUES = 1 << 19  # Of each tensor.
_LOUD_SHARE = 0.25


@dataclass
class Activations:
    """Some of a tensor's vectors of channels, each with the number of vectors it stands for."""

    rows: np.ndarray
    weights: np.ndarray  # They add up to 1.
    extremes: np.ndarray  # Each channel's least and greatest, on unusual content too.

    def mean(self, values: np.ndarray) -> np.ndarray:
        return self.weights @ values


@dataclass
class _Seen:
    rows: list[np.ndarray] = field(default_factory=list)
    counts: list[np.ndarray] = field(default_factory=list)
    extremes: list[np.ndarray] = field(default_factory=list)

    def keep(self, rows: np.ndarray, quota: int, rng: np.random.Generator) -> None:
        """The loudest decide what clipping costs, and a draw would miss them.

        Every batch weighs the same, so that a long generated one does not outvote the samples.
        """
        order = np.argsort(-np.abs(rows).max(axis=1), kind="stable")
        loud, rest = np.split(order, [int(_LOUD_SHARE * quota)])
        drawn = rng.permutation(rest)[: quota - len(loud)]
        self.rows.append(rows[np.append(loud, drawn)])
        each = np.repeat([1, len(rest) / max(len(drawn), 1)], [len(loud), len(drawn)])
        self.counts.append((each / len(rows)).astype(np.float32))


def measure(
    model: ir.Model, channel_axes: dict[ir.Value, int], calibration: Calibration, threads: int
) -> dict[ir.Value, Activations]:
    """A tensor that is always empty is left out."""
    taps = {
        value: editing.derive(value, f"tap/{at}", "Identity")
        for at, value in enumerate(channel_axes)
    }
    for tap in taps.values():
        tap.dtype = editing.FULL
        model.graph.outputs.append(tap)
    runner, rng = open_copy(model, threads), np.random.default_rng(0)
    del model.graph.outputs[-len(taps) :]
    model.graph.remove([node for tap in taps.values() if (node := tap.producer())], safe=True)
    seen = {value: _Seen() for value in taps}
    for calibration_batch in calibration.batches:
        for fetched, share in calibration.calls(runner, calibration_batch):
            for value, tap in taps.items():
                values = np.atleast_2d(fetched[str(tap.name)])
                if values.size:
                    values = np.moveaxis(values, channel_axes[value], -1)
                    rows = values.reshape(-1, values.shape[-1])
                    seen[value].extremes += [rows.min(axis=0), rows.max(axis=0)]
                    quota = share * _KEPT_VALUES / rows.shape[1] / len(calibration.natural)
                    if calibration_batch.case.content == "natural":
                        seen[value].keep(rows, max(4, int(quota)), rng)
    return {value: _joined(own) for value, own in seen.items() if own.rows}


def _joined(seen: _Seen) -> Activations:
    if len({len(part) for part in seen.extremes}) > 1:  # It is broadcast, and has no channels.
        return _joined(
            _Seen(
                [rows.reshape(-1, 1) for rows in seen.rows],
                [np.repeat(n, rows.shape[1]) for n, rows in zip(seen.counts, seen.rows)],
                [np.array([end]) for part in seen.extremes for end in (part.min(), part.max())],
            )
        )
    rows, extremes = (
        np.nan_to_num(join(parts), posinf=0, neginf=0)
        for join, parts in ((np.concatenate, seen.rows), (np.stack, seen.extremes))
    )
    counts = np.concatenate(seen.counts)
    return Activations(rows, counts / counts.sum(), np.stack([extremes.min(0), extremes.max(0)]))
