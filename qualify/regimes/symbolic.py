"""Runs a model on tensors that have symbolic sizes and no data. It patches PyTorch for good."""

import math
import os
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from qualify.cache.usage import is_installed
from qualify.calls import with_derived
from qualify.errors import brief, out_of_memory
from qualify.portable.arrays import Arrays, Shape
from qualify.task import Task

MOST_OPERATORS = 20_000  # Over all passes. ModernBERT-base is read whole within it.
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_TO_NUMBER = ("__int__", "__index__", "__float__")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_NOT_THE_USERS = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}{os.sep}")


@dataclass
class Test:
    expression: Any
    where: str
    freezes: bool  # The code goes on with a plain number, whose own tests cannot be seen.


@dataclass
class CodePath:
    symbols: dict[Any, str] = field(default_factory=dict)
    tests: list[Test] = field(default_factory=list)
    unseen: list[tuple[str, str]] = field(default_factory=list)  # What hides a path, and where.
    error: str = ""


def _caller() -> str:
    """The line that called a patched method, unless it is PyTorch's own."""
    frame = sys._getframe(2)
    while (file := frame.f_code.co_filename) == __file__ and frame.f_back:
        frame = frame.f_back
    return "" if file.startswith(_TORCH) else f"{Path(file).name}:{frame.f_lineno}"


def _is_the_users(file: str) -> bool:
    return os.path.isabs(file) and not (is_installed(file) or file.startswith(_NOT_THE_USERS))


class _CountingMode(FakeTensorMode):
    """Counts the operators that a pass runs, and ends a pass that has too many by itself."""

    operators = 0
    _depth = 0

    def dispatch(self, *arguments: Any, **keywords: Any) -> Any:
        if not self._depth:  # What an operator calls in turn depends on PyTorch's caches.
            self.operators += 1
            if self.operators > MOST_OPERATORS:
                raise RuntimeError(f"one pass has over {MOST_OPERATORS:,} operators")
        self._depth += 1
        try:
            return super().dispatch(*arguments, **keywords)
        finally:
            self._depth -= 1


class SymbolicModel:
    def __init__(self, task: Task, model: Any, example: Arrays) -> None:
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        self._task, self._model, self._path = task, model, CodePath()
        self._example = {name: torch.from_numpy(array.copy()) for name, array in example.items()}
        sizes = {
            a: n for key, axes in task.inputs.items() for a, n in zip(axes, example[key].shape)
        }
        self.usual_cost = math.prod(size for axis, size in sizes.items() if axis in task.axes)
        self._answers: dict[str, Any] = {}
        self._operators = 0
        for name in ("__bool__", "item", "tolist", *_TO_NUMBER):
            setattr(torch.Tensor, name, self._remembering(getattr(torch.Tensor, name)))
        task.forward(model, self._example)
        for kind in _SYMBOLIC:
            for name in {"__bool__", *_COMPARISONS, *_TO_NUMBER} & vars(kind).keys():
                setattr(kind, name, self._watching(name, getattr(kind, name)))
        for name in ("__hash__", "__repr__"):
            setattr(torch.SymInt, name, self._as_a_key(getattr(torch.SymInt, name)))
        owners = {
            kind.__module__ for part in (task, *model.modules()) for kind in type(part).__mro__
        }
        modules = sys.modules.copy().items()
        files = {name: getattr(own, "__dict__", {}).get("__file__") for name, own in modules}
        owners |= {name for name, file in files.items() if _is_the_users(str(file))}
        for owner in owners & sys.modules.keys():
            if owner.partition(".")[0] not in ("torch", "builtins", *sys.stdlib_module_names):
                namespace = vars(sys.modules[owner])
                namespace |= _KEEPING_SYMBOLS | namespace
        # A class that was saved from a script or a notebook has globals of its own.
        for part in model.modules():
            if type(part).__module__ == "__main__":
                namespace = getattr(type(part).forward, "__globals__", {})
                namespace |= _KEEPING_SYMBOLS | namespace

    @property
    def is_spent(self) -> bool:
        """Whether the passes so far have used up the work that the analysis may do."""
        return self._operators > MOST_OPERATORS

    def _remembering(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """A test of values gets the answer that the same line got in a real run."""

        def answer(tensor: Any) -> Any:
            where = _caller()
            if not (where and isinstance(tensor, FakeTensor) and tensor.constant is None):
                self._answers[where] = result = method(tensor)
                return result
            self._path.unseen.append(("branches on values", where))
            return self._answers.get(where, False)

        return answer

    def _as_a_key(self, method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def watched(size: Any) -> Any:
            where, file = _caller(), sys._getframe(1).f_code.co_filename
            if _is_the_users(file):
                self._path.unseen.append(("uses a size as a key or as text", where))
            # transformers caches by size, where a miss does no harm.
            in_a_cache = method.__name__ == "__hash__" and where.startswith("pytorch_utils.py")
            return id(size) if in_a_cache else method(size)

        return watched

    def _watching(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def watched(number: Any, *others: Any) -> Any:
            where, before = _caller(), number.node.expr
            result = method(number, *others)
            if where and not others:
                self._path.tests.append(Test(before, where, name in _TO_NUMBER))
            elif where and isinstance(result, torch.SymBool):
                self._path.tests.append(Test(result.node.expr, where, False))
            return result

        return watched

    def path(self, shape: Shape) -> CodePath:
        from torch._dynamo.source import ConstantSource

        env = ShapeEnv(duck_shape=False, specialize_zero_one=False)
        self._path = path = CodePath()
        sizes: dict[Any, Any] = {}
        for axis, size in shape.items():
            source = ConstantSource(f"size{len(sizes)}")
            symbol = env.create_symbol(size, source, DimDynamic.DYNAMIC)
            sizes[axis], path.symbols[symbol] = env.create_symintnode(symbol, hint=size), axis
        sizes = with_derived(sizes, self._task.derived_axes)
        mode = _CountingMode(shape_env=env, allow_non_fake_inputs=True)
        try:
            # Without Python's dispatcher, interpolation takes only plain sizes.
            with mode, enable_python_dispatcher():
                inputs = {}
                for name, real in self._example.items():
                    axes = (*self._task.inputs[name], *[None] * real.ndim)
                    dims = [sizes.get(axis or "", size) for axis, size in zip(axes, real.shape)]
                    inputs[name] = torch.empty(dims, dtype=real.dtype)
                self._task.forward(self._model, inputs)
        except Exception as error:
            if out_of_memory(error):
                raise
            path.error = brief(error)
        self._operators += mode.operators
        for symbol, value in env.replacements.items():  # An operator needed a plain number.
            if symbol in path.symbols:
                path.tests.append(
                    Test(symbol - value, f"an operator on {path.symbols[symbol]}", True)
                )
        return path


def _keeping_symbols(kind: type, symbolic: type, convert: Callable[[Any], Any]) -> type:
    class Meta(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, (kind, symbolic))

        def __call__(cls, *given: Any) -> Any:
            if given and isinstance(given[0], FakeTensor) and given[0].constant is None:
                return kind(given[0].item())
            return convert(*given) if given and isinstance(given[0], _SYMBOLIC) else kind(*given)

    return Meta(kind.__name__, (kind,), {})


# The built-in ones would turn a size into a plain number.
_KEEPING_SYMBOLS = {
    "int": _keeping_symbols(int, torch.SymInt, torch.sym_int),
    "float": _keeping_symbols(float, torch.SymFloat, torch.sym_float),
    "len": lambda value: value.shape[0] if isinstance(value, FakeTensor) else len(value),
}
