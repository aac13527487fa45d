"""Rules for the values in a graph that follow from sizes alone, and the conditions tested on them.

A graph computes with sizes: a Shape node gives `length`, a Range gives the positions below it, and
a Less compares those with a window of 128. Such values are followed without data, for all input
shapes at once, as an `Abstract`. That holds as much as is known of a tensor:

- `items`: each of its values, if it is small or they are all the same;
- `span`: its least and greatest value, such as 0 and `length - 1` for the positions;
- `live`: for a padded input or a mask, how many positions of each axis count.

`RULES` holds a function for each operator. It takes the node and its first output's dimensions, and
returns what is known of the output, or raises `Unknown`. On the way it records, with `visit.note`,
each condition that may change what the graph does, such as `length - 1 < 128` above.
"""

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

_FEW_VALUES = 12  # With at most this many values, or jumps, an expression may act as a switch.
_SIZES_PER_JUMP = 8  # Jumps that come more often than one in this many sizes are a pattern.
_FEW_ENTRIES = 48  # The most different entries of a table that each get a condition.
_WIDE_BYTES = 4  # A cast to a type with fewer bytes may change a size.
_ORDERINGS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
# The results of these are taken to be least and greatest at the ends of their operands' spans.
_MONOTONE = ("Add", "Sub", "Mul", "Div", "Min", "Max", "Neg", "Cast", "Floor", "Ceil", "Relu")
_REDUCTIONS = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMin": "Min", "ReduceMax": "Max"}

_Span = tuple[Number, Number]


def is_small(dims: Dims | None) -> bool:
    """Return whether a tensor has the same few items at every input shape."""
    if dims is None or not all(type(size) is int for size in dims):
        return False
    return 0 <= math.prod(dims) <= MOST_ITEMS


def _span_of(tensor: Abstract) -> _Span:
    """Return a tensor's least and greatest value. Raises `Unknown` if they are not known."""
    if tensor.items is not None and tensor.items.size:
        least = reduce(partial(op, "Min"), tensor.items.flat)
        greatest = reduce(partial(op, "Max"), tensor.items.flat)
        return least, greatest
    if tensor.span is None:
        raise Unknown
    return tensor.span


def _between(numbers: list[Number]) -> Abstract:
    """Return a tensor whose span runs from the least of these numbers to the greatest."""
    return Abstract(span=_span_of(Abstract(items=objects(numbers))))


def _apply(visit: NodeVisit, name: str, *tensors: Abstract) -> Abstract:
    """Apply an elementwise operation to the tensors' items if all are known, or else to spans."""
    if name in ("Add", "Min", "Max") and len(tensors) != 2:  # These take any number of inputs.
        return reduce(partial(_apply, visit, name), tensors)
    if any(tensor.items is None for tensor in tensors):
        return _apply_to_spans(visit, name, *map(_span_of, tensors))
    itemwise: Any = np.frompyfunc(partial(_apply_to_numbers, visit, name), len(tensors), 1)
    return Abstract(items=objects(itemwise(*(tensor.items for tensor in tensors))))


def _apply_to_numbers(visit: NodeVisit, name: str, *operands: Number) -> Number:
    """Return an operation's result on single numbers, and record any choice that it makes."""
    result = op(name, *operands, dtype=visit.dtype)
    if isinstance(result, Expression) and result.values.dtype == bool:
        visit.note(result)
    elif name in ("Min", "Max"):
        visit.note(op("Less", *operands))
    elif name in ("Relu", "Abs", "Sign"):
        visit.note(op("Greater", operands[0], 0))
    elif name == "Mod":
        visit.note(op("Equal", result, 0))
    elif name == "Cast" and visit.dtype and np.dtype(visit.dtype).itemsize < _WIDE_BYTES:
        visit.note(op("NotEqual", result, operands[0]))
    return result


def _apply_to_spans(visit: NodeVisit, name: str, *spans: _Span) -> Abstract:
    """Return the span of an operation's result, and record where its operands start to overlap.

    For a comparison it records the conditions and then raises `Unknown`, as it has no useful span.
    """
    low, high = spans[0]
    other_low, other_high = spans[-1] if len(spans) > 1 else (0, 0)  # A Relu compares with 0.
    if name in (*_ORDERINGS, "Equal", "Min", "Max", "Relu"):
        comparison = name if name in _ORDERINGS else "Greater"
        visit.note(op(comparison, high, other_low))
        visit.note(op(comparison, low, other_high))
    if name == "Mod":
        visit.note(op("GreaterOrEqual", high, other_low))  # From here on, values wrap around.
        return Abstract(span=(0, other_high - 1))
    if name == "Abs":
        least = op("Max", op("Max", low, 0 - high), 0)
        greatest = op("Max", high, 0 - low)
        return Abstract(span=(least, greatest))
    if name not in _MONOTONE:
        raise Unknown
    return _between([op(name, *ends, dtype=visit.dtype) for ends in product(*spans)])


