"""models.toml, read into entries. No path in it is looked at here."""

import re
import tomllib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import create_model

from qualify.config.entry import Entry
from qualify.config.keys import (
    AXIS_LIMITS,
    GATES,
    IMPORTED,
    MODEL_NAME,
    OTHER_AXIS_LIMIT,
    TASKS,
    FileKeys,
)
from qualify.config.targets import load_targets
from qualify.config.text_files import NOT_UTF8, open_text
from qualify.config.validation import Keys, validate
from qualify.errors import ConfigError, suggest
from qualify.portable.judge.policy import POLICIES
from qualify.task import Axis, Task

Toml = dict[str, Any]

_MERGED = ("axes", "tolerance", "options", "names", "budget")


def read_toml(path: Path) -> Toml:
    try:
        with open_text(path) as stream:
            text = stream.read()
        return tomllib.loads(text)
    except OSError as error:
        advice = "Create one with `qualify init CHECKPOINT`, or pass --models-file."
        raise ConfigError(f"{path}: {error.strerror}. {advice}") from None
    except UnicodeError:
        raise ConfigError(f"{path} {NOT_UTF8}") from None
    except tomllib.TOMLDecodeError as error:
        lines = text.rstrip().split("\n")
        match = re.search(r"line (\d+)", str(error))
        number = min(int(match[1]), len(lines)) if match else len(lines)
        shown = lines[number - 1].strip()[:120]
        raise ConfigError(f"{path}: not valid TOML: {error}. Mend line {number}: {shown}") from None


def check_name(name: str, others: Iterable[str], where: str) -> None:
    if not re.fullmatch(MODEL_NAME, name) or name.lower() in ("all", "index.html", "readme.md"):
        raise ConfigError(
            f"{where}: {name!r} cannot name a model, because it names a folder in reports/. "
            "Use letters, digits, '.', '_' and '-', and not the word 'all'."
        )
    if any(other != name and other.lower() == name.lower() for other in others):
        raise ConfigError(f"{where}: {name!r} differs from another name only in case. Rename one.")


def check_options(task: type[Task], options: Toml, file: Path, name: str) -> None:
    if task.option_types is not None:
        fields: Any = {key: (kind, None) for key, kind in task.option_types.items()}
        keys = create_model("Options", __base__=Keys, **fields)
        validate(options, keys, file, ("models", name, "options"))


class ModelsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._data = read_toml(path)
        keys = validate(self._data, FileKeys, path)
        self._written = list(keys.models)
        if not self._written:
            raise ConfigError(f"{path}: no models. Add a [models.NAME] table.")
        self._targets = load_targets(keys.targets, path)
        self._origins: dict[str, tuple[str, str]] = {}  # Model -> its entry, and listed precision.
        for name in self._written:
            listed = self._table(name).get("precision")
            for precision in dict.fromkeys(listed) if isinstance(listed, list) else [""]:
                model = f"{name}-{precision}" if precision else name
                if precision and model in self._written:
                    problem = f"it makes a model {model!r}, and an entry has that name. Rename one"
                    raise ConfigError(f"{path}: models.{name}.precision: {problem}.")
                self._origins[model] = name, precision
        self.models = list(self._origins)
        self.names = list(dict.fromkeys([*self._written, *self.models]))
        for name in self.names:
            check_name(name, self.names, f"{path}: models")
        for name in self.models:
            self.entry(name)
        self._default = self._matching(keys.select, f"{path}: select")

    def select(self, patterns: list[str]) -> list[str]:
        return self._matching(patterns, f"--model: {self.path}") if patterns else self._default

    def _matching(self, patterns: list[str], where: str) -> list[str]:
        chosen: set[str] = set()
        for pattern in filter(None, map(str.strip, ",".join(patterns).split(","))):
            matches = {
                model
                for model, (name, _) in self._origins.items()
                if pattern == "all" or fnmatchcase(model, pattern) or fnmatchcase(name, pattern)
            }
            if not matches:
                raise ConfigError(f"{where}: no model {pattern!r}. {suggest(pattern, self.names)}")
            chosen |= matches
        if not chosen:
            raise ConfigError(f"{where}: no model is named. Choose from: {', '.join(self.names)}.")
        return [name for name in self.models if name in chosen]

    def _table(self, name: str) -> Toml:
        """The entry's keys, over those of the entries that it extends and the defaults."""
        table: Toml = {}
        entries = [self._data["models"][ancestor] for ancestor in reversed(self._lineage(name))]
        for layer in (self._data.get("defaults", {}), *entries):
            merged = {key: table.get(key, {}) | layer[key] for key in _MERGED if key in layer}
            table |= layer | merged
        table.pop("extends", None)
        return table

    def entry(self, model: str, overrides: Toml | None = None) -> Entry:
        name, precision = self._origins[model]
        lineage, table, overrides = self._lineage(name), self._table(name), overrides or {}
        if "checkpoint" in overrides:
            table = {
                key: table[key] for key in table if key not in ("revision", "untrained", "unused")
            }
        table |= overrides
        if "target" in overrides and table["target"] not in self._targets:
            advice = suggest(table["target"], self._targets)
            raise ConfigError(f"--target: no target {table['target']!r}. {advice}")
        self._check(name, table)
        own = {axis for n in lineage for axis in self._data["models"][n].get("axes", ())}
        listed = table["precision"] if precision else []
        table |= {"precision": precision} if precision else {}
        shared = tuple(self._data.get("defaults", {}).get("axes", {}).keys() - own)
        profile = self._targets.get(table.get("target", ""))
        return Entry(
            name=model,
            file=self.path,
            lineage=tuple(dict.fromkeys((model, *lineage))),
            family=name if precision else "",
            family_converts=bool({*listed} - {"fp32"}),
            profile=profile,
            default_axes=shared,
            **table,
        )

    def _lineage(self, name: str) -> tuple[str, ...]:
        chain = [name]
        while parent := self._data["models"][chain[-1]].get("extends"):
            where = f"{self.path}: models.{chain[-1]}.extends"
            if parent in chain:
                cycle = " -> ".join([*chain, parent])
                raise ConfigError(f"{where}: {cycle} is a cycle. Remove one link.")
            if parent not in self._written:
                raise ConfigError(f"{where}: no model {parent!r}. {suggest(parent, self._written)}")
            chain.append(parent)
        return tuple(chain)

    def _check(self, name: str, table: Toml) -> None:
        """The rules that a schema cannot state, because they span keys."""

        def mistake(key: str, problem: str) -> ConfigError:
            return ConfigError(f"{self.path}: models.{name}.{key}: {problem}")

        if "checkpoint" not in table:
            raise mistake("checkpoint", 'missing. Add checkpoint = "a hub id or a folder".')
        if "task" not in table:
            raise mistake("task", f"missing. Add one of: {', '.join(TASKS)}.")
        task, axes = table["task"], table.get("axes", {})
        for axis, given in zip(axes, map(Axis.of, axes.values())):
            low, high = given.low, given.high
            if low > high:
                raise mistake(f"axes.{axis}", f"the range is reversed. Write [{high}, {low}].")
            if high > (most := AXIS_LIMITS.get(axis, OTHER_AXIS_LIMIT)):
                raise mistake(f"axes.{axis}", f"must be at most {most:,}, not {high}.")
            if (last := given.sizes[-1]) != high:
                fix = f"Write max = {last} or {last + given.step}."
                raise mistake(
                    f"axes.{axis}", f"steps of {given.step} from {low} miss {high}. {fix}"
                )
        if task in TASKS:
            check_options(TASKS[task], table.get("options", {}), self.path, name)
            own = ["min_accuracy", "min_metric", "max_metric", *TASKS[task].gates]
            for key in [key for key in GATES if key in table and key not in own]:
                if key not in self._data.get("defaults", {}):
                    advice = " or ".join(TASKS[task].gates) or "a `metric` of your own"
                    raise mistake(key, f"{task} is not scored by that. Use {advice}.")
                del table[key]  # A default meant for other tasks.
            known = TASKS[task].axes
            for axis in [axis for axis in axes if axis not in known]:
                if axis not in self._data.get("defaults", {}).get("axes", {}):
                    raise mistake("axes", f"{task} has no axis {axis!r}. {suggest(axis, known)}")
                del axes[axis]  # A default meant for other tasks.
        elif not re.fullmatch(IMPORTED, task):
            advice = f'{suggest(task, TASKS)} Your own is written "module:Class".'
            raise mistake("task", f"unknown task {task!r}. {advice}")
        if "target" in table and table["target"] not in self._targets:
            advice = suggest(table["target"], self._targets)
            raise mistake("target", f"no target {table['target']!r}. {advice}")
        target = self._targets.get(table.get("target", ""))
        if target and table.get("engine") == "fp16":
            if target.provider != "tensorrt":
                raise mistake("engine", f"{target.name} builds no engine. Remove the key.")
            if not target.before("11.0"):
                fix = 'Write precision = "fp16" and engine = "typed".'
                raise mistake("engine", f"TensorRT {target.tensorrt} has no --fp16 flag. {fix}")
        bounds = [key for key in ("min_metric", "max_metric") if key in table]
        if bounds[1:] or (bounds and "metric" not in table):
            raise mistake(bounds[0], 'write one bound, beside metric = "module:function".')
        if "metric" in table and not bounds:
            fix = "Add `min_metric` if a higher figure is better, or else `max_metric`."
            raise mistake("metric", f"nothing says which way is worse. {fix}")
        written = table.get("precision", "fp32")
        precisions = written if isinstance(written, list) else [written]
        if "onnx" in table and precisions[1:]:
            raise mistake(
                "precision", "a supplied file has one precision. Name it, or remove `onnx`."
            )
        if "int8" in precisions and "onnx" not in table and table.get("opset", 13) < 13:
            raise mistake("opset", "INT8 needs opset 13 or later. Raise it, or remove the key.")
        converts = any(not POLICIES[precision].exact for precision in precisions)
        if self._data["models"][name].get("keep_fp32") and not (converts or "onnx" in table):
            raise mistake("keep_fp32", 'nothing is converted. Add precision = "fp16" or "int8".')
