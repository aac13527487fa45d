"""Runs a model on tensors that have symbolic sizes and no data, and records its tests of sizes.

The tensors are PyTorch's FakeTensors, whose sizes are SymInts. A SymInt is a sympy expression with
a hint, which is its value at one shape. Code such as `if length > 512:` goes the way that the hint
says. The methods of SymInt are patched here to record the expression and the line that tested it.

Three things can hide a path, and each is recorded too: a size that is frozen into a plain number, a
size that is used as a key or as text, and a branch on a tensor's values.

The patches are never undone, so use this module only in a process of its own.
"""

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
_SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)
_TORCH_FOLDER = f"{Path(torch.__file__).parent}{os.sep}"
# The folders of the standard library and of qualify.
_NOT_THE_USERS = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}{os.sep}")


@dataclass
class SizeTest:
    """One place at which the model's code looked at a size."""

    expression: Any  # In sympy.
    where: str  # A file's name and a line.
    freezes: bool  # The code goes on with a plain number, whose own tests cannot be seen.


@dataclass
class CodePath:
    """What one pass through the model showed."""

    symbols: dict[Any, str] = field(default_factory=dict)  # The axis of each sympy symbol.
    tests: list[SizeTest] = field(default_factory=list)  # In the order in which they were made.
    unseen: list[tuple[str, str]] = field(default_factory=list)  # What hides a path, and where.
    error: str = ""  # What ended the pass early, if anything did.


def _caller() -> str:
    """Return the file and line that called a patched method, or "" if that is PyTorch's own code.

    It must be called straight from the patched method.
    """
    frame = sys._getframe(2)
    while frame.f_code.co_filename == __file__ and frame.f_back:
        frame = frame.f_back
    file = frame.f_code.co_filename
    return "" if file.startswith(_TORCH_FOLDER) else f"{Path(file).name}:{frame.f_lineno}"


def _is_the_users(file: str) -> bool:
    """Return whether a source file is the user's own, and no part of a library or of qualify."""
    return os.path.isabs(file) and not (is_installed(file) or file.startswith(_NOT_THE_USERS))


