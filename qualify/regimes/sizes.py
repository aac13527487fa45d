"""Rules for the dimensions of a node's outputs, for operators that compute or can refuse sizes.

For all other operators, ONNX's own inference passes the sizes along.

A size is a plain number, an `Expression` with a value for each input shape, or None if unknown.
`RULES` holds a function for each operator. It returns the output's dimensions, or a list of them
for several outputs, and raises `Unknown` if it lacks what it needs. On the way it records the input
shapes at which the node does something else (`visit.note`) or fails (`visit.fails`). For example,
`x[:, :512]` has the size `min(length, 512)`, and the condition that it cuts, `512 < length`.

`a == b` says whether two sizes are equal at every input shape, and `op("Equal", a, b)` says where.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import zip_longest

from qualify.regimes.expressions import OPERATIONS, Expression, Number, Unknown, op
from qualify.regimes.node_visit import Dims, NodeVisit

_ENDLESS = 2**31 - 1  # Exporters write at least this for a slice that runs to the end.


def _product(dims: Dims | list[Number]) -> Number:
    return None if None in dims else math.prod(dims)


def _divide_rounding_up(size: Number, divisor: Number) -> Number:
    return (size + (divisor - 1)) // divisor


def _with_size(dims: Dims, axis: int, size: Number) -> Dims:
    """Return the dimensions with another size on one axis, which may count from the end."""
    return tuple(size if index == axis % len(dims) else old for index, old in enumerate(dims))


def _broadcast(visit: NodeVisit, *shapes: Dims) -> Dims:
    """Return the dimensions to which these broadcast, aligned at their last axes."""
    last_axis_first = zip_longest(*(dims[::-1] for dims in shapes), fillvalue=1)
    result = [reduce(partial(_broadcast_sizes, visit), sizes) for sizes in last_axis_first]
    return tuple(reversed(result))


def _broadcast_sizes(visit: NodeVisit, a: Number, b: Number) -> Number:
    """Return the size to which two sizes broadcast, and record where they cannot."""
    if a == 1:
        return b
    if a == b or b == 1:
        return a
    if a is None:
        return b
    if b is None:
        return a
    neither_is_one = op("And", op("NotEqual", a, 1), op("NotEqual", b, 1))
    visit.fails(op("And", neither_is_one, op("NotEqual", a, b)))
    visit.note(op("Equal", a, b))
    return op("Where", op("Equal", a, 1), b, a)


def _elementwise(visit: NodeVisit) -> Dims:
    shapes = [visit.dims(index) for index, tensor in enumerate(visit.inputs) if tensor is not None]
    return _broadcast(visit, *shapes)


def _matmul(visit: NodeVisit) -> Dims:
    left = visit.dims(0)
    right = visit.dims(1)
    # An operand that is a vector adds no axis to the result.
    right_is_matrix = len(right) > 1
    visit.must_match(left[-1], right[-2] if right_is_matrix else right[0])
    batch = _broadcast(visit, left[:-2], right[:-2])
    rows = left[-2:-1]
    columns = right[-1:] if right_is_matrix else ()
    return *batch, *rows, *columns


def _reshape(visit: NodeVisit) -> Dims:
    old = list(visit.dims())
    new = visit.numbers(1)
    if not visit.attribute("allowzero"):  # Then 0 means "as it was".
        new = [old[index] if size == 0 else size for index, size in enumerate(new)]
    explicit = [size for size in new if size != -1]  # -1 means "whatever is left".
    for size in list(explicit):  # Most sizes cancel, which saves a product over every shape.
        if size in old:
            old.remove(size)
            explicit.remove(size)
    available = _product(old)
    asked = _product(explicit)
    if -1 not in new:
        visit.must_match(available, asked)
    elif available is not None:
        visit.fails(op("NotEqual", op("Mod", available, asked), 0))
    rest = None if available is None else op("FloorDiv", available, asked)
    return tuple(rest if size == -1 else size for size in new)


def _flatten(visit: NodeVisit) -> Dims:
    dims = visit.dims()
    axis = visit.attribute("axis", 1)
    return _product(dims[:axis]), _product(dims[axis:])


def _squeeze(visit: NodeVisit) -> Dims:
    dims = visit.dims()
    axes = [axis % len(dims) for axis in visit.numbers(1, "axes")]
    if not axes:  # It drops whichever axes have size 1, so its rank depends on the shape.
        for size in dims:
            visit.note(op("Equal", size, 1))
        return tuple(size for size in dims if size != 1)
    for index, size in enumerate(dims):
        if index in axes:
            visit.must_match(size, 1)
    return tuple(size for index, size in enumerate(dims) if index not in axes)


def _concat(visit: NodeVisit) -> Dims:
    shapes = [visit.dims(index) for index in range(len(visit.inputs))]
    axis = visit.attribute("axis")
    for other in shapes[1:]:
        # The joined axis need not match, so it is hidden as unknown.
        for size, other_size in zip(_with_size(shapes[0], axis, None), other):
            visit.must_match(size, other_size)
    lengths = [dims[axis] for dims in shapes]
    return _with_size(shapes[0], axis, None if None in lengths else sum(lengths))


def cuts(visit: NodeVisit) -> list[tuple[Number, Number, int, int]]:
    """Return a Slice's start, end, axis and stride, for each axis that it cuts."""
    starts = visit.numbers(1, "starts")
    ends = visit.numbers(2, "ends")
    axes = visit.numbers(3, "axes") or range(len(starts))
    strides = visit.numbers(4) or [1] * len(starts)
    return list(zip(starts, ends, axes, strides))


