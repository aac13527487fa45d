"""What a kind of model must tell qualify. `Task`, `Output` and `Axis` are public."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qualify.array_files import arrays_for, is_array_file, read_arrays
from qualify.calls import Axes as Axes
from qualify.calls import Call, DerivedAxes, Wiring, has_batch
from qualify.portable.judge.decision import Decision
from qualify.portable.runners.decoding import Decoding

if TYPE_CHECKING:
    import torch

Row = dict[str, np.ndarray]


@dataclass(frozen=True)
class Axis:
    """The sizes that a file must serve along one axis, and what is special about them."""

    low: int
    high: int
    step: int = 1
    least: int = 1  # The model's own limits, to which an entry's range is held.
    most: int | None = None
    pads_left: bool = False
    shortest_row: int | None = None  # A padded row may be shorter than `low`.
    stride: int = 1  # How many units make one token or frame.
    window: int | None = None  # Attention's, at whose edges exports go wrong.
    needs: tuple[str, int, int] | None = None  # (other, each, more): size >= other x each + more.
    opt: int | None = None  # What TensorRT tunes its kernels for. Absent: a typical sample's size.
    pads: bool = True  # Otherwise all rows of a batch have one size.
    counts_calls: bool = False  # qualify sets it on a loop's `steps`.

    @staticmethod
    def of(given: Axis | Sequence[int] | Mapping[str, int]) -> Axis:
        if isinstance(given, Mapping):
            sizes = given["min"], given["max"], given.get("step", 1)
            return Axis(*sizes, opt=given.get("opt"), pads=bool(given.get("pads", True)))
        return given if isinstance(given, Axis) else Axis(*given)  # type: ignore[arg-type]

    @property
    def sizes(self) -> range:
        return range(self.low, self.high + 1, self.step)

    def nearest(self, size: int) -> int:
        """The first size from this one on, or else the last."""
        return min(max(self.low, size + (self.low - size) % self.step), self.sizes[-1])

    def size_of(self, tokens: int) -> int:
        """The least size that the model turns into this many tokens or frames."""
        return self.least + (tokens - 1) * self.stride


@dataclass(frozen=True)
class Output:
    """An output's leading axes, and the decision that is read from it."""

    axes: Axes = ("batch",)
    decision: str | Decision = "argmax"
    least_scale: float = 0.0  # For values whose rounding error does not shrink with them.
    class_axis: int | None = None  # Where the classes are, if not last.


