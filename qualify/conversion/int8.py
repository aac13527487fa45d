"""Quantises a graph's matrix multiplications and convolutions to INT8, in TensorRT's Q/DQ form.

A Q/DQ pair is a QuantizeLinear followed by a DequantizeLinear. It rounds a float tensor to a
multiple of its scale, from -128 to 127 times that. TensorRT runs a layer in INT8 when both its
input and its weight come through a pair. The weights stay float in the file, behind their pairs:

    x -> Q -> DQ --+
                   +--> MatMul -> y
    w -> Q -> DQ --+

The unit of work is a layer group: the layers that read one tensor, and so share its pair. A group
of convolutions may also have followers, which are inputs of a later residual Add or pool that need
pairs too if TensorRT is to stay in INT8.

`Quantiser.quantise` works in four stages:

1. Plan. It runs the calibration inputs, and chooses a scale and a smoothing for each group's
   input. Smoothing, as in SmoothQuant, divides the input's loud channels by factors and multiplies
   the weights by them. No output changes, but one scale then suits all channels better.
2. It applies at once each smoothing that folds into the weights of an earlier node.
3. Search. On a copy of the graph, it finds the groups that INT8 would harm too much.
4. It smooths every other group, and gives pairs to its input, its followers and its weights.
"""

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
class _GroupPlan:
    """How one layer group will be quantised, unless the search keeps it in FP16."""

    group: LayerGroup
    quantisation: Quantisation  # The scale of its input, and the smoothing still to be applied.
    mean: np.ndarray  # The mean of each channel of its input, once that is smoothed.
    spread: np.ndarray  # The variance of each of those channels.
    follower_scales: list[float]  # One for each of `group.followers`.


class Quantiser:
    """Adds Q/DQ pairs to one model. Call `quantise` once."""

    def __init__(self, calibration: Calibration, run: Run, stored_as: type[np.floating]) -> None:
        """`stored_as` is the type in which the finished file will hold the weights."""
        self._calibration = calibration
        self._run = run
        self._stored_as = stored_as
        # By layer name, a scale for each output channel. Preparing the search fills this in, and
        # the finished file gets the same scales that the search tried.
        self._weight_scales: dict[str, np.ndarray] = {}

    def quantise(self, model: ir.Model, kept: set[str], work: dict[str, int]) -> dict[str, str]:
        """Add Q/DQ pairs to the model, in place.

        Args:
            model: An FP32 model.
            kept: The names of the nodes that must not be quantised.
            work: The multiply-adds of each layer, by its name.

        Returns:
            The name of each layer that the search left unquantised, with the reason.
        """
        plans = self._plan(model, layer_groups.find(model.graph, kept, work))
        _apply_folding_smoothings(plans)

        reasons_by_group = self._search(model.clone(), plans, work) if plans else {}
        accepted = [plan for plan in plans if plan.group.name not in reasons_by_group]
        self._run.progress(f"quantising the inputs of {len(accepted)} of {len(plans)} layers")

        for plan in accepted:
            smoothing.smooth(plan.group, plan.quantisation)
        _add_input_pairs(accepted)
        for plan in accepted:
            for layer in plan.group.layers:
                self._add_weight_pair(layer)
        RemoveUnusedNodesPass()(model)
        model.graph.sort()
        return _reasons_by_layer(plans, reasons_by_group)

    def _plan(self, model: ir.Model, groups: list[LayerGroup]) -> list[_GroupPlan]:
        """Measure the groups' inputs, and return a plan for each group that could be measured."""
        measured = self._measure(model, groups)
        # A tensor that was empty on every calibration input gives nothing to choose a scale by.
        groups = [group for group in groups if all(edge.tensor in measured for edge in group.edges)]
        quantisations = {
            group.tensor: _input_quantisation(group, measured[group.tensor]) for group in groups
        }
        plans = []
        for group in groups:
            inputs = measured[group.tensor]
            quantisation = quantisations[group.tensor]
            smoothed_rows = quantisation.smoothed(inputs.rows)
            mean = inputs.mean(smoothed_rows)
            variance = inputs.mean(np.square(smoothed_rows - mean))
            follower_scales = [
                _follower_scale(edge, quantisations, measured) for edge in group.followers
            ]
            plans.append(_GroupPlan(group, quantisation, mean, variance, follower_scales))
        return plans

    def _measure(self, model: ir.Model, groups: list[LayerGroup]) -> dict[ir.Value, Activations]:
        """Return what each tensor that may get a pair holds on the calibration inputs."""
        channel_axes = {}
        for group in groups:
            for edge in group.edges:
                channel_axes[edge.tensor] = 1 if group.convolves else -1
        if not channel_axes:
            return {}
        return activations.measure(model, channel_axes, self._calibration, self._run.threads)

    def _search(
        self, scratch: ir.Model, plans: list[_GroupPlan], work: dict[str, int]
    ) -> dict[str, str]:
        """Return the name of each group that must stay unquantised, with the reason.

        `scratch` is a copy of the model. It is rewritten so that each group has a switch between
        its float and its quantised form, which lets one session try any mixture of the two.
        """
        nodes_by_name = {editing.name_of(node): node for node in scratch.graph}
        copies = [plan.group.in_copy(nodes_by_name) for plan in plans]
        for plan, group in zip(plans, copies):
            smoothing.smooth(group, plan.quantisation)

        mixed = MixedGraph(scratch, len(plans))
        for block, (plan, group) in enumerate(zip(plans, copies)):
            for edge, scale in zip(group.edges, _edge_scales(plan)):
                mixed.convert_input(block, edge.node, edge.at, partial(_add_pair, scale))
        # The weights come last, because switching one replaces its layer by another node.
        for block, (plan, group) in enumerate(zip(plans, copies)):
            for layer in group.layers:
                weight = scales.weight_of(layer)
                self._weight_scales[editing.name_of(layer)] = scales.weight_scales(
                    layer, self._as_stored(weight), plan.mean, plan.spread
                )
                rounded_weight = partial(self._rounded_weight, layer, weight)
                mixed.convert_weight(block, layer, rounded_weight, weight)
        RemoveUnusedNodesPass()(scratch)

        blocks = [Block(group.name, _multiply_adds(group, work)) for group in copies]
        return Search(mixed, self._calibration, self._run).blocks_to_keep(blocks)

    def _as_stored(self, weight: np.ndarray) -> np.ndarray:
        """Return the weight in FP32, after any rounding that storing it in the file will cause."""
        return weight.astype(self._stored_as).astype(np.float32)

    def _rounded_weight(self, layer: ir.Node, weight: np.ndarray) -> np.ndarray:
        """Return what the layer's weight will be once it has passed through its pair."""
        channel_scales = self._weight_scales[editing.name_of(layer)]
        broadcastable = scales.along_axis(channel_scales, scales.output_axis(layer), weight.ndim)
        return scales.rounded(self._as_stored(weight), broadcastable)

    def _add_weight_pair(self, layer: ir.Node) -> None:
        """Give the layer its own copy of its weight, behind a pair with a scale per channel."""
        name = editing.name_of(layer)
        weight = np.ascontiguousarray(scales.weight_of(layer))
        stored = editing.add_constant(layer.outputs[0], f"{name}/weight", weight)
        axis = scales.output_axis(layer)
        rounded = _add_pair(self._weight_scales[name], stored, f"{name}/weight/rounded", axis=axis)
        layer.replace_input_with(1, rounded)