def _elementwise(visit: NodeVisit, dims: Dims) -> Abstract:
    name = "Add" if visit.node.op_type == "Sum" else visit.node.op_type
    operands = [visit.tensor(index) for index in range(len(visit.inputs))]
    mask = _derived_mask(name, operands)
    if mask is not None:
        return mask
    return _apply(visit, name, *operands)


def _derived_mask(name: str, operands: list[Abstract]) -> Abstract | None:
    """Return the mask that an operation makes of one padded tensor and constants, if it makes one.

    `mask > 0` and `mask == 1` mark the same positions as before. `not mask`, `1 - mask` and
    `ids == pad` mark the others.
    """
    padded = [tensor for tensor in operands if tensor.live]
    constants = [
        tensor.items for tensor in operands if tensor.items is not None and not tensor.expressions
    ]
    rest_are_constants = len(constants) == len(operands) - 1
    if name not in ("Not", "Equal", "Greater", "Sub") or len(padded) != 1 or not rest_are_constants:
        return None
    source = padded[0]
    is_mask = bool(source.span)  # Padded token ids have no span.

    if name == "Greater" or (name == "Equal" and (constants[0] == 1).all() and is_mask):
        live = source.live
    else:
        live = tuple((size, size - count) for size, count in source.live)
    if name == "Sub":
        is_one_minus_mask = operands[1].live and is_mask and (constants[0] == 1).all()
        if not is_one_minus_mask:
            return None
    return Abstract(span=(0, 1), live=live)


def _cast(visit: NodeVisit, dims: Dims) -> Abstract:
    source = visit.tensor(0)
    return source if source.live else _apply(visit, "Cast", source)


def _clip(visit: NodeVisit, dims: Dims) -> Abstract:
    result = visit.tensor(0)
    for lower_bound in visit.numbers(1, "min"):
        result = _apply(visit, "Max", result, Abstract(items=objects(lower_bound)))
    for upper_bound in visit.numbers(2, "max"):
        result = _apply(visit, "Min", result, Abstract(items=objects(upper_bound)))
    return result


def _identity(visit: NodeVisit, dims: Dims) -> Abstract:
    return visit.tensor(0)


def _moved(
    move: Callable[[NodeVisit, np.ndarray, Dims], Any], visit: NodeVisit, dims: Dims
) -> Abstract:
    """Return the result of an operator that only picks or rearranges its first input's values.

    `move` does to an array of items what the operator does. Where the items are not all known, the
    input's span and live sizes are passed on.
    """
    source = visit.tensor(0)
    if source.items is not None and len(set(source.items.flat)) == 1:
        return Abstract(items=objects(source.items.flat[0]))
    if source.whole and source.items is not None and is_small(dims):
        try:
            return Abstract(items=objects(move(visit, source.items, dims)))
        except (TypeError, IndexError, ValueError):  # Its operands are not plain numbers.
            raise Unknown from None
    if source.live:
        return Abstract(span=source.span, live=source.live)
    return Abstract(span=_span_of(source))


def _reshaped(visit: NodeVisit, items: np.ndarray, dims: Dims) -> np.ndarray:
    return items.reshape(dims)


def _expanded(visit: NodeVisit, items: np.ndarray, dims: Dims) -> np.ndarray:
    return np.broadcast_to(items, dims)


def _tiled(visit: NodeVisit, items: np.ndarray, dims: Dims) -> np.ndarray:
    return np.tile(items, visit.numbers(1))


def _transposed(visit: NodeVisit, items: np.ndarray, dims: Dims) -> np.ndarray:
    return items.transpose(visit.attribute("perm"))


def _sliced(visit: NodeVisit, items: np.ndarray, dims: Dims) -> np.ndarray:
    for start, end, axis, stride in cuts(visit):
        earlier_axes = [slice(None)] * (axis % items.ndim)
        items = items[(*earlier_axes, slice(start, end, stride))]
    return items


def _gathered(visit: NodeVisit, items: np.ndarray, dims: Dims) -> np.ndarray:
    indices = np.array(visit.numbers(1), np.int64).reshape(visit.dims(1))
    return items.take(indices, visit.attribute("axis", 0))


