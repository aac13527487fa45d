"""Runs the model in plain eager FP32 PyTorch, whose outputs the ONNX file is held to.

The model is loaded only when a result is not in the cache. A task with code of its own is the
exception: it is loaded at once, since its weights are part of the cache's key.
"""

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
from qualify.portable.logs import giving_up
from qualify.reference.checkpoint import Checkpoint
from qualify.reference.facts import probe_batch
from qualify.reference.loading import load
from qualify.reference.quiet import quiet
from qualify.reference.weights import fingerprint
from qualify.run import Run, computed_once
from qualify.task import Task, unbatched_outputs

# Wraps a pass of the model, to watch or disturb it. It takes the input tensors and a function that
# makes the pass, and returns the pass's results.
Around = Callable[[dict[str, Any], Callable[[], Any]], Any]


class Model:
    """An entry's task and its `nn.Module`, with `memo`, the cache of what they compute.

    The cache's `key` covers the checkpoint and the entry. It also changes when any other file that
    the task has imported or read changes, which `usage` keeps track of.
    """

    def __init__(self, entry: Entry, checkpoint: Checkpoint, run: Run) -> None:
        self._entry = entry
        self._run = run
        self.threads = run.threads
        self.checkpoint = checkpoint
        self._input_files: set[str] = set()
        # A checkpoint's own files say all about the model, unless other code comes in.
        if entry.runs_own_code:
            self._task_module: str | None = entry.task.partition(":")[0]
            loaded_digest = digest(fingerprint(self.module), self.task.entry_samples)
            key = reference_key(entry, checkpoint.digest, loaded_digest)
            # One pass shows which files the model reads as it runs.
            with ignoring_refusals("a first pass of the model"), quiet():
                self.forward(probe_batch(self.task).inputs)
            loaded_from = self._used_files()
        else:
            self._task_module = None
            key = reference_key(entry, checkpoint.digest, "")
            loaded_from = set()
        self.usage = Usage(run.cache, key, loaded_from)
        self.key = digest(key, self.usage.generation)
        self._last_usage_mark = (0, 0)
        self.memo = Memo(run.cache.use("reference", self.key), run.fresh, self._note_usage)

    def _used_files(self) -> set[str]:
        """Return the files that the task has used, and that no other key covers.

        The checkpoint's digest covers its own files, and a case's id those that the case names.
        """
        return used_files(self._task_module) - self.checkpoint.files - self._input_files

    def _note_usage(self) -> None:
        """Tie the cache to any newly used files. The memo calls this before it writes a result."""
        if self.is_loaded and self._last_usage_mark != usage_mark():
            self._last_usage_mark = usage_mark()
            self.usage.add(self._used_files())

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
        """The entry's task. Asking for it loads the model."""
        return self._loaded[0]

    @property
    def module(self) -> Any:
        """The `nn.Module`. Asking for it loads the model."""
        return self._loaded[1]

    def batch(self, case: Case) -> Batch:
        """Return the case's padded input arrays, which the task generates or encodes."""
        paths = [sample for sample in case.inputs if isinstance(sample, str | os.PathLike)]
        self._input_files |= {os.path.abspath(path) for path in paths}
        with quiet(), watching():
            return build_batch(self.task, case)

    def tensors(self, inputs: Arrays, around: Around | None = None) -> Sequence[Any]:
        """Make one pass, and return its output tensors in the task's order.

        Afterwards the model is as it was loaded. If PyTorch raises an error, this raises `Unjudged`
        with the cause "axes".
        """
        import torch

        task, module = self._loaded
        self.checkpoint.require_unchanged()
        torch.set_num_threads(self.threads)
        input_tensors = {name: torch.from_numpy(array.copy()) for name, array in inputs.items()}

        def one_pass() -> Any:
            # A model may change its inputs in place, and `around` may make several passes.
            copies = {name: tensor.clone() for name, tensor in input_tensors.items()}
            return task.forward(module, copies)

        try:
            with quiet(), watching(), restored(module, task), torch.no_grad():
                results = around(input_tensors, one_pass) if around else one_pass()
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
        """Make one pass, and return its outputs by name, as arrays that all have a batch axis."""
        results = zip(self.task.outputs, self.tensors(inputs, around))
        outputs = {name: tensor.detach().numpy().copy() for name, tensor in results}
        return outputs | {name: outputs[name][None] for name in unbatched_outputs(self.task)}

    def runs(self, shape: Shape) -> bool:
        """Whether PyTorch can run a generated batch of this shape."""
        what = "trying a shape in PyTorch"
        with ignoring_refusals(what), giving_up(what, ValueError):
            return bool(self.forward(build_batch(self.task, Case(shape)).inputs))
        return False

    def shape_of(self, inputs: Arrays) -> Shape:
        """Return the inputs' size along each of the task's axes, or 1 where no input has it."""
        sizes: dict[str | None, int] = {}
        for name, axes in self.task.inputs.items():
            sizes.update(zip(axes, inputs[name].shape))
        return {axis: sizes.get(axis, 1) for axis in self.task.axes}
