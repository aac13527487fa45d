"""What a kind of model must tell qualify. `Task`, `Output` and `Axis` are public."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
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
    """The sizes that a file must serve along one axis, and what is special about them.

    Attributes:
        low: The least size that the file must serve.
        high: The greatest size that it must serve.
        step: The distance between two sizes.
        least: The least size that the model itself takes. An entry's range is held to it.
        most: The greatest size that the model itself takes, if it has such a limit.
        pads_left: Whether a short row is padded at its start, and not at its end.
        shortest_row: The least size of a row within a padded batch, if that is below `low`.
        stride: How many units, such as audio samples, make one token or frame.
        window: The size of the attention's window, at whose edges exports go wrong.
        needs: The room that another axis takes up in this one. With ("markers", 4, 12), a row
            needs a size of at least 4 x markers + 12.
        opt: The size that TensorRT tunes its kernels for. By default, a typical sample's.
        pads: Whether rows may be padded. Otherwise all rows of a batch have one size.
        counts_calls: Whether this is the axis `steps` of a loop. qualify sets it.
    """

    low: int
    high: int
    step: int = 1
    least: int = 1
    most: int | None = None
    pads_left: bool = False
    shortest_row: int | None = None
    stride: int = 1
    window: int | None = None
    needs: tuple[str, int, int] | None = None
    opt: int | None = None
    pads: bool = True
    counts_calls: bool = False

    @staticmethod
    def of(given: Axis | Sequence[int] | Mapping[str, int]) -> Axis:
        """Make an `Axis` of any form in which a range may be written.

        Args:
            given: An `Axis`, a pair (low, high), or a table of models.toml with `min`, `max` and
                perhaps `step`, `opt` and `pads`.

        Returns:
            The axis. What `given` does not say has its default.
        """
        if isinstance(given, Mapping):
            return Axis(
                low=given["min"],
                high=given["max"],
                step=given.get("step", 1),
                opt=given.get("opt"),
                pads=bool(given.get("pads", True)),
            )
        if isinstance(given, Axis):
            return given
        return Axis(*given)  # type: ignore[arg-type]

    @property
    def sizes(self) -> range:
        return range(self.low, self.high + 1, self.step)

    def nearest(self, size: int) -> int:
        """Return the first of the axis's sizes that is not below `size`, or else its last."""
        rounded_up = size + (self.low - size) % self.step
        return min(max(self.low, rounded_up), self.sizes[-1])

    def size_of(self, tokens: int) -> int:
        """Return the least size that the model turns into this many tokens or frames."""
        return self.least + (tokens - 1) * self.stride


@dataclass(frozen=True)
class Output:
    """An output's leading axes, and the decision that is read from it.

    Attributes:
        axes: The names of its leading axes. An axis of one fixed size is None.
        decision: What a user acts on: the name of a built-in decision, or a `Decision`.
        least_scale: The least size against which its error is measured. It is for values whose
            rounding error does not shrink with them.
        class_axis: The axis of the classes, if it is not the last.
    """

    axes: Axes = ("batch",)
    decision: str | Decision = "argmax"
    least_scale: float = 0.0
    class_axis: int | None = None


class TaskInternals:
    """The private members of `Task`. Only built-in tasks override them."""

    inputs: dict[str, Axes]
    outputs: dict[str, Output]
    derived_axes: DerivedAxes
    forward_for_export: Callable[..., Any]

    gates: Sequence[str] = ()  # The keys of the metrics that fit this task.
    # False for a task that learns the names of its axes and tensors when it loads. A supplied
    # file's other names are then matched by their order.
    knows_its_names = True

    def calls(self, model: torch.nn.Module, example: Row) -> list[Call]:
        """Each kind of call that is exported, in the order of its first use."""
        outputs = {name: output.axes for name, output in self.outputs.items()}
        wiring = Wiring(derived=dict(self.derived_axes))
        return [Call(self.inputs, outputs, example, self.forward_for_export, wiring)]

    def decoding(self) -> Decoding | None:
        """How a decoder chooses its tokens. None for a model that is not fed its own."""
        return None

    def text_of(self, tokens: list[int]) -> str:
        """The text that a decoder's tokens spell."""
        raise NotImplementedError

    def token_places(self, sample: Any, words: Sequence[str]) -> dict[str, Any] | None:
        """Where a text's words, or its passage's letters, are among its tokens."""
        return None

    def transcript_normaliser(self) -> dict[str, Any] | None:
        """The settings of Whisper's normaliser, for a model that is scored with it."""
        return None