def _look_up(visit: NodeVisit, axis: int, index: Expression) -> Abstract:
    """Return the entry that a size picks from the stored table that is the node's first input.

    Each different entry is a path of its own, and is recorded as a condition.
    """
    stored = visit.tensor(0).stored
    if stored is None or isinstance(stored, ir.ExternalTensor):
        visit.give_up("uses a size as an index into a table that is too large to read")
        return Abstract()
    rows = np.moveaxis(stored.numpy(), axis, 0)
    rows = rows.reshape(len(rows), -1)
    row_at_each_shape = index.values % len(rows)
    text = f"table[{index.text}]"

    _, id_of_each_row = np.unique(rows, axis=0, return_inverse=True)  # Equal rows share an id.
    id_at_each_shape = id_of_each_row.ravel()[row_at_each_shape]
    ids, counts = np.unique(id_at_each_shape, return_counts=True)
    if len(ids) > _FEW_ENTRIES:
        visit.give_up("has too many paths, one for each entry of a table")
    else:
        for entry_id in ids[np.argsort(counts, kind="stable")]:  # The rarest comes first.
            picks_it = id_at_each_shape == entry_id
            first_index = index.values[picks_it][0]
            visit.note(index.grid.expression(picks_it, f"{text} == table[{first_index}]"))

    if rows.shape[1] > 1:
        return Abstract()
    return Abstract(items=objects(index.grid.expression(rows[:, 0][row_at_each_shape], text)))


def _check_for_table_by_row(visit: NodeVisit, indices: Iterable[Number]) -> None:
    """Record a gap if the batch size decides which part of a stored table the node reads.

    Each row of a batch then has values of its own, so a few rows do not stand for all.
    """
    by_row = any(isinstance(index, Expression) and index.depends_on("batch") for index in indices)
    if by_row and visit.tensor(0).stored is not None:
        visit.give_up("has a table with values for each row of the batch")


def _gather(visit: NodeVisit, dims: Dims) -> Abstract:
    """The rule for Gather and GatherElements, which fail where an index is out of range."""
    axis = visit.attribute("axis", 0)
    data = visit.tensor(0)
    indices = visit.tensor(1)
    if indices.span or indices.items is not None:
        low, high = _span_of(indices)
        size = visit.dims()[axis]
        visit.fails(op("Or", op("GreaterOrEqual", high, size), op("Less", low + size, 0)))

    is_plain_gather = visit.node.op_type == "Gather"
    if is_plain_gather and indices.expressions and data.stored is not None:
        entries = [_look_up(visit, axis, index) for index in indices.expressions]
        has_one_index = indices.items is not None and indices.items.size == 1
        return entries[0] if has_one_index else Abstract()
    _check_for_table_by_row(visit, indices.span or ())
    if is_plain_gather:
        return _moved(_gathered, visit, dims)
    return Abstract(span=_span_of(data))


def _slice(visit: NodeVisit, dims: Dims) -> Abstract:
    bounds = []
    for start, end, axis, _ in cuts(visit):
        picks_one_by_size = isinstance(start, Expression) and dims[axis] == 1
        if picks_one_by_size and visit.tensor(0).stored is not None:
            return _look_up(visit, axis, start)
        bounds += [start, end]
    _check_for_table_by_row(visit, bounds)
    return _moved(_sliced, visit, dims)


def _split(visit: NodeVisit, dims: Dims) -> list[Abstract]:
    source = visit.tensor(0)
    if not source.whole or source.items is None:
        raise Unknown
    axis = visit.attribute("axis", 0)
    lengths = visit.numbers(1, "split") or [dims[axis]] * len(visit.node.outputs)
    return [Abstract(items=part) for part in np.split(source.items, np.cumsum(lengths), axis)]


def _concat(visit: NodeVisit, dims: Dims) -> Abstract:
    parts: list[Any] = [part.items for part in visit.inputs if part and part.whole]
    if len(parts) < len(visit.inputs):
        raise Unknown
    return Abstract(items=np.concatenate(parts, visit.attribute("axis")))


def _reduce(visit: NodeVisit, dims: Dims) -> Abstract:
    source = visit.tensor(0)
    name = _REDUCTIONS[visit.node.op_type]
    axes = tuple(visit.numbers(1, "axes") or range(len(visit.dims())))
    if source.whole and source.items is not None and source.items.size:
        pairwise: Any = np.frompyfunc(partial(_apply_to_numbers, visit, name), 2, 1)
        items = source.items
        for axis in axes:
            items = pairwise.reduce(items, axis, keepdims=True)
        return Abstract(items=objects(items).reshape(dims))
    if name == "Add" and (source.live or source.items is not None):
        return _sum_of_equal_values(visit, axes)
    if name in ("Min", "Max") and not source.live:
        low, high = _span_of(source)
        return Abstract(items=objects(high if name == "Max" else low))
    raise Unknown


def _sum_of_equal_values(visit: NodeVisit, axes: tuple[int, ...]) -> Abstract:
    """Return the sum over `axes` of a mask, or of a tensor that is filled with one value."""
    source = visit.tensor(0)
    low, high = _span_of(source)
    if not source.live and low != high:
        raise Unknown
    input_dims = visit.dims()
    total = high
    for axis in axes:
        total = op("Mul", total, _live_count(source, input_dims[axis]))
    return Abstract(items=objects(total))


