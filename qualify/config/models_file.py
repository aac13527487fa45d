"""Reads models.toml into entries. No path in it is looked at here.

An entry's keys are laid over those of the entries that it `extends`, and those over [defaults].
An entry usually makes one model of the same name. One called `bert` with
`precision = ["fp16", "int8"]` makes two, `bert-fp16` and `bert-int8`.
"""

import re
import tomllib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from qualify.config.entry import Entry
from qualify.config.entry_rules import EntryRules, Toml
from qualify.config.keys import MODEL_NAME, FileKeys
from qualify.config.targets import load_targets
from qualify.config.text_files import NOT_UTF8, open_text
from qualify.config.validation import validate
from qualify.errors import ConfigError, suggest
from qualify.portable.judge.policy import POLICIES

# These tables are merged with the inherited ones, key by key. Any other value replaces them.
_MERGED = ("axes", "tolerance", "options", "names", "budget")
# These describe the entry's own checkpoint, so they are dropped when --checkpoint gives another.
_ABOUT_THE_CHECKPOINT = ("revision", "untrained", "unused")
_MOST_SHOWN_LETTERS = 120  # Of a line that is not TOML.


def read_toml(path: Path) -> Toml:
    """Return what a TOML file holds. Raises `ConfigError`, with a fix, if it cannot be read."""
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
        shown = lines[number - 1].strip()[:_MOST_SHOWN_LETTERS]
        raise ConfigError(f"{path}: not valid TOML: {error}. Mend line {number}: {shown}") from None


def check_name(name: str, others: Iterable[str], where: str) -> None:
    """Raise `ConfigError` unless a model's name can name a folder beside those of the `others`."""
    if not re.fullmatch(MODEL_NAME, name) or name.lower() in ("all", "index.html", "readme.md"):
        raise ConfigError(
            f"{where}: {name!r} cannot name a model, because it names a folder in reports/. "
            "Use letters, digits, '.', '_' and '-', and not the word 'all'."
        )
    if any(other != name and other.lower() == name.lower() for other in others):
        raise ConfigError(f"{where}: {name!r} differs from another name only in case. Rename one.")


class ModelsFile:
    """One models.toml, all of which is checked as it is read.

    Attributes:
        path: Where the file is.
        models: The names of the models, in the file's order.
        names: The names that can be selected, which are those of the entries and of the models.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._data = read_toml(path)
        keys = validate(self._data, FileKeys, path)
        self._entry_names = list(keys.models)
        if not self._entry_names:
            raise ConfigError(f"{path}: no models. Add a [models.NAME] table.")
        self._targets = load_targets(keys.targets, path)
        self._origins = self._origins_of_models()
        self.models = list(self._origins)
        self.names = list(dict.fromkeys([*self._entry_names, *self.models]))
        for name in self.names:
            check_name(name, self.names, f"{path}: models")
        for name in self.models:
            self.entry(name)  # A mistake in any entry is reported, whichever are selected.
        self._default_selection = self._matching(keys.select, f"{path}: select")

    def _origins_of_models(self) -> dict[str, tuple[str, str]]:
        """Return each model's entry, and its precision. That is empty if there is no list."""
        origins = {}
        for name in self._entry_names:
            precisions = self._table(name).get("precision")
            if not isinstance(precisions, list):
                origins[name] = (name, "")
                continue
            for precision in precisions:
                model = f"{name}-{precision}"
                if model in self._entry_names:
                    problem = f"it makes a model {model!r}, and an entry has that name. Rename one"
                    raise ConfigError(f"{self.path}: models.{name}.precision: {problem}.")
                origins[model] = (name, precision)
        return origins

    def select(self, patterns: list[str]) -> list[str]:
        """Return the models that --model names, or without it those of the file's `select`."""
        if not patterns:
            return self._default_selection
        return self._matching(patterns, f"--model: {self.path}")

    def _matching(self, patterns: list[str], where: str) -> list[str]:
        """Return the models that match, in the file's order. Commas may part several patterns."""
        chosen: set[str] = set()
        for written in ",".join(patterns).split(","):
            pattern = written.strip()
            if not pattern:
                continue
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
        """Return an entry's keys, over those of the entries that it extends and the defaults."""
        table: Toml = {}
        entries = [self._data["models"][ancestor] for ancestor in reversed(self._lineage(name))]
        for layer in (self._data.get("defaults", {}), *entries):
            merged = {key: table.get(key, {}) | layer[key] for key in _MERGED if key in layer}
            table |= layer | merged
        table.pop("extends", None)
        return table

    def entry(self, model: str, overrides: Toml | None = None) -> Entry:
        """Return one model's checked `Entry`. `overrides` are keys from the command line."""
        name, precision = self._origins[model]
        lineage = self._lineage(name)
        overrides = overrides or {}
        table = self._overridden(self._table(name), overrides)
        family_precisions = table["precision"] if precision else []
        own_precision = {"precision": precision} if precision else {}
        if "onnx" in overrides:  # That file is for the one precision that was selected.
            table |= own_precision
        EntryRules(self.path, name, table, self._data).check(self._targets)
        table |= own_precision
        return Entry(
            name=model,
            file=self.path,
            lineage=tuple(dict.fromkeys((model, *lineage))),
            family=name if precision else "",
            family_quantises=any(POLICIES[listed].quantised for listed in family_precisions),
            profile=self._targets.get(table.get("target", "")),
            default_axes=self._axes_only_in_defaults(lineage),
            **table,
        )

    def _overridden(self, table: Toml, overrides: Toml) -> Toml:
        """Return an entry's keys with those of the command line laid over them."""
        if "checkpoint" in overrides:
            table = {key: table[key] for key in table if key not in _ABOUT_THE_CHECKPOINT}
        table = table | overrides
        if "target" in overrides and table["target"] not in self._targets:
            advice = suggest(table["target"], self._targets)
            raise ConfigError(f"--target: no target {table['target']!r}. {advice}")
        return table

    def _axes_only_in_defaults(self, lineage: tuple[str, ...]) -> tuple[str, ...]:
        """Return the axes that [defaults] gives a range, and none of these entries does."""
        in_entries = {
            axis for name in lineage for axis in self._data["models"][name].get("axes", ())
        }
        in_defaults = self._data.get("defaults", {}).get("axes", {})
        return tuple(in_defaults.keys() - in_entries)

    def _lineage(self, name: str) -> tuple[str, ...]:
        """Return the names of an entry, of the entry that it extends, and so on."""
        chain = [name]
        while parent := self._data["models"][chain[-1]].get("extends"):
            where = f"{self.path}: models.{chain[-1]}.extends"
            if parent in chain:
                cycle = " -> ".join([*chain, parent])
                raise ConfigError(f"{where}: {cycle} is a cycle. Remove one link.")
            if parent not in self._entry_names:
                advice = suggest(parent, self._entry_names)
                raise ConfigError(f"{where}: no model {parent!r}. {advice}")
            chain.append(parent)
        return tuple(chain)
