"""The rules for an entry that a schema cannot state, because they span keys."""

import re
from pathlib import Path
from typing import Any

from pydantic import create_model

from qualify.config.keys import (
    AXIS_LIMITS,
    DEFAULT_TARGET,
    GATES,
    IMPORTED,
    OTHER_AXIS_LIMIT,
    TASKS,
)
from qualify.config.targets import Target
from qualify.config.validation import Keys, validate
from qualify.errors import ConfigError, suggest
from qualify.portable.judge.policy import POLICIES
from qualify.portable.modules import MODULES
from qualify.task import Axis, Task

Toml = dict[str, Any]

_LEAST_INT8_OPSET = 13  # The first in which a Q/DQ pair can have a scale for each channel.


def check_options(task: type[Task], options: Toml, file: Path, name: str) -> None:
    """Raise `ConfigError` if the `options` of the entry `name` are not what the task takes."""
    if task.option_types is not None:
        fields: Any = {key: (option_type, None) for key, option_type in task.option_types.items()}
        keys = create_model("Options", __base__=Keys, **fields)
        validate(options, keys, file, ("models", name, "options"))


def _module_advice(name: str) -> str:
    """Return advice for an unknown Jetson module. If it lacks only the memory, offer each size."""
    sizes = [known for known in MODULES if known.startswith(f"{name}-")]
    return f"Write {' or '.join(sizes)}." if sizes else suggest(name, MODULES)


