"""The values that follow from sizes alone, and the conditions that are tested on them."""

import math
from collections.abc import Callable, Iterable
from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np
import onnx_ir as ir

from qualify.regimes.expressions import OPERATIONS, Expression, Number, Unknown, op
from qualify.regimes.node_visit import MOST_ITEMS, Abstract, Dims, NodeVisit, objects
from qualify.regimes.sizes import cuts

_FEW_VALUES = 12
_FEW_ENTRIES = 48
_ORDERINGS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_MONOTONE = ("Add", "Sub", "Mul", "Div", "Min", "Max", "Neg", "Cast", "Floor", "Ceil", "Relu")
_REDUCTIONS = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMin": "Min", "ReduceMax": "Max"}


def span_of(tensor: Abstract) -> tuple[Number, Number]:
    if tensor.items is not None and tensor.items.size:
        low, high = (reduce(partial(op, end), tensor.items.flat) for end in ("Min", "Max"))
        return low, high
    if tensor.span is None:
        raise Unknown
    return tensor.span


def _exact(visit: NodeVisit, name: str, *operands: Number) -> Number:
    result, first = op(name, *operands, dtype=visit.dtype), operands[0]
    if isinstance(result, Expression) and result.values.dtype == bool:
        visit.note(result)
    elif name in ("Min", "Max"):
        visit.note(op("Less", *operands))
    elif name in ("Relu", "Abs", "Sign"):
        visit.note(op("Greater", first, 0))
    elif name == "Mod":
        visit.note(op("Equal", result, 0))
    elif name == "Cast" and visit.dtype and np.dtype(visit.dtype).itemsize < 4:
        visit.note(op("NotEqual", result, first))
    return result


def _spanned(visit: NodeVisit, name: str, *spans: tuple[Number, Number]) -> Abstract:
    (low, high), other = spans[0], spans[-1] if spans[1:] else (0, 0)
    if name in (*_ORDERINGS, "Equal", "Min", "Max", "Relu"):
        for pair in ((high, other[0]), (low, other[1])):
            visit.note(op(name if name in _ORDERINGS else "Greater", *pair))
    if name == "Mod":
        visit.note(op("GreaterOrEqual", high, other[0]))
        return Abstract(span=(0, other[1] - 1))
    if name == "Abs":
        return Abstract(span=(op("Max", op("Max", low, 0 - high), 0), op("Max", high, 0 - low)))
    if name not in _MONOTONE:
        raise Unknown
    corners = [op(name, *ends, dtype=visit.dtype) for ends in product(*spans)]
    return Abstract(span=span_of(Abstract(items=objects(corners))))


def _applied(visit: NodeVisit, name: str, *tensors: Abstract) -> Abstract:
    if name in ("Add", "Min", "Max") and len(tensors) != 2:
        return reduce(partial(_applied, visit, name), tensors)
    if any(tensor.items is None for tensor in tensors):
        return _spanned(visit, name, *map(span_of, tensors))
    each: Any = np.frompyfunc(partial(_exact, visit, name), len(tensors), 1)
    return Abstract(items=objects(each(*(tensor.items for tensor in tensors))))


def _elementwise(visit: NodeVisit, dims: Dims) -> Abstract:
    name = {"Sum": "Add"}.get(visit.node.op_type, visit.node.op_type)
    operands = list(map(visit.tensor, range(len(visit.inputs))))
    masks = [tensor for tensor in operands if tensor.live]
    plain = [
        tensor.items for tensor in operands if tensor.items is not None and not tensor.expressions
    ]
    if name in ("Not", "Equal", "Greater", "Sub") and len(masks) == len(operands) - len(plain) == 1:
        # It is a mask again: of the live positions, or of the padding.
        keeps = name == "Greater" or (name == "Equal" and (plain[0] == 1).all() and masks[0].span)
        live = tuple((size, count if keeps else size - count) for size, count in masks[0].live)
        if name != "Sub" or (operands[1].live and masks[0].span and (plain[0] == 1).all()):
            return Abstract(span=(0, 1), live=live)
    return _applied(visit, name, *operands)


def _cast(visit: NodeVisit, dims: Dims) -> Abstract:
    source = visit.tensor(0)
    return source if source.live else _applied(visit, "Cast", source)


def _clip(visit: NodeVisit, dims: Dims) -> Abstract:
    result = visit.tensor(0)
    for at, key, name in ((1, "min", "Max"), (2, "max", "Min")):
        for bound in visit.numbers(at, key):
            result = _applied(visit, name, result, Abstract(items=objects(bound)))
    return result


