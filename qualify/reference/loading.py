"""Builds an entry's task and loads its model, the same way in every process.

It also checks what the task declares, and merges the entry's `axes` with the task's own.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from qualify.cache.usage import watching
from qualify.calls import STEPS, has_batch, without_batch
from qualify.cases.space import Space
from qualify.config.entry import Entry
from qualify.config.entry_rules import check_options
from qualify.config.keys import TASKS
from qualify.config.samples import read_samples
from qualify.errors import (
    ConfigError,
    Unjudged,
    brief,
    raise_if_the_machines_fault,
    suggest,
)
from qualify.model_state import for_inference
from qualify.portable.judge.decision import Decision, short_names
from qualify.reference.checkpoint import Checkpoint
from qualify.reference.quiet import quiet
from qualify.reference.unrolled import unrolled
from qualify.task import Axis, Task
from qualify.users_files import import_named

_DEFAULT_BATCH = (1, 8)


def task_class(entry: Entry) -> type[Task]:
    """Return the built-in task that the entry names, or import the user's `module:Class`."""
    if entry.task in TASKS:
        return TASKS[entry.task]
    with watching():
        imported = import_named(entry.task, entry.file.parent, entry.where("task"))
    name = entry.task.partition(":")[2]
    if not (isinstance(imported, type) and issubclass(imported, Task)):
        raise Unjudged(f"{entry.where('task')}: {name} must subclass qualify.Task", blocking=True)
    try:
        check_options(imported, entry.options, entry.file, entry.name)
    except ConfigError as mistake:
        raise Unjudged(str(mistake), blocking=True) from None
    return imported


def load(entry: Entry, checkpoint: Checkpoint, seed: int = 0) -> tuple[Task, Any]:
    """Return the task with its axes settled, and its model. Missing weights come from `seed`.

    Raise `Unjudged` if the model does not load, or if the task or the entry's `axes` is wrong.
    """
    import torch

    task_type = task_class(entry)
    written_axes = [name for name in entry.axes if name not in entry.default_axes]
    samples = []
    if task_type.takes_entry_samples and entry.samples:
        samples = [sample.value for sample in read_samples(entry, form=task_type.sample_form).used]
    try:
        with quiet(), watching(), torch.random.fork_rng(devices=[]), _noting_unused() as unused:
            task = task_type(checkpoint.path, dict(entry.options))
            task.tokenizer_folder = checkpoint.tokenizer
            task.base_folder = checkpoint.base
            task.remote_code_allowed = entry.trust_remote_code
            task.written_axes = {name: Axis.of(entry.axes[name]) for name in written_axes}
            task.project_folder = entry.file.parent
            task.entry_samples = samples
            torch.manual_seed(seed)
            model = for_inference(task.load())
    except Unjudged:
        raise
    except Exception as error:
        raise _not_loaded(entry, error) from None
    _restore_subclass_declarations(task)
    task.weights_not_used = [*task.weights_not_used, *unused]
    _check_declarations(entry, task)
    declared_task = task
    if task.carried:
        task = unrolled(task)
    _settle_axes(entry, task)
    declared_task.axes = task.axes  # An unrolled task still calls its methods.
    return task, model


@contextlib.contextmanager
def _noting_unused() -> Iterator[list[str]]:
    """Yield a list that collects the keys which `load_state_dict(strict=False)` passes over.

    Few loaders look at those themselves.
    """
    from unittest import mock

    import torch

    unused: list[str] = []
    original = torch.nn.Module.load_state_dict

    def load_state_dict(*args: Any, **kwargs: Any) -> Any:
        report = original(*args, **kwargs)
        unused.extend(report.unexpected_keys)
        return report

    with mock.patch.object(torch.nn.Module, "load_state_dict", load_state_dict):
        yield unused


def _not_loaded(entry: Entry, error: Exception) -> Unjudged:
    """Return the error for a model that did not load. Without it, the file cannot be judged."""
    raise_if_the_machines_fault(error)
    title = f"{entry.where('checkpoint')}: cannot load {entry.checkpoint} as {entry.task}"
    if "trust_remote_code" in str(error):
        advice = "It ships its own code. Read that code, then set trust_remote_code = true."
        return Unjudged(title, [advice], blocking=True)
    return Unjudged(title, [brief(error)], blocking=True)


def _restore_subclass_declarations(task: Task) -> None:
    """Put back the `outputs`, `labels` and `axes` that a subclass of a built-in task declares.

    The built-in `load` has just set them from the checkpoint, but the subclass's word stands.
    """
    for subclass in type(task).__mro__:
        declared = vars(subclass)
        if "load" in declared:
            return
        load_is_built_in = task.load.__module__.startswith("qualify.tasks.")
        if load_is_built_in and declared.keys() & {"outputs", "labels", "axes"}:
            for key in declared.keys() & {"outputs", "labels"}:
                vars(task)[key] = declared[key]
            for name, axis in declared.get("axes", {}).items():
                task.axes = task.axes | {name: _merged_axis(task.axes.get(name), axis)}
            return


def _check_declarations(entry: Entry, task: Task) -> None:
    """Raise `Unjudged` with every mistake in what the task declares."""
    problems = [f"set `{name}`" for name in ("inputs", "outputs") if not getattr(task, name)]
    problems += _input_problems(entry, task)
    problems += _axis_problems(entry, task)
    if task.carried:
        problems += _loop_problems(task)
    problems += _decision_problems(task)
    if problems:
        title = f"{entry.where('task')}: {entry.task} is incomplete"
        raise Unjudged(title, problems, blocking=True)