class TaskOptions(TaskInternals):
    """The optional members of `Task`. They are public, and the defaults suit most models."""

    option_types: Mapping[str, Any] | None = None  # Each option's type. None takes any options.
    padding_by_input: Mapping[str, int] = {}  # The value that pads each input. Absent: 0.
    rows_ignore_padding = False  # A claim, which qualify tests before relying on it.
    returns_one_row = False  # The outputs have no batch axis, so only batch 1 is qualified.
    row_contents: Sequence[str] = ("natural",)  # The contents that `generate` knows.
    stress_contents: Sequence[str] = ()  # Contents beyond what the processor yields.
    rare_tokens: Sequence[int] = ()  # Ids that are always run.
    implied_inputs: Mapping[str, str] = {}  # What a file may take besides -> how to make it.
    sample_form = "record"  # What `encode` takes from a table: a "text", a "file" or all of it.
    preferred_exporter = "torchscript"  # The exporter that is tried first.
    takes_entry_samples = False  # Whether `load` needs `entry_samples`.

    # qualify sets these from the entry, before it calls `load`.
    remote_code_allowed = False  # Its `trust_remote_code`.
    written_axes: Mapping[str, Axis] = {}  # The axes that it gives a range.
    project_folder = Path()  # The folder of models.toml.
    entry_samples: Sequence[Any] = ()  # Its `samples`, if `takes_entry_samples`.
    tokenizer_folder: Path | None = None  # Its `tokenizer`.
    base_folder: Path | None = None  # The base model, where the checkpoint is an adapter.

    # The task sets these, and the sign-off reports them.
    weights_not_found: Sequence[str] = ()
    weights_not_used: Sequence[str] = ()
    signoff_caveats: Sequence[str] = ()
    truncated_samples = 0  # `encode` counts those that it cuts.

    def sizes_of_output_axes(self, sizes: dict[str, int]) -> dict[str, int]:
        """A row's size along the axes that only outputs have, given its input's `sizes`."""
        return {}

    def implied_input(self, name: str, inputs: Row) -> np.ndarray:
        """The array for `name`, one of `implied_inputs`, that goes with the padded batch `inputs`.

        It has the axes of the first input.
        """
        raise NotImplementedError(f"{type(self).__name__} must define implied_input()")

    def inputs_under_options(self, inputs: Row) -> Iterable[tuple[dict[str, Any], Row]]:
        """Pairs of other options, and the batch `inputs` as a file made with them would take it.

        A mismatch tries each, so that it can name the options that fit the file.
        """
        return ()

    def options_that_differ(self, in_file: dict[str, Any]) -> dict[str, Any]:
        """Those of the options that were read from a file under which this task would differ."""
        return {}

    def token_table_of(self, model: torch.nn.Module) -> torch.Tensor | None:
        """The model's token embeddings, which are compared with the file's. None without tokens.

        With a table, `generate` must also take contents such as "tokens:1,2".
        """
        return None

    def box_placement(self, sample: Any) -> Sequence[float] | None:
        """(x scale, y scale, x shift, y shift), which take the model's boxes to `sample`'s pixels.

        A mask is taken as a box from 0 to 1. With None, the numbers are measured on `encode`.
        """
        return None

    def preprocessing(self) -> dict[str, Any]:
        """How a caller makes the inputs, for interface.json. An array in it ships as a file."""
        return {}

    def known_input(self) -> tuple[str, bytes, Any] | None:
        """One input as a person has it: a file's name, its bytes, and what `encode` takes."""
        return None

    def save_processor(self, folder: Path) -> None:
        """Write to `folder` the tokenizer or processor that must ship beside the file."""

    def processor_differences(self, folder: Path) -> list[str]:
        """A line for each way in which the processor in `folder` differs from the checkpoint's."""
        return []

    def processor_caveats(self, folder: Path) -> list[str]:
        """A line for each thing that a caller must add to what the processor in `folder` yields."""
        return []


