"""The sizes of a node's outputs, for the operators that compute with sizes or can refuse them.

For all others, ONNX's own inference passes the sizes along.
"""

import math
from collections.abc import Callable
from functools import reduce
from itertools import zip_longest

from qualify.regimes.expressions import OPERATIONS, Expression, Number, Unknown, op
from qualify.regimes.node_visit import Dims, NodeVisit

_ENDLESS = 2**31 - 1


def _product(dims: Dims | list[Number]) -> Number:
    return None if None in dims else math.prod(dims)


def _ceiling(size: Number, part: Number) -> Number:
    return (size + (part - 1)) // part


def _with(dims: Dims, axis: int, size: Number) -> Dims:
    return tuple(size if at == axis % len(dims) else own for at, own in enumerate(dims))


def _broadcast(visit: NodeVisit, *shapes: Dims) -> Dims:
    def both(a: Number, b: Number) -> Number:
        if a == b or 1 in (a, b):
            return b if a == 1 else a
        if None in (a, b):
            return b if a is None else a
        neither = op("And", op("NotEqual", a, 1), op("NotEqual", b, 1))
        visit.fails(op("And", neither, op("NotEqual", a, b)))
        visit.note(op("Equal", a, b))
        return op("Where", op("Equal", a, 1), b, a)

    columns = zip_longest(*(dims[::-1] for dims in shapes), fillvalue=1)
    return tuple(reduce(both, column) for column in columns)[::-1]


def _elementwise(visit: NodeVisit) -> Dims:
    return _broadcast(visit, *(visit.dims(at) for at, given in enumerate(visit.inputs) if given))


def _matmul(visit: NodeVisit) -> Dims:
    left, right = visit.dims(0), visit.dims(1)
    visit.must_match(left[-1], right[-2:][0])
    return *_broadcast(visit, left[:-2], right[:-2]), *left[-2:-1], *right[1:][-1:]


def _reshape(visit: NodeVisit) -> Dims:
    old, new = list(visit.dims()), visit.numbers(1)
    if not visit.attribute("allowzero"):
        new = [old[at] if size == 0 else size for at, size in enumerate(new)]
    asked = [size for size in new if size != -1]
    for size in list(asked):  # Most sizes cancel, which saves a product over every shape.
        if size in old:
            old.remove(size)
            asked.remove(size)
    have, want = _product(old), _product(asked)
    if -1 not in new:
        visit.must_match(have, want)
    elif have is not None:
        visit.fails(op("NotEqual", op("Mod", have, want), 0))
    rest = None if have is None else op("FloorDiv", have, want)
    return tuple(rest if size == -1 else size for size in new)


def _flatten(visit: NodeVisit) -> Dims:
    dims, axis = visit.dims(), visit.attribute("axis", 1)
    return _product(dims[:axis]), _product(dims[axis:])


def _squeeze(visit: NodeVisit) -> Dims:
    dims = visit.dims()
    named = [axis % len(dims) for axis in visit.numbers(1, "axes")]
    for at, size in enumerate(dims):
        if at in named:
            visit.must_match(size, 1)
        elif not named:
            visit.note(op("Equal", size, 1))
    return tuple(size for at, size in enumerate(dims) if at not in named and (named or size != 1))


def _concat(visit: NodeVisit) -> Dims:
    shapes, axis = list(map(visit.dims, range(len(visit.inputs)))), visit.attribute("axis")
    for other in shapes[1:]:
        for pair in zip(_with(shapes[0], axis, None), other):
            visit.must_match(*pair)
    along = [dims[axis] for dims in shapes]
    return _with(shapes[0], axis, None if None in along else sum(along))


def cuts(visit: NodeVisit) -> list[tuple[Number, Number, int, int]]:
    """A Slice's start, end, axis and stride, for each axis that it cuts."""
    starts, ends = visit.numbers(1, "starts"), visit.numbers(2, "ends")
    axes = visit.numbers(3, "axes") or range(len(starts))
    return list(zip(starts, ends, axes, visit.numbers(4) or [1] * len(starts)))


def _slice(visit: NodeVisit) -> Dims:
    dims = visit.dims()

    def bound(place: Number, size: Number, least: int, first: bool) -> Number:
        if not isinstance(place, Expression) and abs(place) >= _ENDLESS:
            return size + least if place > 0 else least
        visit.note(place < 0)
        place = op("Where", place < 0, place + size, place)
        # Data is special once it is cut, and a table once it runs out.
        visit.note(place < size if isinstance(size, Expression) and not first else place > size)
        visit.note(place < least)
        return op("Min", op("Max", place, 0 if first else least), size + least)

    for start, end, axis, stride in cuts(visit):
        if (size := dims[axis]) is not None:
            least = -1 if op("Less", stride, 0) is True else 0
            length = bound(end, size, least, False) - bound(start, size, least, True)
            size = op("Max", 0 - op("FloorDiv", 0 - length, stride), 0)
            visit.note(op("Equal", size, 0))
        dims = _with(dims, axis, size)
    return dims


