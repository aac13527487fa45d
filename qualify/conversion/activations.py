"""Measures what the tensors that may be quantised hold on the calibration inputs.

A tensor is seen as rows, each of which has one value for each channel: a row is one token, or one
pixel. There are too many to keep, so a weighted sample is kept, with each channel's extremes.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qualify.conversion.calibration import Calibration
from qualify.graph import editing
from qualify.graph.sessions import open_copy
from qualify.portable.runners.runner import Runner

_KEPT_VALUES = 1 << 19  # About how many values are kept of each tensor, over all batches.
_LEAST_KEPT_ROWS = 4  # Of each call, however wide the tensor is.
_LOUD_SHARE = 0.25  # This share of the kept rows are the loudest. The rest are drawn at random.


@dataclass
class Activations:
    """A weighted sample of one tensor's rows, and the range of each of its channels."""

    rows: np.ndarray  # Rows x channels.
    weights: np.ndarray  # The share of all rows that each one stands for. They add up to 1.
    extremes: np.ndarray  # 2 x channels: the least and greatest values, on unusual content too.

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Return the weighted mean of `values`, whose first axis has an entry for each row."""
        return self.weights @ values


@dataclass
class _Collected:
    """What has been collected of one tensor so far, call by call."""

    rows: list[np.ndarray] = field(default_factory=list)
    counts: list[np.ndarray] = field(default_factory=list)  # The weights of those rows.
    extremes: list[np.ndarray] = field(default_factory=list)  # Minima and maxima, by channel.

    def keep(self, rows: np.ndarray, quota: int, rng: np.random.Generator) -> None:
        """Keep at most `quota` of one call's rows: the loudest, and a random draw of the rest.

        The loudest decide what clipping costs, and a draw would miss them. Every call's weights add
        up to 1, so that a long generated batch does not outvote the samples.
        """
        loudest_first = np.argsort(-np.abs(rows).max(axis=1), kind="stable")
        loud, rest = np.split(loudest_first, [int(_LOUD_SHARE * quota)])
        drawn = rng.permutation(rest)[: quota - len(loud)]
        self.rows.append(rows[np.append(loud, drawn)])
        # A loud row stands for itself alone, and a drawn one for its share of the rest.
        rows_per_drawn = len(rest) / max(len(drawn), 1)
        stands_for = np.repeat([1, rows_per_drawn], [len(loud), len(drawn)])
        self.counts.append((stands_for / len(rows)).astype(np.float32))


def measure(
    model: ir.Model, channel_axes: dict[ir.Value, int], calibration: Calibration, threads: int
) -> dict[ir.Value, Activations]:
    """Run the calibration batches, and return the activations of each tensor in `channel_axes`.

    `channel_axes` gives the axis that holds each tensor's channels. A tensor that is always empty
    is left out of the result. The model is left as it was.
    """
    runner, output_names = _open_with_outputs(model, list(channel_axes), threads)
    rng = np.random.default_rng(0)
    collected = {tensor: _Collected() for tensor in channel_axes}
    for batch in calibration.batches:
        for fetched, call_weight in calibration.calls(runner, batch):
            for tensor, output_name in output_names.items():
                values = np.atleast_2d(fetched[output_name])
                if not values.size:
                    continue
                values = np.moveaxis(values, channel_axes[tensor], -1)
                channels = values.shape[-1]
                rows = values.reshape(-1, channels)
                collected[tensor].extremes += [rows.min(axis=0), rows.max(axis=0)]
                quota = call_weight * _KEPT_VALUES / channels / len(calibration.natural)
                if batch.is_natural:
                    collected[tensor].keep(rows, max(_LEAST_KEPT_ROWS, int(quota)), rng)
    return {tensor: _joined(calls) for tensor, calls in collected.items() if calls.rows}


def _open_with_outputs(
    model: ir.Model, tensors: list[ir.Value], threads: int
) -> tuple[Runner, dict[ir.Value, str]]:
    """Return a session that also gives these inner tensors, and the name of each one's output."""
    taps = {
        tensor: editing.derive(tensor, f"tap/{index}", "Identity")
        for index, tensor in enumerate(tensors)
    }
    for tap in taps.values():
        tap.dtype = editing.FLOAT32
        model.graph.outputs.append(tap)
    runner = open_copy(model, threads)
    # The session has its own copy, so the additions can be taken out again.
    del model.graph.outputs[-len(taps) :]
    identities = [tap.producer() for tap in taps.values()]
    model.graph.remove([node for node in identities if node], safe=True)
    return runner, {tensor: str(tap.name) for tensor, tap in taps.items()}


def _joined(collected: _Collected) -> Activations:
    """Join what all calls gave of one tensor. Infinities and NaNs count as 0."""
    channel_counts = {len(extreme) for extreme in collected.extremes}
    if len(channel_counts) > 1:  # The tensor is broadcast, and has no fixed channels.
        collected = _as_one_channel(collected)
    rows = np.nan_to_num(np.concatenate(collected.rows), posinf=0, neginf=0)
    extremes = np.nan_to_num(np.stack(collected.extremes), posinf=0, neginf=0)
    counts = np.concatenate(collected.counts)
    return Activations(rows, counts / counts.sum(), np.stack([extremes.min(0), extremes.max(0)]))


def _as_one_channel(collected: _Collected) -> _Collected:
    """Return the same values, each as a row of its own with a single channel."""
    flattened = _Collected()
    for rows, counts in zip(collected.rows, collected.counts):
        flattened.rows.append(rows.reshape(-1, 1))
        flattened.counts.append(np.repeat(counts, rows.shape[1]))
    for extreme in collected.extremes:
        flattened.extremes += [np.array([extreme.min()]), np.array([extreme.max()])]
    return flattened
