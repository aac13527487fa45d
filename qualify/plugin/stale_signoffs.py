"""A full run that stops before it has its settings still takes back its models' sign-offs."""

import os
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from qualify.config.entry import Entry
from qualify.config.models_file import read_toml
from qualify.errors import ConfigError
from qualify.plugin.project_root import find_models_file
from qualify.plugin.settings import is_full_run
from qualify.portable.junit import printable
from qualify.portable.logs import giving_up
from qualify.report.ledger import Ledger
from qualify.report.ownership import signoff_in, supplied_in_place
from qualify.report.publishing import begin
from qualify.report.reservation import reserve


def withdraw(config: pytest.Config, parser: pytest.Parser, args: Sequence[str]) -> None:
    """Replace the selected models' sign-offs by `incomplete` ones, going only by `args`."""
    typed = parser.parse_known_args(config.invocation_params.args)
    if hasattr(config, "workerinput") or not is_full_run(typed):
        return
    option, cwd = parser.parse_known_args(args), config.invocation_params.dir
    at_root = find_models_file(config)
    root = at_root.parent if at_root else config.rootpath
    file = cwd / option.models_file if option.models_file else root / "models.toml"
    reports = cwd / Path(option.reports).expanduser() if option.reports else root / "reports"
    names = [path.parent.name for path in reports.glob("*/signoff.json")]
    names = [name for name in names if signoff_in(reports / name)]
    patterns = ",".join(option.model or _default_selection(file, names)).split(",")
    for name in names:
        signoff = signoff_in(reports / name)
        family = signoff.get("family", name)
        if not _is_selected([name, family], patterns):
            continue
        # A model that is qualified in place stays there, for the corrected command.
        onnx = str(cwd / option.onnx) if option.onnx else supplied_in_place(signoff)
        entry = Entry(name=name, file=file, onnx=onnx, family="" if family == name else family)
        ledger = Ledger(entry, reports / name, option.depth, 0)
        with giving_up(f"taking back {name}'s sign-off", ConfigError), reserve(ledger.folder, ""):
            begin(ledger, "the run stopped before its tests")
        if ledger.aside:
            place = os.path.relpath(ledger.aside, cwd)
            print(printable(f"{name}: moved the last bundle to {place}"), file=sys.stderr)


def _is_selected(names: list[str], patterns: list[str]) -> bool:
    globs = ["*" if pattern.strip() == "all" else pattern.strip() for pattern in patterns]
    return any(fnmatchcase(name, glob) for glob in globs for name in names)


def _default_selection(file: Path, signed: list[str]) -> list[str]:
    """The models that run without --model. If the file cannot say, only a sole one is certain."""
    with giving_up(f"reading the selection in {file}", ConfigError, TypeError, KeyError):
        data = read_toml(file)
        return list(map(str, data.get("select") or data["models"]))
    return signed if len(signed) == 1 and file.is_file() else []