def _has_no_data(value: Any) -> bool:
    """Return whether this is a fake tensor whose values PyTorch does not know."""
    return isinstance(value, FakeTensor) and value.constant is None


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
    """A model that can be run on symbolic sizes. Making one patches PyTorch.

    Attributes:
        usual_cost: The product of the example's sizes along the task's axes.
    """

    def __init__(self, task: Task, model: Any, example: Arrays) -> None:
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        self._task = task
        self._model = model
        self._path = CodePath()  # That of the pass under way, to which the patches report.
        self._example = {name: torch.from_numpy(array.copy()) for name, array in example.items()}
        self.usual_cost = _cost_of(example, task)
        self._real_answers: dict[str, Any] = {}  # By the line that asked for a tensor's values.
        self._operators = 0

        for name in ("__bool__", "item", "tolist", *_TO_NUMBER):
            setattr(torch.Tensor, name, self._answering_from_real_run(getattr(torch.Tensor, name)))
        task.forward(model, self._example)  # This real run fills in the answers.

        for symbolic_type in _SYMBOLIC_TYPES:
            for name in {"__bool__", *_COMPARISONS, *_TO_NUMBER} & vars(symbolic_type).keys():
                method = getattr(symbolic_type, name)
                setattr(symbolic_type, name, self._recording_tests(name, method))
        for name in ("__hash__", "__repr__"):
            setattr(torch.SymInt, name, self._recording_keys(getattr(torch.SymInt, name)))
        _shadow_builtins(task, model)

    @property
    def is_spent(self) -> bool:
        """Whether the passes so far have used up the work that the analysis may do."""
        return self._operators > MOST_OPERATORS

    def path(self, shape: Shape) -> CodePath:
        """Run one pass, with `shape` as the hints, and return what the code tested on the way."""
        from torch._dynamo.source import ConstantSource

        # By default PyTorch would give equal sizes one symbol, and take 0 and 1 for constants.
        env = ShapeEnv(duck_shape=False, specialize_zero_one=False)
        path = CodePath()
        self._path = path
        sizes: dict[Any, Any] = {}
        for axis, size in shape.items():
            source = ConstantSource(f"size{len(sizes)}")
            symbol = env.create_symbol(size, source, DimDynamic.DYNAMIC)
            sizes[axis] = env.create_symintnode(symbol, hint=size)
            path.symbols[symbol] = axis
        sizes = with_derived(sizes, self._task.derived_axes)

        mode = _CountingMode(shape_env=env, allow_non_fake_inputs=True)
        try:
            # Without Python's dispatcher, interpolation takes only plain sizes.
            with mode, enable_python_dispatcher():
                self._task.forward(self._model, self._fake_inputs(sizes))
        except Exception as error:
            if out_of_memory(error):
                raise
            path.error = brief(error)
        self._operators += mode.operators

        for symbol, value in env.replacements.items():  # An operator needed a plain number.
            if symbol in path.symbols:
                where = f"an operator on {path.symbols[symbol]}"
                path.tests.append(SizeTest(symbol - value, where, freezes=True))
        return path

    def _fake_inputs(self, sizes: dict[Any, Any]) -> dict[str, Any]:
        """Return tensors like the example's, with these symbolic sizes along their named axes."""
        inputs = {}
        for name, real in self._example.items():
            dims = list(real.shape)
            for index, axis in zip(range(real.ndim), self._task.inputs[name]):
                if axis in sizes:
                    dims[index] = sizes[axis]
            inputs[name] = torch.empty(dims, dtype=real.dtype)
        return inputs

    def _answering_from_real_run(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a method that reads a tensor's values, such as `item`, to work without data.

        A fake tensor gives the answer that the same line got from a real one.
        """

        def answer(tensor: Any) -> Any:
            where = _caller()
            if where and _has_no_data(tensor):
                self._path.unseen.append(("branches on values", where))
                return self._real_answers.get(where, False)
            result = method(tensor)
            self._real_answers[where] = result
            return result

        return answer

    def _recording_keys(self, method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wrap a size's `__hash__` or `__repr__`, to record that the user's code called it."""

        def watched(size: Any) -> Any:
            where = _caller()
            calling_file = sys._getframe(1).f_code.co_filename
            if _is_the_users(calling_file):
                self._path.unseen.append(("uses a size as a key or as text", where))
            # transformers caches by size, where a miss does no harm.
            in_a_cache = method.__name__ == "__hash__" and where.startswith("pytorch_utils.py")
            return id(size) if in_a_cache else method(size)

        return watched

    def _recording_tests(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a comparison or conversion of a symbolic number, to record each call as a test."""

        def watched(number: Any, *others: Any) -> Any:
            where = _caller()
            # A conversion makes PyTorch replace the expression by a constant, so it is read first.
            expression = number.node.expr
            result = method(number, *others)
            if where and not others:
                self._path.tests.append(SizeTest(expression, where, freezes=name in _TO_NUMBER))
            elif where and isinstance(result, torch.SymBool):
                self._path.tests.append(SizeTest(result.node.expr, where, freezes=False))
            return result

        return watched


def _cost_of(example: Arrays, task: Task) -> int:
    """Return the product of the example's sizes along the task's axes."""
    sizes: dict[Any, int] = {}
    for name, axes in task.inputs.items():
        sizes.update(zip(axes, example[name].shape))
    return math.prod(size for axis, size in sizes.items() if axis in task.axes)


def _shadow_builtins(task: Task, model: Any) -> None:
    """Give the model's code an `int`, a `float` and a `len` that keep sizes symbolic.

    That code is each Python module that defines a class of the task or the model, and each of the
    user's own. PyTorch and the standard library are left alone.
    """
    module_names: set[str] = set()
    for instance in (task, *model.modules()):
        module_names.update(cls.__module__ for cls in type(instance).__mro__)
    for name, module in sys.modules.copy().items():
        file = getattr(module, "__dict__", {}).get("__file__")  # This wakes no lazy module.
        if _is_the_users(str(file)):
            module_names.add(name)

    for name in module_names & sys.modules.keys():
        package = name.partition(".")[0]
        if package not in ("torch", "builtins", *sys.stdlib_module_names):
            _add_symbolic_builtins(vars(sys.modules[name]))
    # A class that was saved from a script or a notebook has globals of its own.
    for submodule in model.modules():
        if type(submodule).__module__ == "__main__":
            _add_symbolic_builtins(getattr(type(submodule).forward, "__globals__", {}))


def _add_symbolic_builtins(namespace: dict[str, Any]) -> None:
    for name, replacement in _SYMBOLIC_BUILTINS.items():
        namespace.setdefault(name, replacement)


def _keeping_symbols(builtin: type, symbolic: type, convert: Callable[[Any], Any]) -> type:
    """Return a stand-in for `int` or `float`, which uses `convert` on a symbolic number.

    It is a class, so that `isinstance(size, int)` still works, and is true of `symbolic` too.
    """

    class Meta(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, (builtin, symbolic))

        def __call__(cls, *arguments: Any) -> Any:
            if arguments and _has_no_data(arguments[0]):
                return builtin(arguments[0].item())
            if arguments and isinstance(arguments[0], _SYMBOLIC_TYPES):
                return convert(*arguments)
            return builtin(*arguments)

    return Meta(builtin.__name__, (builtin,), {})


def _symbolic_len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, FakeTensor) else len(value)


# Python's own would freeze a size into a plain number.
_SYMBOLIC_BUILTINS = {
    "int": _keeping_symbols(int, torch.SymInt, torch.sym_int),
    "float": _keeping_symbols(float, torch.SymFloat, torch.sym_float),
    "len": _symbolic_len,
}
