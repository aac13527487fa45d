"""Where Q/DQ pairs go, so that TensorRT fuses them into INT8 kernels."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qualify.graph import editing

_LEAST_WIDTH = 16  # Narrower products cannot use INT8's tensor cores.
_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_FUSED_AFTER = ("Relu", "Clip", "LeakyRelu", "BatchNormalization")


class Edge(NamedTuple):
    """One input of a node."""

    node: ir.Node
    at: int

    @property
    def tensor(self) -> ir.Value:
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
        return editing.name_of(self.layers[0])

    @property
    def edges(self) -> list[Edge]:
        return [*(Edge(layer, 0) for layer in self.layers), *self.followers]

    @property
    def tensor(self) -> ir.Value:
        return self.edges[0].tensor

    @property
    def convolves(self) -> bool:
        return self.layers[0].op_type == "Conv"

    def among(self, nodes: dict[str, ir.Node]) -> "LayerGroup":
        """The same site in a copy of the graph, whose nodes are given by name."""
        followers = [Edge(nodes[editing.name_of(node)], at) for node, at in self.followers]
        return LayerGroup([nodes[editing.name_of(layer)] for layer in self.layers], followers)


def find(graph: ir.Graph, kept: set[str], work: dict[str, int]) -> list[LayerGroup]:
    """`kept` names the nodes that must stay FP32, and `work` gives each layer's multiply-adds."""
    layers = [node for node in graph if _takes_int8(node) and editing.name_of(node) not in kept]
    layer_groups: dict[ir.Value | None, LayerGroup] = {}
    large = [node for node in layers if not _is_small(node, work)]
    for layer in large if large[1:] else layers:  # The search needs a choice.
        group = layer_groups.setdefault(layer.inputs[0], LayerGroup([]))
        if not group.layers or group.convolves == (layer.op_type == "Conv"):  # The same channels.
            group.layers.append(layer)
    joined: set[ir.Node] = set()
    for group in reversed(
        layer_groups.values()
    ):  # Of two branches, the longer ends in the later site.
        for layer in group.layers if group.convolves else ():
            edges = [edge for edge in _followers(layer) if editing.name_of(edge.node) not in kept]
            if not joined.intersection(edge.node for edge in edges):
                group.followers += edges
                joined.update(edge.node for edge in edges)
    return list(layer_groups.values())


def depthwise(graph: ir.Graph) -> set[str]:
    """The convolutions that filter each channel by itself."""
    found = set()
    for node in (node for node in graph if node.op_type == "Conv"):
        weight = editing.weight_of(node)
        if weight is not None and weight.shape[1] == 1 < node.attributes.get_int("group", 1):
            found.add(editing.name_of(node))
    return found


def _takes_int8(node: ir.Node) -> bool:
    weight = editing.weight_of(node) if node.op_type in ("MatMul", "Gemm", "Conv") else None
    if weight is None or weight.dtype != np.float32 or editing.constant(node.inputs[0]) is not None:
        return False
    return node.op_type == "Conv" or (weight.ndim == 2 and not node.attributes.get_int("transA", 0))


def _is_small(layer: ir.Node, work: dict[str, int]) -> bool:
    """It is narrow, or has one row for each input, so its pairs would cost more than it saves."""
    weight = editing.weight_of(layer)
    assert weight is not None
    groups = layer.attributes.get_int("group", 1)
    narrow = min(weight.shape[0], weight.shape[1] * groups) < _LEAST_WIDTH
    return narrow or work.get(editing.name_of(layer)) == weight.size


def _followers(layer: ir.Node) -> Iterator[Edge]:
    value, has_joined = layer.outputs[0], False
    while len(readers := value.consumers()) == 1 and not value.is_graph_output():
        (node,) = readers
        others = [at for at, given in enumerate(node.inputs) if given is not value]
        if node.op_type in _POOLS:
            yield Edge(node, 0)
            return
        if node.op_type == "Add" and others and editing.constant(node.inputs[others[0]]) is None:
            if has_joined:
                return
            has_joined = True
            yield Edge(node, others[0])
        elif node.op_type not in (*_FUSED_AFTER, "Add"):
            return
        value = node.outputs[0]
