"""Finds where Q/DQ pairs go, so that TensorRT fuses them into INT8 kernels.

A layer is a MatMul, Gemm or Conv with a stored weight. The layers that read one tensor form a
group, as an attention's query, key and value projections do, and share one pair on that tensor.

TensorRT fuses a convolution with the residual Add, the activation and the pool that follow it. To
stay in INT8 there, it needs pairs on the Add's other input and on the pool's input too. Those
inputs are the group's followers.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qualify.graph import editing

_LEAST_WIDTH = 16  # A layer with fewer channels cannot use INT8's tensor cores.
_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_FUSED_AFTER = ("Relu", "Clip", "LeakyRelu", "BatchNormalization")


class Edge(NamedTuple):
    """One input of a node."""

    node: ir.Node
    at: int  # Its index among the node's inputs.

    @property
    def tensor(self) -> ir.Value:
        """The tensor that the node now reads there."""
        value = self.node.inputs[self.at]
        assert value is not None
        return value


@dataclass
class LayerGroup:
    """The layers that read one tensor. They share its pair, so TensorRT merges them."""

    layers: list[ir.Node]
    # A residual's skip input, or a pool's. Without a pair there, a convolution writes floats.
    followers: list[Edge] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The name of the first layer, which stands for the group."""
        return editing.name_of(self.layers[0])

    @property
    def edges(self) -> list[Edge]:
        """Every input that gets a pair: the layers' data inputs, and then the followers."""
        layer_inputs = [Edge(layer, 0) for layer in self.layers]
        return layer_inputs + self.followers

    @property
    def tensor(self) -> ir.Value:
        """The tensor that all the layers read."""
        return self.edges[0].tensor

    @property
    def convolves(self) -> bool:
        """Whether the layers are convolutions. Otherwise they are matrix multiplications."""
        return self.layers[0].op_type == "Conv"

    def in_copy(self, nodes: dict[str, ir.Node]) -> "LayerGroup":
        """Return the same group in a copy of the graph, whose nodes are given by name."""
        followers = [Edge(nodes[editing.name_of(edge.node)], edge.at) for edge in self.followers]
        return LayerGroup([nodes[editing.name_of(layer)] for layer in self.layers], followers)


def find(graph: ir.Graph, kept: set[str], work: dict[str, int]) -> list[LayerGroup]:
    """Return the groups of layers that are worth quantising, in the graph's order.

    `kept` names the nodes that must not be quantised, and `work` gives each layer's multiply-adds.
    """
    layers = [node for node in graph if _takes_int8(node) and editing.name_of(node) not in kept]
    large_layers = [layer for layer in layers if not _is_small(layer, work)]
    if len(large_layers) > 1:  # Otherwise the small ones stay in, since the search needs a choice.
        layers = large_layers

    groups_by_input: dict[ir.Value | None, LayerGroup] = {}
    for layer in layers:
        group = groups_by_input.setdefault(layer.inputs[0], LayerGroup([]))
        # A convolution and a matrix multiplication take different axes for the channels.
        is_convolution = layer.op_type == "Conv"
        if not group.layers or group.convolves == is_convolution:
            group.layers.append(layer)

    groups = list(groups_by_input.values())
    _assign_followers(groups, kept)
    return groups


def depthwise(graph: ir.Graph) -> set[str]:
    """Return the names of the convolutions that filter each channel by itself."""
    names = set()
    for node in graph:
        weight = editing.weight_of(node) if node.op_type == "Conv" else None
        if weight is not None and weight.shape[1] == 1 and node.attributes.get_int("group", 1) > 1:
            names.add(editing.name_of(node))
    return names


def _takes_int8(node: ir.Node) -> bool:
    """Return whether the node is a layer that applies a stored FP32 weight to computed data."""
    if node.op_type not in ("MatMul", "Gemm", "Conv"):
        return False
    weight = editing.weight_of(node)
    if weight is None or weight.dtype != np.float32 or editing.constant(node.inputs[0]) is not None:
        return False
    if node.op_type == "Conv":
        return True
    return weight.ndim == 2 and not node.attributes.get_int("transA", 0)


def _is_small(layer: ir.Node, work: dict[str, int]) -> bool:
    """Return whether a layer's pairs would cost more than they save.

    That is so if it has few channels, or if it is applied to a single row, as a head is.
    """
    weight = editing.weight_of(layer)
    assert weight is not None
    convolution_groups = layer.attributes.get_int("group", 1)
    is_narrow = min(weight.shape[0], weight.shape[1] * convolution_groups) < _LEAST_WIDTH
    uses_each_weight_once = work.get(editing.name_of(layer)) == weight.size
    return is_narrow or uses_each_weight_once


def _assign_followers(groups: list[LayerGroup], kept: set[str]) -> None:
    """Give each group of convolutions its followers. No node follows two layers."""
    claimed: set[ir.Node] = set()
    # Where two branches meet, the longer ends in the later group, which should get the Add.
    for group in reversed(groups):
        if not group.convolves:
            continue
        for layer in group.layers:
            edges = [edge for edge in _followers(layer) if editing.name_of(edge.node) not in kept]
            nodes = {edge.node for edge in edges}
            if claimed.isdisjoint(nodes):
                group.followers += edges
                claimed |= nodes


def _followers(layer: ir.Node) -> Iterator[Edge]:
    """Yield the skip input of the residual Add after a convolution, and the input of a pool.

    It follows the layer's output for as long as that has one reader, which TensorRT fuses with it.
    """
    value = layer.outputs[0]
    has_residual = False
    while len(value.consumers()) == 1 and not value.is_graph_output():
        (node,) = value.consumers()
        if node.op_type in _POOLS:
            yield Edge(node, 0)
            return
        if node.op_type == "Add":
            others = [index for index, operand in enumerate(node.inputs) if operand is not value]
            adds_a_branch = others and editing.constant(node.inputs[others[0]]) is None
            if adds_a_branch:
                if has_residual:  # A kernel takes only one.
                    return
                has_residual = True
                yield Edge(node, others[0])
        elif node.op_type not in _FUSED_AFTER:
            return
        value = node.outputs[0]
