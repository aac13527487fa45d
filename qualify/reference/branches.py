"""Watches a pass for the places where Python looks at values that come from the input.

Tracing freezes such a branch the way that its example went, and the file shows no sign of it.
"""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qualify.cache.usage import is_installed

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne", "bool")
_ARITHMETIC = ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "abs", "neg")
_MARK = "qualify_from_input"


@dataclass(frozen=True)
class Way:
    place: str  # A file and line.
    taken: str  # "y" or "n", or how the answers changed if the line ran more than once.
    own: bool  # In the user's code, and not a library's.


class Watch:
    def __init__(self, task_module: str, turned: str = "") -> None:
        """At the place `turned`, the first answer is the opposite of the true one."""
        self.ways: dict[str, Way] = {}
        self._package, self._turned, self._turn = task_module.partition(".")[0], turned, ""
        self._converters: dict[int, dict[str, Any]] = {}  # Globals that call float() or int().
        self._numbers = {kind: self._watched(kind) for kind in (float, int)}

    @property
    def needs_another_pass(self) -> bool:
        """What float() and int() return can be watched only once their callers are known."""
        return bool(self._converters)

    def _note(self, frame: Any, taken: Any) -> Any:
        file, package = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
        package, place = package.partition(".")[0], f"{Path(file).name}:{frame.f_lineno}"
        if not isinstance(taken, bool) or package in ("torch", "qualify", *sys.stdlib_module_names):
            return taken
        before, now = self.ways[place].taken if place in self.ways else "", "ny"[taken]
        own = package == self._package or not is_installed(file)
        self.ways[place] = Way(place, before.removesuffix(now) + now, own)
        if place == self._turn:
            self._turn = ""
            return not taken
        return taken

    def _watched(self, kind: Any) -> Any:
        """A kind of number that notes its comparisons. It can stand in for the built-in name."""

        class Meta(type):
            def __instancecheck__(cls, value: object) -> bool:
                return isinstance(value, kind)

            def __call__(cls, *given: Any) -> Any:
                value = kind(*given)
                return kind.__new__(cls, value) if given and hasattr(given[0], _MARK) else value

        def comparing(method: Any) -> Any:
            return lambda *sides: self._note(sys._getframe(1), method(*sides))

        def computing(method: Any) -> Any:
            return lambda *sides: self._number(method(*sides))

        members = {_MARK: True, "__hash__": kind.__hash__}
        for names, wrap in ((_COMPARISONS, comparing), (_ARITHMETIC, computing)):
            members |= {f"__{name}__": wrap(getattr(kind, f"__{name}__")) for name in names}
        return Meta(kind.__name__, (kind,), members)

    def _number(self, value: Any) -> Any:
        kind = type(value)
        return kind.__new__(self._numbers[kind], value) if kind in self._numbers else value

    def _result(self, name: str, args: Any, result: Any, frame: Any) -> Any:
        """Of a function that was given values from the input."""
        if name in ("__float__", "__int__"):
            self._converters[id(frame.f_globals)] = frame.f_globals
        elif name in ("__bool__", "item", "equal", "allclose", "is_nonzero"):
            return self._number(self._note(frame, result))
        for tensor in _tensors(args[:1] if name == "__setitem__" else result):
            setattr(tensor, _MARK, True)
        return result

    def __call__(self, given: dict[str, Any], forward: Callable[[], Any]) -> Any:
        from unittest import mock

        import torch

        watch, self.ways, self._turn = self, {}, self._turned

        class Mode(torch.overrides.TorchFunctionMode):
            def __torch_function__(
                self, func: Any, _: Any, args: Any = (), keys: Any = None
            ) -> Any:
                result, name = func(*args, **(keys or {})), getattr(func, "__name__", "")
                # These take only a size or a type from a tensor.
                if name.endswith("_like") or name.startswith(("new_", "_shape_as")):
                    return result
                read = args[:1] if name.endswith("_as") or name == "to" else (args, keys)
                if not any(hasattr(tensor, _MARK) for tensor in _tensors(read)):
                    return result
                return watch._result(name, args, result, sys._getframe(1))

        for tensor in given.values():
            setattr(tensor, _MARK, True)
        with contextlib.ExitStack() as stack:
            for names in self._converters.values():
                builtins = {kind.__name__: own for kind, own in self._numbers.items()}
                stack.enter_context(mock.patch.dict(names, builtins | names))
            with Mode():
                return forward()


def _tensors(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in _tensors(part)]
    return [value] if hasattr(value, "is_floating_point") else []
