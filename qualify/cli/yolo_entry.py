"""The entry that `qualify init` writes for an Ultralytics checkpoint. It loads no model."""

from pathlib import Path

from qualify.candidate.ultralytics_file import read_export
from qualify.cli.inference import Guess
from qualify.cli.supplied_file import read_outline
from qualify.errors import ConfigError
from qualify.tasks._yolo.files import Trained, read_checkpoint, sides

_USUAL_STRIDE = 32
_MOST_ROWS = 4


def guess_yolo(checkpoint: Path, onnx: Path | None, has_samples: bool) -> Guess:
    """The entry for this checkpoint, fitted to `onnx` if the user has exported it already."""
    trained = read_checkpoint(checkpoint)
    what = f" for `{trained.task}`, with {len(trained.names)} classes" if trained.task else ""
    found = Guess("yolo", f"the file is an Ultralytics model{what}")
    found.gate = "min_accuracy = 0.9" if trained.task == "classify" else "min_map = 0.5"
    found.samples = "dataset/val" if trained.task == "classify" else "data.yaml"
    stride = 1 if trained.task == "classify" else _USUAL_STRIDE
    height, width = (side + -side % stride for side in trained.size)
    found.axes = {"batch": (1, 1), "height": (height, height), "width": (width, width)}
    if onnx:
        _fit(found, onnx, trained)
    if not has_samples:
        trained_on = f", such as {trained.data}" if Path(trained.data).is_file() else ""
        found.notes.append(
            f"set `samples` to your own data{trained_on}. Until then it runs built-in pictures"
        )
    return found


def _fit(found: Guess, onnx: Path, trained: Trained) -> None:
    """Take the sizes and the form of the head from a file that was exported."""
    dims = next(iter(read_outline(onnx).inputs.values())).dims or []
    metadata, options = read_export(onnx)
    found.options = {key: value for key, value in options.items() if value}  # False is the default.
    if len(dims) != 4:
        raise ConfigError(f"{onnx} takes {dims}, which is no batch of pictures.")
    names = [str(name) for name in dict(metadata.get("names") or {}).values()]
    if names and trained.names and names != trained.names:
        raise ConfigError(f"{onnx} names other classes than the checkpoint. Export it again.")
    rows = metadata.get("batch", 1) if found.options.get("head") == "nms" else _MOST_ROWS
    found.axes["batch"] = (dims[0], dims[0]) if isinstance(dims[0], int) else (1, rows)
    stride = max(int(metadata.get("stride", _USUAL_STRIDE)), _USUAL_STRIDE)
    usual = sides(metadata.get("imgsz") or trained.size, trained.task)
    for name, dim, side in zip(("height", "width"), dims[2:], usual):
        if isinstance(dim, int):
            found.axes[name] = (dim, dim)
        else:  # A rectangular letterbox makes one side shorter.
            side += -side % stride
            least = max(side // 2 // stride, 1) * stride
            found.axes[name] = {"min": least, "max": side, "step": stride}
