"""Rewrites a graph so that a site's layers get an evened input, and give the same outputs."""

import numpy as np
import onnx_ir as ir

from qualify.conversion.layer_groups import Edge, LayerGroup
from qualify.conversion.scales import Quantisation, by_output, input_axis, weight_of
from qualify.graph import editing

_PASS_A_FACTOR = ("Relu", "LeakyRelu", "MaxPool")


def folds(group: LayerGroup) -> bool:
    """Whether the norm or weights before it can do the evening, at no cost when it runs."""
    own = {edge.node for edge in group.edges[: len(group.layers)]}
    return own.issuperset(group.tensor.consumers()) and bool(_path(group.tensor, group.convolves))


def smooth(group: LayerGroup, quantisation: Quantisation) -> None:
    if quantisation.smoothing is None and quantisation.centre is None:
        return
    value = group.tensor
    path = _path(value, group.convolves) if folds(group) else []
    factors = None if quantisation.smoothing is None else 1 / quantisation.smoothing
    shift = (
        None
        if quantisation.centre is None
        else -quantisation.centre * (1 if factors is None else factors)
    )
    if factors is not None and path:
        for node in path:
            _scale_output(node, factors)
    elif factors is not None:
        by = editing.add_constant(value, f"{group.name}/smoothing", factors)
        value = editing.derive(value, f"{group.name}/smoothed", "Mul", by)
    if shift is not None and path and (bias := _bias_input(path[0])):
        _change(bias, 1, shift)
    elif shift is not None:
        by = editing.add_constant(value, f"{group.name}/centre", shift)
        value = editing.derive(value, f"{group.name}/centred", "Add", by)
    for layer in group.layers:
        layer.replace_input_with(0, value)
        weight = weight_of(layer)
        if quantisation.centre is not None:
            given = by_output(layer, weight)[..., 0] @ quantisation.centre.astype(float)
            _add_to_output(layer, given * layer.attributes.get_float("alpha", 1.0))
        if quantisation.smoothing is not None:
            _set(
                Edge(layer, 1),
                weight * _along(quantisation.smoothing, input_axis(layer), weight.ndim),
            )


def _along(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return vector.reshape(-1, *[1] * (rank - 1 - axis))


def _vector_input(node: ir.Node) -> Edge | None:
    """The constant of a Mul or an Add that has a number for each place of the last axis."""
    for at, value in enumerate(node.inputs if node.op_type in ("Mul", "Add") else ()):
        if (tensor := editing.constant(value)) is not None and len(tensor.shape) == 1:
            return Edge(node, at) if tensor.size > 1 else None
    return None


def _bias_input(node: ir.Node) -> Edge | None:
    if node.op_type == "Add":
        return _vector_input(node)
    has_one = node.op_type in ("LayerNormalization", "Gemm", "Conv") and node.inputs[2:]
    stored = editing.constant(node.inputs[2]) if has_one else None
    plain = stored is not None and node.attributes.get_float("beta", 1.0) == 1
    return Edge(node, 2) if plain else None


def _path(value: ir.Value, convolves: bool) -> list[ir.Node]:
    """The nodes back to one whose weights scale each channel, or none if there is no such one."""
    node = value.producer()
    if node is None or value.is_graph_output():
        return []
    constants = all(editing.constant(given) is not None for given in node.inputs[2:] if given)
    weight = editing.weight_of(node) if constants else None
    if convolves:
        ends = node.op_type == "Conv" and weight is not None
    else:
        ranks = {"MatMul": 2, "Gemm": 2, "LayerNormalization": 1}
        ends = weight is not None and weight.ndim == ranks.get(node.op_type)
        ends = ends or (node.op_type == "Mul" and bool(_vector_input(node)))
    if ends:
        return [node]
    added = _vector_input(node) if node.op_type == "Add" and not convolves else None
    source = node.inputs[1 - added.at if added else 0] if node.inputs else None
    passes = added or (node.op_type in _PASS_A_FACTOR and (convolves or node.op_type != "MaxPool"))
    rest = _path(source, convolves) if passes and source and len(source.uses()) == 1 else []
    return [node, *rest] if rest else []


def _scale_output(node: ir.Node, factors: np.ndarray) -> None:
    if edge := _vector_input(node):
        _change(edge, factors)
    elif node.op_type not in _PASS_A_FACTOR:
        weight = weight_of(node)
        axis = 1 - input_axis(node) if weight.ndim > 1 else 0
        _set(Edge(node, 1), weight * _along(factors, axis, weight.ndim))
        if node.inputs[2:] and node.inputs[2]:
            _change(Edge(node, 2), factors)


def _add_to_output(layer: ir.Node, values: np.ndarray) -> None:
    result, name = layer.outputs[0], editing.name_of(layer)
    readers = () if result.is_graph_output() else result.consumers()
    adds = len(readers) == 1 and readers[0].op_type == "Add"
    if bias := _bias_input(layer) or (_vector_input(readers[0]) if adds else None):
        _change(bias, 1, values)
    else:
        by = editing.add_constant(result, f"{name}/shift", values.astype(np.float32))
        editing.append_step(result, f"{name}/product", "Add", by)


def _change(edge: Edge, factors: np.ndarray | float, shift: np.ndarray | float = 0) -> None:
    stored = editing.constant(edge.tensor)
    assert stored is not None
    _set(edge, stored.numpy() * factors + shift)


def _set(edge: Edge, values: np.ndarray) -> None:
    """Other nodes may share the constant, so this one gets its own."""
    name, values = f"{editing.name_of(edge.node)}/{edge.at}", np.asarray(values, np.float32, "C")
    old = edge.tensor
    edge.node.replace_input_with(edge.at, editing.add_constant(edge.node.outputs[0], name, values))
    if old.is_initializer() and old.graph and not (old.uses() or old.is_graph_input()):
        old.graph.initializers.pop(str(old.name))
