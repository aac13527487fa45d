"""Watches a pass for the places where values from the input leave PyTorch for Python.

Tracing freezes whatever Python then does, and the file shows no sign of it.
"""

import hashlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qualify.cache.usage import is_installed

_FROM_INPUT, _SIZED_BY_VALUES = "qualify_from_input", "qualify_sized_by_values"
_READS_VALUES = (
    *("__bool__", "__float__", "__int__", "__index__", "__array__"),
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
)
_READS_SIZE = ("__len__", "__get__", "numel", "size", "unbind")
_SELECTS = ("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive")
_PASSING_ON = ("handle_torch_function", "__len__", "__array__", "__iter__")
_MOST_CALLS = 200_000  # A forced answer may never end a loop.


@dataclass
class Exit:
    """A line at which values leave."""

    own: bool  # In the user's code, and not a library's.
    kind: str  # That of what leaves: "bool", "int", "float", "array" or "size".
    taken: str = ""  # For a bool: "y" or "n", or how it changed if the line ran more than once.


@dataclass
class Pass:
    """What a trace of this pass would hold, from the first exit on."""

    exits: dict[str, Exit] = field(default_factory=dict)  # By file and line.
    steps: str = ""  # A hash of the functions that were called.
    arguments: str = ""  # And of their plain arguments.

    def traces_like(self, other: "Pass") -> bool:
        return (self.steps, self.arguments) == (other.steps, other.arguments)


class Forced(NamedTuple):
    """An answer that is given in place of the true one, the first time that a line asks."""

    place: str
    kind: str
    answer: float | tuple[float, ...]  # Several are an array's first value, and then the rest's.


class _WatchedArray(np.ndarray):
    """Values from the input, in numpy. A test of anything that is made of them is an exit too."""

    watch: "Watch | None" = None

    def __array_finalize__(self, source: Any) -> None:
        self.watch = getattr(source, "watch", None)

    def __bool__(self) -> bool:
        truth = bool(np.asarray(self))
        return self.watch.exit(sys._getframe(1), truth, "bool") if self.watch else truth


class Watch:
    def __init__(self, task_module: str, forced: Forced | None = None) -> None:
        self._package, self._forced = task_module.partition(".")[0], forced
        self._exits: dict[str, Exit] = {}
        self._steps, self._arguments, self._calls = hashlib.sha256(), hashlib.sha256(), 0

    @property
    def seen(self) -> Pass:
        return Pass(self._exits, self._steps.hexdigest(), self._arguments.hexdigest())

    def __call__(self, given: dict[str, Any], forward: Callable[[], Any]) -> Any:
        import torch

        watch = self

        class Mode(torch.overrides.TorchFunctionMode):
            def __torch_function__(
                self, func: Any, _: Any, args: Any = (), keys: Any = None
            ) -> Any:
                name, result = getattr(func, "__name__", ""), func(*args, **(keys or {}))
                return watch._after(name, (args, keys), result, sys._getframe(1))

        for tensor in given.values():
            setattr(tensor, _FROM_INPUT, True)
        with Mode():
            return forward()

    def _after(self, name: str, given: Any, result: Any, frame: Any) -> Any:
        # Some functions take only a size or a type from a tensor.
        blind = name.endswith("_like") or name.startswith(("new_", "_shape_as"))
        read = (
            []
            if blind
            else tensors_in(given[0][:1] if name.endswith("_as") or name == "to" else given)
        )
        from_input, by_values = (
            any(hasattr(t, mark) for t in read) for mark in (_FROM_INPUT, _SIZED_BY_VALUES)
        )
        if from_input and name in _READS_VALUES:
            kind = type(result).__name__ if isinstance(result, int | float) else "array"
            result = self.exit(frame, result, kind)
        elif by_values and name in _READS_SIZE:
            result = self.exit(frame, result, "size")
        elif self._exits:
            self._note(name, given, frame)
        masks = name == "__getitem__" and any("bool" in str(t.dtype) for t in read[1:])
        selects = masks or name in _SELECTS or (name == "where" and len(given[0]) == 1)
        for tensor in tensors_in(given[0][:1] if name == "__setitem__" else result):
            for mark in [_FROM_INPUT] * from_input + [_SIZED_BY_VALUES] * (
                by_values or (from_input and selects)
            ):
                setattr(tensor, mark, True)
        return result

    def _note(self, name: str, given: Any, frame: Any) -> None:
        self._steps.update(f"{name} {frame.f_lineno}".encode())
        self._arguments.update(repr(_plain(given)).encode())
        self._calls += 1
        if self._calls > _MOST_CALLS:
            raise RuntimeError("the pass does not end")

    def exit(self, frame: Any, result: Any, kind: str) -> Any:
        """Note the line at which `result` leaves, and return what that line is to get."""
        while frame.f_code.co_name in _PASSING_ON or _package_of(frame) == "numpy":
            frame = frame.f_back
        file, package = frame.f_code.co_filename, _package_of(frame)
        if package in ("torch", "qualify", *sys.stdlib_module_names):
            return result
        place = f"{Path(file).name}:{frame.f_lineno}"
        own = package == self._package or not is_installed(file)
        found = self._exits.setdefault(place, Exit(own, kind))
        if kind == "bool":
            found.kind = kind  # The line may have taken an array out first.
            found.taken = found.taken.removesuffix("ny"[result]) + "ny"[result]
        if self._forced and (self._forced.place, self._forced.kind) == (place, kind):
            result, self._forced = _filled(result, self._forced.answer), None
        if own and isinstance(result, np.ndarray):
            result = result.view(_WatchedArray)
            result.watch = self
        return result


def _package_of(frame: Any) -> str:
    return str(frame.f_globals.get("__name__", "").partition(".")[0])


def _filled(result: Any, answer: Any) -> Any:
    """A value of the same form as `result`, with the answer for its numbers."""
    first, *rest = answer if isinstance(answer, tuple) else (answer, answer)
    if isinstance(result, np.ndarray):
        values = np.append(first, np.resize(rest, result.size))[: result.size]
        if result.dtype.kind in "iu":
            most = np.iinfo(result.dtype)
            values = values.clip(max(most.min, -(2**31)), min(most.max, 2**31))
        with np.errstate(all="ignore"):
            return values.reshape(result.shape).astype(result.dtype)
    if isinstance(result, list | tuple):
        return type(result)(_filled(np.array(result), answer).tolist())
    return type(result)(first) if isinstance(result, int | float) else result


def tensors_in(value: Any) -> list[Any]:
    """Those among a function's arguments or results, however they are nested."""
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [value] if hasattr(value, "is_floating_point") and hasattr(value, "shape") else []


def _plain(value: Any) -> Any:
    """The numbers in a function's arguments."""
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, list | tuple | dict):
        return list(map(_plain, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, int | float | str) else None