def _live_count(tensor: Abstract, size: Number) -> Number:
    """Return how many positions count on a tensor's axis of this size: all, unless it is padded."""
    return dict(tensor.live).get(size, size)


def _cumulative_sum(visit: NodeVisit, dims: Dims) -> Abstract:
    (axis,) = visit.numbers(1)
    source = visit.tensor(0)
    low, high = _span_of(source)
    return Abstract(span=(low, op("Mul", _live_count(source, dims[axis]), high)))


def _range(visit: NodeVisit, dims: Dims) -> Abstract:
    (start,) = visit.numbers(0)
    (stride,) = visit.numbers(2)
    if is_small(dims):
        return Abstract(items=objects([start + index * stride for index in range(dims[0])]))
    last = start + op("Sub", dims[0], 1) * stride
    return _between([start, last])


def _shape(visit: NodeVisit, dims: Dims) -> Abstract:
    """The rule for Shape and Size, which are where sizes become values."""
    sizes = visit.dims()[visit.attribute("start") : visit.attribute("end")]
    if visit.node.op_type == "Size":
        return Abstract(items=objects(reduce(partial(op, "Mul"), sizes, 1)))
    return Abstract(items=objects(sizes))


def _constant_of_shape(visit: NodeVisit, dims: Dims) -> Abstract:
    value = visit.attribute("value")
    return Abstract(items=objects(0.0 if value is None else value.numpy().item()))


def note_irregularities(visit: NodeVisit, expression: Expression, as_size: bool) -> None:
    """Record the shapes at which a number stands out, where it goes into a node that takes data.

    Arithmetic can single out sizes without any comparison: `x * (length // 512)` acts as a switch.
    So the number's values are looked at. `as_size` says that the node takes it as a size or an
    index, and not as a value to compute with.
    """
    # For each axis that it depends on, how much it changes from each size to the next.
    changes = {
        axis: np.diff(expression.values.astype(float), axis=axis)
        for axis, length in enumerate(expression.values.shape)
        if length > 1
    }
    if not as_size:
        for axis, change in changes.items():
            _note_jumps(visit, expression, axis, change)

    slopes = {axis: np.sign(change) for axis, change in changes.items()}
    if all(abs(slope.sum()) == slope.size for slope in slopes.values()):
        return  # It only grows or only shrinks, as a length that a mean divides by does.
    if not as_size:
        distinct_values = np.unique(expression.values)
        if len(distinct_values) <= _FEW_VALUES:
            for value in distinct_values[1:].tolist():
                visit.note(op("Equal", expression, value, dtype=bool))
            return
    for axis, slope in slopes.items():
        _note_turns(visit, expression, axis, slope)


def _note_jumps(visit: NodeVisit, expression: Expression, axis: int, change: np.ndarray) -> None:
    """Record the sizes at which the expression changes by an unusual amount, if those are few."""
    is_unusual = ~np.isclose(change, np.median(change, axis, keepdims=True))
    jumps = is_unusual.sum(axis).max()
    if 0 < jumps <= min(_FEW_VALUES, change.shape[axis] // _SIZES_PER_JUMP):
        _note_after(visit, expression, axis, is_unusual, "jumps")


def _note_turns(visit: NodeVisit, expression: Expression, axis: int, slope: np.ndarray) -> None:
    """Record the sizes at which the expression goes against its usual direction along an axis."""
    mostly_rises = np.count_nonzero(slope > 0) >= np.count_nonzero(slope < 0)
    if mostly_rises:
        _note_after(visit, expression, axis, slope == -1, "falls")
    else:
        _note_after(visit, expression, axis, slope == 1, "rises")


def _note_after(
    visit: NodeVisit, expression: Expression, axis: int, between_sizes: np.ndarray, verb: str
) -> None:
    """Record a condition that holds at the larger of each two sizes marked in `between_sizes`."""
    holds = np.insert(between_sizes, 0, False, axis)
    visit.note(expression.grid.expression(holds, f"{expression.text} {verb}"))


RULES: dict[str, Callable[[NodeVisit, Dims], Abstract | list[Abstract]]] = {
    **dict.fromkeys((*OPERATIONS, "Sum"), _elementwise),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    **dict.fromkeys(("Shape", "Size"), _shape),
    **dict.fromkeys(("Gather", "GatherElements"), _gather),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), partial(_moved, _reshaped)),
    "Identity": _identity,
    "Expand": partial(_moved, _expanded),
    "Tile": partial(_moved, _tiled),
    "Transpose": partial(_moved, _transposed),
    "Slice": _slice,
    "Split": _split,
    "Concat": _concat,
    "Clip": _clip,
    "CumSum": _cumulative_sum,
    "Range": _range,
    "ConstantOfShape": _constant_of_shape,
}
