"""The truth: unpatched eager FP32 PyTorch. It is loaded only for what the cache lacks."""

import contextlib
from dataclasses import asdict
from typing import Any

import numpy as np

from qualify.cases.batches import Batch, build_batch, valid_mask
from qualify.cases.case import Case, case_id, digest
from qualify.cases.space import Space
from qualify.cases.storage import from_data, to_data
from qualify.config.spec import Spec
from qualify.device.rules import Arrays, Expectation, describe_shape
from qualify.errors import Unjudged, brief
from qualify.export.checkpoint import Checkpoint
from qualify.export.memo import Memo
from qualify.tasks.base import Task
from qualify.tasks.loading import load, quiet
from qualify.trial.context import Context, step
from qualify.trial.facts import Facts, learn, row_by_row

_JITTER = 2.0**-23  # One step of float32.
_CALL_TOKENS = 50  # What one more call to PyTorch costs, in tokens.


class Reference:
    def __init__(self, spec: Spec, checkpoint: Checkpoint, memo: Memo, context: Context) -> None:
        self.spec, self.checkpoint, self.memo, self.context = spec, checkpoint, memo, context
        self.threads = context.threads

    @step
    def loaded(self) -> tuple[Task, Any]:
        self.context.send("progress", "loading the PyTorch reference")
        return load(self.spec, self.checkpoint.path)

    @step
    def facts(self) -> Facts:
        def compute() -> dict[str, Any]:
            task = self.loaded[0]
            with quiet():
                try:
                    return asdict(learn(task, self.forward))
                except Unjudged as refusal:
                    if refusal.cause != "axes":
                        raise
                    raise self._first_refusal(refusal) from None

        return Facts.from_data(self.memo.data("facts", compute))

    def _first_refusal(self, refusal: Unjudged) -> Unjudged:
        """PyTorch refused the first batch. `axes` is to blame only if another shape runs."""
        task = self.loaded[0]
        space = Space(task.axes, task._traits)
        for length in (space.lengths[0], space.length_of(32), space.length_of(224)):
            shape = space.shape(1, length)
            with contextlib.suppress(Unjudged):
                self.forward(build_batch(task, space.full(shape)).inputs)
                facts = [*refusal.facts, f"It does run {describe_shape(shape)}."]
                return Unjudged(refusal.title, facts, cause="axes", blocking=True)
        title = (
            f"{self.spec.where('task')}: PyTorch ran no shape that was tried as {self.spec.task}"
        )
        advice = "Check that the task fits the checkpoint, or write your own (module:Class)."
        return Unjudged(title, [refusal.facts[0], advice], cause="axes", blocking=True)

    @step
    def space(self) -> Space:
        return Space(self.facts.axes, self.facts.traits)

    def batch(self, case: Case) -> Batch:
        def compute() -> tuple[Any, Arrays]:
            with quiet():
                batch = build_batch(self.loaded[0], case)
            return [list(batch.shape.items()), batch.rows, batch.truncated], batch.inputs

        (shape, rows, truncated), inputs = self.memo.arrays(["batch", case_id(case)], compute)
        return Batch(inputs, dict(shape), rows, truncated)

    def by_rows(self, batch: Batch) -> bool:
        """Whether leaving the padding out saves more than the extra calls cost."""
        live = sum(self.space.tokens(sizes | {"batch": 1}) for sizes in batch.rows)
        saved = self.space.tokens(batch.shape) - live
        calls = len(batch.rows) - 1
        return self.facts.rows_independent and saved > calls * _CALL_TOKENS

    def expect(self, batch: Batch, by_rows: bool) -> Expectation:
        facts = self.facts
        outputs = row_by_row(facts, batch, self._cached) if by_rows else self._cached(batch.inputs)
        valid = {
            name: valid_mask(tensor.axes, outputs[name].shape, batch, facts.traits.pads_left)
            for name, tensor in facts.outputs.items()
        }
        return Expectation(outputs, valid)

    def rounding_noise(self, batch: Batch, expectation: Expectation) -> dict[str, float]:
        """How far PyTorch's own outputs move when every module's result is rounded differently."""

        def compute() -> dict[str, float]:
            import torch

            generator = torch.Generator().manual_seed(0)

            def jitter(value: Any, steps: float = 1) -> Any:
                if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
                    return value
                return value * (1 + steps * _JITTER * torch.randn(value.shape, generator=generator))

            def long_sum(module: Any, inputs: Any) -> Any:
                # A mean over n positions is off by about half the root of n steps.
                return tuple(jitter(value, value[0, 0].numel() ** 0.5 / 2) for value in inputs)

            leaves = [part for part in self.loaded[1].modules() if not any(part.children())]
            with contextlib.ExitStack() as hooks:
                for leaf in leaves:
                    hooks.enter_context(leaf.register_forward_hook(lambda _, __, y: jitter(y)))
                    if type(leaf).__name__.startswith(("GroupNorm", "InstanceNorm")):
                        hooks.enter_context(leaf.register_forward_pre_hook(long_sum))
                moved = self.forward(batch.inputs)
            return {
                name: float(np.abs(np.where(expectation.valid[name], moved[name] - array, 0)).max())
                for name, array in expectation.outputs.items()
                if array.size and array.shape == moved[name].shape and array.dtype.kind == "f"
            }

        return self.memo.data(["rounding noise", digest(batch.inputs)], compute)

    def _cached(self, inputs: Arrays) -> Arrays:
        return self.memo.arrays(["outputs", digest(inputs)], lambda: (None, self.forward(inputs)))[
            1
        ]

    def forward(self, inputs: Arrays, with_graph: bool = False) -> Arrays:
        import torch

        task, model = self.loaded
        self.checkpoint.require_unchanged()
        torch.set_num_threads(self.threads)
        try:
            with quiet(), torch.set_grad_enabled(with_graph):
                tensors = {name: torch.from_numpy(array.copy()) for name, array in inputs.items()}
                results = task.forward(model, tensors)
        except Exception as error:
            shape = {
                a: n for k, axes in task.inputs.items() for a, n in zip(axes, inputs[k].shape) if a
            }
            title = (
                f"{self.spec.where('axes')} is wrong: "
                f"PyTorch itself cannot run {describe_shape(shape)}"
            )
            facts = [
                brief(error),
                "The export is not at fault. Narrow `axes` to what the model takes.",
            ]
            raise Unjudged(title, facts, cause="axes") from None
        results = [results] if isinstance(results, torch.Tensor) else results
        if not isinstance(results, list | tuple) or len(results) != len(task.outputs):
            title = (
                f"{self.spec.task}: forward() must return a tensor for each of {list(task.outputs)}"
            )
            raise Unjudged(title, blocking=True)
        return {name: tensor.detach().numpy().copy() for name, tensor in zip(task.outputs, results)}

    def samples(self) -> list[Any]:
        """The task's built-in inputs."""

        def compute() -> tuple[Any, Arrays]:
            with quiet():
                samples = self.loaded[0].samples()
            arrays: Arrays = {}
            return to_data(samples, arrays), arrays

        return from_data(*self.memo.arrays("samples", compute))
