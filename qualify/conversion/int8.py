"""Static INT8, in the Q/DQ form that TensorRT takes. The weights stay float behind their pairs."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from qualify.conversion import activations, evening, ranges, sites
from qualify.conversion.activations import Activations
from qualify.conversion.calibration import Calibration
from qualify.conversion.mixed_graph import MixedGraph
from qualify.conversion.ranges import Rounding
from qualify.conversion.search import Block, Search
from qualify.conversion.sites import Edge, Site
from qualify.graph import editing
from qualify.run import Run


@dataclass
class _Choice:
    """How one site would be quantised."""

    site: Site
    rounding: Rounding
    mean: np.ndarray  # Of each channel of its input, once that is evened.
    spread: np.ndarray
    follower_steps: list[float]


class Quantiser:
    def __init__(self, calibration: Calibration, run: Run, stored_as: type[np.floating]) -> None:
        """`stored_as` is the type in which the file will hold the weights."""
        self._calibration, self._run, self._stored_as = calibration, run, stored_as
        self._weight_steps: dict[str, np.ndarray] = {}

    def quantise(self, model: ir.Model, kept: set[str], work: dict[str, int]) -> dict[str, str]:
        """Add pairs in place. Returns the layers that it spared, each with the reason."""
        choices = self._choices(model, sites.find(model.graph, kept, work))
        # What costs nothing is done for all, so that the search sees the weights that will ship.
        for choice in choices:
            if evening.folds(choice.site):
                evening.even(choice.site, choice.rounding)
                choice.rounding = Rounding(choice.rounding.step)
        spared = self._search(model.clone(), choices, work) if choices else {}
        chosen = [choice for choice in choices if choice.site.name not in spared]
        self._run.progress(f"quantising the inputs of {len(chosen)} of {len(choices)} layers")
        for choice in chosen:
            evening.even(choice.site, choice.rounding)
        pairs: dict[ir.Value, ir.Value] = {}
        for edge, step in (item for choice in chosen for item in _steps(choice, choice.site)):
            source = edge.tensor
            pairs[source] = pairs.get(source) or _pair(step, source, f"{source.name}/rounded")
            edge.node.replace_input_with(edge.at, pairs[source])
        for layer in (layer for choice in chosen for layer in choice.site.layers):
            self._pair_weight(layer)
        RemoveUnusedNodesPass()(model)
        model.graph.sort()
        return {
            editing.name_of(layer): spared[choice.site.name]
            for choice in choices
            for layer in choice.site.layers
            if choice.site.name in spared
        }

    def _choices(self, model: ir.Model, found: list[Site]) -> list[_Choice]:
        axes = {edge.tensor: 1 if s.convolves else -1 for s in found for edge in s.edges}
        threads = self._run.threads
        seen = activations.measure(model, axes, self._calibration, threads) if axes else {}
        found = [site for site in found if all(edge.tensor in seen for edge in site.edges)]
        roundings = {site.tensor: _rounding(site, seen[site.tensor]) for site in found}

        def step_of(edge: Edge) -> float:
            # The largest of some values is on their grid, so one rounding serves both sides.
            same = edge.node.outputs[0] if edge.node.op_type == "MaxPool" else edge.tensor
            known = roundings.get(same)
            if known and known.smoothing is None and known.centre is None:
                return known.step
            return ranges.best_rounding(seen[edge.tensor], [], False, False).step

        def choice(site: Site) -> _Choice:
            own, rounding = seen[site.tensor], roundings[site.tensor]
            rows = rounding.evened(own.rows)
            mean = own.mean(rows)
            spread = own.mean(np.square(rows - mean))
            return _Choice(site, rounding, mean, spread, list(map(step_of, site.followers)))

        return list(map(choice, found))

    def _search(
        self, model: ir.Model, choices: list[_Choice], work: dict[str, int]
    ) -> dict[str, str]:
        """`model` is a copy to change."""
        nodes = {editing.name_of(node): node for node in model.graph}
        copies = [choice.site.among(nodes) for choice in choices]
        for choice, site in zip(choices, copies):
            evening.even(site, choice.rounding)
        mixed = MixedGraph(model, len(choices))
        for at, (choice, site) in enumerate(zip(choices, copies)):
            for edge, step in _steps(choice, site):
                mixed.lower_input(at, edge.node, edge.at, partial(_pair, step))
        for at, (choice, site) in enumerate(zip(choices, copies)):
            for layer in site.layers:
                weight = ranges.weight_of(layer)
                stored = weight.astype(self._stored_as).astype(np.float32)
                steps = ranges.weight_steps(layer, stored, choice.mean, choice.spread)
                self._weight_steps[editing.name_of(layer)] = steps
                mixed.lower_weight(at, layer, partial(self._rounded, layer, weight), weight)
        RemoveUnusedNodesPass()(model)
        blocks = [
            Block(site.name, sum(work.get(editing.name_of(layer), 0) for layer in site.layers))
            for site in copies
        ]
        return Search(mixed, self._calibration, self._run).spared(blocks)

    def _rounded(self, layer: ir.Node, weight: np.ndarray) -> np.ndarray:
        steps = self._weight_steps[editing.name_of(layer)]
        along = steps.reshape(-1, *[1] * (weight.ndim - 2 + ranges.input_axis(layer)))
        return ranges.rounded(weight.astype(self._stored_as).astype(np.float32), along)

    def _pair_weight(self, layer: ir.Node) -> None:
        name, weight = editing.name_of(layer), np.ascontiguousarray(ranges.weight_of(layer))
        own = editing.add_constant(layer.outputs[0], f"{name}/weight", weight)
        axis = 1 - ranges.input_axis(layer)
        paired = _pair(self._weight_steps[name], own, f"{name}/weight/rounded", axis=axis)
        layer.replace_input_with(1, paired)


def _rounding(site: Site, seen: Activations) -> Rounding:
    """A step between two convolutions would part their kernels, so there it must fold."""
    free = not site.convolves
    return ranges.best_rounding(
        seen, site.layers, smooths=free or evening.folds(site), centres=free
    )


def _steps(choice: _Choice, site: Site) -> list[tuple[Edge, float]]:
    return list(zip(site.edges, [choice.rounding.step] * len(site.layers) + choice.follower_steps))


def _pair(step: np.ndarray | float, value: ir.Value, name: str, **axis: int) -> ir.Value:
    steps = np.asarray(step, np.float32)
    scale = editing.add_constant(value, f"{name}/step", steps)
    zero = editing.add_constant(value, f"{name}/zero", np.zeros(steps.shape, np.int8))
    narrow = editing.derive(value, f"{name}/int8", "QuantizeLinear", scale, zero, **axis)
    return editing.derive(narrow, name, "DequantizeLinear", scale, zero, **axis)
