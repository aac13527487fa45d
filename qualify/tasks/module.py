"""Any `nn.Module`: one that `qualify.check` recorded, a pickled one, TorchScript or a .pt2."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qualify.array_files import LABEL, arrays_for, is_array_file, read_arrays, rows_of
from qualify.calls import Axes
from qualify.errors import Unjudged, brief, suggest
from qualify.model_state import for_inference
from qualify.portable.arrays import Arrays
from qualify.portable.judge.decision import Decision
from qualify.task import Axis, Output, Row, Task
from qualify.tasks._module import examples, saved
from qualify.tasks._module.arguments import (
    Arguments,
    CallForm,
    as_array,
    exactly_as_in,
    signature_of,
    split,
)
from qualify.tasks._module.layout import Layout
from qualify.tasks._module.learning import learn
from qualify.tasks._module.mixing import Mixer
from qualify.tasks._module.output_axes import output_axes
from qualify.tasks._module.padding import Padding
from qualify.tasks._module.recording import Recording
from qualify.tasks._module.running import Caller, named_outputs, without_fused_layers
from qualify.tasks._module.saved import Kind

if TYPE_CHECKING:
    import torch

_GIVE_SAMPLES = 'Save some real calls with numpy.savez, and write samples = "their folder"'
_WAS_TRACED = (
    "The reference is {}, which was itself traced or compiled from the model's code. A fault that "
    "came in then is on both sides. To judge against the code, call qualify.check(model, inputs)."
)


class Module(Task):
    """A task that says nothing itself. It learns the tensors from the entry and from real calls."""

    option_types = {
        "inputs": dict[str, list[int | str]],
        "outputs": list[str],
        "decisions": dict[str, str | dict[str, Any]],
        "labels": list[str],
        "ignore_padding": bool,
        "network": str,
        "recording": str,
        "import_from": list[str],
    }
    gates = ("min_f1", "max_mae", "max_rmse")
    takes_entry_samples = True
    knows_its_names = False

    def load(self) -> torch.nn.Module:
        if not self.remote_code_allowed:
            raise ValueError("loading it runs its code, which needs trust_remote_code")
        for folder in [".", *self.options.get("import_from", [])]:
            if (path := str((self.project_folder / folder).resolve())) not in sys.path:
                sys.path.append(path)
        self.signoff_caveats = []
        model, saved_calls = self._load_model()
        rows = self._settle_inputs(for_inference(model), saved_calls)

        self._padding = Padding(rows, self._layout)
        self._mixer = Mixer([self._padding.removed(row) for row in rows], self._layout)
        self.inputs, self.derived_axes = self._layout.axes, self._layout.derived_axes
        self.padding_by_input = self._padding.values
        self.axes = {name: self._padded(name, axis) for name, axis in self.axes.items()}
        self.labels = self.options.get("labels", ())
        self._settle_outputs(Caller(model, self._form))
        return model

    def generate(self, sizes: dict[str, int], content: str, rng: np.random.Generator) -> Row:
        return self._mixer.row(sizes, rng)

    def encode(self, sample: Any) -> Row:
        """A row is an .npz file, a dict of arrays or tensors, or else those in order."""
        names = list(self.inputs)
        if isinstance(sample, str | Path):
            sample = _arrays_in(sample, names)
        elif not isinstance(sample, dict):
            sample = dict(zip(names, sample if names[1:] else [sample], strict=True))
        arrays = {name: as_array(np.asarray(a)) for name, a in arrays_for(names, sample).items()}
        row, *others = self._rows_in(arrays)
        if others:
            raise ValueError(f"it is a batch of {len(others) + 1}. Give each row by itself")
        row = {name: array.astype(self._dtypes[name]) for name, array in row.items()}
        return self._padding.removed(row)

    def forward(self, model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> Any:
        return named_outputs(model, self._form, inputs)

    def forward_for_export(self, model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> Any:
        with without_fused_layers():
            return self.forward(model, inputs)

    @property
    def _recording(self) -> Recording | None:
        folder = self.options.get("recording")
        return Recording(self.project_folder / folder) if folder else None

    def _load_model(self) -> tuple[Any, list[Arguments]]:
        """The model, and any calls that its file holds."""
        if self._recording:
            self._recording.require_readable()
        if saved.kind_of(self.checkpoint) is not Kind.WEIGHTS:
            return self._load_file(self.checkpoint)
        if self._recording:
            model, calls = self._load_file(self._recording.model_file)
        elif "network" in self.options:
            model, calls = self._load_file(self.project_folder / self.options["network"])
        else:
            raise ValueError(
                "it holds weights without their network. Name a saved model in `options.network`, "
                "or build the model in a script and call qualify.check(model, inputs)"
            )
        self.weights_not_found = saved.load_weights(model, self.checkpoint)
        return model, calls

    def _load_file(self, path: Path) -> tuple[Any, list[Arguments]]:
        import torch

        self._kind = saved.kind_of(path)
        if self._kind in (Kind.PROGRAM, Kind.TORCHSCRIPT):
            self.signoff_caveats = [_WAS_TRACED.format(self._kind.value)]
        if self._kind is Kind.TORCHSCRIPT:
            return torch.jit.load(path, "cpu"), examples.traced_calls(path)
        if self._kind is Kind.PROGRAM:
            from torch.export.passes import move_to_device_pass

            with path.open("rb") as file:
                program = move_to_device_pass(torch.export.load(file), "cpu")
            self.preferred_exporter = "dynamo"
            return program.module(), examples.program_calls(program)
        return saved.load_pickle(path), []

    def _settle_inputs(self, model: Any, saved_calls: list[Arguments]) -> list[Arrays]:
        """Set the call's form, the layout and the axes. Returns the rows to make new ones from."""
        signature, written = signature_of(model), self.options.get("inputs")
        if saved_calls and self._kind is Kind.PROGRAM:
            signature = exactly_as_in(saved_calls[0], signature)
        parts = [split(call, signature) for call in saved_calls]
        calls = [arrays for _, arrays in parts]
        if self._recording:
            self._form = self._recording.read_form()
        elif parts:
            self._form = parts[0][0]
        else:
            self._form = CallForm.of_names(list(written or self._input_names(model)), signature)

        names, caller = list(self._form.slots), Caller(model, self._form)
        files = [_arrays_in(sample, names) for sample in self.entry_samples]
        if written:
            self._take_written(written, names)
        else:
            # A program declares its own range. Anything else is taken from how it is used.
            if files and not (calls and self._kind is Kind.PROGRAM):
                calls = _as_calls(caller, files)
            calls = calls or self._guessed_calls(caller)
            learnt = learn(caller, calls)
            self._layout = learnt.layout
            calls = list(learnt.calls)
            self.axes = {n: self.written_axes.get(n, axis) for n, axis in learnt.axes.items()}
            self.signoff_caveats = [*self.signoff_caveats, *learnt.notes]

        rows = [row for arrays in files for row in self._rows_in(arrays)]
        if not rows:
            given = [row for call in calls for row in self._layout.rows_of(call)]
            rows = examples.random_rows(given or [self._blank_row()])
        self._dtypes = {name: array.dtype for name, array in rows[0].items()}
        return rows

    def _input_names(self, model: Any) -> list[str]:
        """The names of the first sample's arrays if `forward` has them, or else those it needs."""
        parameters = signature_of(model).parameters
        needed = [name for name, arg in parameters.items() if arg.default is arg.empty]
        if self.entry_samples and is_array_file(self.entry_samples[0]):
            held = read_arrays(self.entry_samples[0]).keys()
            if held >= set(needed) and held - {LABEL} <= parameters.keys():
                return [name for name in parameters if name in held]
            return [name for name in held if name != LABEL] if len(needed) != len(held) else needed
        return needed

    def _take_written(self, written: dict[str, list[int | str]], names: list[str]) -> None:
        """Take the layout from the entry's `options.inputs`, and the ranges from its `axes`."""
        if len(written) != len(names) or (self._recording and written.keys() != set(names)):
            raise ValueError(f"`options.inputs` must give each of {', '.join(names)}")
        if written.keys() != set(names):  # They are a supplied file's names, in the same order.
            slots = dict(zip(written, self._form.slots.values()))
            self._form = replace(self._form, slots=slots)
        self._layout = Layout({name: written[name] for name in self._form.slots})
        ranges = {"batch": Axis(1, 1), **self.written_axes}
        for name in self._layout.free_axes:
            if name not in ranges:
                raise ValueError(f"`options.inputs` names {name!r}. Give its range in `axes`")
        self.axes = {name: ranges[name] for name in self._layout.free_axes}

    def _guessed_calls(self, caller: Caller) -> list[Arrays]:
        """One call of a usual shape that the model runs, for a file that gives no shape."""
        names = list(self._form.slots)
        shapes = examples.guessed_shapes(caller.model) if len(names) == 1 else ()
        for shape in shapes:
            call = {names[0]: np.zeros(shape, np.float32)}
            if caller.outputs_if_it_runs(call) is not None:
                text = (
                    f"Nothing gives the input's shape, so {list(shape)} was guessed from the first "
                    f"layer. Write yours as options.inputs = {{ {names[0]} = {list(shape)} }}, or "
                    "give `samples`."
                )
                self.signoff_caveats = [*self.signoff_caveats, text]
                return [call]
        raise ValueError(
            f"the file does not say what {', '.join(names)} look like. {_GIVE_SAMPLES}"
        )

    def _blank_row(self) -> Arrays:
        least = {name: axis.low for name, axis in self.axes.items()}
        shapes = self._layout.row_shapes(least)
        return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}

    def _rows_in(self, arrays: Arrays) -> list[Arrays]:
        """The rows in one sample, each of which must have the layout's fixed sizes."""
        layout = self._layout
        rows = rows_of(arrays, {name: len(layout.row_dims(name)) for name in layout.dims})
        first_row = rows[0] if rows else {}
        for name, array in first_row.items():
            pairs = zip(layout.row_dims(name), array.shape)
            if not array.size or any(isinstance(dim, int) and dim != size for dim, size in pairs):
                shape, wanted = list(arrays[name].shape), layout.dims[name]
                raise ValueError(
                    f"a sample's {name} has shape {shape}, and the model's is {wanted}"
                )
        return rows

    def _padded(self, name: str, axis: Axis) -> Axis:
        """Rows are padded only along an axis on which the recorded ones were."""
        if mask := self._padding.masks.get(name):
            return replace(axis, pads_left=mask.pads_left, shortest_row=1)
        return replace(axis, pads=name == "batch")

    def _settle_outputs(self, caller: Caller) -> None:
        """Run the model to find its outputs and their axes, and give each its decision."""
        try:
            found = output_axes(caller, self._layout, self.axes, self._mixer.row)
        except (RuntimeError, TypeError, IndexError) as error:
            advice = "Check `axes` and `options.inputs`." if self.entry_samples else _GIVE_SAMPLES
            title = "PyTorch itself cannot run the model on inputs of these shapes"
            raise Unjudged(title, [brief(error), advice], blocking=True) from None
        chosen = self.options.get("outputs") or list(found)
        decisions = self.options.get("decisions", {})
        for key, names, known in (("outputs", chosen, found), ("decisions", decisions, chosen)):
            for name in names:
                if name not in known:
                    raise ValueError(f"`options.{key}`: no output {name!r}. {suggest(name, known)}")
        found = self._with_padding_compared(found, caller.model)
        self.outputs = {name: _output(found[name], decisions.get(name)) for name in chosen}

    def _with_padding_compared(self, found: dict[str, Axes], model: Any) -> dict[str, Axes]:
        """The outputs' axes. Padding is left out only along one that has a padded axis's name."""
        padded = self._padding.masks.keys()
        # PyTorch's own encoder writes zeros there in eval mode, and no export does.
        has_encoder = any(getattr(part, "use_nested_tensor", False) for part in model.modules())
        if not self.options.get("ignore_padding", has_encoder):
            return {
                name: tuple(
                    f"{name}_{at}" if axis in padded else axis for at, axis in enumerate(axes)
                )
                for name, axes in found.items()
            }
        if names := [name for name, axes in found.items() if padded & set(axes)]:
            masks = " and ".join(mask.name for mask in self._padding.masks.values())
            text = (
                f"Where {masks} shows padding, {' and '.join(names)} is not compared. If those "
                "positions matter, write options.ignore_padding = false."
            )
            self.signoff_caveats = [*self.signoff_caveats, text]
        return found


