"""PyTorch's side of each case: its inputs and the outputs to expect, both kept in the cache.

It also makes the disturbed passes that show whether rounding or a tie can explain a mismatch.
"""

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
from qualify.reference.refusals import advise_multiples
from qualify.reference.thresholds import Nudge

_CALL_TOKENS = 50  # What one more call to PyTorch costs, in tokens.


class Runs:
    """Builds batches and runs one model on them, unless the cache already has the result."""

    def __init__(self, model: Model, facts: Facts) -> None:
        self._model = model
        self._memo = model.memo
        self._facts = facts
        self._space = facts.space

    def batch(self, case: Case) -> Batch:
        """Return the case's padded input arrays."""

        def compute() -> tuple[Any, Arrays]:
            batch = self._model.batch(case)
            other_fields = [batch.shape, batch.rows, batch.padded_left, batch.truncated]
            return [list(batch.implied), other_fields], batch.inputs | batch.implied

        (implied_names, other_fields), arrays = self._memo.arrays(["batch", case_id(case)], compute)
        implied = {name: arrays.pop(name) for name in implied_names}
        return Batch(arrays, implied, *other_fields)

    def runs_row_by_row(self, batch: Batch) -> bool:
        """Whether each row can run alone, and its padding costs more than the extra calls would."""
        unpadded_tokens = sum(self._space.tokens(sizes | {"batch": 1}) for sizes in batch.rows)
        saved_tokens = self._space.tokens(batch.shape) - unpadded_tokens
        extra_calls = len(batch.rows) - 1
        return self._facts.rows_independent and saved_tokens > extra_calls * _CALL_TOKENS

    def expectation_for(self, batch: Batch, whole: bool = False) -> Expectation:
        """Return PyTorch's outputs. Rows run alone where that is quicker, unless `whole` is set."""
        if self.runs_row_by_row(batch) and not whole:
            return self.masked(batch, row_by_row(self._facts, batch, self._cached_forward))
        return self.masked(batch, self._cached_forward(batch.inputs))

    def masked(self, batch: Batch, outputs: Arrays) -> Expectation:
        """Return the outputs together with masks that are false on the batch's padding."""
        valid = {
            name: batch.valid(self._facts.outputs[name].axes, array.shape)
            for name, array in outputs.items()
        }
        return Expectation(outputs, valid)

    def _cached_forward(self, inputs: Arrays) -> Arrays:
        key = ["outputs", digest(inputs)]
        _, outputs = self._memo.arrays(key, lambda: (None, self._forward(inputs)))
        return outputs

    def _forward(self, inputs: Arrays) -> Arrays:
        """Run the model. If it refuses, blame `axes` only if it refuses other content too."""
        try:
            return self._model.forward(inputs)
        except Unjudged as refusal:
            shape = self._model.shape_of(inputs)
            if refusal.cause != "axes":
                raise
            if self._model.runs(shape):
                title = f"PyTorch itself cannot run this input of {describe_shape(shape)}"
                facts = [refusal.facts[0], "It does run other content of that shape."]
                raise Unjudged(title, facts, cause="content") from None
            if self._space.holds(shape):
                with_advice = advise_multiples(refusal, self._space, self._model.runs)
                raise (with_advice or refusal) from None
            raise

    def _disturbed(self, batch: Batch, around: Around, *key: object) -> Arrays | None:
        """Return the outputs of a pass that `around` disturbs, or None if the model refuses it.

        `key` tells this disturbance from others in the cache.
        """

        def compute() -> tuple[None, Arrays]:
            return None, self._model.forward(batch.inputs, around)

        with ignoring_refusals("a changed pass of the model"):
            _, outputs = self._memo.arrays([*key, digest(batch.inputs)], compute)
            return outputs
        return None

    def jittered(self, batch: Batch, share: float, seed: int) -> Arrays | None:
        """Return the outputs when each module's result moves at random by about this share."""

        def with_jitter(inputs: dict[str, Any], forward: Callable[[], Any]) -> Any:
            return jittered(self._model.module, forward, share, seed)

        return self._disturbed(batch, with_jitter, "noise", share, seed)

    def nudged(self, batch: Batch, share: float) -> Arrays | None:
        """Return the outputs when values are moved by this share just before they are compared."""
        return self._disturbed(batch, Nudge(share), "nudged", share)

    def following(self, batch: Batch, picks: Arrays, width: float) -> Expectation:
        """Return what PyTorch gives when it breaks its ties as the file did, if it can.

        `picks` are the indices that the file's TopK, ArgMax and ArgMin nodes chose. Two values tie
        if they are within `width` of each other, as a share of their size.
        """
        follow_the_file = partial(ties.follow, list(picks.values()), width)
        around = partial(ties.choosing, follow_the_file)
        outputs = self._disturbed(batch, around, "ties", width, digest(picks))
        return self.masked(batch, outputs) if outputs else self.expectation_for(batch, whole=True)

    def undecided(self, batch: Batch, width: float) -> Arrays:
        """Return masks of the outputs' elements that depend on how a tie of `width` is broken."""

        def compute() -> tuple[None, Arrays]:
            # The model may not take the indices that are tried.
            with ignoring_refusals("looking for ties among picked indices"):
                return None, ties.undecided(partial(self._model.forward, batch.inputs), width)
            return None, {}

        _, masks = self._memo.arrays(["undecided", width, digest(batch.inputs)], compute)
        return masks

    def state_shapes(self, batch: Batch) -> list[dict[str, list[int]]]:
        """For a task with `carried`, return the shape of each carried value after each step."""

        def compute() -> list[dict[str, list[int]]]:
            task: Any = self._model.task
            shapes_by_step = []

            def note_shapes(inputs: dict[str, Any], forward: Callable[[], Any]) -> Any:
                for results in task.steps(self._model.module, inputs):
                    shapes = {name: list(results[out].shape) for name, out in task.carried.items()}
                    shapes_by_step.append(shapes)
                return results  # `Model.forward` needs a tensor for each output.

            self._model.forward(batch.inputs, note_shapes)
            return shapes_by_step

        key = ["state shapes", digest(batch.inputs)]
        return self._memo.value(key, list[dict[str, list[int]]], compute)

    def watched(self, batch: Batch, forced: Forced | None = None) -> Pass | None:
        """Return where a pass takes values out of PyTorch into Python, and what it does then.

        `forced` replaces one such value. The result is None if the model refuses the pass.
        """

        def compute() -> Pass | None:
            watch = Watch(type(self._model.task).__module__, forced)
            with ignoring_refusals("watching the model's branches"):
                self._model.forward(batch.inputs, watch)
                return watch.seen
            return None

        result_type: Any = Pass | None
        return self._memo.value(["watched", forced, digest(batch.inputs)], result_type, compute)