def _moved(
    how: Callable[[NodeVisit, np.ndarray, Dims], Any],
) -> Callable[[NodeVisit, Dims], Abstract]:
    """For an operator that only picks or rearranges the values of its first input."""

    def rule(visit: NodeVisit, dims: Dims) -> Abstract:
        source = visit.tensor(0)
        if source.items is not None and len(set(source.items.flat)) == 1:
            return Abstract(items=objects(source.items.flat[0]))
        if source.whole and source.items is not None and is_small(dims):
            try:
                return Abstract(items=objects(how(visit, source.items, dims)))
            except (TypeError, IndexError, ValueError):  # Its operands are not plain numbers.
                raise Unknown from None
        return Abstract(span=source.span if source.live else span_of(source), live=source.live)

    return rule


def is_small(dims: Dims | None) -> bool:
    return dims is not None and {*map(type, dims)} <= {int} and 0 <= math.prod(dims) <= MOST_ITEMS


def _sliced(visit: NodeVisit, items: np.ndarray, dims: Dims) -> np.ndarray:
    for start, end, axis, stride in cuts(visit):
        items = items[(*[slice(None)] * (axis % items.ndim), slice(start, end, stride))]
    return items


def _taken(visit: NodeVisit, items: np.ndarray, dims: Dims) -> np.ndarray:
    places = np.array(visit.numbers(1), np.int64).reshape(visit.dims(1))
    return items.take(places, visit.attribute("axis", 0))


def _look_up(visit: NodeVisit, axis: int, index: Expression) -> Abstract:
    """Each different entry that a size picks from a stored table is a path of its own."""
    stored = visit.tensor(0).stored
    if stored is None or isinstance(stored, ir.ExternalTensor):
        visit.give_up("uses a size as an index into a table that is too large to read")
        return Abstract()
    rows = np.moveaxis(stored.numpy(), axis, 0)
    rows = rows.reshape(len(rows), -1)
    places, text = index.values % len(rows), f"table[{index.text}]"
    entries = np.unique(rows, axis=0, return_inverse=True)[1].ravel()[places]
    kinds, counts = np.unique(entries, return_counts=True)
    if len(kinds) > _FEW_ENTRIES:
        visit.give_up("has too many paths, one for each entry of a table")
    for kind in kinds[np.argsort(counts, kind="stable")] if len(kinds) <= _FEW_ENTRIES else ():
        first = index.values[entries == kind][0]
        visit.note(index.grid.expression(entries == kind, f"{text} == table[{first}]"))
    if rows.shape[1] > 1:
        return Abstract()
    return Abstract(items=objects(index.grid.expression(rows[:, 0][places], text)))


def _note_own_rows(visit: NodeVisit, places: Iterable[Number]) -> None:
    """Where each row of a batch reads its own part of a table, a few rows do not stand for all."""
    by_row = any(isinstance(place, Expression) and place.depends_on("batch") for place in places)
    if by_row and visit.tensor(0).stored is not None:
        visit.give_up("has a table with values for each row of the batch")


def _gather(visit: NodeVisit, dims: Dims) -> Abstract:
    axis, indices = visit.attribute("axis", 0), visit.tensor(1)
    if indices.span or indices.items is not None:
        (low, high), size = span_of(indices), visit.dims()[axis]
        visit.fails(op("Or", op("GreaterOrEqual", high, size), op("Less", low + size, 0)))
    if (
        visit.node.op_type == "Gather"
        and indices.expressions
        and visit.tensor(0).stored is not None
    ):
        found = [_look_up(visit, axis, index) for index in indices.expressions]
        return found[0] if indices.items is not None and indices.items.size == 1 else Abstract()
    _note_own_rows(visit, indices.span or ())
    if visit.node.op_type != "Gather":
        return Abstract(span=span_of(visit.tensor(0)))
    return _moved(_taken)(visit, dims)


def _slice(visit: NodeVisit, dims: Dims) -> Abstract:
    for start, _, axis, _ in cuts(visit):
        if isinstance(start, Expression) and dims[axis] == 1 and visit.tensor(0).stored is not None:
            return _look_up(visit, axis, start)
    _note_own_rows(visit, (place for cut in cuts(visit) for place in cut[:2]))
    return _moved(_sliced)(visit, dims)


def _split(visit: NodeVisit, dims: Dims) -> list[Abstract]:
    source, count = visit.tensor(0), len(visit.node.outputs)
    if not source.whole or source.items is None:
        raise Unknown
    ends = np.cumsum(visit.numbers(1, "split") or [dims[visit.attribute("axis", 0)]] * count)
    return [
        Abstract(items=part) for part in np.split(source.items, ends, visit.attribute("axis", 0))
    ]


def _concat(visit: NodeVisit, dims: Dims) -> Abstract:
    parts: list[Any] = [part.items for part in visit.inputs if part and part.whole]
    if len(parts) < len(visit.inputs):
        raise Unknown
    return Abstract(items=np.concatenate(parts, visit.attribute("axis")))


