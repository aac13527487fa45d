"""Watches a pass for *exits*: lines at which values from the input leave PyTorch for Python.

`if x.max() > 6:` is an exit, and so is `count = x.sum().item()`. Tracing freezes whatever Python
then does, and the file shows no sign of it. To find exits, the inputs are marked with an
attribute, which passes to every tensor that is computed from them. From the first exit on, the
functions that run are hashed, so two passes with the same hashes would give the same trace.
"""

import hashlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qualify.cache.usage import is_installed

# Attributes that mark a tensor whose values, or whose size, depend on the input's values.
_FROM_INPUT = "qualify_from_input"
_SIZED_BY_VALUES = "qualify_sized_by_values"

# The names of PyTorch's functions that hand a tensor's values, or its size, to Python.
_READS_VALUES = (
    *("__bool__", "__float__", "__int__", "__index__", "__array__"),
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
)
_READS_SIZE = ("__len__", "__get__", "numel", "size", "unbind")
# Functions whose result's size depends on values.
_SELECTS = ("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive")
# Functions that only pass a call on, so the line of interest is their caller's.
_PASSING_ON = ("handle_torch_function", "__len__", "__array__", "__iter__")
_MOST_CALLS = 200_000  # A forced answer may never end a loop.
_LARGEST_FORCED_INTEGER = 2**31  # A float as large as 1e30 cannot be cast to any integer.


@dataclass
class Exit:
    """A line at which values from the input leave PyTorch."""

    own: bool  # Whether the line is in the user's code, and not a library's.
    kind: str  # What leaves: "bool", "int", "float", "array" or "size".
    taken: str = ""  # For a bool: "y" or "n", or a sequence such as "yn" if a loop changed it.


@dataclass
class Pass:
    """What a trace of one pass would hold, from its first exit on."""

    exits: dict[str, Exit] = field(default_factory=dict)  # By place, such as "model.py:42".
    steps: str = ""  # A hash of the functions that were called.
    arguments: str = ""  # A hash of the numbers and strings among their arguments.

    def traces_like(self, other: "Pass") -> bool:
        """Whether both passes call the same functions with the same plain arguments."""
        return (self.steps, self.arguments) == (other.steps, other.arguments)


class Forced(NamedTuple):
    """An answer that is given in place of the true one, the first time that an exit is reached."""

    place: str
    kind: str  # As in `Exit`.
    # A tuple has an array's first value, and then values that repeat to fill the rest.
    answer: float | tuple[float, ...]


class _WatchedArray(np.ndarray):
    """Values from the input, in numpy. A test of anything that is made of them is an exit too."""

    watch: "Watch | None" = None

    def __array_finalize__(self, source: Any) -> None:
        self.watch = getattr(source, "watch", None)

    def __bool__(self) -> bool:
        truth = bool(np.asarray(self))
        return self.watch.exit(sys._getframe(1), truth, "bool") if self.watch else truth


