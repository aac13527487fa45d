"""Writes the fixed sizes of an export's outputs as numbers."""

from pathlib import Path
from typing import Any

import onnx_ir as ir

from qualify.graph.footprint import output_dims

_MADE_UP = "_dim_"  # As in Convlogits_dim_2, where TorchScript could not infer a size.


def settle(path: Path, inputs: list[dict[str, list[int]]]) -> None:
    """A size is fixed if the graph gives the same for all these inputs' dimensions."""
    model = ir.load(path)
    if not any(map(_is_doubtful, model.graph.outputs)):
        return
    found = [output_dims(model, dims) for dims in inputs]
    for value in model.graph.outputs:
        each = [dims[value.name] for dims in found]
        if value.shape is not None and all(own and len(own) == len(value.shape) for own in each):
            sizes = ({own[at] for own in each if own} for at in range(len(value.shape)))
            value.shape = ir.Shape(list(map(_settled, value.shape, sizes)))
    path.write_bytes(ir.to_proto(model).SerializeToString())


def _is_doubtful(output: ir.Value) -> bool:
    """Whether the exporter made up a name for one of its axes, or gave two of them one name."""
    names = [str(dim) for dim in output.shape or () if not isinstance(dim, int)]
    return any(_MADE_UP in name for name in names) or len(set(names)) < len(names)


def _settled(declared: Any, sizes: set[int]) -> Any:
    """The one size that the graph gives, in place of a name or of a wrong number."""
    return min(sizes) if len(sizes) == 1 else declared
