"""Qualify ONNX exports with pytest. The names in `__all__` are the whole public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qualify.api import Comparison, Export
    from qualify.cases.case import Case
    from qualify.tasks.base import Output, Task

__all__ = ["Case", "Comparison", "Export", "Output", "Task"]

_HOMES = {
    "Case": "cases.case",
    "Comparison": "api",
    "Export": "api",
    "Output": "tasks.base",
    "Task": "tasks.base",
}


def __getattr__(name: str) -> Any:
    # Every pytest run in the environment imports this package, so it loads nothing up front.
    if name not in _HOMES:
        raise AttributeError(f"module 'qualify' has no attribute {name!r}")
    return getattr(import_module(f"qualify.{_HOMES[name]}"), name)