def _slice(visit: NodeVisit) -> Dims:
    dims = visit.dims()
    for start, end, axis, stride in cuts(visit):
        size = dims[axis]
        if size is not None:
            runs_backwards = op("Less", stride, 0) is True
            lowest = -1 if runs_backwards else 0
            clamped_end = _clamped_bound(visit, end, size, lowest, is_start=False)
            clamped_start = _clamped_bound(visit, start, size, lowest, is_start=True)
            length = clamped_end - clamped_start
            count = 0 - op("FloorDiv", 0 - length, stride)  # The division is rounded up.
            size = op("Max", count, 0)
            visit.note(op("Equal", size, 0))
        dims = _with_size(dims, axis, size)
    return dims


def _clamped_bound(
    visit: NodeVisit, bound: Number, size: Number, lowest: int, is_start: bool
) -> Number:
    """Return a slice's start or end as ONNX clamps it, and record where that changes it.

    `lowest` is the least end that the slice can have: 0, or -1 if it runs backwards.
    """
    if not isinstance(bound, Expression) and abs(bound) >= _ENDLESS:
        return size + lowest if bound > 0 else lowest
    visit.note(bound < 0)
    bound = op("Where", bound < 0, bound + size, bound)
    if isinstance(size, Expression) and not is_start:
        visit.note(bound < size)  # Data is special once it is cut.
    else:
        visit.note(bound > size)  # A table is special once it runs out.
    visit.note(bound < lowest)
    raised = op("Max", bound, 0 if is_start else lowest)
    return op("Min", raised, size + lowest)


def _split(visit: NodeVisit) -> list[Dims]:
    dims = visit.dims()
    axis = visit.attribute("axis", 0)
    lengths = visit.numbers(1, "split")
    if lengths:
        visit.must_match(sum(lengths), dims[axis])
    else:  # The parts are equal, but for a shorter last one.
        count = len(visit.node.outputs)
        visit.note(op("NotEqual", op("Mod", dims[axis], count), 0))
        length = _divide_rounding_up(dims[axis], count)
        last_length = dims[axis] - length * (count - 1)
        lengths = [length] * (count - 1) + [last_length]
    return [_with_size(dims, axis, length) for length in lengths]