class Watch:
    """Wraps one pass of the model. Afterwards, `seen` has its exits and what followed them."""

    def __init__(self, task_module: str, forced: Forced | None = None) -> None:
        """The package of `task_module` counts as the user's code, even if it is installed."""
        self._task_package = task_module.partition(".")[0]
        self._forced = forced
        self._exits: dict[str, Exit] = {}
        self._functions_hash = hashlib.sha256()
        self._arguments_hash = hashlib.sha256()
        self._call_count = 0

    @property
    def seen(self) -> Pass:
        return Pass(self._exits, self._functions_hash.hexdigest(), self._arguments_hash.hexdigest())

    def __call__(self, inputs: dict[str, Any], forward: Callable[[], Any]) -> Any:
        import torch

        watch = self

        class Mode(torch.overrides.TorchFunctionMode):
            def __torch_function__(
                self, func: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                name = getattr(func, "__name__", "")
                result = func(*args, **(kwargs or {}))
                return watch._after_call(name, args, kwargs, result, sys._getframe(1))

        for tensor in inputs.values():
            setattr(tensor, _FROM_INPUT, True)
        with Mode():
            return forward()

    def _after_call(self, name: str, args: Any, kwargs: Any, result: Any, frame: Any) -> Any:
        """Note a call that `frame` made, mark its tensors, and return what `frame` is to get."""
        operands = _tensors_read(name, args, kwargs)
        from_input = any(hasattr(tensor, _FROM_INPUT) for tensor in operands)
        sized_by_values = any(hasattr(tensor, _SIZED_BY_VALUES) for tensor in operands)
        if from_input and name in _READS_VALUES:
            kind = type(result).__name__ if isinstance(result, int | float) else "array"
            result = self.exit(frame, result, kind)
        elif sized_by_values and name in _READS_SIZE:
            result = self.exit(frame, result, "size")
        elif self._exits:
            self._hash_call(name, args, kwargs, frame)

        selects = _selects_by_values(name, args, operands)
        written = args[:1] if name == "__setitem__" else result
        for tensor in tensors_in(written):
            if from_input:
                setattr(tensor, _FROM_INPUT, True)
            if sized_by_values or (from_input and selects):
                setattr(tensor, _SIZED_BY_VALUES, True)
        return result

    def _hash_call(self, name: str, args: Any, kwargs: Any, frame: Any) -> None:
        self._functions_hash.update(f"{name} {frame.f_lineno}".encode())
        self._arguments_hash.update(repr(_plain_values((args, kwargs))).encode())
        self._call_count += 1
        if self._call_count > _MOST_CALLS:
            raise RuntimeError("the pass does not end")

    def exit(self, frame: Any, result: Any, kind: str) -> Any:
        """Note the line at which `result` leaves PyTorch, and return what that line is to get."""
        while frame.f_code.co_name in _PASSING_ON or _package_of(frame) == "numpy":
            frame = frame.f_back
        package = _package_of(frame)
        if package in ("torch", "qualify", *sys.stdlib_module_names):
            return result
        file = frame.f_code.co_filename
        place = f"{Path(file).name}:{frame.f_lineno}"
        is_users_code = package == self._task_package or not is_installed(file)
        line = self._exits.setdefault(place, Exit(is_users_code, kind))
        if kind == "bool":
            line.kind = kind  # The line may have taken an array out first.
            letter = "y" if result else "n"
            if not line.taken.endswith(letter):
                line.taken += letter
        if self._forced and (self._forced.place, self._forced.kind) == (place, kind):
            result = _filled(result, self._forced.answer)
            self._forced = None
        if is_users_code and isinstance(result, np.ndarray):
            result = result.view(_WatchedArray)
            result.watch = self
        return result


def _tensors_read(name: str, args: Any, kwargs: Any) -> list[Any]:
    """Return the tensors whose values a call reads. Of some, it takes only the size or the type."""
    if name.endswith("_like") or name.startswith(("new_", "_shape_as")):
        return []
    if name.endswith("_as") or name == "to":
        return tensors_in(args[:1])
    return tensors_in((args, kwargs))


def _selects_by_values(name: str, args: Any, operands: list[Any]) -> bool:
    """Whether the size of a call's result depends on values, as that of `x[x > 0]` does."""
    if name == "__getitem__":
        return any("bool" in str(index.dtype) for index in operands[1:])
    if name == "where":
        return len(args) == 1
    return name in _SELECTS


def _package_of(frame: Any) -> str:
    return str(frame.f_globals.get("__name__", "").partition(".")[0])


def _filled(result: Any, answer: Any) -> Any:
    """Return a value of the same type and shape as `result`, with a `Forced` answer's numbers."""
    numbers = answer if isinstance(answer, tuple) else (answer, answer)
    first, *rest = numbers
    if isinstance(result, np.ndarray):
        values = np.append(first, np.resize(rest, result.size))[: result.size]
        if result.dtype.kind in "iu":
            bounds = np.iinfo(result.dtype)
            low = max(bounds.min, -_LARGEST_FORCED_INTEGER)
            high = min(bounds.max, _LARGEST_FORCED_INTEGER)
            values = values.clip(low, high)
        with np.errstate(all="ignore"):
            return values.reshape(result.shape).astype(result.dtype)
    if isinstance(result, list | tuple):
        return type(result)(_filled(np.array(result), answer).tolist())
    return type(result)(first) if isinstance(result, int | float) else result


def tensors_in(value: Any) -> list[Any]:
    """Return the tensors among a function's arguments or results, however they are nested."""
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in tensors_in(part)]
    is_tensor = hasattr(value, "is_floating_point") and hasattr(value, "shape")
    return [value] if is_tensor else []


def _plain_values(value: Any) -> Any:
    """Return a function's arguments as nested lists, with None for all but numbers and strings."""
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return list(map(_plain_values, parts))
    return value if isinstance(value, int | float | str) else None
