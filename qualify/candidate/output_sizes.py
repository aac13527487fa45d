"""Writes the fixed sizes of an export's outputs as numbers."""

from pathlib import Path
from typing import Any

import onnx_ir as ir

from qualify.graph.editing import mentions
from qualify.graph.footprint import output_dims

_MADE_UP = "_dim_"  # As in Convlogits_dim_2, where TorchScript could not infer a size.


def settle(path: Path, inputs: list[dict[str, list[int]]]) -> None:
    """A size is fixed if the graph gives the same for all these inputs' dimensions."""
    if not mentions(path, _MADE_UP):
        return
    model = ir.load(path)
    found = [output_dims(model, dims) for dims in inputs]
    for value in model.graph.outputs:
        each = [dims[value.name] for dims in found]
        if value.shape is not None and all(own and len(own) == len(value.shape) for own in each):
            sizes = ({own[at] for own in each if own} for at in range(len(value.shape)))
            value.shape = ir.Shape(list(map(_settled, value.shape, sizes)))
    path.write_bytes(ir.to_proto(model).SerializeToString())


def _settled(declared: Any, sizes: set[int]) -> Any:
    """The one size that the graph gives, in place of a made-up name or of a wrong number."""
    is_guess = isinstance(declared, int) or _MADE_UP in str(declared)
    return min(sizes) if is_guess and len(sizes) == 1 else declared
