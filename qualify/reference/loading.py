"""Builds an entry's task and model, the same way in every process."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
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


def task_class(entry: Entry) -> type[Task]:
    if entry.task in TASKS:
        return TASKS[entry.task]
    with watching():
        found = import_named(entry.task, entry.file.parent, entry.where("task"))
    name = entry.task.partition(":")[2]
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise Unjudged(f"{entry.where('task')}: {name} must subclass qualify.Task", blocking=True)
    try:
        check_options(found, entry.options, entry.file, entry.name)
    except ConfigError as mistake:
        raise Unjudged(str(mistake), blocking=True) from None
    return found


def load(entry: Entry, checkpoint: Checkpoint, seed: int = 0) -> tuple[Task, Any]:
    """The task with its axes settled, and its model. Missing weights come from `seed`."""
    import torch

    kind = task_class(entry)
    written_axes = [name for name in entry.axes if name not in entry.default_axes]
    samples = []
    if kind.takes_entry_samples and entry.samples:
        samples = [sample.value for sample in read_samples(entry, form=kind.sample_form).used]
    try:
        with quiet(), watching(), torch.random.fork_rng(devices=[]), _noting_unused() as unused:
            task = kind(checkpoint.path, dict(entry.options))
            task.tokenizer_folder, task.base_folder = checkpoint.tokenizer, checkpoint.base
            task.remote_code_allowed = entry.trust_remote_code
            task.written_axes = {name: Axis.of(entry.axes[name]) for name in written_axes}
            task.project_folder, task.entry_samples = entry.file.parent, samples
            torch.manual_seed(seed)
            model = for_inference(task.load())
    except Unjudged:
        raise
    except Exception as error:
        raise _not_loaded(entry, error) from None
    _keep_declarations(task)
    task.weights_not_used = [*task.weights_not_used, *unused]
    _check_declarations(entry, task)
    one, task = task, unrolled(task) if task.carried else task
    _settle_axes(entry, task)
    one.axes = task.axes
    return task, model


@contextlib.contextmanager
def _noting_unused() -> Iterator[list[str]]:
    """The keys that `load_state_dict(strict=False)` passes over, which few loaders look at."""
    from unittest import mock

    import torch

    unused: list[str] = []
    original = torch.nn.Module.load_state_dict

    def load_state_dict(*args: Any, **keys: Any) -> Any:
        report = original(*args, **keys)
        unused.extend(report.unexpected_keys)
        return report

    with mock.patch.object(torch.nn.Module, "load_state_dict", load_state_dict):
        yield unused


def _not_loaded(entry: Entry, error: Exception) -> Unjudged:
    """Without PyTorch's side nothing is known about the file, whatever kept it from loading."""
    raise_if_the_machines_fault(error)
    title = f"{entry.where('checkpoint')}: cannot load {entry.checkpoint} as {entry.task}"
    if "trust_remote_code" in str(error):
        advice = "It ships its own code. Read that code, then set trust_remote_code = true."
        return Unjudged(title, [advice], blocking=True)
    return Unjudged(title, [brief(error)], blocking=True)


def _keep_declarations(task: Task) -> None:
    """A built-in `load` sets these from the checkpoint, but a subclass's own word stands."""
    for kind in takewhile(lambda kind: "load" not in vars(kind), type(task).__mro__):
        own, built_in = vars(kind), task.load.__module__.startswith("qualify.tasks.")
        if built_in and own.keys() & {"outputs", "labels", "axes"}:
            vars(task).update({key: own[key] for key in own.keys() & {"outputs", "labels"}})
            for name, given in own.get("axes", {}).items():
                task.axes = task.axes | {name: _ranged(task.axes.get(name), given)}
            return


