"""How a case is played on a model's parts, on the host and on the device.

A model that is called once is the script of one part and one step.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterator, NamedTuple

import numpy as np

from ..arrays import Arrays
from .decoding import LOGITS, NEXT, Decoding, shifted
from .runner import Runners, RuntimeFault

MODEL = "model"  # The part of a model that has only one.


@dataclass(frozen=True)
class Binding:
    """One kind of call: the task's tensor names, mapped to those of a part's file."""

    inputs: dict[str, str]
    outputs: dict[str, str]  # Those that are judged.
    part: str = MODEL
    carried: dict[str, str] = field(default_factory=dict)  # Later calls' inputs, from its outputs.
    unbatched: list[str] = field(default_factory=list)  # Outputs to judge as a batch of one row.

    def feed(self, values: Arrays) -> Arrays:
        return {theirs: values[ours] for ours, theirs in self.inputs.items()}


class Called(NamedTuple):
    binding: Binding
    step: int  # From 0. It is -1 before the first step.
    feed: Arrays
    fetched: Arrays

    @property
    def outputs(self) -> Arrays:
        names = self.binding.outputs.items()
        found = {ours: np.asarray(self.fetched[it]) for ours, it in names if it in self.fetched}
        return {
            n: array[None] if n in self.binding.unbatched else array for n, array in found.items()
        }


@dataclass(frozen=True)
class Script:
    steps: list[Binding]  # The last one repeats.
    opening: list[Binding] = field(default_factory=list)  # Called once before them: an encoder.
    framed: list[str] = field(default_factory=list)  # Inputs with a frame for each step, on axis 1.
    decoding: Decoding | None = None  # For a model that is fed tokens.

    @property
    def loops(self) -> bool:
        return bool(self.framed or self.decoding)

    @property
    def bindings(self) -> list[Binding]:
        return [*self.opening, *self.steps]

    @property
    def parts(self) -> list[str]:
        return list(dict.fromkeys(binding.part for binding in self.bindings))

    def calls(self, runners: Runners, inputs: Arrays) -> Iterator[Called]:
        """The file carries its own state, so that drift shows. `inputs` has its first values."""
        values = dict(inputs)
        for binding in self.opening:
            yield self._call(binding, -1, runners, values)
        if self.decoding:
            values.update(self.decoding.unfilled_caches(values))
        for step in range(self._count(inputs)):
            values.update({name: inputs[name][:, step] for name in self.framed})
            values.update(self.decoding.given(inputs, step) if self.decoding else {})
            yield self._call(self._binding(step), step, runners, values)

    def run(self, runners: Runners, inputs: Arrays) -> Arrays:
        """The outputs, by the task's names. Those of a loop have its steps on axis 1."""
        outputs: Arrays = {}
        steps: dict[str, list[np.ndarray]] = {}
        for called in self.calls(runners, inputs):
            for name, array in called.outputs.items():
                if called.step < 0 or not self.loops:
                    outputs[name] = array
                else:
                    array = shifted(array) if self.decoding else array
                    steps.setdefault(name, []).append(array[:, None] if array.ndim == 1 else array)
        for name, arrays in steps.items():
            if len({array.shape for array in arrays}) > 1 or not arrays[0].ndim:
                raise RuntimeFault(f"{name} must have a batch axis, and one shape at every step")
            outputs[name] = np.stack(arrays, axis=1)
        return outputs

    def generate(self, runners: Runners, inputs: Arrays) -> list[list[int]]:
        """Each row's greedy tokens when the file is fed its own, up to the one that stops it."""
        decoding = self.decoding
        assert decoding is not None
        tokens = np.zeros((len(inputs[NEXT]), decoding.most), np.int64)
        inputs = {**inputs, NEXT: tokens}
        for called in self.calls(runners, inputs):
            if called.step >= 0:
                for row, logits in enumerate(called.outputs[LOGITS][:, -1]):
                    before = decoding.so_far(inputs, row, called.step)
                    tokens[row, called.step] = decoding.scores(logits, called.step, before).argmax()
                so_far = tokens[:, : called.step + 1]
                if so_far.shape == tokens.shape or np.isin(so_far, decoding.stop).any(axis=1).all():
                    break
        prompts = (decoding.so_far(inputs, row, 0) for row in range(len(tokens)))
        lengths = (decoding.most_after(len(prompt)) for prompt in prompts)
        return [decoding.until_stop(row[:most]) for row, most in zip(so_far.tolist(), lengths)]

    def place(self, output: str, step: int) -> tuple[int, str]:
        """When an output is made, to sort by, and the same in words."""
        for binding in (binding for binding in self.opening if output in binding.outputs):
            return -1, f"in {binding.part}.onnx"
        return step, self._at(self._binding(step), step)

    def _at(self, binding: Binding, step: int) -> str:
        # With a prompt, `steps` counts the calls after it.
        number = f"at step {step + (not self.decoding)}"
        when = "at the prompt (step 0)" if self.decoding and not step else number
        return " ".join([when] * (step >= 0) + [f"in {binding.part}.onnx"])

    def _count(self, inputs: Arrays) -> int:
        if self.decoding:
            return int(inputs[NEXT].shape[1]) + 1
        return int(inputs[self.framed[0]].shape[1]) if self.framed else 1

    def _binding(self, step: int) -> Binding:
        return self.steps[min(step, len(self.steps) - 1)]

    def _call(self, binding: Binding, step: int, runners: Runners, values: Arrays) -> Called:
        feed = binding.feed(values)
        try:
            fetched = runners[binding.part].run(feed, binding.carried.values())
        except RuntimeFault as fault:
            where = f"{self._at(binding, step)}: " if self.loops else ""
            raise RuntimeFault(f"{where}{fault}") from None
        values.update({ours: fetched[theirs] for ours, theirs in binding.carried.items()})
        return Called(binding, step, feed, fetched)
