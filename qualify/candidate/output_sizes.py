"""Corrects the output shapes that an export declares, where the exporter only guessed them."""

from pathlib import Path
from typing import Any

import onnx_ir as ir

from qualify.graph.editing import mentions
from qualify.graph.footprint import output_dims

_MADE_UP = "_dim_"  # As in Convlogits_dim_2, where TorchScript could not infer a size.


def settle(path: Path, inputs: list[dict[str, list[int]]]) -> None:
    """Write as a number each output size that is the same for all these sets of `inputs`.

    Each set gives the dimensions of every input. The file at `path` is rewritten.
    """
    model = ir.load(path)
    if not (mentions(path, _MADE_UP) or any(map(_repeats_a_name, model.graph.outputs))):
        return
    inferred = [output_dims(model, dims) for dims in inputs]
    for output in model.graph.outputs:
        shapes = [of_inputs[output.name] or [] for of_inputs in inferred]
        if output.shape and all(len(shape) == len(output.shape) for shape in shapes):
            sizes_by_axis = map(set, zip(*shapes))
            output.shape = ir.Shape(list(map(_settled, output.shape, sizes_by_axis)))
    path.write_bytes(ir.to_proto(model).SerializeToString())


def _repeats_a_name(output: ir.Value) -> bool:
    """Whether two axes have one name. The exporter does that to sizes that happen to be equal."""
    names = [str(dim) for dim in output.shape or () if not isinstance(dim, int)]
    return len(set(names)) < len(names)


def _settled(declared: Any, sizes: set[int]) -> Any:
    """The one size that the graph gives, in place of a name or of a wrong number."""
    return min(sizes) if len(sizes) == 1 else declared
