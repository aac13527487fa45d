"""Finds the project's models.toml. Every pytest run loads this, so it imports little."""

from pathlib import Path

import pytest

_PROJECT_MARKS = (".git", "pyproject.toml", "pytest.ini", "pytest.toml", "setup.cfg", "tox.ini")


# Environment variables. The first has a line "path of models.toml:entry" for each entry that an
# enclosing pytest run holds. `qualify.check` sets the second for the run that it starts.
RUNNING_MODELS = "QUALIFY_RUNNING_MODELS"
CALLING_SCRIPT = "QUALIFY_CALLING_SCRIPT"


def nearest_models_file(start: Path) -> Path | None:
    """The models.toml in this folder or above it, within one project."""
    for folder in (start, *start.parents):
        if (folder / "models.toml").is_file():
            return folder / "models.toml"
        if any((folder / mark).exists() for mark in _PROJECT_MARKS):
            break
    return None


def find_models_file(config: pytest.Config) -> Path | None:
    """The nearest models.toml above the working folder, or else the one in pytest's rootdir."""
    beside_root = config.rootpath / "models.toml"
    nearest = nearest_models_file(config.invocation_params.dir)
    return nearest or (beside_root if beside_root.is_file() else None)
