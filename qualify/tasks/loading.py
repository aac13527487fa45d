"""Builds an entry's task and model, the same way in every process."""

import contextlib
import importlib
import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qualify.config.schema import TASKS
from qualify.config.spec import Ranges, Spec
from qualify.device.decisions import DECISIONS
from qualify.errors import Failure, Unjudged, brief, suggest
from qualify.tasks.base import Task


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide the libraries' warnings. What they warn of, the checks report."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def task_class(spec: Spec) -> type[Task]:
    path = f"qualify.tasks.{TASKS[spec.task][0]}" if spec.task in TASKS else spec.task
    module, name = path.split(":")
    if spec.task not in TASKS and str(spec.file.parent) not in sys.path:
        sys.path.insert(0, str(spec.file.parent))
    try:
        found = getattr(importlib.import_module(module), name)
    except Exception as error:
        advice = f"Modules are looked for beside {spec.file.name}, then on sys.path."
        title = f"{spec.where('task')}: cannot import {spec.task}"
        raise Unjudged(title, [brief(error), advice], blocking=True) from None
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise Unjudged(f"{spec.where('task')}: {name} must subclass qualify.Task", blocking=True)
    return found


def load(spec: Spec, checkpoint: Path, seed: int = 0) -> tuple[Task, Any]:
    """The task with its axes settled, and its model. Missing weights come from `seed`."""
    import torch

    kind = task_class(spec)
    try:
        with quiet(), torch.random.fork_rng(devices=[]):
            task = kind(checkpoint, dict(spec.options))
            task._trust_remote_code = spec.trust_remote_code
            torch.manual_seed(seed)
            model = task.load().float().eval()
    except Failure:
        raise
    except Exception as error:
        facts = [brief(error)]
        if "trust_remote_code" in str(error):
            facts = ["It ships its own code. Read that code, then set trust_remote_code = true."]
        title = f"{spec.where('checkpoint')}: cannot load {spec.checkpoint} as {spec.task}"
        raise Failure(title, facts, blocking=True) from None
    _check_declarations(spec, task)
    task.axes = _settle_axes(spec, task)
    return task, model


def _check_declarations(spec: Spec, task: Task) -> None:
    problems = [f"set `{name}`" for name in ("inputs", "outputs") if not getattr(task, name)]
    for name, axes in task.inputs.items():
        if axes[:1] != ("batch",):
            problems.append(f"the axes of input {name} must start with 'batch'")
        unranged = [axis for axis in axes[1:] if axis and axis not in task.axes | spec.axes]
        problems += [f"give a range for {axis!r} in `axes`" for axis in unranged]
    known = [*DECISIONS, "none"]
    for name, output in task.outputs.items():
        if output.decision not in known:
            problems.append(
                f"{name}: no decision {output.decision!r}. {suggest(output.decision, known)}"
            )
    if problems:
        raise Unjudged(f"{spec.where('task')}: {spec.task} is incomplete", problems, blocking=True)


def _settle_axes(spec: Spec, task: Task) -> Ranges:
    used = dict.fromkeys(axis for axes in task.inputs.values() for axis in axes if axis)
    ranges = {"batch": (1, 8)} | task.axes | spec.axes
    axes, traits = {axis: ranges[axis] for axis in used}, task._traits

    def wrong(axis: str, problem: str) -> Unjudged:
        return Unjudged(f"{spec.where(f'axes.{axis}')} is wrong: {problem}", blocking=True)

    for axis in spec.axes.keys() - axes.keys():
        raise wrong(axis, f"no input has that axis. {suggest(axis, axes)}")
    if traits.single_row and axes["batch"] != (1, 1):
        traits.caveats.append("This output holds one row, so only batch 1 of `axes` is qualified.")
        axes["batch"] = (1, 1)
    for axis, (low, high) in list(axes.items())[1:2]:
        if traits.positions and high > traits.positions:
            fix = f"Write [{min(low, traits.positions)}, {traits.positions}]."
            raise wrong(axis, f"{high} is past the model's {traits.positions} positions. {fix}")
        if low < traits.floor:
            fix = f"Write [{traits.floor}, {max(high, traits.floor)}]."
            raise wrong(axis, f"PyTorch itself needs at least {traits.floor}, not {low}. {fix}")
        needed = traits.length_for(axes.get("markers", (0, 0))[0])
        if high < needed:
            raise wrong(axis, f"the fewest markers need {needed} tokens. Raise the maximum.")
    return axes
