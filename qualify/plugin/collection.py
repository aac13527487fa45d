"""Adds the standard tests, and gives each test that uses `export` its models."""

import os
import re
from collections.abc import Generator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pytest

from qualify.config.entry import Entry
from qualify.errors import suggest
from qualify.plugin.lost_tests import WrittenTest, tests_in, written_tests
from qualify.plugin.project_root import CALLING_SCRIPT
from qualify.plugin.settings import Settings
from qualify.plugin.transport import Collected, Link

SUITE = Path(__file__).parents[1] / "suite"
# Cheap checks first, so that a broken file is told of early.
_MODULES = (
    "export",
    "checkpoint",
    "checker",
    "signature",
    "target",
    "parity",
    "argmax",
    "quality",
    "boundaries",
    "regimes",
    "loop",
    "sweep",
    "modes",
    "whole",
    "engine",  # The builder has been at work since the first test.
)


def _parameters(item: pytest.Item) -> Any:
    return getattr(getattr(item, "callspec", None), "params", {})


def model_of(item: pytest.Item) -> str | None:
    """The name of the model that a test runs for, or None for any other test."""
    return _parameters(item).get("qualify_entry")


def _uses_export(path: Path) -> bool:
    """Whether a function in the file takes one of qualify's fixtures, judged by its text."""
    return path.is_file() and bool(
        re.search(rb"def \w+\([^)]*\b(export\b|qualify_)", path.read_bytes())
    )


def _is_marked(entry: Entry, patterns: list[str]) -> bool:
    """Whether a pattern matches the entry's name, or that of an entry which it extends."""
    return any(fnmatchcase(name, pattern) for name in entry.lineage for pattern in patterns)


class _SuiteModule(pytest.Module):
    def funcnamefilter(self, name: str) -> bool:
        return name.startswith("test_")  # Whatever the project's python_functions says.


class Collection:
    """The hooks of pytest's collection.

    It also tells the controller which tests each model should get, and the gaps: reasons why
    some may be missing. A model with a gap cannot qualify.
    """

    def __init__(self, settings: Settings, link: Link) -> None:
        self._settings = settings
        self._link = link
        self._calling_script = os.environ.get(CALLING_SCRIPT)
        self._unknown: list[str] = []  # An error for each mark that names no model.
        self._expected: dict[str, str] = {}  # Test id -> model.
        self._gaps: list[str] = []
        self._written: list[WrittenTest] | None = None
        self._collected: set[tuple[Path, str]] = set()

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        if str(collection_path) == self._calling_script and not _uses_export(collection_path):
            return True  # Importing it would call qualify.check again.
        in_suite = collection_path.is_relative_to(SUITE)
        unwanted = self._settings.adds_suite or collection_path.name == "test_saved_case.py"
        return (in_suite and unwanted) or None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed:
            if self._settings.saved_case:
                report.result[:] = self._suite(collector, ("saved_case",))
            elif self._settings.adds_suite:
                report.result[:0] = self._suite(collector, _MODULES)
        elif report.failed:
            self._gaps.append(f"{report.nodeid} could not be collected")
        elif report.skipped and _uses_export(collector.path):
            self._gaps.append(f"{report.nodeid} was skipped")
        return report

    @staticmethod
    def _suite(session: pytest.Session, names: tuple[str, ...]) -> list[pytest.Module]:
        # Explicit ids stay the same wherever the package is installed.
        return [
            _SuiteModule.from_parent(
                session, path=SUITE / f"test_{name}.py", nodeid=f"qualify/suite/test_{name}.py"
            )
            for name in names
        ]

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Parametrise a test over the selected models that its `model` marks match."""
        marks = list(metafunc.definition.iter_markers("model"))
        if marks and "qualify_entry" not in metafunc.fixturenames:
            metafunc.fixturenames.append("qualify_entry")
        if "qualify_entry" not in metafunc.fixturenames:
            return
        patterns = [str(name) for mark in marks for name in mark.args or ("",)]
        known = self._settings.known_names
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in known):
                where = f"{metafunc.definition.nodeid}: @pytest.mark.model"
                self._unknown.append(f"{where}: no model {pattern!r}. {suggest(pattern, known)}")
        entries = self._settings.entries.values()
        names = [entry.name for entry in entries if _is_marked(entry, patterns or ["*"])]
        # With no model the test is dropped below; an empty list would leave a skip behind.
        metafunc.parametrize("qualify_entry", names or [None], indirect=True, scope="session")

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Note each test before any filter or plugin can drop it."""
        classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
        written = "::".join([*classes, getattr(item, "originalname", item.name)])
        self._collected.add((item.path.resolve(), written))
        if name := model_of(item):
            self._expected[item.nodeid] = name

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        """Drop the tests that have no selected model, and keep each model's tests together."""
        if self._unknown:
            raise pytest.UsageError(*self._unknown)
        items[:] = [
            item for item in items if _parameters(item).get("qualify_entry", "") is not None
        ]
        if self._calling_script:  # qualify.check asks about a model, and not the project's tests.
            items[:] = filter(model_of, items)
        yield
        order = {name: at for at, name in enumerate(self._settings.entries)}
        items.sort(key=lambda item: order.get(model_of(item) or "", len(order)))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        gaps = {
            name: self._gaps or self._lost(name, session.config) for name in self._settings.entries
        }
        self._link("", Collected(self._expected, gaps), b"")

    def _lost(self, model: str, config: pytest.Config) -> list[str]:
        """The model's tests that are written, but that a setting or a hook kept from pytest."""
        settings = self._settings
        if settings.narrowed_by:
            return []
        if self._written is None:
            standard = (SUITE / f"test_{name}.py" for name in _MODULES)
            own = written_tests(settings.root, config.getini("python_files"))
            self._written = [*(test for file in standard for test in tests_in(file, {})), *own]
        lost = [
            f"{settings.shown(test.path)}::{test.name}"
            for test in self._written
            if (test.path.resolve(), test.name) not in self._collected
            and _is_marked(settings.entries[model], test.models)
        ]
        advice = "Look at addopts, testpaths, norecursedirs, PYTEST_ADDOPTS and conftest.py"
        more = f" and {len(lost) - 1} more" if lost[1:] else ""
        return [f"pytest did not collect {lost[0]}{more}. {advice}"] if lost else []