def _split(visit: NodeVisit) -> list[Dims]:
    dims, axis, count = visit.dims(), visit.attribute("axis", 0), len(visit.node.outputs)
    if parts := visit.numbers(1, "split"):
        visit.must_match(sum(parts), dims[axis])
    else:
        visit.note(op("NotEqual", op("Mod", dims[axis], count), 0))
        part = _ceiling(dims[axis], count)
        parts = [part] * (count - 1) + [dims[axis] - part * (count - 1)]
    return [_with(dims, axis, part) for part in parts]


def _pad(visit: NodeVisit) -> Dims:
    dims, pads = visit.dims(), visit.numbers(1, "pads")
    for axis, *ends in zip(visit.numbers(3) or range(len(dims)), pads, pads[len(pads) // 2 :]):
        for end in ends:
            visit.note(op("Greater", end, 0))
            if visit.attribute("mode") == "reflect":
                visit.fails(op("GreaterOrEqual", end, dims[axis]))
        dims = _with(dims, axis, op("Add", dims[axis], sum(ends)))
    return dims


def _range(visit: NodeVisit) -> Dims:
    (start,), (end,), (stride,) = map(visit.numbers, range(3))
    return (op("Max", op("Ceil", op("TrueDiv", end - start, stride)), 0, dtype="int64"),)


def _top_k(visit: NodeVisit) -> list[Dims]:
    dims, axis, (count,) = visit.dims(), visit.attribute("axis", -1), visit.numbers(1, "k")
    visit.fails(op("Greater", count, dims[axis]))
    return [_with(dims, axis, count)] * 2


def _window(visit: NodeVisit) -> list[Dims]:
    """A convolution or a pool."""
    (batch, channels, *sizes), name = visit.dims(), visit.node.op_type
    weight = visit.dims(3 if name == "QLinearConv" else 1) if "Conv" in name else ()
    transposed, rank, found = name == "ConvTranspose", len(sizes), []
    if weight:
        channels = weight[1] * visit.attribute("group", 1) if transposed else weight[0]
    if None in sizes or visit.attribute("output_shape"):
        raise Unknown
    pads, same = visit.attribute("pads", [0] * 2 * rank), "SAME" in visit.attribute("auto_pad", "")
    for at, (size, kernel) in enumerate(zip(sizes, weight[2:] or visit.attribute("kernel_shape"))):
        stride, gap = (visit.attribute(key, [1] * rank)[at] for key in ("strides", "dilations"))
        extent = (kernel - 1) * gap + 1 - pads[at] - pads[at + rank]
        if transposed:
            extra = visit.attribute("output_padding", [0] * rank)[at]
            found.append(size * stride if same else (size - 1) * stride + extent + extra)
        elif same or visit.attribute("ceil_mode"):  # Its last window depends on the remainder.
            room = size - (1 if same else extent)
            visit.note(op("Equal", room % stride, 0))
            found.append((room // stride if same else _ceiling(room, stride)) + 1)
        else:
            visit.fails(size < extent)
            found.append((size - extent) // stride + 1)
    return [(batch, channels, *found)] * 2


def _resize(visit: NodeVisit) -> Dims:
    dims, sizes = visit.dims(), visit.numbers(3)
    axes = visit.attribute("axes") or range(len(dims))
    scales = [] if sizes else visit.numbers(min(2, len(visit.inputs) - 1), "scales")
    sizes = sizes or [op("Mul", dims[at], by, dtype="int64") for at, by in zip(axes, scales)]
    for axis, size in zip(axes, sizes):
        dims = _with(dims, axis, size)
    return dims


def _blocks(visit: NodeVisit) -> Dims:
    (batch, channels, *sizes), block = visit.dims(), visit.attribute("blocksize")
    if visit.node.op_type == "DepthToSpace":
        return batch, op("FloorDiv", channels, block**2), *(op("Mul", n, block) for n in sizes)
    for size in sizes:
        visit.fails(op("NotEqual", op("Mod", size, block), 0))
    return batch, op("Mul", channels, block**2), *(op("FloorDiv", n, block) for n in sizes)


RULES: dict[str, Callable[[NodeVisit], Dims | list[Dims]]] = {
    **dict.fromkeys((*OPERATIONS, "Sum", "Mean", "Clip", "PRelu", "Identity"), _elementwise),
    **dict.fromkeys(("MatMul", "MatMulInteger"), _matmul),
    **dict.fromkeys(("Conv", "ConvInteger", "QLinearConv", "ConvTranspose"), _window),
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _window),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _blocks),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Concat": _concat,
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
    "Range": _range,
    "TopK": _top_k,
    "Expand": lambda visit: _broadcast(visit, visit.dims(), tuple(visit.numbers(1))),
    "Tile": lambda visit: tuple(op("Mul", *pair) for pair in zip(visit.dims(), visit.numbers(1))),
    "ConstantOfShape": lambda visit: tuple(visit.numbers(0)),
}
