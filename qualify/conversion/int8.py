"""Static INT8, in the Q/DQ form that TensorRT takes. The weights stay float behind their pairs."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from qualify.conversion import activations, layer_groups, scales, smoothing
from qualify.conversion.activations import Activations
from qualify.conversion.calibration import Calibration
from qualify.conversion.layer_groups import Edge, LayerGroup
from qualify.conversion.mixed_graph import MixedGraph
from qualify.conversion.scales import Quantisation
from qualify.conversion.search import Block, Search
from qualify.graph import editing
from qualify.run import Run


@dataclass
class _Choice:
    """How one site would be quantised."""

    group: LayerGroup
    quantisation: Quantisation
    mean: np.ndarray  # Of each channel of its input, once that is evened.
    spread: np.ndarray
    follower_scales: list[float]


class Quantiser:
    def __init__(self, calibration: Calibration, run: Run, stored_as: type[np.floating]) -> None:
        """`stored_as` is the type in which the file will hold the weights."""
        self._calibration, self._run, self._stored_as = calibration, run, stored_as
        self._weight_scales: dict[str, np.ndarray] = {}

    def quantise(self, model: ir.Model, kept: set[str], work: dict[str, int]) -> dict[str, str]:
        """Add pairs in place. Returns the layers that it spared, each with the reason."""
        choices = self._choices(model, layer_groups.find(model.graph, kept, work))
        # What costs nothing is done for all, so that the search sees the weights that will ship.
        for choice in choices:
            if smoothing.folds(choice.group):
                smoothing.smooth(choice.group, choice.quantisation)
                choice.quantisation = Quantisation(choice.quantisation.scale)
        spared = self._search(model.clone(), choices, work) if choices else {}
        chosen = [choice for choice in choices if choice.group.name not in spared]
        self._run.progress(f"quantising the inputs of {len(chosen)} of {len(choices)} layers")
        for choice in chosen:
            smoothing.smooth(choice.group, choice.quantisation)
        pairs: dict[ir.Value, ir.Value] = {}
        for edge, scale in (
            item for choice in chosen for item in _edge_scales(choice, choice.group)
        ):
            source = edge.tensor
            pairs[source] = pairs.get(source) or _pair(scale, source, f"{source.name}/rounded")
            edge.node.replace_input_with(edge.at, pairs[source])
        for layer in (layer for choice in chosen for layer in choice.group.layers):
            self._pair_weight(layer)
        RemoveUnusedNodesPass()(model)
        model.graph.sort()
        return {
            editing.name_of(layer): spared[choice.group.name]
            for choice in choices
            for layer in choice.group.layers
            if choice.group.name in spared
        }

    def _choices(self, model: ir.Model, found: list[LayerGroup]) -> list[_Choice]:
        axes = {edge.tensor: 1 if s.convolves else -1 for s in found for edge in s.edges}
        threads = self._run.threads
        seen = activations.measure(model, axes, self._calibration, threads) if axes else {}
        found = [group for group in found if all(edge.tensor in seen for edge in group.edges)]
        quantisations = {group.tensor: _quantisation(group, seen[group.tensor]) for group in found}

        def scale_of(edge: Edge) -> float:
            # The largest of some values is on their grid, so one rounding serves both sides.
            same = edge.node.outputs[0] if edge.node.op_type == "MaxPool" else edge.tensor
            known = quantisations.get(same)
            if known and known.smoothing is None and known.centre is None:
                return known.scale
            return scales.best_quantisation(seen[edge.tensor], [], False, False).scale

        def choice(group: LayerGroup) -> _Choice:
            own, quantisation = seen[group.tensor], quantisations[group.tensor]
            rows = quantisation.smoothed(own.rows)
            mean = own.mean(rows)
            spread = own.mean(np.square(rows - mean))
            return _Choice(group, quantisation, mean, spread, list(map(scale_of, group.followers)))

        return list(map(choice, found))

    def _search(
        self, model: ir.Model, choices: list[_Choice], work: dict[str, int]
    ) -> dict[str, str]:
        """`model` is a copy to change."""
        nodes = {editing.name_of(node): node for node in model.graph}
        copies = [choice.group.among(nodes) for choice in choices]
        for choice, group in zip(choices, copies):
            smoothing.smooth(group, choice.quantisation)
        mixed = MixedGraph(model, len(choices))
        for at, (choice, group) in enumerate(zip(choices, copies)):
            for edge, scale in _edge_scales(choice, group):
                mixed.convert_input(at, edge.node, edge.at, partial(_pair, scale))
        for at, (choice, group) in enumerate(zip(choices, copies)):
            for layer in group.layers:
                weight = scales.weight_of(layer)
                stored = weight.astype(self._stored_as).astype(np.float32)
                channel_scales = scales.weight_scales(layer, stored, choice.mean, choice.spread)
                self._weight_scales[editing.name_of(layer)] = channel_scales
                mixed.convert_weight(at, layer, partial(self._rounded, layer, weight), weight)
        RemoveUnusedNodesPass()(model)
        blocks = [
            Block(group.name, sum(work.get(editing.name_of(layer), 0) for layer in group.layers))
            for group in copies
        ]
        return Search(mixed, self._calibration, self._run).spared(blocks)

    def _rounded(self, layer: ir.Node, weight: np.ndarray) -> np.ndarray:
        channel_scales = self._weight_scales[editing.name_of(layer)]
        along = channel_scales.reshape(-1, *[1] * (weight.ndim - 2 + scales.input_axis(layer)))
        return scales.rounded(weight.astype(self._stored_as).astype(np.float32), along)

    def _pair_weight(self, layer: ir.Node) -> None:
        name, weight = editing.name_of(layer), np.ascontiguousarray(scales.weight_of(layer))
        own = editing.add_constant(layer.outputs[0], f"{name}/weight", weight)
        axis = 1 - scales.input_axis(layer)
        paired = _pair(self._weight_scales[name], own, f"{name}/weight/rounded", axis=axis)
        layer.replace_input_with(1, paired)


def _quantisation(group: LayerGroup, seen: Activations) -> Quantisation:
    """A step between two convolutions would part their kernels, so there it must fold."""
    free = not group.convolves
    return scales.best_quantisation(
        seen, group.layers, smooths=free or smoothing.folds(group), centres=free
    )


def _edge_scales(choice: _Choice, group: LayerGroup) -> list[tuple[Edge, float]]:
    return list(
        zip(group.edges, [choice.quantisation.scale] * len(group.layers) + choice.follower_scales)
    )


def _pair(scale: np.ndarray | float, value: ir.Value, name: str, **axis: int) -> ir.Value:
    channel_scales = np.asarray(scale, np.float32)
    stored = editing.add_constant(value, f"{name}/step", channel_scales)
    zero = editing.add_constant(value, f"{name}/zero", np.zeros(channel_scales.shape, np.int8))
    narrow = editing.derive(value, f"{name}/int8", "QuantizeLinear", stored, zero, **axis)
    return editing.derive(narrow, name, "DequantizeLinear", stored, zero, **axis)
