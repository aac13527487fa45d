"""For each layer that may be quantised: the range of its input, and how to smooth that."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qualify.conversion.calibration import Calibration
from qualify.graph import editing
from qualify.graph.sessions import open_copy

_SMOOTHINGS = (0.5, 0.75)  # How much of a channel's range moves from the input into the weight.
_KEPT_ROWS = 24  # Of each batch.
_ROOM = 1.2  # Other inputs reach further, and clipping costs more than a coarser step.


@dataclass
class Range:
    """A layer's input, after each channel has its `centre` taken off and is divided by `smoothing`.

    Inputs have a mean, so a weight's rounding would shift every output. The mean's part of the
    product is therefore worked out beforehand, in float.
    """

    top: float
    smoothing: np.ndarray | None
    centre: np.ndarray | None


@dataclass
class _Seen:
    extremes: list[np.ndarray] = field(default_factory=list)  # Each channel's least and greatest.
    rows: list[np.ndarray] = field(default_factory=list)


def input_axis(node: ir.Node) -> int:
    """The weight's axis that meets the input's channels."""
    return int(node.op_type == "Conv" or bool(node.attributes.get_int("transB", 0)))


def _by_input(node: ir.Node, weight: np.ndarray) -> np.ndarray:
    """A view with the input's channels first, and the output's last."""
    return np.moveaxis(weight, 0, -1) if input_axis(node) else weight


def _to_grid(values: np.ndarray, top: np.ndarray | float) -> np.ndarray:
    step = np.maximum(top, 1e-12, dtype=np.float32) / 127
    return np.rint(values / step).clip(-127, 127) * step


def weight_on_grid(node: ir.Node, weight: np.ndarray) -> np.ndarray:
    """With a step for each output channel."""
    others = tuple(axis for axis in range(weight.ndim) if axis != 1 - input_axis(node))
    return _to_grid(weight, np.abs(weight).max(others, keepdims=True))


def product_of(node: ir.Node, weight: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """What the layer makes of an input that is `centre` everywhere, apart from its bias."""
    view = _by_input(node, weight)
    total = np.tensordot(centre.astype(float), view, 1).reshape(-1, view.shape[-1]).sum(axis=0)
    return (total * node.attributes.get_float("alpha", 1.0)).astype(np.float32)


def measure(
    source: Path, names: list[str], calibration: Calibration, threads: int
) -> dict[str, Range]:
    model = editing.load(source)
    nodes = [node for node in model.graph if editing.name_of(node) in names]
    taps: dict[ir.Node, ir.Value] = {}
    for node in nodes:
        assert node.inputs[0] is not None
        tap = taps[node] = editing.derive(node.inputs[0], f"tap/{len(taps)}", "Identity")
        tap.dtype = editing.FULL
        model.graph.outputs.append(tap)
    runner, rng = open_copy(model, threads), np.random.default_rng(0)
    seen: dict[ir.Node, _Seen] = {}
    for lesson in calibration.lessons:
        fetched = runner.run(lesson.batch.inputs)
        for node, tap in taps.items():
            values = np.moveaxis(fetched[str(tap.name)], 1 if node.op_type == "Conv" else -1, -1)
            so_far, others = seen.setdefault(node, _Seen()), tuple(range(values.ndim - 1))
            if values.size:
                so_far.extremes += map(np.nan_to_num, (values.min(others), values.max(others)))
            if values.size and values.ndim > 1 and lesson.case.content == "natural":
                places = tuple(rng.integers(size, size=_KEPT_ROWS) for size in values.shape[:-1])
                so_far.rows.append(np.nan_to_num(values[places]))
    return {editing.name_of(node): _best(node, found) for node, found in seen.items() if found.rows}


def _best(node: ir.Node, seen: _Seen) -> Range:
    rows, weight = np.concatenate(seen.rows), editing.weight_of(node)
    assert weight is not None
    # Padding is added after the centre is taken off, so it would no longer stand for zero.
    padded = any(node.attributes.get_ints("pads", ())) or "SAME" in node.attributes.get_string(
        "auto_pad", ""
    )
    view = _by_input(node, weight)
    grouped = len(view) != rows.shape[1]
    centre = None if padded or grouped else rows.mean(axis=0)
    rows, extremes = (a if centre is None else a - centre for a in (rows, np.stack(seen.extremes)))
    peaks = np.abs(extremes).max(axis=0)

    def smoothed(factors: np.ndarray | None) -> Range:
        by = 1 if factors is None else factors
        return Range(_ROOM * float((peaks / by).max()), factors, centre)

    if grouped:
        return smoothed(None)
    sizes = np.abs(view).reshape(len(view), -1).max(axis=1)
    matrix = view.reshape(len(view), -1)[:, :: max(1, view[0].size // 256)]
    inputs, weights = (np.maximum(a, 1e-2 * a.max() + 1e-12) for a in (peaks, sizes))
    # A channel that was quiet here may be loud on other inputs, so only the loudest are evened.
    inputs = np.maximum(inputs, np.quantile(inputs, 0.9))

    def error(choice: Range) -> float:
        factors = np.ones_like(inputs) if choice.smoothing is None else choice.smoothing
        scaled = matrix * factors[:, None]
        got = _to_grid(rows / factors, choice.top) @ _to_grid(scaled, np.abs(scaled).max(axis=0))
        return float(np.square(got - rows @ matrix).sum())

    smoothings = (inputs**share / weights ** (1 - share) for share in _SMOOTHINGS)
    return min(map(smoothed, [None, *smoothings]), key=error)
