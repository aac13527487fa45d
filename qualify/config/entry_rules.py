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


def check_options(task: type[Task], options: Toml, file: Path, name: str) -> None:
    if task.option_types is not None:
        fields: Any = {key: (kind, None) for key, kind in task.option_types.items()}
        keys = create_model("Options", __base__=Keys, **fields)
        validate(options, keys, file, ("models", name, "options"))


def _module_advice(name: str) -> str:
    """A name often lacks only the memory, and then all the sizes are offered."""
    sizes = [known for known in MODULES if known.startswith(f"{name}-")]
    return f"Write {' or '.join(sizes)}." if sizes else suggest(name, MODULES)


class EntryRules:
    def __init__(self, file: Path, name: str, table: Toml, data: Toml) -> None:
        """`table` has the entry's keys with all that it inherits, and `data` is the whole file."""
        self._file, self._name, self._table = file, name, table
        self._own, self._defaults = data["models"][name], data.get("defaults", {})

    def check(self, targets: dict[str, Target]) -> None:
        """Defaults that are meant for other tasks are taken out of the table."""
        self._ranges()
        if "onnx" not in self._table or {"checkpoint", "task"} & self._table.keys():
            self._model()
        self._target(targets)
        self._modules(targets)
        self._metric()
        self._precision()

    def _model(self) -> None:
        if "checkpoint" not in self._table:
            raise self._mistake("checkpoint", 'missing. Add checkpoint = "a hub id or a folder".')
        if "task" not in self._table:
            raise self._mistake("task", f"missing. Add one of: {', '.join(TASKS)}.")
        if (task := self._table["task"]) in TASKS:
            self._built_in(task)
        elif not re.fullmatch(IMPORTED, task):
            advice = f'{suggest(task, TASKS)} Your own is written "module:Class".'
            raise self._mistake("task", f"unknown task {task!r}. {advice}")

    def _mistake(self, key: str, problem: str) -> ConfigError:
        return ConfigError(f"{self._file}: models.{self._name}.{key}: {problem}")

    def _ranges(self) -> None:
        for name, written in self._table.get("axes", {}).items():
            axis, key = Axis.of(written), f"axes.{name}"
            low, high, step = axis.low, axis.high, axis.step
            if low > high:
                raise self._mistake(key, f"the range is reversed. Write [{high}, {low}].")
            if high > (most := AXIS_LIMITS.get(name, OTHER_AXIS_LIMIT)):
                raise self._mistake(key, f"must be at most {most:,}, not {high}.")
            if (last := axis.sizes[-1]) != high:
                fix = f"Write max = {last} or {last + step}."
                raise self._mistake(key, f"steps of {step} from {low} miss {high}. {fix}")

    def _built_in(self, name: str) -> None:
        table, task, axes = self._table, TASKS[name], self._table.get("axes", {})
        check_options(task, table.get("options", {}), self._file, self._name)
        own = ["min_accuracy", "min_metric", "max_metric", *task.gates]
        for key in [key for key in GATES if key in table and key not in own]:
            if key not in self._defaults:
                advice = " or ".join(task.gates) or "a `metric` of your own"
                raise self._mistake(key, f"{name} is not scored by that. Use {advice}.")
            del table[key]
        for axis in [axis for axis in axes if axis not in task.axes and task.knows_its_names]:
            if axis not in self._defaults.get("axes", {}):
                advice = suggest(axis, task.axes)
                raise self._mistake("axes", f"{name} has no axis {axis!r}. {advice}")
            del axes[axis]

    def _target(self, targets: dict[str, Target]) -> None:
        if (name := self._table.get("target")) is None:
            return
        if name not in targets:
            raise self._mistake("target", f"no target {name!r}. {suggest(name, targets)}")
        if self._table.get("engine") != "fp16":
            return
        if (target := targets[name]).provider != "tensorrt":
            raise self._mistake("engine", f"{name} builds no engine. Remove the key.")
        if not target.before("11.0"):
            fix = 'Write precision = "fp16" and engine = "typed".'
            raise self._mistake("engine", f"TensorRT {target.tensorrt} has no --fp16 flag. {fix}")

    def _modules(self, targets: dict[str, Target]) -> None:
        names, target = self._table.get("modules", []), targets.get(self._table.get("target", ""))
        for name in names:
            if name not in MODULES:
                raise self._mistake("modules", f"no module {name!r}. {_module_advice(name)}")
            if target is None:
                fix = f'Add the JetPack that they run, as in target = "{DEFAULT_TARGET}".'
                raise self._mistake("modules", f"there is no `target`. {fix}")
            if not target.runs_on(MODULES[name]):
                own = ", ".join(key for key in targets if targets[key].runs_on(MODULES[name]))
                fix = f"Give it an entry of its own, or set `target` to one of: {own}."
                raise self._mistake("modules", f"{name} does not run {target.name}. {fix}")
        for name, limits in self._table.get("budget", {}).items():
            if not isinstance(limits, dict) or name in names:
                continue
            if name not in MODULES:
                raise self._mistake("budget", f"no module {name!r}. {_module_advice(name)}")
            if name in self._own.get("budget", {}):  # An inherited one may be for other entries.
                raise self._mistake("budget", f"{name} is not in `modules`. Add it there.")

    def _metric(self) -> None:
        bounds = [key for key in ("min_metric", "max_metric") if key in self._table]
        if bounds[1:] or (bounds and "metric" not in self._table):
            raise self._mistake(bounds[0], 'write one bound, beside metric = "module:function".')
        if "metric" in self._table and not bounds:
            fix = "Add `min_metric` if a higher figure is better, or else `max_metric`."
            raise self._mistake("metric", f"nothing says which way is worse. {fix}")

    def _precision(self) -> None:
        written, supplied = self._table.get("precision", "fp32"), "onnx" in self._table
        precisions = written if isinstance(written, list) else [written]
        if supplied and precisions[1:]:
            fix = "Name it, or remove `onnx`."
            raise self._mistake("precision", f"a supplied file has one precision. {fix}")
        if "int8" in precisions and not supplied and self._table.get("opset", 13) < 13:
            fix = "Raise it, or remove the key."
            raise self._mistake("opset", f"INT8 needs opset 13 or later. {fix}")
        converts = any(not POLICIES[precision].exact for precision in precisions)
        if self._own.get("keep_fp32") and not (converts or supplied):
            fix = 'Add precision = "fp16" or "int8".'
            raise self._mistake("keep_fp32", f"nothing is converted. {fix}")
