"""Finds the project's regression tests by reading its source, without importing it.

A setting such as `testpaths` can hide a test from pytest, and a model must not qualify without
one of its tests. So what pytest collected is compared with what is found here.
"""

import ast
import os
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from qualify.portable.logs import log_giving_up

_OURS = re.compile(r"export|qualify_(entry|reference|file|plan)")
_NOT_THE_PROJECTS = (".*", "__pycache__", "node_modules", "site-packages")
_BUILT = ("build", "dist")  # At the root, these hold copies.
_OWN_ROOTS = {"pyvenv.cfg", "conda-meta", "signoff.json"}  # Signs of an environment or a bundle.
_PACKAGE = Path(__file__).parents[1]

Function = ast.FunctionDef | ast.AsyncFunctionDef
Fixtures = dict[str, set[str]]  # Each fixture's name -> the fixtures that it asks for.


class WrittenTest(NamedTuple):
    path: Path
    name: str  # With its class, as in TestCases::test_one.
    models: list[str]  # The patterns of its `model` marks.


def written_tests(root: Path, patterns: list[str]) -> Iterator[WrittenTest]:
    """The project's tests that use qualify. `patterns` are pytest's `python_files`."""
    files = list(_python_files(root))
    patterns = [*patterns, "test_*.py", "*_test.py"]
    test_files = [file for file in files if _matches(file.name, patterns)]
    by_file = {
        file: _fixtures(_parsed(file))
        for file in files
        if file not in test_files and _may_define(file)
    }
    # A plugin's fixtures are seen everywhere, and a conftest's from its folder down.
    of_plugins = {
        name: asks_for
        for fixtures in by_file.values()
        for name, asks_for in fixtures.items()
        if not _OURS.fullmatch(name)
    }
    for file in test_files:
        of_conftests = (by_file.get(folder / "conftest.py", {}) for folder in file.parents)
        yield from tests_in(file, dict(ChainMap(*of_conftests, of_plugins)))


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _python_files(root: Path) -> Iterator[Path]:
    """The project's own Python files, without those of environments and of nested projects."""
    for parent, folders, names in os.walk(root):
        folder = Path(parent)
        parts = folder.relative_to(root).parts
        is_among_tests = any(part.startswith("test") for part in parts)
        is_project = "models.toml" in names and not is_among_tests
        is_foreign = folder != root and (is_project or _OWN_ROOTS & {*names, *folders})
        if folder == _PACKAGE or is_foreign:
            folders.clear()
            continue
        skipped = (*_NOT_THE_PROJECTS, *_BUILT) if folder == root else _NOT_THE_PROJECTS
        folders[:] = [name for name in folders if not _matches(name, skipped)]
        yield from (folder / name for name in names if name.endswith(".py"))


def _may_define(file: Path) -> bool:
    return file.is_file() and os.access(file, os.R_OK) and b"fixture" in file.read_bytes()


def _parsed(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError) as error:
        log_giving_up(f"looking for tests in {path}", error)
        return ast.Module([], [])


def _decorators(function: Function) -> str:
    return " ".join(map(ast.unparse, function.decorator_list))


def _asks_for(function: Function) -> set[str]:
    """The fixtures that a function needs: its arguments but the parametrised, and `usefixtures`."""
    decorators = _decorators(function)
    parametrised = " ".join(re.findall(r"parametrize\((.*?['\")\]]),", decorators))
    used = " ".join(re.findall(r"usefixtures\((.*?)\)", decorators))
    arguments = {argument.arg for argument in (*function.args.args, *function.args.kwonlyargs)}
    return (arguments - set(re.findall(r"\w+", parametrised))) | set(re.findall(r"\w+", used))


def _fixtures(module: ast.Module) -> Fixtures:
    return {
        node.name: _asks_for(node)
        for node in ast.walk(module)
        if isinstance(node, Function) and "fixture" in _decorators(node)
    }


def _needs_ours(names: set[str], fixtures: Fixtures) -> bool:
    """Whether any of these fixtures is qualify's, or leads to one through the project's own."""
    for name in names:
        if name in fixtures:
            # It may override a fixture of the same name, and ask for that one.
            others = {other: asks_for for other, asks_for in fixtures.items() if other != name}
            if _needs_ours(fixtures[name], others):
                return True
        elif _OURS.fullmatch(name):
            return True
    return False


def _model_marks(markings: list[ast.AST]) -> list[ast.Call]:
    """The calls of `pytest.mark.model` in these decorators and assignments."""
    return [
        node
        for marking in markings
        for node in ast.walk(marking)
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("mark.model")
    ]


def _patterns(marks: list[ast.Call]) -> list[str]:
    """The models that the marks name. One that is computed could be any."""
    arguments = [argument for mark in marks for argument in mark.args]
    return [str(arg.value) if isinstance(arg, ast.Constant) else "*" for arg in arguments] or ["*"]


def tests_in(path: Path, shared: Fixtures) -> Iterator[WrittenTest]:
    """The tests in one file that use qualify. `shared` has the fixtures of other files."""
    module = _parsed(path)
    fixtures = shared | _fixtures(module)
    classes = {node.name: node for node in module.body if isinstance(node, ast.ClassDef)}

    def members(test_class: ast.ClassDef) -> list[ast.stmt]:
        """A class's own statements, and those that it inherits within the file."""
        statements: list[ast.stmt] = []
        for base in (classes.get(ast.unparse(name)) for name in test_class.bases):
            if base and base.lineno < test_class.lineno:
                statements += members(base)
        statements += test_class.body
        by_name = {getattr(statement, "name", id(statement)): statement for statement in statements}
        return list(by_name.values())

    def within(body: list[ast.stmt], outer: list[ast.AST], prefix: str) -> Iterator[WrittenTest]:
        """The tests in a module or a class. `outer` has the markings of what encloses it."""
        assignments = [node for node in body if isinstance(node, ast.Assign)]
        markings = [*outer, *(node for node in assignments if "pytestmark" in ast.unparse(node))]
        for node in body:
            if isinstance(node, ast.ClassDef) and node.name.startswith("Test"):
                of_class = [*markings, *node.decorator_list]
                yield from within(members(node), of_class, f"{prefix}{node.name}::")
            elif isinstance(node, Function) and node.name.startswith("test"):
                marks = _model_marks([*markings, *node.decorator_list])
                if node.name not in fixtures and (marks or _needs_ours(_asks_for(node), fixtures)):
                    yield WrittenTest(path, prefix + node.name, _patterns(marks))

    return within(module.body, [], "")
