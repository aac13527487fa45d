"""Chooses each pair's step, and how a layer's input is evened, by the error that they cause."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qualify.conversion.activations import Activations
from qualify.graph import editing

_SMOOTHINGS = (0.25, 0.5, 0.75)  # How much of a channel's range moves into the weights.
_CLIPS = 0.8 ** np.arange(8, dtype=np.float32)  # Shares of the largest value.
_ROOM = 1.1  # Other inputs reach further, and clipping costs more than a coarser step.
_STRETCHES = np.linspace(0.96, 1.04, 12, dtype=np.float32)


@dataclass
class Quantisation:
    """A tensor has `centre` taken off each channel, is divided by `smoothing`, and is rounded."""

    scale: float
    smoothing: np.ndarray | None = None
    centre: np.ndarray | None = None

    def smoothed(self, values: np.ndarray) -> np.ndarray:
        centred = values if self.centre is None else values - self.centre
        return centred if self.smoothing is None else centred / self.smoothing


def input_axis(layer: ir.Node) -> int:
    """The weight's axis that meets the input's channels."""
    return int(layer.op_type == "Conv" or bool(layer.attributes.get_int("transB", 0)))


def weight_of(layer: ir.Node) -> np.ndarray:
    weight = editing.weight_of(layer)
    assert weight is not None
    return weight


def by_output(layer: ir.Node, weight: np.ndarray) -> np.ndarray:
    """As outputs x inputs x the kernel's places."""
    turned = weight if input_axis(layer) else weight.T
    return turned.reshape(*turned.shape[:2], -1)


def storable(channel_scales: np.ndarray | float) -> np.ndarray:
    """Steps that FP16 holds exactly, so that every form of the file rounds alike."""
    half = np.clip(channel_scales, 2.0**-24, 2.0**15).astype(np.float16)
    return np.where(half < channel_scales, np.nextafter(half, np.float16(np.inf)), half).astype(
        np.float32
    )


def rounded(values: np.ndarray, scale: np.ndarray | float) -> np.ndarray:
    return np.rint(values / scale).clip(-128, 127) * scale


def best_quantisation(
    seen: Activations, layers: list[ir.Node], smooths: bool, centres: bool
) -> Quantisation:
    """Rounding errors are taken to be independent, so that their squares add up."""
    channels = seen.rows.shape[1]
    views = [by_output(layer, weight_of(layer)) for layer in layers]
    if not views or any(view.shape[1] != channels for view in views):  # No layers, or in groups.
        return _clipped(seen, Quantisation(0), np.ones(channels, np.float32))[1]
    energy = sum(np.square(view).sum(axis=(0, 2)) for view in views)
    places = max(view.shape[2] for view in views)
    sizes = np.concatenate([np.abs(view).max(axis=2) for view in views])
    centre = seen.mean(seen.rows) if centres else None
    plain = Quantisation(0, centre=centre)
    spread = seen.mean(np.square(seen.rows - seen.mean(seen.rows)))
    peaks = np.abs(plain.smoothed(seen.extremes)).max(axis=0)
    # A channel that was quiet here may be loud on other inputs, so only the louder are evened.
    peaks = np.maximum(peaks, max(np.median(peaks), 1e-2 * peaks.max(), 1e-12))
    weights = np.maximum(sizes.max(axis=0), 1e-2 * sizes.max() + 1e-12)

    def tried(factors: np.ndarray | None) -> tuple[float, Quantisation]:
        by = np.ones(channels, np.float32) if factors is None else factors
        error, quantisation = _clipped(seen, Quantisation(0, factors, centre), energy * by**2)
        channel_scales = (sizes * by).max(axis=1) / 127
        return error + float(
            np.square(channel_scales).sum() / 12 * places * (spread / by**2).sum()
        ), quantisation

    options = [peaks**share / weights ** (1 - share) for share in _SMOOTHINGS if smooths]
    # No value grows, so what fitted FP16 still does.
    return min(map(tried, [None, *(f / f.min() for f in options)]), key=lambda pair: pair[0])[1]


def _clipped(
    seen: Activations, quantisation: Quantisation, costs: np.ndarray
) -> tuple[float, Quantisation]:
    rows, top = (
        np.abs(quantisation.smoothed(seen.rows)),
        np.abs(quantisation.smoothed(seen.extremes)).max(),
    )
    noise = seen.mean(rows > 0) @ costs / 12  # Zeros are exact.
    loud = rows.max(axis=1) > _CLIPS[-1] * top
    rows, weights = rows[loud], seen.weights[loud]

    def error(end: float) -> float:
        return float(
            noise * (end / 127) ** 2 + weights @ np.square(rows - np.minimum(rows, end)) @ costs
        )

    end = min(top * _CLIPS, key=error)
    return error(end), Quantisation(
        float(storable(_ROOM * end / 127)), quantisation.smoothing, quantisation.centre
    )


def weight_scales(
    layer: ir.Node, weight: np.ndarray, mean: np.ndarray, spread: np.ndarray
) -> np.ndarray:
    """One for each output channel, whose rounding errors most nearly cancel on the usual input.

    `mean` and `spread` are those of the input's channels. This corrects the bias that rounding
    gives, and changes no weight, so the graph stays exact without its pairs.
    """
    view = by_output(layer, weight)
    groups = len(mean) // view.shape[1]
    flat = view.reshape(groups, len(view) // groups, -1)
    mean, spread = (np.repeat(a, view.shape[2]).reshape(groups, -1, 1) for a in (mean, spread))
    tops = np.abs(flat).max(axis=2, keepdims=True) / 127
    stretches = _STRETCHES if np.abs(mean).max() > 1e-3 * spread.max() ** 0.5 else [1]
    channel_scales = np.stack([storable(tops * by) for by in stretches])
    errors = (rounded(flat, scale) - flat for scale in channel_scales)
    costs = np.stack([np.square(e @ mean) + np.square(e) @ spread for e in errors])
    return np.take_along_axis(channel_scales, costs.argmin(axis=0)[None], axis=0).ravel()
