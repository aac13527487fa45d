"""Finds the project's models.toml. Every pytest run loads this, so it imports little."""

from pathlib import Path

import pytest

_PROJECT_MARKS = (".git", "pyproject.toml", "pytest.ini", "pytest.toml", "setup.cfg", "tox.ini")


def find_models_file(config: pytest.Config) -> Path | None:
    start = config.invocation_params.dir
    for folder in (start, *start.parents):
        if (folder / "models.toml").is_file():
            return folder / "models.toml"
        if any((folder / mark).exists() for mark in _PROJECT_MARKS):
            break
    beside_root = config.rootpath / "models.toml"
    return beside_root if beside_root.is_file() else None
