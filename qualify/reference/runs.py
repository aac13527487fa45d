"""PyTorch's side of each case. The memo keeps it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from qualify.cache.digest import digest
from qualify.cases.batches import Batch
from qualify.cases.case import Case, case_id
from qualify.errors import Unjudged, ignoring_refusals
from qualify.portable.arrays import Arrays, describe_shape
from qualify.portable.judge.rule import Expectation
from qualify.reference import ties
from qualify.reference.branches import Forced, Pass, Watch
from qualify.reference.facts import Facts, row_by_row
from qualify.reference.model import Around, Model
from qualify.reference.noise import jittered
from qualify.reference.refusals import with_steps
from qualify.reference.thresholds import Nudge

_CALL_TOKENS = 50  # What one more call to PyTorch costs, in tokens.


class Runs:
    def __init__(self, model: Model, facts: Facts) -> None:
        self._model, self._memo, self._facts, self._space = model, model.memo, facts, facts.space

    def batch(self, case: Case) -> Batch:
        def compute() -> tuple[Any, Arrays]:
            made = self._model.batch(case)
            rest = [made.shape, made.rows, made.padded_left, made.truncated]
            return [list(made.implied), rest], made.inputs | made.implied

        (implied, rest), arrays = self._memo.arrays(["batch", case_id(case)], compute)
        return Batch(arrays, {name: arrays.pop(name) for name in implied}, *rest)

    def by_rows(self, batch: Batch) -> bool:
        """Whether leaving the padding out saves more than the extra calls cost."""
        live = sum(self._space.tokens(sizes | {"batch": 1}) for sizes in batch.rows)
        saved, calls = self._space.tokens(batch.shape) - live, len(batch.rows) - 1
        return self._facts.rows_independent and saved > calls * _CALL_TOKENS

    def expect(self, batch: Batch, whole: bool = False) -> Expectation:
        """Row by row where that is quicker, unless it must be the `whole` batch."""
        if self.by_rows(batch) and not whole:
            return self.masked(batch, row_by_row(self._facts, batch, self._outputs))
        return self.masked(batch, self._outputs(batch.inputs))

    def masked(self, batch: Batch, outputs: Arrays) -> Expectation:
        tensors = self._facts.outputs
        valid = {name: batch.valid(tensors[name].axes, a.shape) for name, a in outputs.items()}
        return Expectation(outputs, valid)

    def _outputs(self, inputs: Arrays) -> Arrays:
        key = ["outputs", digest(inputs)]
        return self._memo.arrays(key, lambda: (None, self._answer(inputs)))[1]

    def _answer(self, inputs: Arrays) -> Arrays:
        """A refusal is laid to `axes` only if other content of that shape is refused too."""
        try:
            return self._model.forward(inputs)
        except Unjudged as refusal:
            shape = self._model.shape_of(inputs)
            if refusal.cause == "axes" and self._model.runs(shape):
                title = f"PyTorch itself cannot run this input of {describe_shape(shape)}"
                facts = [refusal.facts[0], "It does run other content of that shape."]
                raise Unjudged(title, facts, cause="content") from None
            if refusal.cause == "axes" and self._space.holds(shape):
                raise with_steps(refusal, self._space, self._model.runs) or refusal from None
            raise

    def _special(self, batch: Batch, around: Around, *key: object) -> Arrays | None:
        """The outputs of a pass that qualify disturbs, or None if the model then refuses it."""

        def compute() -> tuple[None, Arrays]:
            return None, self._model.forward(batch.inputs, around)

        with ignoring_refusals("a changed pass of the model"):
            return self._memo.arrays([*key, digest(batch.inputs)], compute)[1]
        return None

    def jittered(self, batch: Batch, step: float, seed: int) -> Arrays | None:
        """The outputs when every module rounds its result differently."""
        model = self._model
        return self._special(
            batch, lambda _, run: jittered(model.module, run, step, seed), "noise", step, seed
        )

    def nudged(self, batch: Batch, share: float) -> Arrays | None:
        """The outputs when values are moved by this share just before they are compared."""
        return self._special(batch, Nudge(share), "nudged", share)

    def following(self, batch: Batch, picks: Arrays, width: float) -> Expectation:
        """What PyTorch gives when it breaks its ties as the file did, if it can."""
        around = partial(ties.choosing, partial(ties.follow, list(picks.values()), width))
        outputs = self._special(batch, around, "ties", width, digest(picks))
        return self.masked(batch, outputs) if outputs else self.expect(batch, whole=True)

    def undecided(self, batch: Batch, width: float) -> Arrays:
        """Masks of the elements that depend on how a tie is broken."""

        def compute() -> tuple[None, Arrays]:
            with ignoring_refusals(
                "looking for ties among picked indices"
            ):  # The model may not take the indices that are tried.
                return None, ties.undecided(partial(self._model.forward, batch.inputs), width)
            return None, {}

        return self._memo.arrays(["undecided", width, digest(batch.inputs)], compute)[1]

    def state_shapes(self, batch: Batch) -> list[dict[str, list[int]]]:
        """For a task with `carried`: the shape of each carried value after each step."""

        def compute() -> list[dict[str, list[int]]]:
            task: Any = self._model.task
            shapes = []

            def note_shapes(given: dict[str, Any], forward: Callable[[], Any]) -> Any:
                for named in task.steps(self._model.module, given):
                    shapes.append({n: list(named[out].shape) for n, out in task.carried.items()})
                return named

            self._model.forward(batch.inputs, note_shapes)
            return shapes

        key = ["state shapes", digest(batch.inputs)]
        return self._memo.value(key, list[dict[str, list[int]]], compute)

    def watched(self, batch: Batch, forced: Forced | None = None) -> Pass | None:
        """Where values leave PyTorch, and what follows. None if it refuses the batch."""

        def compute() -> Pass | None:
            watch = Watch(type(self._model.task).__module__, forced)
            with ignoring_refusals("watching the model's branches"):
                self._model.forward(batch.inputs, watch)
                return watch.seen
            return None

        kind: Any = Pass | None
        return self._memo.value(["watched", forced, digest(batch.inputs)], kind, compute)
