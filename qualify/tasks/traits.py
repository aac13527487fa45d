"""What a loaded task knows about its model, as plain data that outlives PyTorch."""

from dataclasses import dataclass, field


@dataclass
class Traits:
    exporter: str = "torchscript"
    caveats: list[str] = field(default_factory=list)

    # Batching.
    padding: dict[str, int] = field(default_factory=dict)
    pads_left: bool = False
    ignores_padding: bool = False  # A claim, which the reference tests before relying on it.
    single_row: bool = False
    unused_inputs: dict[str, str] = field(default_factory=dict)  # A file may take these as zeros.

    # Shapes.
    shortest: dict[str, int] = field(default_factory=dict)  # The least live size of a padded row.
    floor: int = 1  # The least length that the model takes.
    positions: int | None = None  # The greatest.
    window: int | None = None
    stride: int = 1  # Units of length in one token.
    base_length: int = 0
    length_per_marker: int = 0

    # Content.
    contents: list[str] = field(default_factory=lambda: ["natural"])
    stress_contents: list[str] = field(default_factory=list)  # Beyond what the processor yields.
    rare_tokens: list[int] = field(default_factory=list)
    vocabulary: int = 0

    # Outputs.
    term_ids: dict[str, str] = field(default_factory=dict)  # Sparse output -> its ids.
    least_scale: float = 0.0
    blank: int = 0
    word_delimiter: str = "|"

    def length_for(self, markers: int) -> int:
        """The least length of a row that holds this many markers."""
        return self.base_length + self.length_per_marker * markers


@dataclass
class Tensor:
    """An input or output, as PyTorch had it in one small run."""

    axes: tuple[str | None, ...]  # One entry a dimension.
    dims: tuple[int, ...]
    dtype: str
    decision: str = "none"
    typical: float = 0.0
    inert: bool = False  # An input that the outputs do not depend on.
