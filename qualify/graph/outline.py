"""What is read from a file once, as plain data, so that a warm run does not parse it."""

from dataclasses import dataclass
from pathlib import Path

from qualify.portable.files import stays_inside
from qualify.portable.judge.policy import Arithmetic


@dataclass(frozen=True)
class Declared:
    dtype: str
    # A number for a fixed axis, a name or "" for a dynamic one. None if no shape is declared.
    dims: list[int | str] | None


@dataclass(frozen=True)
class Outline:
    inputs: dict[str, Declared]
    outputs: dict[str, Declared]
    opset: int
    ir_version: int
    arithmetic: dict[str, Arithmetic]  # By output.
    unrounded: dict[str, Arithmetic]  # The same without its Q/DQ pairs. Empty if it has none.
    picks: bool  # It has a TopK, or an ArgMax of floats.
    attentions: int
    dtypes: list[str]
    full_nodes: list[str]
    has_qdq: bool
    infinite_masks: bool
    data_ends: dict[str, int]  # How long each external data file must be.
    training_nodes: list[str]
    unread_inputs: list[str]  # Their values reach no output.

    def data_problems(self, folder: Path) -> list[str]:
        found = {name: self._data_problem(folder, name) for name in self.data_ends}
        return [f"{name} {why}" for name, why in found.items() if why]

    def data_files(self, folder: Path) -> dict[str, Path]:
        sound = [name for name in self.data_ends if not self._data_problem(folder, name)]
        return {Path(name).as_posix(): folder / name for name in sound}

    def _data_problem(self, folder: Path, location: str) -> str:
        file, needed = folder / location, self.data_ends[location]
        if not stays_inside(location):
            return "points outside the model's folder. Save it again with its data beside it."
        if not file.is_file():
            return f"is missing from {folder}. Copy it together with the model."
        if not file.resolve().is_relative_to(folder.resolve()):
            return "is a link out of the model's folder. Copy the files with `cp -L`."
        if (size := file.stat().st_size) < needed:
            return f"is cut short: {size:,} bytes of {needed:,}. Copy it again."
        return ""


@dataclass(frozen=True)
class LargestTensor:
    node: str
    dims: list[int]
    elements: int


@dataclass(frozen=True)
class Footprint:
    """Sizes at one input shape."""

    weight_bytes: int
    activation_bytes: int
    largest: dict[str, LargestTensor]  # Of a "convolution", and of any "other" node.
    unknown_tensors: int
    top_k: dict[str, int]
    shape: dict[str, int]


@dataclass(frozen=True)
class Finding:
    text: str
    fatal: bool  # The file cannot load. Otherwise it may fall back, or the facts are unconfirmed.


@dataclass(frozen=True)
class Work:
    node: str
    count: int  # Of multiply-adds.
    precision: str
