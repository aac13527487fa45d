"""Stand-ins for real calls, for a saved model that comes without samples."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qualify.portable.arrays import Arrays
from qualify.tasks._module.arguments import Arguments
from qualify.tasks._module.mixing import is_one_run

_ROWS = 32
_LEAST_FOR_A_RANGE = 16  # Fewer values show no range.
_PICTURE_SIDES = (224, 32, 28, 64, 96, 128, 256, 320, 512, 640)
_SIGNAL_LENGTHS = (128, 1024, 16000)


def program_calls(program: Any) -> list[Arguments]:
    """The example of a torch.export program, and the same at both ends of each dynamic size."""
    import torch
    from torch.utils import _pytree as pytree

    if program.example_inputs is None:
        return []
    leaves, structure = pytree.tree_flatten(program.example_inputs)
    given = set(program.graph_signature.user_inputs)
    nodes = [node for node in program.graph.find_nodes(op="placeholder") if node.name in given]
    declared = [node.meta["val"] for node in nodes if torch.is_tensor(node.meta.get("val"))]
    tensors = {at: leaf for at, leaf in enumerate(leaves) if torch.is_tensor(leaf)}
    # For each dynamic dimension: which tensor and which of its dimensions, and its formula.
    dynamic = [
        (at, dim, size.node.expr)
        for at, value in zip(tensors, declared)
        for dim, size in enumerate(value.shape)
        if isinstance(size, torch.SymInt)
    ]
    example = {}  # The value of each symbol in the saved example.
    for at, dim, size in dynamic:
        for symbol in size.free_symbols:  # The formula is times x symbol + plus.
            plus = size.subs(symbol, 0)
            times = size.subs(symbol, 1) - plus
            example[symbol] = (tensors[at].shape[dim] - plus) // times

    def resized(values: dict[Any, int]) -> Arguments:
        """The example, cut or repeated to the sizes that these values of the symbols give."""
        changed = list(leaves)
        for at, dim, size in dynamic:
            places = torch.arange(int(size.subs(values))) % changed[at].shape[dim]
            changed[at] = changed[at].index_select(dim, places)
        return Arguments(*pytree.tree_unflatten(changed, structure))

    calls = [resized(example)]
    for symbol in sorted(example, key=str):
        if bounds := program.range_constraints.get(symbol):
            ends = [bounds.lower, bounds.upper] if bounds.upper.is_Integer else [bounds.lower]
            calls += [resized(example | {symbol: max(1, int(end))}) for end in ends]
    return calls


def traced_calls(path: Path) -> list[Arguments]:
    """A call of the shapes that a TorchScript module was traced with, if its file has them."""
    import torch

    graph = torch.jit.load(path, "cpu", _restore_shapes=True).graph
    kinds = [value.type() for value in graph.inputs()][1:]
    if not all(isinstance(kind, torch.TensorType) and kind.dtype() for kind in kinds):
        return []
    # The file keeps no values. A one is a valid id, and a mask that hides nothing.
    return [Arguments(tuple(torch.ones(kind.sizes(), dtype=kind.dtype()) for kind in kinds), {})]


def guessed_shapes(model: Any) -> Iterator[tuple[int, ...]]:
    """The usual shapes for a model with one input, going by its first layer's weights."""
    weight = next((tensor for tensor in model.parameters() if tensor.ndim > 1), None)
    if weight is None:
        return
    width = weight.shape[1]
    if weight.ndim == 2:
        yield from ((1, width), (1, _SIGNAL_LENGTHS[0], width))
    if weight.ndim == 3:
        yield from ((1, width, length) for length in _SIGNAL_LENGTHS)
    if weight.ndim in (2, 4):
        channels = [width] if weight.ndim == 4 else [1, 3]
        yield from ((1, count, side, side) for count in channels for side in _PICTURE_SIDES)


def random_rows(examples: Sequence[Arrays]) -> list[Arrays]:
    """Rows of the examples' shapes and types, with values drawn from the examples' ranges."""
    rng = np.random.default_rng(0)
    chosen = (examples[at % len(examples)] for at in range(_ROWS))
    return [{name: _drawn_like(array, rng) for name, array in row.items()} for row in chosen]


def _drawn_like(array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random values that are as valid as the array's own. A mask is left as it is."""
    if array.dtype.kind == "b" or (array.dtype.kind != "f" and is_one_run(array)):
        return array
    low, high = array.min(), array.max()
    if array.dtype.kind != "f":
        is_blank_picture = array.dtype == np.uint8 and low == high
        low, high = (0, 255) if is_blank_picture else (low, high)
        return np.asarray(rng.integers(low, high, array.shape, endpoint=True), array.dtype)
    if low == high or array.size < _LEAST_FOR_A_RANGE:
        return np.asarray(rng.standard_normal(array.shape), array.dtype)
    return np.asarray(rng.choice(array.ravel(), array.shape), array.dtype)
