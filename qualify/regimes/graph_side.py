"""Finds the conditions on sizes in an ONNX graph, without running the model.

It walks through the nodes once, for all input shapes at once. In place of data, each tensor has an
`Abstract`: its dimensions, and any values that follow from sizes alone, as expressions over the
range of shapes. For each node, a rule of `sizes.py` or ONNX's inference gives the outputs'
dimensions, and a rule of `values.py` their values. The rules record the conditions that they meet,
such as a Slice that starts to cut at some length, or a Reshape that fails at odd ones.

Wherever the walk loses track of something that may depend on the sizes, it records a gap.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from qualify.graph import editing
from qualify.graph.simulation import FIRST_SIZE_OPERAND
from qualify.portable.logs import giving_up, log_giving_up
from qualify.regimes import sizes, values
from qualify.regimes.expressions import Expression, Number, TooMuch, Unknown, op, values_of
from qualify.regimes.node_visit import MOST_ITEMS, Abstract, Dims, NodeVisit, objects
from qualify.regimes.reading import Reading

# From this index on, an operator's inputs are sizes or indices, and not values to compute with.
_FIRST_SIZE_OPERAND = FIRST_SIZE_OPERAND | {"Pad": 1, "Gather": 1, "Shape": 0, "Size": 0}
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_SIZED_BY_DATA = ("NonZero", "NonMaxSuppression", "Unique", "Compress")
# A graph that is broken can break a rule too. Other tests say what is wrong with it.
_RULE_ERRORS = (ArithmeticError, LookupError, TypeError, ValueError)

# What a tensor may have been computed from.
_DATA = "data"
_MASK = "mask"
_SIZES = "sizes"
_LOST_TOTAL = "lost"  # A reduction over positions whose value the rules could not work out.


def read_graph(
    model: ir.Model, dtypes: dict[str | None, ir.DataType], inputs: dict[str, Abstract]
) -> Reading:
    """Return the conditions on sizes in the model's graph, and what could not be followed.

    `dtypes` gives each tensor's element type, and `inputs` what is known of each input, by name.
    """
    walk = _Walk(model, dtypes)
    for value in model.graph.inputs:
        if value.name in inputs:
            walk.known[value] = inputs[value.name]
    try:
        walk.graph(model.graph)
    except TooMuch:
        walk.reading.give_up("has too much arithmetic to evaluate over so many shapes")
    return walk.reading


class _Walk:
    """One walk through a model's nodes.

    Attributes:
        reading: The conditions and gaps so far.
        reached: True at the input shapes that get as far as the walk has, without failing.
        known: What is known of each tensor so far.
    """

    def __init__(self, model: ir.Model, dtypes: dict[str | None, ir.DataType]) -> None:
        self.reading = Reading("the graph")
        self.reached: Number = True
        self.known: dict[ir.Value, Abstract] = {}
        self._opsets = dict(model.opset_imports)
        self._dtypes = dtypes
        # The expressions that were searched for irregularities, as a size or not.
        self._inspected: set[tuple[Expression, bool]] = set()
        self._origins: dict[ir.Value, set[str]] = {}  # What each tensor was computed from.

    def tensor(self, value: ir.Value) -> Abstract:
        """Return what is known of a tensor, which may be nothing."""
        if value not in self.known:
            stored = editing.constant(value)
            if stored is not None:
                self.known[value] = _abstract_constant(stored, editing.small_value(value))
        return self.known.get(value, Abstract())

    def graph(self, graph: ir.Graph) -> list[Abstract]:
        """Visit each node of a graph or a branch, and return what is known of its outputs."""
        for node in graph:
            if node.op_type == "Constant" or not node.outputs:
                continue
            inputs = [None if value is None else self.tensor(value) for value in node.inputs]
            dtype = self._dtypes.get(node.outputs[0].name)
            numpy_dtype = dtype.numpy() if dtype else None
            visit = NodeVisit(node, inputs, numpy_dtype, self.reading, self.reached)
            outputs = self._visit_if(visit) if node.op_type == "If" else self._visit(visit)
            self.known.update(zip(node.outputs, outputs))
            self.reached = visit.reached
            self._track_origins(visit, outputs[0])
        return [self.tensor(value) for value in graph.outputs]

    def _visit(self, visit: NodeVisit) -> list[Abstract]:
        """Return what is known of the outputs of any node but an If."""
        operator = "" if visit.node.domain else visit.node.op_type  # Only ONNX's own have rules.
        shapes = _try_rule(sizes.RULES.get(operator), visit) or self._inferred_dims(visit)
        contents = _try_rule(values.RULES.get(operator), visit, shapes[0])
        outputs = []
        for index, dims in enumerate(shapes):
            content = contents[index] if index < len(contents) else Abstract()
            outputs.append(_with_dims(content, dims))

        if outputs[0].items is None:
            self._inspect_inputs(visit, operator)
        inputs_are_sized = all(_all_known(tensor.dims) for tensor in visit.inputs if tensor)
        if inputs_are_sized and not _all_known(shapes[0]):
            if operator in _SIZED_BY_DATA or operator in _FIRST_SIZE_OPERAND:
                visit.give_up("has a size that depends on values")
            else:
                op_type = visit.node.op_type
                visit.give_up(f"has an operator whose sizes are not followed, {op_type},")
        elif operator in ("Loop", "Scan", "SequenceMap"):
            visit.give_up("has a loop")
        return outputs

    def _inspect_inputs(self, visit: NodeVisit, operator: str) -> None:
        """Look for irregular values in the numbers that go into a node whose items are unknown.

        Those numbers are not followed any further, so this is the last chance to see a switch.
        """
        first_size_operand = _FIRST_SIZE_OPERAND.get(operator, len(visit.inputs))
        for index, tensor in enumerate(visit.inputs):
            if tensor is None:
                continue
            as_size = index >= first_size_operand
            for expression in tensor.expressions:
                if (expression, as_size) not in self._inspected:
                    self._inspected.add((expression, as_size))
                    values.note_irregularities(visit, expression, as_size)

    def _inferred_dims(self, visit: NodeVisit) -> list[Any]:
        """Return each output's dimensions by ONNX's inference, or None where that does not tell.

        Each expression goes in as a named dimension, and is recognised by its name in the result.
        """
        node = visit.node
        expressions: dict[str, Expression] = {}
        types = {}
        data = {}
        # The node may have no schema, or may refuse these inputs.
        with giving_up(f"inferring the sizes of a {node.op_type} node", Exception):
            for value, tensor in zip(node.inputs, visit.inputs):
                if value is None or tensor is None:
                    continue
                dtype = self._dtypes.get(value.name, editing.FLOAT32)
                onnx_dims = _to_onnx_dims(tensor.dims, expressions)
                types[value.name] = helper.make_tensor_type_proto(dtype, onnx_dims)
                if tensor.whole and tensor.items is not None and not tensor.expressions:
                    data[value.name] = numpy_helper.from_array(tensor.items.astype(dtype.numpy()))
            schema = onnx.defs.get_schema(node.op_type, self._opsets[node.domain], node.domain)
            result = onnx.shape_inference.infer_node_outputs(schema, ir.to_proto(node), types, data)
            return [_from_onnx_type(result.get(value.name), expressions) for value in node.outputs]
        return [None] * len(node.outputs)

    def _visit_if(self, visit: NodeVisit) -> list[Abstract]:
        """Walk each branch that some input shape takes, and return their merged outputs."""
        items = visit.tensor(0).items
        condition = None if items is None else op("Cast", items.flat[0], dtype=bool)
        if condition is None:
            visit.give_up("branches on values")
        branch_outputs = []
        for branch, truth in (("then_branch", True), ("else_branch", False)):
            taken = True if condition is None else op("Equal", condition, truth)
            self.reached = op("And", visit.reached, taken)
            if taken is not False:
                branch_outputs.append(self.graph(visit.attribute(branch)))
        # If only one branch is ever taken, it is both the first and the last.
        return [
            _merged(visit, condition, if_true, if_false)
            for if_true, if_false in zip(branch_outputs[0], branch_outputs[-1])
        ]

    def _track_origins(self, visit: NodeVisit, result: Abstract) -> None:
        """Record what the node's outputs were computed from, and a gap if a lost total matters.

        A total over positions that involves no data depends only on the sizes, so losing track of
        it may hide a path. A mask's total is harmless until it is compared with something.
        """
        operator = visit.node.op_type
        origins: set[str] = set()
        if operator in ("Shape", "Size"):
            origins.add(_SIZES)
        else:
            for value in visit.node.inputs:
                if value is not None:
                    origins |= self._origins_of(value)

        if _DATA not in origins:
            input_dims = visit.tensor(0).dims or ()
            is_dynamic = any(isinstance(size, Expression) for size in input_dims)
            if operator.startswith(("Reduce", "Arg")) and is_dynamic and result.items is None:
                origins.add(_LOST_TOTAL)
            if _LOST_TOTAL in origins and (_MASK not in origins or operator in _COMPARISONS):
                visit.give_up("has a total over positions that is not followed")
        for output in visit.node.outputs:
            self._origins[output] = origins

    def _origins_of(self, value: ir.Value) -> set[str]:
        """Return what a tensor was computed from. A constant comes from nothing."""
        if value in self._origins:
            return self._origins[value]
        if value.is_graph_input() and not value.is_initializer():
            return {_MASK} if self.tensor(value).span else {_DATA}  # Only a mask has a known span.
        return set()


def _abstract_constant(stored: ir.TensorProtocol, array: np.ndarray | None) -> Abstract:
    """Return what is known of a constant. `array` holds its values if they are few enough."""
    tensor = Abstract(tuple(stored.shape.numpy()), stored=stored)
    if array is None:
        return tensor
    if array.size <= MOST_ITEMS:
        return replace(tensor, items=objects(array.tolist()).reshape(array.shape))
    if array.dtype.kind in "iu":
        return replace(tensor, span=(int(array.min()), int(array.max())))
    return tensor


def _try_rule(rule: Callable[..., Any] | None, visit: NodeVisit, *arguments: Any) -> list[Any]:
    """Return a rule's result for each output. The list is empty if there is no rule or it fails."""
    if rule is None:
        return []
    try:
        result = rule(visit, *arguments)
    except Unknown:  # This is the usual answer for the values of a node that computes on data.
        return []
    except _RULE_ERRORS as error:
        log_giving_up(f"following a {visit.node.op_type} node", error)
        return []
    return result if isinstance(result, list) else [result]