def _pad(visit: NodeVisit) -> Dims:
    dims = visit.dims()
    pads = visit.numbers(1, "pads")  # Those before each axis, and then those after each.
    axes = visit.numbers(3) or range(len(dims))
    for axis, before, after in zip(axes, pads, pads[len(pads) // 2 :]):
        for amount in (before, after):
            visit.note(op("Greater", amount, 0))
            if visit.attribute("mode") == "reflect":
                visit.fails(op("GreaterOrEqual", amount, dims[axis]))
        dims = _with_size(dims, axis, op("Add", dims[axis], sum((before, after))))
    return dims


def _range(visit: NodeVisit) -> Dims:
    (start,) = visit.numbers(0)
    (end,) = visit.numbers(1)
    (stride,) = visit.numbers(2)
    count = op("Ceil", op("TrueDiv", end - start, stride))
    return (op("Max", count, 0, dtype="int64"),)


def _top_k(visit: NodeVisit) -> list[Dims]:
    dims = visit.dims()
    axis = visit.attribute("axis", -1)
    (k,) = visit.numbers(1, "k")
    visit.fails(op("Greater", k, dims[axis]))
    result = _with_size(dims, axis, k)
    return [result, result]  # The values and their indices.


def _convolution_or_pool(visit: NodeVisit) -> list[Dims]:
    batch, channels, *sizes = visit.dims()
    operator = visit.node.op_type
    weight: Dims = ()
    if "Conv" in operator:
        weight = visit.dims(3 if operator == "QLinearConv" else 1)
    if weight and operator == "ConvTranspose":
        channels = weight[1] * visit.attribute("group", 1)
    elif weight:
        channels = weight[0]
    if None in sizes or visit.attribute("output_shape"):
        raise Unknown
    kernels = weight[2:] or visit.attribute("kernel_shape")
    new_sizes = [
        _window_count(visit, axis, len(sizes), size, kernel)
        for axis, (size, kernel) in enumerate(zip(sizes, kernels))
    ]
    result = (batch, channels, *new_sizes)
    return [result, result]  # A MaxPool may give its indices too.


def _window_count(visit: NodeVisit, axis: int, rank: int, size: Number, kernel: Number) -> Number:
    """Return the output's size along one of the `rank` spatial axes of a convolution or pool."""
    pads = visit.attribute("pads", [0] * (2 * rank))
    pads_to_same = "SAME" in visit.attribute("auto_pad", "")
    stride = visit.attribute("strides", [1] * rank)[axis]
    dilation = visit.attribute("dilations", [1] * rank)[axis]
    # The least input that gives one output.
    extent = (kernel - 1) * dilation + 1 - pads[axis] - pads[axis + rank]

    if visit.node.op_type == "ConvTranspose":
        extra = visit.attribute("output_padding", [0] * rank)[axis]
        if pads_to_same:
            return size * stride
        return (size - 1) * stride + extent + extra
    # In the next two modes, what the last window holds depends on the remainder.
    if pads_to_same:
        room = size - 1
        visit.note(op("Equal", room % stride, 0))
        return room // stride + 1
    if visit.attribute("ceil_mode"):
        room = size - extent
        visit.note(op("Equal", room % stride, 0))
        return _divide_rounding_up(room, stride) + 1
    visit.fails(size < extent)
    return (size - extent) // stride + 1


def _resize(visit: NodeVisit) -> Dims:
    dims = visit.dims()
    sizes = visit.numbers(3)
    axes = visit.attribute("axes") or range(len(dims))
    if not sizes:
        # The scales are the third input, or the last one in older opsets.
        scales = visit.numbers(min(2, len(visit.inputs) - 1), "scales")
        sizes = [op("Mul", dims[axis], scale, dtype="int64") for axis, scale in zip(axes, scales)]
    for axis, size in zip(axes, sizes):
        dims = _with_size(dims, axis, size)
    return dims


def _depth_to_space(visit: NodeVisit) -> Dims:
    batch, channels, *sizes = visit.dims()
    block = visit.attribute("blocksize")
    new_channels = op("FloorDiv", channels, block**2)
    new_sizes = [op("Mul", size, block) for size in sizes]
    return batch, new_channels, *new_sizes


def _space_to_depth(visit: NodeVisit) -> Dims:
    batch, channels, *sizes = visit.dims()
    block = visit.attribute("blocksize")
    for size in sizes:
        visit.fails(op("NotEqual", op("Mod", size, block), 0))
    new_channels = op("Mul", channels, block**2)
    new_sizes = [op("FloorDiv", size, block) for size in sizes]
    return batch, new_channels, *new_sizes


def _expand(visit: NodeVisit) -> Dims:
    return _broadcast(visit, visit.dims(), tuple(visit.numbers(1)))


def _tile(visit: NodeVisit) -> Dims:
    return tuple(op("Mul", size, times) for size, times in zip(visit.dims(), visit.numbers(1)))


def _constant_of_shape(visit: NodeVisit) -> Dims:
    return tuple(visit.numbers(0))


RULES: dict[str, Callable[[NodeVisit], Dims | list[Dims]]] = {
    **dict.fromkeys((*OPERATIONS, "Sum", "Mean", "Clip", "PRelu", "Identity"), _elementwise),
    **dict.fromkeys(("MatMul", "MatMulInteger"), _matmul),
    **dict.fromkeys(("Conv", "ConvInteger", "QLinearConv", "ConvTranspose"), _convolution_or_pool),
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _convolution_or_pool),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Concat": _concat,
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
    "Range": _range,
    "TopK": _top_k,
    "Expand": _expand,
    "Tile": _tile,
    "ConstantOfShape": _constant_of_shape,
}
