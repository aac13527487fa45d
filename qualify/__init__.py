"""Qualify ONNX exports with pytest. These names and `qualify.tasks` are the whole public API.

Start from api.py, which has what a test uses, or from task.py, which describes a kind of model.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qualify.api import Comparison as Comparison
    from qualify.api import Export as Export
    from qualify.builder.host_build import HostBuild as HostBuild
    from qualify.candidate.candidate import Candidate as Candidate
    from qualify.cases.case import Case as Case
    from qualify.comparison.plan import Plan as Plan
    from qualify.config.entry import Entry as Entry
    from qualify.errors import assert_none as assert_none
    from qualify.errors import assert_that as assert_that
    from qualify.errors import not_applicable as not_applicable
    from qualify.one_call.check import CheckResult as CheckResult
    from qualify.one_call.check import check as check
    from qualify.one_call.errors import CheckError as CheckError
    from qualify.one_call.record import record as record
    from qualify.portable.judge.decision import Decision as Decision
    from qualify.reference.reference import Reference as Reference
    from qualify.task import Axis as Axis
    from qualify.task import Output as Output
    from qualify.task import Task as Task

_NAMES_BY_MODULE = {
    "api": ("Comparison", "Export"),
    "comparison.plan": ("Plan",),
    "builder.host_build": ("HostBuild",),
    "candidate.candidate": ("Candidate",),
    "cases.case": ("Case",),
    "config.entry": ("Entry",),
    "errors": ("assert_none", "assert_that", "not_applicable"),
    "one_call.check": ("CheckResult", "check"),
    "one_call.errors": ("CheckError",),
    "one_call.record": ("record",),
    "portable.judge.decision": ("Decision",),
    "reference.reference": ("Reference",),
    "task": ("Axis", "Output", "Task"),
}
__all__ = sorted(name for names in _NAMES_BY_MODULE.values() for name in names)


def __getattr__(name: str) -> Any:
    # Every pytest run in the environment imports this package, so it loads nothing up front.
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"qualify.{module}"), name)
    raise AttributeError(f"module 'qualify' has no attribute {name!r}")
