"""Chooses the scale of each Q/DQ pair, and how a layer's input is smoothed, by the error caused.

A pair rounds each value to a multiple of its scale, and clips it at 127 times the scale. A small
scale clips the loud values, and a large one rounds the rest coarsely. Smoothing, as in SmoothQuant,
divides each input channel by a factor and multiplies the weights by it, which makes the input
easier to round and the weights harder.

Each choice is made by estimating the squared error of the layers' outputs for a few options.
Rounding errors are taken to be independent, so that their squares add up.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qualify.conversion.activations import Activations
from qualify.graph import editing

_INT8_MIN = -128
_INT8_MAX = 127
_VARIANCE_DIVISOR = 12  # Rounding to multiples of s gives errors whose variance is s**2 / 12.
_LEAST_SCALE = 2.0**-24  # The least and greatest powers of two that FP16 holds.
_GREATEST_SCALE = 2.0**15

_SMOOTHING_STRENGTHS = (0.25, 0.5, 0.75)  # How much of a channel's range moves into the weights.
_QUIETEST_SHARE = 1e-2  # A channel counts as at least this share of the loudest, to bound factors.
_TINY = 1e-12  # It keeps a channel of zeros from dividing by zero.
_CLIPS = 0.8 ** np.arange(8, dtype=np.float32)  # Where to try clipping, as shares of the peak.
_ROOM = 1.1  # Other inputs reach further, and clipping costs more than a coarser scale.
_STRETCHES = np.linspace(0.96, 1.04, 12, dtype=np.float32)  # Factors to try on a weight's scales.
_NEGLIGIBLE_MEAN = 1e-3  # In standard deviations. An input with such a mean causes no bias.


@dataclass
class Quantisation:
    """A tensor has `centre` taken off each channel, is divided by `smoothing`, and is rounded."""

    scale: float
    smoothing: np.ndarray | None = None  # A factor for each channel.
    centre: np.ndarray | None = None  # A shift for each channel.

    def smoothed(self, values: np.ndarray) -> np.ndarray:
        """Return the values as they reach the rounding. Their last axis holds the channels."""
        centred = values if self.centre is None else values - self.centre
        return centred if self.smoothing is None else centred / self.smoothing


def input_axis(layer: ir.Node) -> int:
    """Return the axis of the layer's weight that meets the input's channels."""
    if layer.op_type == "Conv":
        return 1
    is_transposed = layer.attributes.get_int("transB", 0)
    return 1 if is_transposed else 0


def output_axis(layer: ir.Node) -> int:
    """Return the axis of the layer's weight that gives the output's channels."""
    return 1 - input_axis(layer)


def along_axis(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """Reshape a vector so that it broadcasts along one axis of a tensor of this rank."""
    later_axes = [1] * (rank - 1 - axis)
    return vector.reshape(-1, *later_axes)


def weight_of(layer: ir.Node) -> np.ndarray:
    """Return the weight of a layer that is known to have a stored one."""
    weight = editing.weight_of(layer)
    assert weight is not None
    return weight


def by_output(layer: ir.Node, weight: np.ndarray) -> np.ndarray:
    """Return the weight as outputs x inputs x kernel positions. A matrix has one position."""
    outputs_first = weight if input_axis(layer) == 1 else weight.T
    return outputs_first.reshape(*outputs_first.shape[:2], -1)


def storable(scales: np.ndarray | float) -> np.ndarray:
    """Round scales up to what FP16 holds exactly, so that every graph variant rounds alike."""
    nearest = np.clip(scales, _LEAST_SCALE, _GREATEST_SCALE).astype(np.float16)
    next_larger = np.nextafter(nearest, np.float16(np.inf))
    return np.where(nearest < scales, next_larger, nearest).astype(np.float32)


def rounded(values: np.ndarray, scale: np.ndarray | float) -> np.ndarray:
    """Return what a Q/DQ pair with this scale makes of the values."""
    return np.rint(values / scale).clip(_INT8_MIN, _INT8_MAX) * scale


def best_quantisation(
    inputs: Activations, layers: list[ir.Node], smooths: bool, centres: bool
) -> Quantisation:
    """Return the quantisation of a tensor that causes least error in the layers that read it.

    Args:
        inputs: What the tensor held on the calibration inputs.
        layers: The layers that read it. With none, the tensor's own error is what counts.
        smooths: Whether its channels may be divided by factors.
        centres: Whether each channel's mean is taken off.
    """
    channels = inputs.rows.shape[1]
    weights = [by_output(layer, weight_of(layer)) for layer in layers]
    is_grouped_convolution = any(weight.shape[1] != channels for weight in weights)
    if not weights or is_grouped_convolution:
        _, quantisation = _best_clipping(inputs, Quantisation(0), np.ones(channels, np.float32))
        return quantisation

    # How much a squared error in each input channel adds to the outputs' squared error.
    sensitivity = sum(np.square(weight).sum(axis=(0, 2)) for weight in weights)
    kernel_positions = max(weight.shape[2] for weight in weights)
    # Outputs of all the layers x input channels.
    magnitudes = np.concatenate([np.abs(weight).max(axis=2) for weight in weights])
    mean = inputs.mean(inputs.rows)
    variance = inputs.mean(np.square(inputs.rows - mean))
    centre = mean if centres else None

    def error_and_quantisation(smoothing: np.ndarray | None) -> tuple[float, Quantisation]:
        factors = np.ones(channels, np.float32) if smoothing is None else smoothing
        input_error, quantisation = _best_clipping(
            inputs, Quantisation(0, smoothing, centre), sensitivity * factors**2
        )
        output_scales = (magnitudes * factors).max(axis=1) / _INT8_MAX
        weight_noise = np.square(output_scales).sum() / _VARIANCE_DIVISOR
        weight_error = weight_noise * kernel_positions * (variance / factors**2).sum()
        return input_error + float(weight_error), quantisation

    options: list[np.ndarray | None] = [None]
    if smooths:
        options += _smoothing_options(inputs, centre, magnitudes)
    estimates = [error_and_quantisation(smoothing) for smoothing in options]
    _, best = min(estimates, key=lambda estimate: estimate[0])
    return best


def _smoothing_options(
    inputs: Activations, centre: np.ndarray | None, magnitudes: np.ndarray
) -> list[np.ndarray]:
    """Return SmoothQuant's factors for each strength.

    `magnitudes` are the sizes of the layers' weights, as outputs x input channels.
    """
    input_peaks = np.abs(Quantisation(0, centre=centre).smoothed(inputs.extremes)).max(axis=0)
    # A channel that was quiet here may be loud on other inputs, so only the louder are smoothed.
    least_peak = max(np.median(input_peaks), _QUIETEST_SHARE * input_peaks.max(), _TINY)
    input_peaks = np.maximum(input_peaks, least_peak)
    weight_peaks = np.maximum(magnitudes.max(axis=0), _QUIETEST_SHARE * magnitudes.max() + _TINY)
    options = []
    for strength in _SMOOTHING_STRENGTHS:
        factors = input_peaks**strength / weight_peaks ** (1 - strength)
        # With no factor under 1, no input value grows, so what fitted FP16 still does.
        options.append(factors / factors.min())
    return options


def _best_clipping(
    inputs: Activations, unscaled: Quantisation, costs: np.ndarray
) -> tuple[float, Quantisation]:
    """Choose the scale for a tensor whose smoothing and centre `unscaled` gives.

    `costs` weighs each channel's squared error. Returns the error of rounding and clipping at the
    best scale, and the quantisation with that scale.
    """
    magnitudes = np.abs(unscaled.smoothed(inputs.rows))
    peak = np.abs(unscaled.smoothed(inputs.extremes)).max()
    nonzero_share = inputs.mean(magnitudes > 0)  # Zeros are rounded exactly.
    noise_at_unit_scale = nonzero_share @ costs / _VARIANCE_DIVISOR
    may_be_clipped = magnitudes.max(axis=1) > _CLIPS[-1] * peak
    loud_rows = magnitudes[may_be_clipped]
    loud_weights = inputs.weights[may_be_clipped]

    def error(clip: float) -> float:
        rounding_error = noise_at_unit_scale * (clip / _INT8_MAX) ** 2
        cut_off = loud_rows - np.minimum(loud_rows, clip)
        return float(rounding_error + loud_weights @ np.square(cut_off) @ costs)

    best_clip = min(peak * _CLIPS, key=error)
    scale = float(storable(_ROOM * best_clip / _INT8_MAX))
    return error(best_clip), Quantisation(scale, unscaled.smoothing, unscaled.centre)


def weight_scales(
    layer: ir.Node, weight: np.ndarray, mean: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """Return a scale for each output channel of a layer's weight.

    `mean` and `variance` are those of the input's channels. Rounding errors that do not cancel on
    the mean input bias the output. So among scales near the usual `largest weight / 127`, each
    channel gets the one with least error. This corrects the bias and changes no weight, so the
    graph stays exact without its pairs.
    """
    by_channel = by_output(layer, weight)
    outputs, inputs_per_group, kernel_positions = by_channel.shape
    groups = len(mean) // inputs_per_group  # More than one only for a grouped convolution.
    # A matrix for each group, and the input's statistics as columns that those multiply.
    matrices = by_channel.reshape(groups, outputs // groups, -1)
    mean = np.repeat(mean, kernel_positions).reshape(groups, -1, 1)
    variance = np.repeat(variance, kernel_positions).reshape(groups, -1, 1)

    usual_scales = np.abs(matrices).max(axis=2, keepdims=True) / _INT8_MAX
    can_be_biased = np.abs(mean).max() > _NEGLIGIBLE_MEAN * variance.max() ** 0.5
    stretches = _STRETCHES if can_be_biased else [1]
    options = np.stack([storable(usual_scales * stretch) for stretch in stretches])
    costs = []
    for scales in options:
        errors = rounded(matrices, scales) - matrices
        costs.append(np.square(errors @ mean) + np.square(errors) @ variance)
    best = np.stack(costs).argmin(axis=0)
    return np.take_along_axis(options, best[None], axis=0).ravel()
