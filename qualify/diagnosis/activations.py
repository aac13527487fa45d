"""Guesses whether a file applies an activation to its logits that PyTorch's model does not."""

from collections.abc import Iterator

import numpy as np

_MOST_LOGIT = 8  # Beyond it a probability is so near 0 or 1 that it says little of its logit.


def _applied(activation: str, logits: np.ndarray, axis: int) -> np.ndarray:
    if activation == "none":
        return logits
    if activation == "sigmoid":
        return (1 + np.tanh(logits / 2)) / 2
    log_softmax = logits - np.logaddexp.reduce(logits, axis, keepdims=True)
    return np.exp(log_softmax) if activation == "softmax" else log_softmax


def _undone(activation: str, values: np.ndarray) -> np.ndarray:
    """The logits behind these values. Those of a softmax are known only up to a constant."""
    if activation == "sigmoid":
        return np.log(values) - np.log1p(-values)
    return np.log(values) if activation == "softmax" else values


def guesses(
    wanted: np.ndarray, got: np.ndarray, valid: np.ndarray, axis: int, now: str, temperature: float
) -> Iterator[tuple[str, float, np.ndarray]]:
    """Yield an activation, a temperature, and the output that PyTorch would give with them.

    Args:
        wanted: PyTorch's output, which has the activation `now` and this `temperature`.
        got: The file's output.
        valid: Where the outputs are not padding.
        axis: The axis of the classes.
    """
    for activation in ("softmax", "log-softmax", "sigmoid", "none"):
        with np.errstate(all="ignore"):
            logits = _undone(now, wanted.astype(float)) * temperature
            file_logits = _undone(activation, got.astype(float))
            fitted = _fitted_temperature(activation, logits, file_logits, valid, axis)
            # A person would have written a round number, so the roundest comes first.
            rounded = (float(f"{fitted:.{digits}g}") for digits in range(1, 6))
            tried = [
                (activation, value, _applied(activation, logits / value, axis))
                for value in dict.fromkeys([1.0, *rounded])
                if value > 0 and (activation != "none" or value == 1)
            ]
        yield from tried


def _fitted_temperature(
    activation: str, logits: np.ndarray, file_logits: np.ndarray, valid: np.ndarray, axis: int
) -> float:
    """The divisor that best turns PyTorch's logits into the file's, by least squares."""
    if "softmax" in activation:
        logits = logits - logits.max(axis, keepdims=True)
        file_logits = file_logits - file_logits.max(axis, keepdims=True)
    usable = valid & np.isfinite(logits) & (np.abs(file_logits) < _MOST_LOGIT)
    return float(np.square(logits[usable]).sum() / (logits * file_logits)[usable].sum())