def _reduce(visit: NodeVisit, dims: Dims) -> Abstract:
    source, name = visit.tensor(0), _REDUCTIONS[visit.node.op_type]
    axes = tuple(visit.numbers(1, "axes") or range(len(visit.dims())))
    if source.whole and source.items is not None and source.items.size:
        each: Any = np.frompyfunc(partial(_exact, visit, name), 2, 1)
        items = reduce(
            lambda rest, axis: each.reduce(rest, axis, keepdims=True), axes, source.items
        )
        return Abstract(items=objects(items).reshape(dims))
    if name == "Add" and (source.live or source.items is not None):
        live, (low, high) = dict(source.live), span_of(source)
        if not live and low != high:
            raise Unknown
        counts = (live.get(size, size) for size in map(visit.dims().__getitem__, axes))
        return Abstract(items=objects(reduce(partial(op, "Mul"), counts, high)))
    if name in ("Min", "Max") and not source.live:
        return Abstract(items=objects(span_of(source)[name == "Max"]))
    raise Unknown


def _cumulative_sum(visit: NodeVisit, dims: Dims) -> Abstract:
    (axis,), (low, high) = visit.numbers(1), span_of(visit.tensor(0))
    return Abstract(
        span=(low, op("Mul", dict(visit.tensor(0).live).get(dims[axis], dims[axis]), high))
    )


def _range(visit: NodeVisit, dims: Dims) -> Abstract:
    (start,), (stride,) = visit.numbers(0), visit.numbers(2)
    if is_small(dims):
        return Abstract(items=objects([start + at * stride for at in range(dims[0])]))
    ends = objects([start, start + op("Sub", dims[0], 1) * stride])
    return Abstract(span=span_of(Abstract(items=ends)))


def _shape(visit: NodeVisit, dims: Dims) -> Abstract:
    sizes = visit.dims()[visit.attribute("start") : visit.attribute("end")]
    if visit.node.op_type == "Size":
        return Abstract(items=objects(reduce(partial(op, "Mul"), sizes, 1)))
    return Abstract(items=objects(sizes))


def _filled(visit: NodeVisit, dims: Dims) -> Abstract:
    value = visit.attribute("value")
    return Abstract(items=objects(0.0 if value is None else value.numpy().item()))


def meets_data(visit: NodeVisit, expression: Expression, as_size: bool) -> None:
    """Arithmetic can single out sizes without any comparison, so the values are looked at."""
    slopes = {
        axis: np.sign(np.diff(expression.values.astype(float), axis=axis))
        for axis, size in enumerate(expression.values.shape)
        if size > 1
    }
    for axis in slopes if not as_size else ():
        rises = np.diff(expression.values.astype(float), axis=axis)
        odd = ~np.isclose(rises, np.median(rises, axis, keepdims=True))
        if 0 < odd.sum(axis).max() <= min(_FEW_VALUES, rises.shape[axis] // 8):
            visit.note(
                expression.grid.expression(
                    np.insert(odd, 0, False, axis), f"{expression.text} jumps"
                )
            )
    if all(abs(slope.sum()) == slope.size for slope in slopes.values()):
        return  # It only grows, as a length that a mean divides by.
    if not as_size and len(kinds := np.unique(expression.values)) <= _FEW_VALUES:
        for value in kinds[1:].tolist():
            visit.note(op("Equal", expression, value, dtype=bool))
        return
    for axis, slope in slopes.items():
        rises = (slope > 0).sum() >= (slope < 0).sum()
        turns = np.insert(slope == (-1 if rises else 1), 0, False, axis)
        visit.note(
            expression.grid.expression(turns, f"{expression.text} {'falls' if rises else 'rises'}")
        )


RULES: dict[str, Callable[[NodeVisit, Dims], Abstract | list[Abstract]]] = {
    **dict.fromkeys((*OPERATIONS, "Sum"), _elementwise),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    **dict.fromkeys(("Shape", "Size"), _shape),
    **dict.fromkeys(("Gather", "GatherElements"), _gather),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(
        ("Reshape", "Flatten", "Squeeze", "Unsqueeze"),
        _moved(lambda visit, items, dims: items.reshape(dims)),
    ),
    "Identity": lambda visit, dims: visit.tensor(0),
    "Expand": _moved(lambda visit, items, dims: np.broadcast_to(items, dims)),
    "Tile": _moved(lambda visit, items, dims: np.tile(items, visit.numbers(1))),
    "Transpose": _moved(lambda visit, items, dims: items.transpose(visit.attribute("perm"))),
    "Slice": _slice,
    "Split": _split,
    "Concat": _concat,
    "Clip": _clip,
    "CumSum": _cumulative_sum,
    "Range": _range,
    "ConstantOfShape": _filled,
}
