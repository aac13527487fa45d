"""The command line and models.toml, resolved into what this run will do."""

import argparse
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

from qualify.cache.cache import Cache
from qualify.cases.case import Case
from qualify.config.entry import Entry
from qualify.config.models_file import ModelsFile
from qualify.devices.connection import read_destinations
from qualify.devices.session import ReplaySettings
from qualify.errors import ConfigError
from qualify.plugin.project_root import find_models_file
from qualify.portable.children import watchdog_seconds
from qualify.portable.logs import giving_up
from qualify.report.earlier import shelf_of
from qualify.report.ownership import is_foreign

# The attribute for each way of running fewer tests, and its flag.
_FILTERS = {
    "keyword": "-k",
    "markexpr": "-m",
    "deselect": "--deselect",
    "ignore": "--ignore",
    "ignore_glob": "--ignore-glob",
    "lf": "--lf",
    "stepwise": "--sw",
    "stepwise_skip": "--sw-skip",
    "case": "--case",
}
_OVERRIDES = ("checkpoint", "onnx", "target", "baseline")
# These end a run with status 0 before any test.
_LOOKING = {
    "collectonly": "--collect-only",
    "setuponly": "--setup-only",
    "setupplan": "--setup-plan",
    "showfixtures": "--fixtures",
    "show_fixtures_per_test": "--fixtures-per-test",
    "markers": "--markers",
    "cacheshow": "--cache-show",
}


class WouldBeLost(ConfigError):
    """The run would write over one of its own inputs, or over a folder that is not a bundle."""


@dataclass(frozen=True)
class Settings:
    """What one run will do. The controller and each worker work it out alike."""

    entries: dict[str, Entry]
    known_names: frozenset[str]  # Those that a `model` mark may name, selected or not.
    reports: Path
    cache: Cache
    depth: str
    seed: int
    narrowed_by: str  # A filter that was typed. One in a setting is no choice for this run.
    root: Path
    adds_suite: bool  # False if the command line names particular test files.
    saved_case: Case | None
    repeated_args: tuple[str, ...]  # The options that a rerun needs too.
    cwd: Path
    devices: list[str]  # ssh destinations.
    replay: ReplaySettings

    def shown(self, path: Path) -> str:
        """The path as a message gives it: from the working folder, if it is inside that."""
        return str(path.relative_to(self.cwd) if path.is_relative_to(self.cwd) else path)

    def rerun_command(self, model: str, case: str) -> str:
        """The command that runs one saved case again."""
        saved = self.shown(self.reports / "_failures" / f"{case}.json")
        return shlex.join(["pytest", f"--model={model}", *self.repeated_args, f"--case={saved}"])


def read_settings(config: pytest.Config, parser: pytest.Parser) -> Settings:
    """Check the options and models.toml, and make the run's settings. Raises `ConfigError`."""
    option, cwd = config.option, config.invocation_params.dir
    typed = parser.parse_known_args(config.invocation_params.args)
    _require_typed(option, typed)
    try:
        watchdog_seconds()
    except OSError as mistake:
        raise ConfigError(str(mistake)) from None

    def absolute(path: str) -> Path:
        return Path(os.path.abspath(cwd / Path(path).expanduser()))

    at_root = find_models_file(config)
    root = at_root.parent if at_root else config.rootpath
    file = ModelsFile(absolute(option.models_file) if option.models_file else root / "models.toml")
    names = file.select(option.model)
    known = set(file.names)
    # Regression cases for the project's usual models stay valid.
    if at_root and at_root != file.path:
        with giving_up(f"reading the names in {at_root}", ConfigError):
            known.update(ModelsFile(at_root).names)

    overrides = _overrides(option, file, names, absolute)
    entries = {name: file.entry(name, overrides) for name in names}
    reports = absolute(option.reports) if option.reports else root / "reports"
    if reports.exists() and not reports.is_dir():
        raise ConfigError(f"--reports: {reports} is a file. Give a folder.")
    _protect_inputs(entries, reports)
    _protect_strangers(entries, reports)

    paths_given = config.args_source == pytest.Config.ArgsSource.ARGS
    whole_project = not typed.file_or_dir or any(absolute(arg) == root for arg in typed.file_or_dir)
    if not paths_given and cwd != root and cwd.is_relative_to(root):
        # From a subfolder pytest would miss regression cases that count in the sign-off.
        found = [path for pattern in config.getini("testpaths") for path in root.glob(pattern)]
        config.args = [str(path) for path in found or [root]]
    narrowed_by = _narrowing(typed) or ("" if whole_project else "a path")
    devices = read_destinations(getattr(option, "qualify_devices", []))
    if devices and narrowed_by:
        fix = "Run the whole suite, or use `qualify replay` on a bundle."
        raise ConfigError(f"--device needs a qualified bundle, which {narrowed_by} prevents. {fix}")
    replay = ReplaySettings()
    if devices:
        replay = ReplaySettings(python=option.device_python, keep=option.keep_on_device)
    return Settings(
        entries=entries,
        known_names=frozenset(known),
        reports=reports,
        cache=Cache(),
        depth=option.depth,
        seed=_seed(option),
        root=root,
        narrowed_by=narrowed_by,
        adds_suite=whole_project,
        saved_case=Case.load(absolute(option.case)) if option.case else None,
        repeated_args=_repeated_args(option),
        cwd=cwd,
        devices=devices,
        replay=replay,
    )


