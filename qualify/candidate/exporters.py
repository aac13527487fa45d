"""Calls PyTorch's exporters. Run as a process, so their patches never touch the reference."""

import json
import os
import pickle
import sys
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

from qualify.cache.usage import used_files, watching
from qualify.candidate.artifact import ExportSettings
from qualify.candidate.local_paths import strip_paths
from qualify.cases.batches import build_batch
from qualify.cases.space import Space
from qualify.config.entry import Entry
from qualify.errors import Failure, brief
from qualify.evidence import Origin
from qualify.graph import editing
from qualify.lifetime import exit_with_parent
from qualify.reference.checkpoint import Checkpoint
from qualify.reference.loading import in_order, load
from qualify.task import Task


def export(entry: Entry, checkpoint: Checkpoint, settings: ExportSettings, folder: Path) -> Origin:
    import torch

    task, model = load(entry, checkpoint)
    _fold_parametrizations(model)
    space = Space.of(task)
    example = build_batch(task, space.traced).inputs
    tensors = tuple(torch.from_numpy(array) for array in example.values())
    exporter = settings.exporter or task.preferred_exporter
    ranged = {axis for axis, (low, high) in space.ranges.items() if low < high}
    dynamic = {
        name: {at: axis for at, axis in enumerate(axes) if axis in ranged}
        for name, axes in task.inputs.items()
    }
    names = {"input_names": list(task.inputs), "output_names": list(task.outputs)}
    common = {"opset_version": settings.opset, **names}
    path = folder / "model.onnx"
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        module = _positional(entry, task, model)
        if exporter == "dynamo":
            shapes = (tuple(dynamic.values()),) if ranged else None
            program = torch.onnx.export(
                module, tensors, dynamo=True, dynamic_shapes=shapes, verbose=False, **common
            )
            for node in program.model.graph.all_nodes():
                # That is the default, which JetPack 6's parser refuses when it is spelt out.
                if "Scatter" in node.op_type and node.attributes.get_string("reduction") == "none":
                    del node.attributes["reduction"]
            program.save(path, external_data=True)
        else:
            fixed = {None, *task.axes} - ranged
            for name, output in task.outputs.items():
                dynamic[name] = {at: a for at, a in enumerate(output.axes) if a and a not in fixed}
            torch.onnx.export(
                module, tensors, str(path), dynamo=False, dynamic_axes=dynamic, **common
            )
    del module, model
    # Past 2 GB the TorchScript exporter writes a file for each tensor.
    if len(list(folder.iterdir())) > 2:
        _gather_data(path)
    task.save_processor(folder)
    strip_paths(folder)
    return Origin(
        exporter=exporter, traced_shape=dict(space.traced.shape), warnings=_tracer_warnings(caught)
    )


def _fold_parametrizations(model: Any) -> None:
    """Compute weight-normalised weights now, because TensorRT wants a convolution's constant."""
    from torch.nn.utils import parametrize

    for module in list(model.modules()):
        for name in list(getattr(module, "parametrizations", ())):
            parametrize.remove_parametrizations(module, name)


def _positional(entry: Entry, task: Task, model: Any) -> Any:
    import torch

    class Exported(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: Any) -> Any:
            results = task.forward_for_export(self.model, dict(zip(task.inputs, tensors)))
            return in_order(entry, task, results)

    return Exported().eval()


def _gather_data(path: Path) -> None:
    traced = path.parent.rename(path.parent.with_name("traced"))
    path.parent.mkdir()
    editing.save(editing.load(traced / path.name), path, external=True)


def _tracer_warnings(caught: list[warnings.WarningMessage]) -> list[str]:
    """Where the trace froze a value, with the user's own code first."""
    places = {}
    for warning in caught:
        library = warning.filename.rpartition("site-packages/")
        if warning.category.__name__ == "TracerWarning" and not library[2].startswith("torch/"):
            sentence = str(warning.message).split(". ")[0]
            places[f"{library[2]}:{warning.lineno}: {sentence}"] = bool(library[1])
    return sorted(places, key=places.__getitem__)[:8]


def _main() -> None:
    sys.path[:], entry, checkpoint, settings, folder = pickle.load(sys.stdin.buffer)
    exit_with_parent()
    try:
        with watching():
            result = asdict(export(entry, checkpoint, settings, folder / "model"))
        own = entry.task.partition(":")[0] if ":" in entry.task else None
        result["used"] = [file for file in used_files(own) if not file.startswith(str(folder))]
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ and not isinstance(cause, Failure):
            cause = cause.__cause__
        result = {"error": str(cause) if isinstance(cause, Failure) else brief(cause)}
    (folder / "result.json").write_text(json.dumps(result))
    os._exit(0)  # Tearing PyTorch down takes a second.


if __name__ == "__main__":
    _main()