def _output(axes: tuple[str | None, ...], written: str | dict[str, Any] | None) -> Output:
    """`written` is a decision's name, or a table with its `name`, `class_axis` and settings."""
    if not isinstance(written, dict):
        return Output(axes, written or "none")
    settings = dict(written)
    name, class_axis = settings.pop("name", "argmax"), settings.pop("class_axis", None)
    return Output(
        axes, Decision.named(name, **settings) if settings else name, class_axis=class_axis
    )


def _arrays_in(sample: Any, names: list[str]) -> Arrays:
    if not is_array_file(sample):
        raise ValueError(f"its samples must be .npz files. {_GIVE_SAMPLES}")
    try:
        return {name: as_array(a) for name, a in arrays_for(names, read_arrays(sample)).items()}
    except ValueError as problem:
        raise ValueError(f"{Path(sample).name}: {problem}") from None


def _as_calls(caller: Caller, files: Sequence[Arrays]) -> list[Arrays]:
    """Samples as the model takes them. They may have been saved without their batch axis."""
    if len({tuple(array.ndim for array in arrays.values()) for arrays in files}) > 1:
        raise ValueError("its samples differ in their numbers of axes. Save them all in one way")
    if caller.outputs_if_it_runs(files[0]) is not None:
        return list(files)
    calls = [{name: array[None] for name, array in arrays.items()} for arrays in files]
    caller.outputs(calls[0])
    return calls
