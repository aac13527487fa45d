"""Plain records of what is read from an ONNX file. They are cached, so a warm run parses none."""

from dataclasses import dataclass
from pathlib import Path

from qualify.portable.files import stays_inside
from qualify.portable.judge.policy import Arithmetic


@dataclass(frozen=True)
class Declared:
    """The type and shape that a file declares for one input or output."""

    dtype: str  # By numpy's name.
    # A number for a fixed axis, a name or "" for a dynamic one. None if no shape is declared.
    dims: list[int | str] | None


@dataclass(frozen=True)
class Outline:
    """The facts about one ONNX file that depend on no input."""

    inputs: dict[str, Declared]
    outputs: dict[str, Declared]
    opset: int
    ir_version: int
    arithmetic: dict[str, Arithmetic]  # The reduced precision on the way to each output.
    without_qdq: dict[
        str, Arithmetic
    ]  # That precision without the Q/DQ pairs. Empty if it has none.
    picks: bool  # It has a TopK, or an ArgMax or ArgMin of floats.
    attentions: int  # How many attention layers it has.
    dtypes: list[str]  # The types of all its tensors, by ONNX's names.
    full_nodes: list[str]  # The nodes that stay in FP32, if the file has FP16 at all.
    has_qdq: bool  # It has a QuantizeLinear or a DequantizeLinear.
    infinite_masks: bool  # It holds minus infinity as a constant.
    data_ends: dict[str, int]  # How many bytes each external data file must have.
    training_nodes: list[str]  # A sentence about each node that is random or in training mode.
    unread_inputs: list[str]  # The inputs whose values reach no output.

    def data_problems(self, folder: Path) -> list[str]:
        """Return a message for each external data file in the model's folder that is unusable."""
        problems = {location: self._data_problem(folder, location) for location in self.data_ends}
        return [f"{location} {problem}" for location, problem in problems.items() if problem]

    def data_files(self, folder: Path) -> dict[str, Path]:
        """Return the path of each usable external data file, by its location in `folder`."""
        usable = [name for name in self.data_ends if not self._data_problem(folder, name)]
        return {Path(name).as_posix(): folder / name for name in usable}

    def _data_problem(self, folder: Path, location: str) -> str:
        """Return what is wrong with one data file, as the rest of a sentence, or "" if nothing."""
        file = folder / location
        needed = self.data_ends[location]
        if not stays_inside(location):
            return "points outside the model's folder. Save it again with its data beside it."
        if not file.is_file():
            return f"is missing from {folder}. Copy it together with the model."
        if not file.resolve().is_relative_to(folder.resolve()):
            return "is a link out of the model's folder. Copy the files with `cp -L`."
        size = file.stat().st_size
        if size < needed:
            return f"is cut short: {size:,} bytes of {needed:,}. Copy it again."
        return ""


@dataclass(frozen=True)
class LargestTensor:
    """The largest tensor that some kind of node gives, and the node that gives it."""

    node: str
    dims: list[int]
    elements: int


@dataclass(frozen=True)
class Footprint:
    """The sizes of a graph's tensors at one input shape."""

    weight_bytes: int
    activation_bytes: int  # The most that computed tensors take up at any one time.
    largest: dict[str, LargestTensor]  # Under the keys "convolution" and "other".
    unknown_tensors: int  # How many tensors have a size that could not be worked out.
    top_k: dict[str, int]  # The K of each TopK node whose K is known, by the node's label.
    shape: dict[str, int]  # The size of each of the task's axes at which all this holds.


@dataclass(frozen=True)
class Finding:
    """One way in which a file does not fit its target, or may not."""

    text: str
    fatal: bool  # The file cannot load. Otherwise it may fall back, or the facts are unconfirmed.


@dataclass(frozen=True)
class Work:
    """The cost of one matrix multiplication, convolution or recurrent layer."""

    node: str
    count: int  # Its multiply-adds.
    precision: str  # Such as "fp16" or "int8".
