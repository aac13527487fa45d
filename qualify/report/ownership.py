"""Tells what qualify wrote from what it must leave alone."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from qualify.portable.files import BundleError, changed_files, read_signoff
from qualify.portable.logs import giving_up
from qualify.report.stored import Signoff

if TYPE_CHECKING:  # `qualify verify` does without pydantic.
    from qualify.config.entry import Entry

STAGING = ".partial-[0-9]*"  # Where a run gathers its files, by its process id.


def signoff_in(folder: Path) -> Signoff:
    """The folder's sign-off, or an empty one where there is none to read."""
    if (folder / "signoff.json").exists():
        with giving_up(f"reading the sign-off in {folder}", BundleError):
            return read_signoff(folder)
    return {}


def holds_own_input(entry: Entry, folder: Path) -> bool:
    """Whether the user asked to qualify the bundle's own model, which then is theirs to keep."""
    return bool(entry.supplied and entry.supplied.resolve().is_relative_to(folder.resolve()))


def is_foreign(entry: Entry, folder: Path) -> bool:
    """Whether something other than a bundle has the model's place."""
    if not os.path.isdir(folder):
        return os.path.lexists(folder)
    names = {path.name for path in folder.glob("*")}
    if holds_own_input(entry, folder):
        names.discard("model")
    marked = "replay.pyz" in names or any(folder.glob(STAGING)) or signoff_in(folder)
    return bool(names) and not marked


def is_foreign_index(reports: Path) -> bool:
    """Whether the folder has an index.html that qualify did not write."""
    path = reports / "index.html"
    try:
        text = path.read_bytes()
    except OSError:  # There is none, or it is no readable file.
        return os.path.lexists(path)
    return not (b"<title>qualify</title>" in text and b"<h1>Models</h1>" in text)


def supplied_in_place(signoff: Signoff) -> str | None:
    """The `onnx` of a run that qualified the bundle's own model."""
    onnx = str((signoff.get("entry") or {}).get("onnx"))
    in_place = re.search(rf"{re.escape(str(signoff.get('model')))}/model(/[^/]*)?$", onnx)
    return onnx if in_place else None


def is_replaceable(bundle: Path) -> bool:
    """Whether every file is one that a run on the host wrote, and is still as it was written."""
    signoff = signoff_in(bundle)
    if not signoff or supplied_in_place(signoff):
        return False
    paths = [path for path in bundle.rglob("*") if path.is_symlink() or not path.is_dir()]
    names = {path.relative_to(bundle).as_posix() for path in paths}
    names -= {"signoff.json", "report.html"}
    listed = signoff["files"]
    return names <= listed.keys() and not changed_files(bundle, {n: listed[n] for n in names})