class EntryRules:
    """Checks one entry, and raises `ConfigError` for its first mistake.

    `table` has the entry's keys with all that it inherits, and `data` is the whole file.
    """

    def __init__(self, file: Path, name: str, table: Toml, data: Toml) -> None:
        self._file = file
        self._name = name
        self._table = table
        self._own_keys = data["models"][name]
        self._defaults = data.get("defaults", {})

    def check(self, targets: dict[str, Target]) -> None:
        """Check the entry, and remove from its table the defaults that are for other tasks."""
        self._check_ranges()
        names_a_model = "checkpoint" in self._table or "task" in self._table
        if names_a_model or "onnx" not in self._table:  # A supplied file may come alone.
            self._check_model()
        self._check_target(targets)
        self._check_modules(targets)
        self._check_budget()
        self._check_metric()
        self._check_precision()

    def _check_model(self) -> None:
        if "checkpoint" not in self._table:
            raise self._mistake("checkpoint", 'missing. Add checkpoint = "a hub id or a folder".')
        if "task" not in self._table:
            raise self._mistake("task", f"missing. Add one of: {', '.join(TASKS)}.")
        task = self._table["task"]
        if task in TASKS:
            self._check_built_in(task)
        elif not re.fullmatch(IMPORTED, task):
            advice = f'{suggest(task, TASKS)} Your own is written "module:Class".'
            raise self._mistake("task", f"unknown task {task!r}. {advice}")

    def _mistake(self, key: str, problem: str) -> ConfigError:
        return ConfigError(f"{self._file}: models.{self._name}.{key}: {problem}")

    def _check_ranges(self) -> None:
        for name, written in self._table.get("axes", {}).items():
            axis = Axis.of(written)
            key = f"axes.{name}"
            low, high, step = axis.low, axis.high, axis.step
            if low > high:
                raise self._mistake(key, f"the range is reversed. Write [{high}, {low}].")
            most = AXIS_LIMITS.get(name, OTHER_AXIS_LIMIT)
            if high > most:
                raise self._mistake(key, f"must be at most {most:,}, not {high}.")
            last = axis.sizes[-1]
            if last != high:
                fix = f"Write max = {last} or {last + step}."
                raise self._mistake(key, f"steps of {step} from {low} miss {high}. {fix}")

    def _check_built_in(self, name: str) -> None:
        """Check the options, metrics and axes against what the built-in task `name` has."""
        table = self._table
        task = TASKS[name]
        check_options(task, table.get("options", {}), self._file, self._name)
        fitting_gates = ["min_accuracy", "min_metric", "max_metric", *task.gates]
        other_gates = [key for key in GATES if key in table and key not in fitting_gates]
        for key in other_gates:
            if key not in self._defaults:
                advice = " or ".join(task.gates) or "a `metric` of your own"
                raise self._mistake(key, f"{name} is not scored by that. Use {advice}.")
            del table[key]
        if not task.knows_its_names:  # It learns its axes only when it loads the model.
            return
        axes = table.get("axes", {})
        other_axes = [axis for axis in axes if axis not in task.axes]
        for axis in other_axes:
            if axis not in self._defaults.get("axes", {}):
                advice = suggest(axis, task.axes)
                raise self._mistake("axes", f"{name} has no axis {axis!r}. {advice}")
            del axes[axis]

    def _check_target(self, targets: dict[str, Target]) -> None:
        """Check that the target exists, and can build the engine that the entry asks for."""
        name = self._table.get("target")
        if name is None:
            return
        if name not in targets:
            raise self._mistake("target", f"no target {name!r}. {suggest(name, targets)}")
        if self._table.get("engine") != "fp16":
            return
        target = targets[name]
        if target.provider != "tensorrt":
            raise self._mistake("engine", f"{name} builds no engine. Remove the key.")
        if not target.before("11.0"):
            fix = 'Write precision = "fp16" and engine = "typed".'
            raise self._mistake("engine", f"TensorRT {target.tensorrt} has no --fp16 flag. {fix}")

    def _check_modules(self, targets: dict[str, Target]) -> None:
        """Check that each Jetson module exists, and runs the entry's target."""
        target = targets.get(self._table.get("target", ""))
        for name in self._table.get("modules", []):
            if name not in MODULES:
                raise self._mistake("modules", f"no module {name!r}. {_module_advice(name)}")
            if target is None:
                fix = f'Add the JetPack that they run, as in target = "{DEFAULT_TARGET}".'
                raise self._mistake("modules", f"there is no `target`. {fix}")
            if not target.runs_on(MODULES[name]):
                fitting = ", ".join(key for key in targets if targets[key].runs_on(MODULES[name]))
                fix = f"Give it an entry of its own, or set `target` to one of: {fitting}."
                raise self._mistake("modules", f"{name} does not run {target.name}. {fix}")

    def _check_budget(self) -> None:
        """Check that each module that has a budget of its own is among the entry's `modules`."""
        modules = self._table.get("modules", [])
        for name, limits in self._table.get("budget", {}).items():
            if not isinstance(limits, dict) or name in modules:
                continue
            if name not in MODULES:
                raise self._mistake("budget", f"no module {name!r}. {_module_advice(name)}")
            if name in self._own_keys.get(
                "budget", {}
            ):  # An inherited one may be for other entries.
                raise self._mistake("budget", f"{name} is not in `modules`. Add it there.")

    def _check_metric(self) -> None:
        """Check that a metric of the user's has exactly one bound."""
        bounds = [key for key in ("min_metric", "max_metric") if key in self._table]
        if len(bounds) > 1 or (bounds and "metric" not in self._table):
            raise self._mistake(bounds[0], 'write one bound, beside metric = "module:function".')
        if "metric" in self._table and not bounds:
            fix = "Add `min_metric` if a higher figure is better, or else `max_metric`."
            raise self._mistake("metric", f"nothing says which way is worse. {fix}")

    def _check_precision(self) -> None:
        written = self._table.get("precision", "fp32")
        supplied = "onnx" in self._table
        precisions = written if isinstance(written, list) else [written]
        if supplied and len(precisions) > 1:
            fix = "Name it, or remove `onnx`."
            raise self._mistake("precision", f"a supplied file has one precision. {fix}")
        opset = self._table.get("opset", _LEAST_INT8_OPSET)
        if "int8" in precisions and not supplied and opset < _LEAST_INT8_OPSET:
            fix = "Raise it, or remove the key."
            raise self._mistake("opset", f"INT8 needs opset 13 or later. {fix}")
        converts = any(not POLICIES[precision].exact for precision in precisions)
        if self._own_keys.get("keep_fp32") and not (converts or supplied):
            fix = 'Add precision = "fp16" or "int8".'
            raise self._mistake("keep_fp32", f"nothing is converted. {fix}")