def _input_problems(entry: Entry, task: Task) -> Iterator[str]:
    for name, axes in task.inputs.items():
        if "batch" in axes[1:]:
            yield f"input {name} has 'batch' after its first axis. Use another name"
        ranged_axes = {*task.axes, *entry.axes, *task.derived_axes}
        for axis in without_batch(axes):
            if axis and axis not in ranged_axes:
                yield f"give a range for {axis!r} in `axes`"


def _axis_problems(entry: Entry, task: Task) -> Iterator[str]:
    for name, declared in task.axes.items():
        axis = Axis.of(declared)
        needs_unknown_axis = axis.needs and axis.needs[0] not in task.axes
        if axis.low > axis.high or axis.step < 1 or needs_unknown_axis:
            yield f"axis {name}: mend its range, its step or the axis that it `needs`"
    for name, (other, _, _) in task.derived_axes.items():
        if other not in task.axes and other not in entry.axes:
            yield f"axis {name} follows {other!r}, which has no range in `axes`"


def _loop_problems(task: Task) -> Iterator[str]:
    carried_names = {*task.carried, *task.carried.values()}
    for name in carried_names & {*task.inputs, *task.outputs}:
        yield f"{name} is in `carried`, so leave it out of `inputs` and `outputs`"
    output_axes = {name: output.axes for name, output in task.outputs.items()}
    for name, axes in (task.inputs | output_axes).items():
        if STEPS in axes or axes[:1] != ("batch",):
            yield f"{name} is one step's, so its axes start with 'batch', and have no 'steps'"
    for name, result in task.carried.items():
        if name == result:
            yield f"`carried` needs another name for the output that feeds {name}"


def _decision_problems(task: Task) -> Iterator[str]:
    known = short_names()
    for name, output in task.outputs.items():
        decision = output.decision
        if not isinstance(decision, Decision) and decision not in known:
            yield f"{name}: no decision {decision!r}. {suggest(str(decision), known)}"
        for other in getattr(decision, "reads", ()):
            if other not in task.outputs:
                yield f"{name}: its decision reads {other!r}. {suggest(other, task.outputs)}"


def _settle_axes(entry: Entry, task: Task) -> None:
    """Set `task.axes` to the axes that its inputs have, with the ranges that the entry writes.

    Raise `Unjudged` if the entry asks for an axis or a size that the model does not have.
    """
    input_axes = ["batch"]
    for axes in task.inputs.values():
        input_axes += [axis for axis in axes if axis]
    used = dict.fromkeys(axis for axis in input_axes if axis not in task.derived_axes)
    unknown = entry.axes.keys() - used.keys() - {*entry.default_axes}
    if unknown:
        name = next(iter(unknown))
        raise _wrong_axis(entry, name, f"no input has that axis. {suggest(name, used)}")

    declared = {"batch": _DEFAULT_BATCH} | task.axes
    written = dict(entry.axes)
    if task.returns_one_row:
        if Axis.of(written.get("batch", [1, 1])).high != 1:
            note = "This output holds one row, so only batch 1 of `axes` is qualified."
            task.signoff_caveats = [*task.signoff_caveats, note]
        written["batch"] = [1, 1]
    if not any(map(has_batch, task.inputs.values())):
        if "batch" in task.written_axes and task.written_axes["batch"].high > 1:
            raise _wrong_axis(entry, "batch", "no input has a batch axis. Remove it.")
        declared["batch"] = written["batch"] = [1, 1]

    settled = {name: _merged_axis(declared.get(name), written.get(name)) for name in used}
    # All rows share an input that has no batch axis, so they share its sizes.
    for axes in task.inputs.values():
        if not has_batch(axes):
            settled |= {name: replace(settled[name], pads=False) for name in axes if name in used}
    task.axes = dict(settled)
    for name, axis in settled.items():
        declared_axis = Axis.of(declared.get(name, axis))
        if problem := _range_problem(task, name, axis, declared_axis, name in written):
            raise _wrong_axis(entry, name, problem)


def _range_problem(task: Task, name: str, axis: Axis, declared: Axis, is_written: bool) -> str:
    """Return why the model cannot take the sizes of a settled axis, or "" if it can.

    `declared` is the axis as the task has it. `is_written` says whether the entry sets its range.
    """
    low, high = axis.low, axis.high
    start, step = declared.low, declared.step
    high_is_off_the_grid = is_written and (high - start) % step
    if (low - start) % step or axis.step % step or high_is_off_the_grid:
        return f"its sizes go from {start} in steps of {step}. Write two of those."
    if axis.most and high > axis.most:
        fix = f"Write [{min(low, axis.most)}, {axis.most}]."
        return f"{high} is past the model's {axis.most} positions. {fix}"
    if low < axis.least:
        fix = f"Write [{axis.least}, {max(high, axis.least)}]."
        who = "PyTorch itself needs" if axis.least > 1 else "qualify's cases have"
        return f"{who} at least {axis.least}, not {low}. {fix}"
    if axis.opt and axis.opt not in axis.sizes:
        return f"opt = {axis.opt} is not among its sizes. Write {axis.nearest(axis.opt)}."
    if axis.needs:
        needed = Space.of(task).needed(name, {})
        if high < needed:
            return f"the fewest {axis.needs[0]} need {needed}. Raise the maximum."
    return ""


def _wrong_axis(entry: Entry, axis: str, problem: str) -> Unjudged:
    return Unjudged(f"{entry.where(f'axes.{axis}')} is wrong: {problem}", blocking=True)


def _merged_axis(declared: Any, written: Any) -> Axis:
    """Return the declared axis with the written range, `opt` and any step. Either may be None."""
    base = Axis.of(declared or written)
    override = Axis.of(written or declared)
    step = override.step if override.step > 1 else base.step
    pads = base.pads and override.pads
    return replace(
        base, low=override.low, high=override.high, step=step, opt=override.opt, pads=pads
    )
