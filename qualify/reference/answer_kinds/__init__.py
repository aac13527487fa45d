"""The kinds of answer that a label can be compared with, such as a class or a list of objects.

Each kind is one file, which has its name and a subclass of `AnswerKind` called `KIND`.
"""

import pkgutil
from importlib import import_module

from qualify.portable.judge.rule import Rule
from qualify.reference.answer_kinds._base import AnswerKind as AnswerKind


def _every_kind() -> list[type[AnswerKind]]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return [import_module(f"{__name__}.{name}").KIND for name in names if not name.startswith("_")]


def kind_named(name: str) -> type[AnswerKind]:
    """The kind that metrics and bundles call `name`."""
    return next((kind for kind in _every_kind() if kind.name == name), AnswerKind)


def kind_of_output(rule: Rule, rank: int) -> type[AnswerKind]:
    """The kind of answer that an output gives. `AnswerKind` itself stands for any other."""
    return next((kind for kind in _every_kind() if kind.fits(rule, rank)), AnswerKind)
