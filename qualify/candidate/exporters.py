"""Calls PyTorch's exporters. Run as a process, so their patches never touch the reference."""

import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from qualify.cache.usage import used_files, watching
from qualify.calls import Axes, Call, in_order
from qualify.candidate.export_settings import ExportSettings
from qualify.candidate.exportable import make_exportable
from qualify.candidate.local_paths import strip_paths
from qualify.candidate.output_sizes import settle
from qualify.candidate.substitutes import torchscript_substitutes
from qualify.cases.batches import build_batch
from qualify.cases.case import Case
from qualify.cases.space import Space
from qualify.config.entry import Entry
from qualify.errors import Failure, brief
from qualify.evidence import Origin
from qualify.graph import bfloat16, editing
from qualify.memory import long_lived
from qualify.model_state import restored
from qualify.portable.arrays import Shape
from qualify.reference.call_facts import Tensor
from qualify.reference.checkpoint import Checkpoint
from qualify.reference.loading import load
from qualify.reference.python_child import take_job
from qualify.task import Task

_MOST_WARNINGS = 8


def export(entry: Entry, checkpoint: Checkpoint, settings: ExportSettings, folder: Path) -> Origin:
    """Load the entry's model, and write its ONNX files and its processor to `folder`."""
    with long_lived():
        import torch

        task, model = load(entry, checkpoint)
    space = Space.of(task)

    def run_largest() -> None:
        batch = build_batch(task, Case(space.largest | {"batch": space.batch.low}))
        with torch.no_grad(), restored(model):
            task.forward(model, {name: torch.from_numpy(a) for name, a in batch.inputs.items()})

    notes = make_exportable(model, run_largest)
    exporter = settings.exporter or task.preferred_exporter
    with torch.no_grad():
        calls = task.calls(model, build_batch(task, space.traced).inputs)
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        for part in dict.fromkeys(call.wiring.part for call in calls):
            served = [call for call in calls if call.wiring.part == part]
            scratch = folder.with_name(part + ".traced")
            scratch.mkdir()
            path = scratch / f"{part}.onnx"
            module = _positional(task, model, served[0])
            fixed = _fixed_axes(served, space)
            _export_part(module, served[0], fixed, exporter, settings.opset, path)
            settle(path, [_dims(call, sizes) for call, sizes in _extremes(served, space)])
            _move_into(folder, path)
    task.save_processor(folder)
    strip_paths(folder)
    return Origin(
        exporter=exporter,
        traced_shape=dict(space.traced.shape),
        warnings=_tracer_warnings(caught),
        notes=notes,
        layout=[call.wiring.part for call in calls],
    )


def _move_into(folder: Path, path: Path) -> None:
    """Move an ONNX file, with at most one file of weights."""
    files = list(path.parent.iterdir())
    if len(files) > 2:  # Past 2 GB the TorchScript exporter writes a file for each tensor.
        editing.save(editing.load(path), folder / path.name, external=True)
        return
    for file in files:
        file.rename(folder / file.name)


def _extremes(calls: list[Call], space: Space) -> list[tuple[Call, Shape]]:
    """Each call with its sizes at the least shape, the traced one, and the greatest."""
    least = space.nearest(next(space.corners())) | space.one_step
    shapes = (least, dict(space.traced.shape), space.largest)
    return [
        (call, call.wiring.sizes(shape, bound))
        for call in calls
        for bound, shape in enumerate(shapes)
    ]


def _fixed_axes(calls: list[Call], space: Space) -> set[str | None]:
    """The axes that have one size in all these calls, and so are not exported as dynamic."""
    shapes = [shape for _, shape in _extremes(calls, space)]
    ranged = {axis for axis, (low, high) in space.ranges.items() if low < high}
    fixed: set[str | None] = {None}
    for axis in shapes[0].keys() - ranged:
        if len({shape[axis] for shape in shapes}) == 1:
            fixed.add(axis)
    return fixed


def _dims(call: Call, sizes: Shape) -> dict[str, list[int]]:
    return {
        name: Tensor.of(call.example[name], axes).dims_at(sizes)
        for name, axes in call.inputs.items()
    }


def _export_part(
    module: Any, call: Call, fixed: set[str | None], exporter: str, opset: int, path: Path
) -> None:
    """Trace `module` on the example of `call`, and save it. Axes not in `fixed` are dynamic."""
    import torch

    def dynamic(tensors: Mapping[str, Axes]) -> dict[str, dict[int, str | None]]:
        return {
            name: {at: axis for at, axis in enumerate(axes) if axis not in fixed}
            for name, axes in tensors.items()
            if name not in call.unexported
        }

    inputs, outputs = dynamic(call.inputs), dynamic(call.outputs)
    tensors = tuple(torch.from_numpy(call.example[name]) for name in inputs)
    common = {"opset_version": opset, "input_names": [*inputs], "output_names": [*outputs]}
    if exporter != "dynamo":
        axes = inputs | outputs
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            module = torch.jit.trace(module, tensors, check_trace=False)  # Its own tracer cannot.
        with torchscript_substitutes():
            torch.onnx.export(module, tensors, str(path), dynamo=False, dynamic_axes=axes, **common)
        return
    shapes = (tuple(inputs.values()),) if any(inputs.values()) else None
    program = torch.onnx.export(
        module, tensors, dynamo=True, dynamic_shapes=shapes, verbose=False, **common
    )
    for node in program.model.graph.all_nodes():
        # That is the default, which JetPack 6's parser refuses when it is spelt out.
        if "Scatter" in node.op_type and node.attributes.get_string("reduction") == "none":
            del node.attributes["reduction"]
    bfloat16.compute_in_float(program.model)
    program.save(path, external_data=True)


def _positional(task: Task, model: Any, call: Call) -> Any:
    """A module that makes `call` with positional tensors, which is what the exporters trace."""
    import torch

    names = [name for name in call.inputs if name not in call.unexported]

    class Exported(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: Any) -> Any:
            results = call.forward(self.model, dict(zip(names, tensors)))
            return in_order(results, list(call.outputs), task)

    return Exported().eval()


def _tracer_warnings(caught: list[warnings.WarningMessage]) -> list[str]:
    """Where the trace froze a value, with the user's own code first."""
    is_installed = {}
    for warning in caught:
        _, site_packages, file = warning.filename.rpartition("site-packages/")
        if warning.category.__name__ == "TracerWarning" and not file.startswith("torch/"):
            sentence = str(warning.message).split(". ")[0]
            is_installed[f"{file}:{warning.lineno}: {sentence}"] = bool(site_packages)
    return sorted(is_installed, key=is_installed.__getitem__)[:_MOST_WARNINGS]


def _main() -> None:
    """The child's work. It writes result.json, with the file's origin or with the error."""
    entry, checkpoint, settings, folder = take_job()
    try:
        with watching():
            result = asdict(export(entry, checkpoint, settings, folder / "model"))
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ and not isinstance(cause, Failure):
            cause = cause.__cause__
        result = {"error": str(cause) if isinstance(cause, Failure) else brief(cause)}
    # After a failure too, since that is remembered only until one of these files changes.
    own_module = entry.task.partition(":")[0] if entry.runs_own_code else None
    result["used"] = [file for file in used_files(own_module) if not file.startswith(str(folder))]
    (folder / "result.json").write_text(json.dumps(result))
    os._exit(0)  # Tearing PyTorch down takes a second.


if __name__ == "__main__":
    _main()