def _check_declarations(entry: Entry, task: Task) -> None:
    problems = [f"set `{name}`" for name in ("inputs", "outputs") if not getattr(task, name)]
    for name, axes in task.inputs.items():
        if "batch" in axes[1:]:
            problems.append(f"input {name} has 'batch' after its first axis. Use another name")
        sized = {*task.axes, *entry.axes, *task.derived_axes}
        unranged = [axis for axis in without_batch(axes) if axis and axis not in sized]
        problems += [f"give a range for {axis!r} in `axes`" for axis in unranged]
    for name, axis in zip(task.axes, map(Axis.of, task.axes.values())):
        if axis.low > axis.high or axis.step < 1 or (axis.needs or [name])[0] not in task.axes:
            problems.append(f"axis {name}: mend its range, its step or the axis that it `needs`")
    for name, (other, _, _) in task.derived_axes.items():
        if other not in task.axes | entry.axes:
            problems.append(f"axis {name} follows {other!r}, which has no range in `axes`")
    problems += _loop_problems(task) if task.carried else ()
    known = short_names()
    for name, output in task.outputs.items():
        if not isinstance(output.decision, Decision) and output.decision not in known:
            problems.append(
                f"{name}: no decision {output.decision!r}. {suggest(str(output.decision), known)}"
            )
        for read in getattr(output.decision, "reads", ()):
            if read not in task.outputs:
                problems.append(
                    f"{name}: its decision reads {read!r}. {suggest(read, task.outputs)}"
                )
    if problems:
        raise Unjudged(
            f"{entry.where('task')}: {entry.task} is incomplete", problems, blocking=True
        )


def _loop_problems(task: Task) -> Iterator[str]:
    for name in {*task.carried, *task.carried.values()} & {*task.inputs, *task.outputs}:
        yield f"{name} is in `carried`, so leave it out of `inputs` and `outputs`"
    for name, axes in (task.inputs | {n: out.axes for n, out in task.outputs.items()}).items():
        if STEPS in axes or axes[:1] != ("batch",):
            yield f"{name} is one step's, so its axes start with 'batch', and have no 'steps'"
    for name, result in task.carried.items():
        if name == result:
            yield f"`carried` needs another name for the output that feeds {name}"


def _settle_axes(entry: Entry, task: Task) -> None:
    def wrong(axis: str, problem: str) -> Unjudged:
        return Unjudged(f"{entry.where(f'axes.{axis}')} is wrong: {problem}", blocking=True)

    named = ["batch", *(axis for axes in task.inputs.values() for axis in axes if axis)]
    used = dict.fromkeys(axis for axis in named if axis not in task.derived_axes)
    for name in entry.axes.keys() - used.keys() - {*entry.default_axes}:
        raise wrong(name, f"no input has that axis. {suggest(name, used)}")
    own, written = {"batch": (1, 8)} | task.axes, dict(entry.axes)
    if task.returns_one_row:
        if Axis.of(written.get("batch", [1, 1])).high != 1:
            note = "This output holds one row, so only batch 1 of `axes` is qualified."
            task.signoff_caveats = [*task.signoff_caveats, note]
        written["batch"] = [1, 1]
    if not any(map(has_batch, task.inputs.values())):
        if "batch" in task.written_axes and task.written_axes["batch"].high > 1:
            raise wrong("batch", "no input has a batch axis. Remove it.")
        own["batch"] = written["batch"] = [1, 1]
    task.axes = {name: _ranged(own.get(name), written.get(name)) for name in used}
    # All rows share an input that has no batch axis, so they share its sizes.
    for axes in (axes for axes in task.inputs.values() if not has_batch(axes)):
        task.axes |= {name: replace(task.axes[name], pads=False) for name in axes if name in used}
    for name, axis in task.axes.items():
        low, high = axis.low, axis.high
        start, step = (default := Axis.of(own.get(name, axis))).low, default.step
        if (low - start) % step or axis.step % step or (name in written and (high - start) % step):
            raise wrong(name, f"its sizes go from {start} in steps of {step}. Write two of those.")
        if axis.most and high > axis.most:
            fix = f"Write [{min(low, axis.most)}, {axis.most}]."
            raise wrong(name, f"{high} is past the model's {axis.most} positions. {fix}")
        if low < axis.least:
            fix = f"Write [{axis.least}, {max(high, axis.least)}]."
            who = "PyTorch itself needs" if axis.least > 1 else "qualify's cases have"
            raise wrong(name, f"{who} at least {axis.least}, not {low}. {fix}")
        if axis.opt and axis.opt not in axis.sizes:
            raise wrong(
                name, f"opt = {axis.opt} is not among its sizes. Write {axis.nearest(axis.opt)}."
            )
        if axis.needs and high < (needed := Space.of(task).needed(name, {})):
            raise wrong(name, f"the fewest {axis.needs[0]} need {needed}. Raise the maximum.")


def _ranged(own: Any, written: Any) -> Axis:
    """The task's axis with the written range, and step if there is one."""
    base, given = Axis.of(own or written), Axis.of(written or own)
    step = given.step if given.step > 1 else base.step
    pads = base.pads and given.pads
    return replace(base, low=given.low, high=given.high, step=step, opt=given.opt, pads=pads)
