"""The truth: unpatched eager FP32 PyTorch. It is loaded only for what the cache lacks."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

from qualify.cache.digest import digest
from qualify.cache.keys import reference_key
from qualify.cache.memo import Memo
from qualify.cache.usage import Usage, usage_mark, used_files, watching
from qualify.calls import in_order
from qualify.cases.batches import Batch, build_batch
from qualify.cases.case import Case
from qualify.config.entry import Entry
from qualify.errors import Failure, Unjudged, brief, ignoring_refusals, raise_if_the_machines_fault
from qualify.memory import long_lived
from qualify.model_state import restored
from qualify.portable.arrays import Arrays, Shape, describe_shape
from qualify.reference.checkpoint import Checkpoint
from qualify.reference.facts import probe_batch
from qualify.reference.loading import load
from qualify.reference.quiet import quiet
from qualify.reference.weights import fingerprint
from qualify.run import Run, computed_once
from qualify.task import Task, unbatched_outputs

# Takes the input tensors and a pass of the model, and makes that pass in some special way.
Around = Callable[[dict[str, Any], Callable[[], Any]], Any]


class Model:
    def __init__(self, entry: Entry, checkpoint: Checkpoint, run: Run) -> None:
        self._entry, self._run, self.threads = entry, run, run.threads
        self._inputs: set[str] = set()
        self.checkpoint = found = checkpoint
        # A checkpoint's own files say all about it, unless other code comes in.
        open_ended = entry.runs_own_code
        self._task_module = entry.task.partition(":")[0] if open_ended else None
        loaded = digest(fingerprint(self.module), self.task.entry_samples) if open_ended else ""
        key = reference_key(entry, found.digest, loaded)
        if open_ended:
            with (
                ignoring_refusals("a first pass of the model"),
                quiet(),
            ):  # For the files that a pass reads.
                self.forward(probe_batch(self.task).inputs)
        self.usage = Usage(run.cache, key, self._used() if open_ended else set())
        self.key = digest(key, self.usage.generation)
        self._noted = (0, 0)
        self.memo = Memo(run.cache.use("reference", self.key), run.fresh, self._note_usage)

    def _used(self) -> set[str]:
        """The checkpoint's digest covers its own files, and a case's id those that it names."""
        return used_files(self._task_module) - self.checkpoint.files - self._inputs

    def _note_usage(self) -> None:
        if self.is_loaded and self._noted != usage_mark():
            self._noted = usage_mark()
            self.usage.add(self._used())

    @computed_once
    def _loaded(self) -> tuple[Task, Any]:
        self._run.progress("loading the PyTorch reference")
        with long_lived():
            return load(self._entry, self.checkpoint)

    @property
    def is_loaded(self) -> bool:
        return "_loaded" in vars(self)

    @property
    def task(self) -> Task:
        return self._loaded[0]

    @property
    def module(self) -> Any:
        return self._loaded[1]

    def batch(self, case: Case) -> Batch:
        named = (item for item in case.inputs if isinstance(item, str | os.PathLike))
        self._inputs |= {os.path.abspath(path) for path in named}
        with quiet(), watching():
            return build_batch(self.task, case)

    def tensors(self, inputs: Arrays, around: Around | None = None) -> Sequence[Any]:
        """One pass, after which the model is as it was loaded."""
        import torch

        task, module = self._loaded
        self.checkpoint.require_unchanged()
        torch.set_num_threads(self.threads)
        given = {name: torch.from_numpy(array.copy()) for name, array in inputs.items()}

        def one_pass() -> Any:
            # A model may change its inputs in place, and `around` may make several passes.
            return task.forward(module, {name: tensor.clone() for name, tensor in given.items()})

        try:
            with quiet(), watching(), restored(module, task), torch.no_grad():
                results = (around or _plainly)(given, one_pass)
        except Failure:
            raise
        except Exception as error:
            raise_if_the_machines_fault(error)
            shape = describe_shape(self.shape_of(inputs))
            title = f"{self._entry.where('axes')} is wrong: PyTorch itself cannot run {shape}"
            facts = [brief(error), "Narrow `axes` to what the model takes."]
            raise Unjudged(title, facts, cause="axes") from None
        return in_order(results, list(task.outputs), task)

    def forward(self, inputs: Arrays, around: Around | None = None) -> Arrays:
        results = zip(self.task.outputs, self.tensors(inputs, around))
        outputs = {name: tensor.detach().numpy().copy() for name, tensor in results}
        return outputs | {name: outputs[name][None] for name in unbatched_outputs(self.task)}

    def runs(self, shape: Shape) -> bool:
        with ignoring_refusals("trying a shape in PyTorch"), contextlib.suppress(ValueError):
            return bool(self.forward(build_batch(self.task, Case(shape)).inputs))
        return False

    def shape_of(self, inputs: Arrays) -> Shape:
        sizes = (zip(axes, inputs[name].shape) for name, axes in self.task.inputs.items())
        found = {axis: size for pairs in sizes for axis, size in pairs}
        return {axis: found.get(axis, 1) for axis in self.task.axes}


def _plainly(given: dict[str, Any], forward: Callable[[], Any]) -> Any:
    return forward()