class Task:
    """One kind of model. Subclass it, and name the subclass as `task = "module:Class"`."""

    inputs: dict[str, Axes] = {}
    outputs: dict[str, Output] = {}
    axes: dict[str, Any] = {"batch": (1, 8)}  # Each is anything that `Axis.of` takes.
    derived_axes: DerivedAxes = {}  # {"samples": ("frames", 160, 0)}: 160 x frames + 0.
    labels: Sequence[str] = ()
    option_types: Mapping[str, Any] | None = None  # None: any options are taken.
    carried: Mapping[str, str] = {}  # Each input that is fed back -> the output that feeds it.

    padding_by_input: Mapping[str, int] = {}
    rows_ignore_padding = False  # A claim, which qualify tests before relying on it.
    returns_one_row = False
    row_contents: Sequence[str] = ("natural",)
    stress_contents: Sequence[str] = ()  # Beyond what the processor yields.
    rare_tokens: Sequence[int] = ()
    implied_inputs: Mapping[str, str] = {}  # What a file may take besides -> how to make it.
    sample_form = "record"  # What `encode` takes from a table: a "text", a "file" or all of it.
    gates: Sequence[str] = ()  # Private. The keys of the metrics that fit a built-in task.
    preferred_exporter = "torchscript"
    takes_entry_samples = False
    # Private. Otherwise it learns the names of its axes and tensors when it loads, and a
    # supplied file's other names are matched by their order.
    knows_its_names = True

    remote_code_allowed = False  # Set from the entry, before `load`.
    written_axes: Mapping[str, Axis] = {}  # Likewise: those that it gives a range.
    project_folder = Path()  # Likewise: that of models.toml.
    entry_samples: Sequence[Any] = ()  # Likewise: its `samples`, if `takes_entry_samples`.
    tokenizer_folder: Path | None = None  # Likewise: the `tokenizer` key.
    base_folder: Path | None = None  # Likewise: where the checkpoint is an adapter, its model.
    weights_not_found: Sequence[str] = ()
    weights_not_used: Sequence[str] = ()
    signoff_caveats: Sequence[str] = ()
    truncated_samples = 0  # `encode` counts those that it cuts.

    def __init__(self, checkpoint: Path, options: dict[str, Any]) -> None:
        self.checkpoint = checkpoint
        self.options = options

    def load(self) -> torch.nn.Module:
        """The trained model, read from `self.checkpoint`."""
        raise NotImplementedError(f"{type(self).__name__} must define load()")

    def generate(self, sizes: dict[str, int], content: str, rng: np.random.Generator) -> Row:
        """One row of these sizes, without the batch axis, drawn from `rng` alone."""
        raise NotImplementedError(f"{type(self).__name__} must define generate()")

    def start(self, batch: int) -> Any:
        """The first value of each `carried` input, in that order or by name."""
        raise NotImplementedError(f"{type(self).__name__} must define start()")

    def encode(self, sample: Any) -> Row:
        """One real input as a row. By default it is already one: a mapping, or the sole input."""
        first, *others = self.inputs
        if is_array_file(sample):
            sample = arrays_for(list(self.inputs), read_arrays(sample))
        given = sample if isinstance(sample, dict) else {first: sample}
        if first not in given and not others:  # A table with a column for each feature.
            given = {first: np.array([*given.values()], float)}
        row = {name: np.asarray(given[name]) for name in self.inputs}
        return {name: a.astype(np.float32) if a.dtype.kind == "f" else a for name, a in row.items()}

    def samples(self) -> list[Any]:
        """Real inputs for an entry that has no `samples`."""
        return []

    def forward(self, model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> Any:
        """A tensor, or a tuple in the order of `outputs` and then of `carried`."""
        return model(*inputs.values())

    def forward_for_export(self, model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> Any:
        """The same function, in a form that survives tracing. The reference never uses it."""
        return self.forward(model, inputs)

    def calls(self, model: torch.nn.Module, example: Row) -> list[Call]:
        """Private. What is exported, in the order of its first use."""
        outputs = {name: output.axes for name, output in self.outputs.items()}
        wiring = Wiring(derived=dict(self.derived_axes))
        return [Call(self.inputs, outputs, example, self.forward_for_export, wiring)]

    def decoding(self) -> Decoding | None:
        """Private. For a model that is fed its own tokens."""
        return None

    def text_of(self, tokens: list[int]) -> str:
        """Private. For the same."""
        raise NotImplementedError

    def sizes_of_output_axes(self, sizes: dict[str, int]) -> dict[str, int]:
        """A row's size along axes that only outputs have."""
        return {}

    def implied_input(self, name: str, inputs: Row) -> np.ndarray:
        """One of `implied_inputs` for a padded batch. It has the first input's axes."""
        raise NotImplementedError(f"{type(self).__name__} must define implied_input()")

    def inputs_under_options(self, inputs: Row) -> Iterable[tuple[dict[str, Any], Row]]:
        """A padded batch as files made with other options would take it, to explain a mismatch."""
        return ()

    def token_table_of(self, model: torch.nn.Module) -> torch.Tensor | None:
        """The table of tokens. With one, `generate` must also take the content "tokens:1,2"."""
        return None

    def box_placement(self, sample: Any) -> Sequence[float] | None:
        """(x scale, y scale, x shift, y shift), which take the model's boxes to the sample's own
        pixels. A mask is taken as a box from 0 to 1. By default they are measured on `encode`.
        """
        return None

    def token_places(self, sample: Any, words: Sequence[str]) -> dict[str, Any] | None:
        """Private. Where a text's words, or its passage's letters, are among its tokens."""
        return None

    def transcript_normaliser(self) -> dict[str, Any] | None:
        """Private. The settings of Whisper's normaliser, for a model that is scored with it."""
        return None

    def preprocessing(self) -> dict[str, Any]:
        """How a caller makes the inputs, for interface.json. An array ships as a file."""
        return {}

    def known_input(self) -> tuple[str, bytes, Any] | None:
        """One input as a person has it: a file's name, its bytes, and what `encode` takes."""
        return None

    def save_processor(self, folder: Path) -> None:
        """Write the tokenizer or processor that must ship beside the file."""

    def processor_differences(self, folder: Path) -> list[str]:
        """How the tokenizer or processor saved in `folder` differs from the checkpoint's."""
        return []

    def processor_caveats(self, folder: Path) -> list[str]:
        """What a caller must add to what the processor saved in `folder` yields."""
        return []


def unbatched_outputs(task: Task) -> list[str]:
    """The outputs of a model that takes no batch. Each is judged as a batch of one row."""
    if any(map(has_batch, task.inputs.values())):
        return []
    return [name for name, output in task.outputs.items() if not has_batch(output.axes)]


def judged_outputs(task: Task) -> dict[str, Output]:
    """The task's outputs, with a batch axis before each of `unbatched_outputs`."""
    outputs = dict(task.outputs)
    for name in unbatched_outputs(task):
        axes, class_axis = outputs[name].axes, outputs[name].class_axis
        if class_axis is not None and class_axis >= 0:
            class_axis += 1
        outputs[name] = replace(outputs[name], axes=("batch", *axes), class_axis=class_axis)
    return outputs