class Task(TaskOptions):
    """One kind of model. Subclass it, and name the subclass as `task = "module:Class"`.

    A subclass sets `inputs` and `outputs`, and defines `load` and `generate`. `TaskOptions` has
    the members that fewer tasks need.

    Attributes:
        inputs: Each input's name and its leading axes. An axis of one fixed size is None.
        outputs: Each output's name and its `Output`.
        axes: Each axis's range, as anything that `Axis.of` takes.
        derived_axes: Axes that follow another. {"samples": ("frames", 160, 0)} means
            160 x frames + 0.
        labels: The names of the classes, in order.
        carried: For a model in a loop, each input that is fed back and the output that feeds it.
        checkpoint: The entry's checkpoint, as a file or folder on this machine.
        options: The entry's `options`.
    """

    inputs: dict[str, Axes] = {}
    outputs: dict[str, Output] = {}
    axes: dict[str, Any] = {"batch": (1, 8)}
    derived_axes: DerivedAxes = {}
    labels: Sequence[str] = ()
    carried: Mapping[str, str] = {}

    def __init__(self, checkpoint: Path, options: dict[str, Any]) -> None:
        self.checkpoint = checkpoint
        self.options = options

    def load(self) -> torch.nn.Module:
        """Return the trained model, read from `self.checkpoint`."""
        raise NotImplementedError(f"{type(self).__name__} must define load()")

    def generate(self, sizes: dict[str, int], content: str, rng: np.random.Generator) -> Row:
        """Make up one row of input.

        Args:
            sizes: The row's size along each ranged axis but the batch.
            content: One of `row_contents`, which by default has only "natural".
            rng: The only source of randomness, so that a case can be made again.

        Returns:
            An array for each of `inputs`, without the batch axis.
        """
        raise NotImplementedError(f"{type(self).__name__} must define generate()")

    def start(self, batch: int) -> Any:
        """Return the first value of each `carried` input for `batch` rows, in order or by name."""
        raise NotImplementedError(f"{type(self).__name__} must define start()")

    def encode(self, sample: Any) -> Row:
        """Turn one real input into a row, as `generate` returns it.

        By default `sample` is a row already: a mapping, an .npz file, or the sole input's array.
        """
        first, *others = self.inputs
        if is_array_file(sample):
            sample = arrays_for(list(self.inputs), read_arrays(sample))
        by_name = sample if isinstance(sample, dict) else {first: sample}
        if first not in by_name and not others:  # A table with a column for each feature.
            by_name = {first: np.array([*by_name.values()], float)}
        row = {}
        for name in self.inputs:
            array = np.asarray(by_name[name])
            row[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        return row

    def samples(self) -> list[Any]:
        """Return real inputs, as `encode` takes them, for an entry that has no `samples`."""
        return []

    def forward(self, model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> Any:
        """Run `model` on a padded batch, whose tensors `inputs` gives by name.

        Returns:
            A tensor, or a tuple in the order of `outputs` and then of `carried`.
        """
        return model(*inputs.values())

    def forward_for_export(self, model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> Any:
        """Compute what `forward` does, in a form that survives tracing. Only the export uses it."""
        return self.forward(model, inputs)


def unbatched_outputs(task: Task) -> list[str]:
    """The outputs of a model that takes no batch. Each is judged as a batch of one row."""
    if any(map(has_batch, task.inputs.values())):
        return []
    return [name for name, output in task.outputs.items() if not has_batch(output.axes)]


def judged_outputs(task: Task) -> dict[str, Output]:
    """The task's outputs, with a batch axis before each of `unbatched_outputs`."""
    outputs = dict(task.outputs)
    for name in unbatched_outputs(task):
        axes = outputs[name].axes
        class_axis = outputs[name].class_axis
        if class_axis is not None and class_axis >= 0:
            class_axis += 1
        outputs[name] = replace(outputs[name], axes=("batch", *axes), class_axis=class_axis)
    return outputs
