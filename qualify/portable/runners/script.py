"""Makes the calls to a model's ONNX files that one test case needs, on the host and on the device.

A model is exported as one or more *parts*, each an ONNX file. Its `Script` says which to call, in
what order, and which outputs go back in as the next call's inputs:

- A classifier has one part and one step.
- A streaming model repeats one step for each frame of its input, and carries its state along.
- Whisper calls its encoder once, and then its decoder for each token, carrying the cache along.

Tensors have two sets of names. The task's are the same for every export, and the file's are
whatever the exporter chose. A `Binding` maps the first to the second.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterator, NamedTuple

import numpy as np

from ..arrays import Arrays
from .decoding import LOGITS, NEXT, Decoding, shifted
from .runner import Runners, RuntimeFault

MODEL = "model"  # The part of a model that has only one.
_OPENING_STEP = -1  # The step number of the calls that come before the loop.


@dataclass(frozen=True)
class Binding:
    """One kind of call of one part. Each dict maps the task's tensor names to the file's."""

    inputs: dict[str, str]
    outputs: dict[str, str]  # Only those that are compared with PyTorch's.
    part: str = MODEL
    carried: dict[str, str] = field(default_factory=dict)  # Later calls' inputs, from its outputs.
    unbatched: list[str] = field(default_factory=list)  # Outputs to judge as a batch of one row.

    def feed(self, values: Arrays) -> Arrays:
        """Return this call's inputs by the file's names, from `values` by the task's."""
        return {file_name: values[task_name] for task_name, file_name in self.inputs.items()}


class Called(NamedTuple):
    """One call that has been made. `feed` and `fetched` go by the file's names."""

    binding: Binding
    step: int  # From 0. It is -1 before the first step.
    feed: Arrays
    fetched: Arrays

    @property
    def outputs(self) -> Arrays:
        """The outputs to compare with PyTorch's, by the task's names, each with a batch axis."""
        outputs = {}
        for task_name, file_name in self.binding.outputs.items():
            if file_name in self.fetched:
                array = np.asarray(self.fetched[file_name])
                outputs[task_name] = array[None] if task_name in self.binding.unbatched else array
        return outputs


@dataclass(frozen=True)
class Script:
    """The calls that run a model on one case. Its methods take inputs by the task's names."""

    steps: list[Binding]  # The call of each step in turn. The last one repeats.
    opening: list[Binding] = field(default_factory=list)  # Called once before them: an encoder.
    framed: list[str] = field(default_factory=list)  # Inputs with a frame for each step, on axis 1.
    decoding: Decoding | None = None  # For a model that is fed tokens.

    @property
    def loops(self) -> bool:
        """Whether a case can have more than one step."""
        return bool(self.framed or self.decoding)

    @property
    def bindings(self) -> list[Binding]:
        return [*self.opening, *self.steps]

    @property
    def parts(self) -> list[str]:
        """The names of the parts, in the order of their first call."""
        return list(dict.fromkeys(binding.part for binding in self.bindings))

    def calls(self, runners: Runners, inputs: Arrays) -> Iterator[Called]:
        """Make the case's calls one at a time, and yield each.

        `inputs` has the first values of any state. From then on the file is fed its own state, and
        never PyTorch's, so that drift shows.
        """
        values = dict(inputs)
        for binding in self.opening:
            yield self._call(binding, _OPENING_STEP, runners, values)
        if self.decoding:
            values.update(self.decoding.unfilled_caches(values))
        for step in range(self._count_steps(inputs)):
            values.update({name: inputs[name][:, step] for name in self.framed})
            if self.decoding:
                values.update(self.decoding.given(inputs, step))
            yield self._call(self._binding_at(step), step, runners, values)

    def run(self, runners: Runners, inputs: Arrays) -> Arrays:
        """Return the case's outputs, by the task's names. A loop's have its steps on axis 1."""
        outputs: Arrays = {}
        by_step: dict[str, list[np.ndarray]] = {}
        for called in self.calls(runners, inputs):
            if called.step == _OPENING_STEP or not self.loops:
                outputs.update(called.outputs)
                continue
            for name, array in called.outputs.items():
                if self.decoding:
                    array = shifted(array)
                if array.ndim == 1:
                    array = array[:, None]
                by_step.setdefault(name, []).append(array)
        for name, arrays in by_step.items():
            if len({array.shape for array in arrays}) > 1 or not arrays[0].ndim:
                raise RuntimeFault(f"{name} must have a batch axis, and one shape at every step")
            outputs[name] = np.stack(arrays, axis=1)
        return outputs

    def generate(self, runners: Runners, inputs: Arrays) -> list[list[int]]:
        """Return each row's tokens from greedy decoding, up to and with the one that stops it.

        `run` feeds a decoder the case's tokens, whereas here it is fed those that it chose itself.
        """
        decoding = self.decoding
        assert decoding is not None
        # `calls` is lazy, so each step reads the tokens that were written here after the last.
        tokens = np.zeros((len(inputs[NEXT]), decoding.most), np.int64)
        inputs = {**inputs, NEXT: tokens}
        for called in self.calls(runners, inputs):
            if called.step == _OPENING_STEP:
                continue
            for row, logits in enumerate(called.outputs[LOGITS][:, -1]):
                before = decoding.so_far(inputs, row, called.step)
                tokens[row, called.step] = decoding.scores(logits, called.step, before).argmax()
            generated = tokens[:, : called.step + 1]
            is_full = generated.shape == tokens.shape
            if is_full or np.isin(generated, decoding.stop).any(axis=1).all():
                break
        texts = []
        for row, row_tokens in enumerate(generated.tolist()):
            prompt = decoding.so_far(inputs, row, 0)
            texts.append(decoding.until_stop(row_tokens[: decoding.most_after(len(prompt))]))
        return texts

    def place(self, output: str, step: int) -> tuple[int, str]:
        """Return when an output is made: a number to sort by, and the step and part in words."""
        for binding in self.opening:
            if output in binding.outputs:
                return _OPENING_STEP, self._describe_call(binding, _OPENING_STEP)
        return step, self._describe_call(self._binding_at(step), step)

    def _describe_call(self, binding: Binding, step: int) -> str:
        """Return words such as "at step 3 in decoder.onnx"."""
        where = f"in {binding.part}.onnx"
        if step < 0:
            return where
        # Messages count steps from 1, as the axis `steps` does. A prompt comes before them all.
        if not self.decoding:
            return f"at step {step + 1} {where}"
        if step == 0:
            return f"at the prompt (step 0) {where}"
        return f"at step {step} {where}"

    def _count_steps(self, inputs: Arrays) -> int:
        if self.decoding:
            return int(inputs[NEXT].shape[1]) + 1  # One more for the prompt.
        return int(inputs[self.framed[0]].shape[1]) if self.framed else 1

    def _binding_at(self, step: int) -> Binding:
        return self.steps[min(step, len(self.steps) - 1)]

    def _call(self, binding: Binding, step: int, runners: Runners, values: Arrays) -> Called:
        """Make one call, and put the outputs that it carries into `values`."""
        feed = binding.feed(values)
        try:
            fetched = runners[binding.part].run(feed, binding.carried.values())
        except RuntimeFault as fault:
            where = f"{self._describe_call(binding, step)}: " if self.loops else ""
            raise RuntimeFault(f"{where}{fault}") from None
        for task_name, file_name in binding.carried.items():
            values[task_name] = fetched[file_name]
        return Called(binding, step, feed, fetched)
