"""What a file that was exported elsewhere says about its entry."""

from pathlib import Path

from qualify.cli.inference import Guess
from qualify.config.keys import TASKS
from qualify.errors import ConfigError
from qualify.graph.outline import Outline
from qualify.reference.lone_file import axis_names
from qualify.tasks._module.arguments import unique

_GUESSED_SIZE = 256  # A multiple of every usual stride.


def read_outline(path: Path) -> Outline:
    """What an ONNX file declares. Raises `ConfigError` if it is not one."""
    from qualify.graph.model_file import ModelFile, NotOnnx

    if not path.is_file():
        raise ConfigError(f"{path} is not a file. Give the .onnx file.")
    try:
        return ModelFile(path).outline
    except NotOnnx as fault:
        raise ConfigError(f"{path} {fault}.") from None


def fit(found: Guess, outline: Outline) -> None:
    """Narrow the guess to the sizes that the file has fixed, and to its form of pixels."""
    task = TASKS.get(found.task)
    for name, value in outline.inputs.items():
        dims = value.dims or []
        axes = ["batch"]  # The task's name for each dimension, or "" if it has none.
        if task and "height" in task.axes and len(dims) == 4:
            channels_last = dims[3] in (1, 3) and dims[1] not in (1, 3)
            axes += ["height", "width"] if channels_last else ["", "height", "width"]
            if value.dtype == "uint8":
                found.options["pixels"] = "uint8"
            if channels_last:
                found.options["channels_last"] = True
        elif task and len(dims) == 2:
            row_axes = [axis for axis in task.axes if axis != "batch"]
            axes += ["markers"] if "marker" in name else row_axes[:1]
        for axis, dim in zip(axes, dims):
            if axis and isinstance(dim, int):
                found.axes[axis] = (dim, dim)


def dims_and_axes(
    outline: Outline,
) -> tuple[dict[str, list[int | str]], dict[str, tuple[int, int]]]:
    """Each input's dimensions, and a first guess at the range of each one that is dynamic."""
    dims: dict[str, list[int | str]] = {}
    axes = {}
    for name, value in outline.inputs.items():
        named = axis_names(name, value)
        dims[name] = [axis or dim for axis, dim in zip(named, value.dims or ())]
        for axis in filter(None, named):
            axes[axis] = (1, 8) if axis == "batch" else (_GUESSED_SIZE, _GUESSED_SIZE)
    return dims, axes


def fit_module(found: Guess, outline: Outline) -> None:
    """Take the inputs of the task `module` from the file that was exported from it."""
    dims, axes = dims_and_axes(outline)
    plain = dict(zip(axes, unique(axes)))
    found.axes = {plain[axis]: sizes for axis, sizes in axes.items()}
    found.options["inputs"] = {
        name: [plain[dim] if isinstance(dim, str) else dim for dim in own]
        for name, own in dims.items()
    }
