"""Rewrites a graph so that a group of layers gets a smoothed input, and gives the same outputs.

One INT8 scale serves all channels of a tensor, so a few loud channels leave little resolution for
the rest. Smoothing, as in SmoothQuant, divides each channel by a factor `s` and multiplies the
weights by it. Centring first takes each channel's mean `c` off, and adds its effect to the bias:

    x @ W  ==  ((x - c) / s) @ (s * W)  +  c @ W

The division is free if it can be folded into the weights of the norm or layer that makes `x`.
Otherwise it takes a new Mul node. Likewise, a shift goes into an existing bias or a new Add node.
"""

import numpy as np
import onnx_ir as ir

from qualify.conversion.layer_groups import Edge, LayerGroup
from qualify.conversion.scales import (
    Quantisation,
    along_axis,
    by_output,
    input_axis,
    output_axis,
    weight_of,
)
from qualify.graph import editing

_PASS_A_FACTOR = ("Relu", "LeakyRelu", "MaxPool")  # For these, f(k * x) == k * f(x) if k > 0.
# The rank that a weight must have if it is to scale each place of its node's last axis.
_WEIGHT_RANKS = {"MatMul": 2, "Gemm": 2, "LayerNormalization": 1}


def folds(group: LayerGroup) -> bool:
    """Return whether earlier weights can smooth the group's input, at no cost when it runs."""
    has_no_other_reader = set(group.layers).issuperset(group.tensor.consumers())
    return has_no_other_reader and bool(_folding_path(group.tensor, group.convolves))


def smooth(group: LayerGroup, quantisation: Quantisation) -> None:
    """Centre and smooth the group's input in place, and make its layers undo both."""
    if quantisation.smoothing is None and quantisation.centre is None:
        return
    smoothed_input = _smooth_input(group, quantisation)
    for layer in group.layers:
        layer.replace_input_with(0, smoothed_input)
        weight = weight_of(layer)
        if quantisation.centre is not None:
            effect_of_centre = by_output(layer, weight)[..., 0] @ quantisation.centre.astype(float)
            _add_to_output(layer, effect_of_centre * layer.attributes.get_float("alpha", 1.0))
        if quantisation.smoothing is not None:
            factors = along_axis(quantisation.smoothing, input_axis(layer), weight.ndim)
            _set_constant(Edge(layer, 1), weight * factors)


def _smooth_input(group: LayerGroup, quantisation: Quantisation) -> ir.Value:
    """Make the graph compute `(x - centre) / smoothing`, and return the tensor that holds it."""
    value = group.tensor
    path = _folding_path(value, group.convolves) if folds(group) else []

    factors = None
    if quantisation.smoothing is not None:
        factors = 1 / quantisation.smoothing
        if path:
            for node in path:
                _scale_output(node, factors)
        else:
            stored = editing.add_constant(value, f"{group.name}/smoothing", factors)
            value = editing.derive(value, f"{group.name}/smoothed", "Mul", stored)

    if quantisation.centre is not None:
        shift = -quantisation.centre
        if factors is not None:
            shift = shift * factors
        bias = _bias_input(path[0]) if path else None
        if bias:
            _change_constant(bias, shift=shift)
        else:
            stored = editing.add_constant(value, f"{group.name}/centre", shift)
            value = editing.derive(value, f"{group.name}/centred", "Add", stored)
    return value


def _vector_input(node: ir.Node) -> Edge | None:
    """Return the constant input of a Mul or Add that has a number for each place of the last axis.

    Returns None for any other node.
    """
    if node.op_type not in ("Mul", "Add"):
        return None
    for index, value in enumerate(node.inputs):
        tensor = editing.constant(value)
        if tensor is not None and len(tensor.shape) == 1:
            return Edge(node, index) if tensor.size > 1 else None
    return None


def _bias_input(node: ir.Node) -> Edge | None:
    """Return the constant input that the node adds to its result unscaled, if it has one."""
    if node.op_type == "Add":
        return _vector_input(node)
    if node.op_type not in ("LayerNormalization", "Gemm", "Conv") or len(node.inputs) < 3:
        return None
    if editing.constant(node.inputs[2]) is None or node.attributes.get_float("beta", 1.0) != 1:
        return None
    return Edge(node, 2)