def _all_known(dims: Dims | None) -> bool:
    return dims is not None and None not in dims


def _with_dims(tensor: Abstract, dims: Dims | None) -> Abstract:
    """Return the tensor with these dimensions, and with an item in every place if it is small."""
    items = tensor.items
    if items is not None and dims is not None and values.is_small(dims):
        try:
            items = np.broadcast_to(items, dims)
        except _RULE_ERRORS as error:
            log_giving_up("fitting a tensor's values to its sizes", error)
            items = None
    return replace(tensor, dims=dims, items=items)


def _to_onnx_dims(dims: Dims | None, expressions: dict[str, Expression]) -> list[Any] | None:
    """Return the dimensions with a name for each expression, and add those to `expressions`."""
    if dims is None:
        return None
    onnx_dims = []
    for size in dims:
        if isinstance(size, Expression):
            name = str(id(size))
            expressions[name] = size
            onnx_dims.append(name)
        else:
            onnx_dims.append(size)
    return onnx_dims


def _from_onnx_type(onnx_type: Any, expressions: dict[str, Expression]) -> Dims | None:
    """Return the dimensions of an ONNX TypeProto, with each name replaced by its expression."""
    if onnx_type is None or not onnx_type.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") else expressions.get(dim.dim_param)
        for dim in onnx_type.tensor_type.shape.dim
    )


def _merged(visit: NodeVisit, condition: Number, if_true: Abstract, if_false: Abstract) -> Abstract:
    """Return what is known of an If's output, given both branches'.

    `condition` is None if it depends on data.
    """

    def choose(when_true: Number, when_false: Number) -> Number:
        if when_true == when_false:
            return when_true
        if None in (condition, when_true, when_false):
            return None
        return op("Where", condition, when_true, when_false)

    if if_true is if_false:
        return if_true
    if if_true.dims is None or if_false.dims is None or len(if_true.dims) != len(if_false.dims):
        visit.give_up("has branches that differ in rank")
        # The walk goes on with the branch that most shapes take.
        is_mostly_true = condition is None or np.mean(values_of(condition)) >= 0.5
        return if_true if is_mostly_true else if_false
    dims = tuple(map(choose, if_true.dims, if_false.dims))
    both_are_whole = if_true.whole and if_false.whole
    if both_are_whole and if_true.dims == if_false.dims and condition is not None:
        choose_items: Any = np.frompyfunc(choose, 2, 1)
        return Abstract(dims, objects(choose_items(if_true.items, if_false.items)))
    return Abstract(dims)
