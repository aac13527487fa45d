"""What every way of running a file offers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from ..arrays import Arrays


class RuntimeFault(Exception):
    """The runtime refused to load, build or run the file."""


class Runner(Protocol):
    description: str

    def run(self, feed: Arrays) -> Arrays:
        """Every output, from inputs of any fitting dtype. Both go by the file's own names."""


@dataclass(frozen=True)
class Binding:
    """The task's tensor names, mapped to the file's."""

    inputs: dict[str, str]
    outputs: dict[str, str]

    def feed(self, inputs: Arrays) -> Arrays:
        return {theirs: inputs[ours] for ours, theirs in self.inputs.items()}

    def run(self, runner: Runner, inputs: Arrays) -> Arrays:
        results = runner.run(self.feed(inputs))
        return {ours: results[theirs] for ours, theirs in self.outputs.items() if theirs in results}