def _input_quantisation(group: LayerGroup, inputs: Activations) -> Quantisation:
    """Choose the scale and the smoothing of a group's input.

    Smoothing may need a Mul, and centring an Add. An extra node between two convolutions would
    split TensorRT's fused kernels. So their input is never centred, and is smoothed only where the
    factors fold into earlier weights.
    """
    may_add_nodes = not group.convolves
    may_smooth = may_add_nodes or smoothing.folds(group)
    return scales.best_quantisation(inputs, group.layers, smooths=may_smooth, centres=may_add_nodes)


def _follower_scale(
    edge: Edge,
    quantisations: dict[ir.Value, Quantisation],
    measured: dict[ir.Value, Activations],
) -> float:
    """Return the scale for a follower's pair. It reuses a group's scale where one applies.

    `quantisations` holds what was chosen for each tensor that is the input of a group.
    """
    # The largest of some rounded values is itself rounded, so a MaxPool's input and output can
    # share a scale, and the second rounding then loses nothing.
    shares_with = edge.node.outputs[0] if edge.node.op_type == "MaxPool" else edge.tensor
    chosen = quantisations.get(shares_with)
    if chosen and chosen.smoothing is None and chosen.centre is None:
        return chosen.scale
    return scales.best_quantisation(measured[edge.tensor], [], smooths=False, centres=False).scale


def _apply_folding_smoothings(plans: list[_GroupPlan]) -> None:
    """Apply each smoothing that folds into earlier weights, and leave only the scale in its plan.

    These cost nothing at run time, so they are applied whether or not the group ends up quantised.
    The search then sees the weights that will ship.
    """
    for plan in plans:
        if smoothing.folds(plan.group):
            smoothing.smooth(plan.group, plan.quantisation)
            plan.quantisation = Quantisation(plan.quantisation.scale)


def _edge_scales(plan: _GroupPlan) -> list[float]:
    """Return a scale for each of the group's `edges`: its layers' inputs, then its followers."""
    layer_scales = [plan.quantisation.scale for _ in plan.group.layers]
    return layer_scales + plan.follower_scales


def _add_input_pairs(plans: list[_GroupPlan]) -> None:
    """Put a pair before each layer and follower. A tensor gets one pair, which they share."""
    rounded: dict[ir.Value, ir.Value] = {}
    for plan in plans:
        for edge, scale in zip(plan.group.edges, _edge_scales(plan)):
            tensor = edge.tensor
            if tensor not in rounded:
                rounded[tensor] = _add_pair(scale, tensor, f"{tensor.name}/rounded")
            edge.node.replace_input_with(edge.at, rounded[tensor])


def _add_pair(scale: np.ndarray | float, value: ir.Value, name: str, **attributes: int) -> ir.Value:
    """Add a Q/DQ pair that reads `value`, and return its output, which is called `name`.

    For one scale per channel, pass an array of scales and the attribute `axis`.
    """
    scale_array = np.asarray(scale, np.float32)
    stored_scale = editing.add_constant(value, f"{name}/step", scale_array)
    zero_point = editing.add_constant(value, f"{name}/zero", np.zeros(scale_array.shape, np.int8))
    operands = (stored_scale, zero_point)
    quantised = editing.derive(value, f"{name}/int8", "QuantizeLinear", *operands, **attributes)
    return editing.derive(quantised, name, "DequantizeLinear", *operands, **attributes)


def _multiply_adds(group: LayerGroup, work: dict[str, int]) -> int:
    return sum(work.get(editing.name_of(layer), 0) for layer in group.layers)


def _reasons_by_layer(plans: list[_GroupPlan], reasons_by_group: dict[str, str]) -> dict[str, str]:
    """Return the name of each layer of an unquantised group, with that group's reason."""
    reasons = {}
    for plan in plans:
        if plan.group.name in reasons_by_group:
            for layer in plan.group.layers:
                reasons[editing.name_of(layer)] = reasons_by_group[plan.group.name]
    return reasons