def _seed(option: argparse.Namespace) -> int:
    if option.sweep_seed is not None:
        return int(option.sweep_seed)
    text = str(getattr(option, "hypothesis_seed", ""))
    return int(text) if text.isdecimal() else 0


def _repeated_args(option: argparse.Namespace) -> tuple[str, ...]:
    keys = ("models_file", "reports", "checkpoint", "onnx", "target")
    values = {key.replace("_", "-"): getattr(option, key) for key in keys}
    return tuple(f"--{flag}={value}" for flag, value in values.items() if value)


def _require_typed(option: argparse.Namespace, typed: argparse.Namespace) -> None:
    """Refuse an option that runs no tests, if it comes from a setting and was not typed."""
    for name, flag in _LOOKING.items():
        was_typed = getattr(typed, name, None) or vars(typed).get("setupplan")
        if getattr(option, name, None) and not was_typed:
            where = "addopts or PYTEST_ADDOPTS"
            raise ConfigError(f"{flag} is in {where}, so no test would run. Remove it.")


def _overrides(
    option: argparse.Namespace, file: ModelsFile, names: list[str], absolute: Callable[[str], Path]
) -> dict[str, str]:
    """The keys that the command line sets for the one selected model."""
    overrides = {
        key: getattr(option, key) for key in _OVERRIDES if getattr(option, key) is not None
    }
    for key in [*overrides, "case"] if option.case else overrides:
        selected = set(names)
        if key not in ("onnx", "case"):  # All precisions of one entry can share the other keys.
            selected = {file.entry(name).family or name for name in names}
        if len(selected) != 1:
            fix = f"Add --model NAME, such as --model {shlex.quote(min(names, default='NAME'))}."
            raise ConfigError(f"--{key} is for one model, but {len(names)} are selected. {fix}")
        if not getattr(option, key):
            raise ConfigError(f"--{key} is empty. Give it a value, or leave it out.")
    if "onnx" in overrides and not absolute(option.onnx).exists():
        raise ConfigError(f"--onnx: {absolute(option.onnx)} is not a file. Give the .onnx file.")
    for key in overrides.keys() - {"target"}:
        path, project = absolute(overrides[key]), file.path.parent
        if key == "baseline" or path.exists():  # Or else it is a hub id.
            # As the file would write it, because the sign-off records the entry. A relative path
            # that starts with ~ would be read as a home folder.
            inside = path.is_relative_to(project) and os.sep + "~" not in str(path)
            overrides[key] = str(path.relative_to(project) if inside else path)
    return overrides


def only_looks(option: argparse.Namespace) -> bool:
    """Whether the options only list things, as --collect-only does, and run no test."""
    return any(getattr(option, name, None) for name in (*_LOOKING, "help", "version"))


def is_full_run(typed: argparse.Namespace) -> bool:
    """Whether the typed options run every test of the selected models."""
    return not (only_looks(typed) or _narrowing(typed) or set(typed.file_or_dir) - {"."})


def _narrowing(typed: argparse.Namespace) -> str:
    """The first typed option that leaves tests out, or an empty string."""
    flags = (flag for name, flag in _FILTERS.items() if getattr(typed, name, None))
    return next(flags, "--depth smoke" if typed.depth == "smoke" else "")


def _protect_strangers(entries: dict[str, Entry], reports: Path) -> None:
    """Refuse to run if a model's folder in `reports` holds something other than a bundle."""
    for name, entry in entries.items():
        if is_foreign(entry, reports / name):
            raise WouldBeLost(
                f"{reports / name} is not a bundle of qualify's, so nothing was changed. "
                "Move it elsewhere, or pass another --reports."
            )


def _protect_inputs(entries: dict[str, Entry], reports: Path) -> None:
    """Refuse to run if an entry's input lies in a folder that the run rewrites."""
    bundles = [reports / name for name in entries]
    rewritten = [folder.resolve() for folder in (*bundles, *map(shelf_of, bundles))]
    for entry in entries.values():
        samples, calibration = entry.samples, entry.calibration
        inputs = {
            "checkpoint": entry.checkpoint,
            "onnx": entry.onnx,
            "baseline": entry.baseline,
            "tokenizer": entry.tokenizer,
            "samples": samples.path if samples else None,
            "samples.masks": (samples.masks or samples.annotations) if samples else None,
            "calibration": calibration.path if calibration else None,
        }
        for key, value in inputs.items():
            path = entry.path(value).resolve() if value else reports
            for folder in rewritten:
                in_place = key == "onnx" and path in (folder / "model", folder / "model/model.onnx")
                if path.is_relative_to(folder) and not in_place and path.exists():
                    raise WouldBeLost(
                        f"{entry.where(key)}: {path} is inside {folder}, which this run rewrites. "
                        "Move it elsewhere, or pass another --reports."
                    )