def _folding_path(value: ir.Value, convolves: bool) -> list[ir.Node]:
    """Return the nodes from the one that makes `value` back to one whose weights can scale it.

    The list is empty if there is no such path. The channels are on axis 1 if `convolves`, and on
    the last axis otherwise.
    """
    node = value.producer()
    if node is None or value.is_graph_output():
        return []
    if _scales_each_channel(node, convolves):
        return [node]
    source = _input_passing_a_factor(node, convolves)
    if source is None or len(source.uses()) != 1:
        return []
    earlier = _folding_path(source, convolves)
    return [node, *earlier] if earlier else []


def _scales_each_channel(node: ir.Node, convolves: bool) -> bool:
    """Return whether changing the node's constants can multiply each channel of its output."""
    biases = [value for value in node.inputs[2:] if value]
    biases_are_stored = all(editing.constant(value) is not None for value in biases)
    weight = editing.weight_of(node) if biases_are_stored else None
    if convolves:
        return node.op_type == "Conv" and weight is not None
    if weight is not None and weight.ndim == _WEIGHT_RANKS.get(node.op_type):
        return True
    return node.op_type == "Mul" and _vector_input(node) is not None


def _input_passing_a_factor(node: ir.Node, convolves: bool) -> ir.Value | None:
    """Return the input to scale so as to scale the node's output, or None if there is none."""
    if node.op_type == "Add" and not convolves:
        bias = _vector_input(node)
        return node.inputs[1 - bias.at] if bias else None
    if node.op_type == "MaxPool" and not convolves:  # It pools along the last axis.
        return None
    if node.op_type in _PASS_A_FACTOR and node.inputs:
        return node.inputs[0]
    return None


def _scale_output(node: ir.Node, factors: np.ndarray) -> None:
    """Multiply the constants of one node of a folding path by a factor for each channel."""
    vector = _vector_input(node)
    if vector:
        _change_constant(vector, factors)
    elif node.op_type not in _PASS_A_FACTOR:
        weight = weight_of(node)
        axis = output_axis(node) if weight.ndim > 1 else 0
        _set_constant(Edge(node, 1), weight * along_axis(factors, axis, weight.ndim))
        has_bias = len(node.inputs) > 2 and node.inputs[2] is not None
        if has_bias:
            _change_constant(Edge(node, 2), factors)


def _add_to_output(layer: ir.Node, values: np.ndarray) -> None:
    """Add a number to each output channel of a layer, through an existing bias if there is one."""
    output = layer.outputs[0]
    bias = _bias_input(layer)
    if bias is None and not output.is_graph_output():
        readers = output.consumers()
        if len(readers) == 1 and readers[0].op_type == "Add":
            bias = _vector_input(readers[0])
    if bias:
        _change_constant(bias, shift=values)
    else:
        name = editing.name_of(layer)
        stored = editing.add_constant(output, f"{name}/shift", values.astype(np.float32))
        editing.append_node(output, f"{name}/product", "Add", stored)


def _change_constant(
    edge: Edge, factors: np.ndarray | float = 1, shift: np.ndarray | float = 0
) -> None:
    """Replace a node's constant input by `constant * factors + shift`."""
    stored = editing.constant(edge.tensor)
    assert stored is not None
    _set_constant(edge, stored.numpy() * factors + shift)


def _set_constant(edge: Edge, values: np.ndarray) -> None:
    """Give a node's input a new initializer, since other nodes may share the old one."""
    name = f"{editing.name_of(edge.node)}/{edge.at}"
    values = np.asarray(values, np.float32, order="C")
    old = edge.tensor
    edge.node.replace_input_with(edge.at, editing.add_constant(edge.node.outputs[0], name, values))
    is_still_needed = old.uses() or old.is_graph_input()
    if old.is_initializer() and old.graph and not is_still_needed:
        old.graph.initializers.pop(str(old.name))
