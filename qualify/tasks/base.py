"""What a kind of model must tell qualify. `Task` and `Output` are public."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qualify.tasks.traits import Traits

if TYPE_CHECKING:
    import torch

Row = dict[str, np.ndarray]


@dataclass(frozen=True)
class Output:
    """An output's leading axes, and the decision that is read from its last axis."""

    axes: tuple[str | None, ...] = ("batch",)
    decision: str = "argmax"


class Task:
    """One kind of model. Subclass it, and name the subclass as `task = "module:Class"`."""

    inputs: dict[str, tuple[str | None, ...]] = {}
    outputs: dict[str, Output] = {}
    axes: dict[str, tuple[int, int]] = {"batch": (1, 8)}
    labels: Sequence[str] = ()

    def __init__(self, checkpoint: Path, options: dict[str, Any]) -> None:
        self.checkpoint = checkpoint
        self.options = options
        self._traits = Traits()
        self._trust_remote_code = False
        self._missing_weights: list[str] | None = None  # None: the loader does not say.
        self._truncated = 0

    def load(self) -> torch.nn.Module:
        """The trained model, read from `self.checkpoint`."""
        raise NotImplementedError(f"{type(self).__name__} must define load()")

    def generate(self, sizes: dict[str, int], content: str, rng: np.random.Generator) -> Row:
        """One row of these sizes, without the batch axis, drawn from `rng` alone."""
        raise NotImplementedError(f"{type(self).__name__} must define generate()")

    def encode(self, sample: Any) -> Row:
        """One real input as a row. By default it is already one: a mapping, or the sole input."""
        given = sample if isinstance(sample, dict) else {next(iter(self.inputs)): sample}
        row = {name: np.asarray(given[name]) for name in self.inputs}
        return {name: a.astype(np.float32) if a.dtype.kind == "f" else a for name, a in row.items()}

    def samples(self) -> list[Any]:
        """Real inputs for an entry that has no `samples`."""
        return []

    def forward(self, model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> Any:
        """A tensor, or a tuple in the order of `outputs`."""
        return model(*inputs.values())

    def _forward_for_export(self, model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> Any:
        """The same function, in a form that survives tracing. The reference never uses it."""
        return self.forward(model, inputs)

    def _derived_sizes(self, sizes: dict[str, int]) -> dict[str, int]:
        """A row's size along axes that only outputs have."""
        return {}

    def _save_processor(self, folder: Path) -> None:
        """Write the tokenizer or processor that must ship beside the file."""

    def _processor_differences(self, folder: Path) -> list[str]:
        """How the tokenizer or processor saved in `folder` differs from the checkpoint's."""
        return []
