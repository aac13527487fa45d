"""Turns an output's `Decision` into data, so that the host and the device run the very same one.

A built-in decision is stored as its name and settings. A user's own class is stored as source
code, which must run on the device with only Python 3.8 and numpy.
"""

import ast
import inspect
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qualify.errors import Unjudged, brief
from qualify.portable.judge import decisions
from qualify.portable.judge.decision import Decision, as_text, restore

_MODULES_ON_THE_DEVICE = {"numpy", *sys.stdlib_module_names}
_MODULE_NAMES = {"np", *_MODULES_ON_THE_DEVICE}


@dataclass(frozen=True)
class StoredDecision:
    """A decision as plain data, from which `restore` makes it again."""

    name: str = "none"
    settings: dict[str, Any] = field(default_factory=dict)  # Of a built-in decision.
    source: str = ""  # Of a user's own class, with the values of its attributes.


def store(decision: str | Decision, rows: Iterable[np.ndarray]) -> StoredDecision:
    """Return the decision as data. Raise `Unjudged` if it cannot go to the device.

    A user's own is copied, and the copy must decide these rows of its output as the original does.
    """
    if isinstance(decision, str):
        return StoredDecision(decision)
    decision_class = type(decision)
    if decision_class.__module__.startswith(decisions.__name__):
        module_name = decision_class.__module__.rpartition(".")[2]
        return StoredDecision(module_name.replace("_", "-"), vars(decision))
    try:
        attributes = ast.literal_eval(repr(vars(decision)))
        source = f"{_source_of(decision_class)}\n__attributes__ = {attributes}"
        stored = StoredDecision(decision_class.__name__, {}, source)
        copy = restore(stored.name, {}, stored.source)
        for row in rows:
            if as_text(copy.decide(row)) != as_text(decision.decide(row)):
                raise ValueError("a copy of its class and attributes decides otherwise")
    except Exception as error:
        advice = (
            "Define it at the top of a module, from numpy, the standard library and that module "
            "alone, in Python 3.8's syntax, with attributes that are plain literals."
        )
        title = f"The decision {decision_class.__name__} cannot go to the device"
        raise Unjudged(title, [brief(error), advice], blocking=True) from None
    return stored


def _source_of(decision_class: type) -> str:
    """Return the source of the class, and of the statements in its module that it needs."""
    module_source = inspect.getsource(sys.modules[decision_class.__module__])
    # The device has no package `qualify`. `restore` supplies the name `Decision`.
    module = ast.parse(module_source.replace("qualify.Decision", "Decision"))
    statements = []
    for statement in module.body:
        statements += _split_import(statement)
    needed = _needed_statements(statements, decision_class.__name__)
    for statement in needed:
        _require_imports_on_the_device(statement)
    lines = [ast.unparse(statement) for statement in statements if statement in needed]
    source = "\n".join(["from __future__ import annotations", *lines])
    ast.parse(source, feature_version=(3, 8))  # It raises on newer syntax.
    return source


def _split_import(statement: ast.stmt) -> list[ast.stmt]:
    """Return an import of several names as one import for each, and any other statement as is."""
    if not isinstance(statement, ast.Import | ast.ImportFrom):
        return [statement]
    fields: Any = vars(statement)
    return [type(statement)(**(fields | {"names": [name]})) for name in statement.names]


def _needed_statements(statements: list[ast.stmt], class_name: str) -> list[ast.stmt]:
    """Return the statements that define the class, those that define what they use, and so on."""
    needed_names = {class_name}
    needed: list[ast.stmt] = []
    while True:
        more = [
            statement
            for statement in statements
            if statement not in needed and _names_defined(statement) & needed_names
        ]
        if not more:
            return needed
        needed += more
        for statement in more:
            _remove_annotations(statement)
            needed_names |= {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        needed_names.discard("Decision")


def _require_imports_on_the_device(statement: ast.stmt) -> None:
    """Raise `ImportError` if the statement imports anything but numpy or the standard library."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Import | ast.ImportFrom):
            line = ast.unparse(node)
            package = re.split(r"[ .]", line)[1]  # The word after "import" or "from".
            if package not in _MODULES_ON_THE_DEVICE:
                raise ImportError(f"it needs `{line}`")


def _names_defined(statement: ast.stmt) -> set[str]:
    """Return the names that a statement at the top of a module binds, or may change."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    targets: list[ast.AST] = []
    for node in ast.walk(statement):
        if isinstance(node, ast.Expr):
            # A bare call may fill what another statement made, as `NAMES.extend(...)` does.
            targets.append(node.value.func if isinstance(node.value, ast.Call) else node.value)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            targets.append(node)
    # Both `NAMES.extend` and `NAMES[0]` change `NAMES`.
    names = {ast.unparse(target).partition(".")[0].partition("[")[0] for target in targets}
    return names - _MODULE_NAMES


def _remove_annotations(statement: ast.stmt) -> None:
    """Take the annotations off functions. They are never evaluated, so they need no imports."""
    for node in ast.walk(statement):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
