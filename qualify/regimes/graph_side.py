"""Evaluates a graph's shape arithmetic over the whole range, without running the model."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from qualify.graph import editing
from qualify.graph.simulation import FIRST_SIZE_OPERAND
from qualify.regimes import sizes, values
from qualify.regimes.expressions import Expression, Number, TooMuch, Unknown, op, values_of
from qualify.regimes.node_visit import MOST_ITEMS, Abstract, Dims, NodeVisit, objects
from qualify.regimes.reading import Reading

_SIZE_OPERANDS = FIRST_SIZE_OPERAND | {"Pad": 1, "Gather": 1, "Shape": 0, "Size": 0}
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_SIZED_BY_DATA = ("NonZero", "NonMaxSuppression", "Unique", "Compress")
# A graph that is broken can break a rule too. Other tests say what is wrong with it.
_CANNOT_FOLLOW = (Unknown, ArithmeticError, LookupError, TypeError, ValueError)


def read_graph(
    model: ir.Model, kinds: dict[str | None, ir.DataType], inputs: dict[str, Abstract]
) -> Reading:
    walk = _Walk(model, kinds)
    walk.known |= {
        value: inputs[value.name] for value in model.graph.inputs if value.name in inputs
    }
    try:
        walk.graph(model.graph)
    except TooMuch:
        walk.reading.give_up("has too much arithmetic to evaluate over so many shapes")
    return walk.reading


class _Walk:
    def __init__(self, model: ir.Model, kinds: dict[str | None, ir.DataType]) -> None:
        self.reading, self.reached = Reading("the graph"), True
        self.known: dict[ir.Value, Abstract] = {}
        self._opsets, self._kinds = dict(model.opset_imports), kinds
        self._met: set[tuple[Expression, bool]] = set()
        self._made_of: dict[ir.Value, set[str]] = {}  # Among "data", "mask", "sizes" and "lost".

    def tensor(self, value: ir.Value) -> Abstract:
        if value not in self.known and (stored := editing.constant(value)) is not None:
            small, found = (
                editing.small_value(value),
                Abstract(tuple(stored.shape.numpy()), stored=stored),
            )
            if small is not None and small.size <= MOST_ITEMS:
                found = replace(found, items=objects(small.tolist()).reshape(small.shape))
            elif small is not None and small.dtype.kind in "iu":
                found = replace(found, span=(int(small.min()), int(small.max())))
            self.known[value] = found
        return self.known.get(value, Abstract())

    def graph(self, graph: ir.Graph) -> list[Abstract]:
        for node in (node for node in graph if node.op_type != "Constant" and node.outputs):
            inputs = [None if value is None else self.tensor(value) for value in node.inputs]
            kind = self._kinds.get(node.outputs[0].name)
            visit = NodeVisit(
                node, inputs, kind.numpy() if kind else None, self.reading, self.reached
            )
            outputs = self._branches(visit) if node.op_type == "If" else self._outputs(visit)
            self.known.update(zip(node.outputs, outputs))
            self.reached = visit.reached
            self._trace(visit, outputs[0])
        return list(map(self.tensor, graph.outputs))

    def _trace(self, visit: NodeVisit, result: Abstract) -> None:
        """A total over positions depends on the sizes, so losing one may hide a path."""
        name, parts = visit.node.op_type, set()
        for value in filter(None, visit.node.inputs):
            given = {"mask" if self.tensor(value).span else "data"}
            parts |= self._made_of.get(
                value, given if value.is_graph_input() and not value.is_initializer() else set()
            )
        parts = {"sizes"} if name in ("Shape", "Size") else parts
        varies = any(isinstance(size, Expression) for size in visit.tensor(0).dims or ())
        if "data" not in parts:
            if name.startswith(("Reduce", "Arg")) and varies and result.items is None:
                parts.add("lost")
            if "lost" in parts and ("mask" not in parts or name in _COMPARISONS):
                visit.give_up("has a total over positions that is not followed")
        self._made_of |= dict.fromkeys(visit.node.outputs, parts)

    def _outputs(self, visit: NodeVisit) -> list[Abstract]:
        name = "" if visit.node.domain else visit.node.op_type
        shapes = _tried(sizes.RULES.get(name), visit) or self._inferred(visit)
        found = _tried(values.RULES.get(name), visit, shapes[0])
        outputs = [_sized(*pair) for pair in zip([*found, *[Abstract()] * len(shapes)], shapes)]
        if outputs[0].items is None:
            for at, given in enumerate(visit.inputs):
                as_size = at >= _SIZE_OPERANDS.get(name, len(visit.inputs))
                for expression in given.expressions if given else ():
                    if (expression, as_size) not in self._met:
                        self._met.add((expression, as_size))
                        values.meets_data(visit, expression, as_size)
        if not _known(shapes[0]) and all(_known(given.dims) for given in visit.inputs if given):
            why = f"has an operator whose sizes are not followed, {visit.node.op_type},"
            by_data = name in (*_SIZED_BY_DATA, *_SIZE_OPERANDS)
            visit.give_up("has a size that depends on values" if by_data else why)
        elif name in ("Loop", "Scan", "SequenceMap"):
            visit.give_up("has a loop")
        return outputs

    def _inferred(self, visit: NodeVisit) -> list[Any]:
        named: dict[str, Expression] = {}
        node, types, data = visit.node, {}, {}
        with contextlib.suppress(Exception):  # It has no schema, or refuses these inputs.
            for value, given in zip(node.inputs, visit.inputs):
                if value is not None and given is not None:
                    named |= {str(id(n)): n for n in given.dims or () if isinstance(n, Expression)}
                    dims = given.dims and [
                        str(id(n)) if type(n) is Expression else n for n in given.dims
                    ]
                    kind = self._kinds.get(value.name, editing.FULL)
                    types[value.name] = helper.make_tensor_type_proto(kind, dims)
                    if given.whole and given.items is not None and not given.expressions:
                        data[value.name] = numpy_helper.from_array(given.items.astype(kind.numpy()))
            schema = onnx.defs.get_schema(node.op_type, self._opsets[node.domain], node.domain)
            found = onnx.shape_inference.infer_node_outputs(schema, ir.to_proto(node), types, data)
            return [_dims(found.get(value.name), named) for value in node.outputs]
        return [None] * len(node.outputs)

    def _branches(self, visit: NodeVisit) -> list[Abstract]:
        items, sides = visit.tensor(0).items, []
        test = None if items is None else op("Cast", items.flat[0], dtype=bool)
        if test is None:
            visit.give_up("branches on values")
        for name, taken in (("then_branch", True), ("else_branch", False)):
            here = True if test is None else op("Equal", test, taken)
            self.reached = op("And", visit.reached, here)
            if here is not False:
                sides.append(self.graph(visit.attribute(name)))
        return [_either(visit, test, *pair) for pair in zip(sides[0], sides[-1])]


def _tried(rule: Callable[..., Any] | None, *arguments: Any) -> list[Any]:
    with contextlib.suppress(*_CANNOT_FOLLOW):
        found = rule(*arguments) if rule else []
        return found if isinstance(found, list) else [found]
    return []


def _known(dims: Dims | None) -> bool:
    return dims is not None and None not in dims


def _sized(tensor: Abstract, dims: Dims | None) -> Abstract:
    items = tensor.items
    if items is not None and dims is not None and values.is_small(dims):
        items = next(iter(_tried(np.broadcast_to, items, dims)), None)
    return replace(tensor, dims=dims, items=items)


def _dims(kind: Any, named: dict[str, Expression]) -> Dims | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    return tuple(d.dim_value if d.HasField("dim_value") else named.get(d.dim_param) for d in dims)


def _either(visit: NodeVisit, test: Number, first: Abstract, second: Abstract) -> Abstract:
    def pick(a: Number, b: Number) -> Number:
        return a if a == b else None if None in (test, a, b) else op("Where", test, a, b)

    if first is second:
        return first
    if first.dims is None or second.dims is None or len(first.dims) != len(second.dims):
        visit.give_up("has branches that differ in rank")
        return first if test is None or np.mean(values_of(test)) >= 0.5 else second
    dims = tuple(map(pick, first.dims, second.dims))
    if first.whole and second.whole and first.dims == second.dims and test is not None:
        each: Any = np.frompyfunc(pick, 2, 1)
        return Abstract(dims, objects(each(first.items, second.items)))
    return Abstract(dims)
