"""models.toml, read into entries. No path in it is looked at here."""

import re
import tomllib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from qualify.config.entry import Entry
from qualify.config.entry_rules import EntryRules, Toml
from qualify.config.keys import (
    MODEL_NAME,
    FileKeys,
)
from qualify.config.targets import load_targets
from qualify.config.text_files import NOT_UTF8, open_text
from qualify.config.validation import validate
from qualify.errors import ConfigError, suggest
from qualify.portable.judge.policy import POLICIES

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
        listed = table["precision"] if precision else []
        chosen = {"precision": precision} if precision else {}
        # A file on the command line is for the one precision that was selected.
        checked = table | chosen if "onnx" in overrides else table
        EntryRules(self.path, name, checked, self._data).check(self._targets)
        own = {axis for n in lineage for axis in self._data["models"][n].get("axes", ())}
        table |= chosen
        shared = tuple(self._data.get("defaults", {}).get("axes", {}).keys() - own)
        profile = self._targets.get(table.get("target", ""))
        return Entry(
            name=model,
            file=self.path,
            lineage=tuple(dict.fromkeys((model, *lineage))),
            family=name if precision else "",
            family_quantises=any(POLICIES[name].quantised for name in listed),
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
