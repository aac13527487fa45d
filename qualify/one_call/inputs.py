"""Reads the `inputs` of `qualify.check` as calls of one form, or says what is wrong with them."""

import inspect
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

from qualify.one_call.errors import CheckError
from qualify.one_call.selection import Selection
from qualify.portable.arrays import Arrays
from qualify.tasks._module.arguments import Arguments, CallForm, split

MOST_CALLS_READ = 10_000  # A loader may never end.
_LEAVE_OUT_LABELS = "If the loader also yields labels, leave them out:"


class Calls(NamedTuple):
    form: CallForm
    arrays: list[Arrays]  # Of each call that is kept.
    read: int
    first: Arguments


def read_calls(inputs: Any, signature: inspect.Signature) -> Calls:
    """Raises `CheckError` unless `forward` takes every call, and one file could serve them all."""
    is_one_call = isinstance(inputs, Mapping | Arguments) or hasattr(inputs, "shape")
    if not is_one_call and (isinstance(inputs, str) or not _can_be_iterated(inputs)):
        fix = "Give a list of calls, a data loader, or what qualify.record kept."
        raise CheckError(f"`inputs` is a {type(inputs).__name__}", [("fix", fix)])
    selection = Selection()
    for item in islice([inputs] if is_one_call else inputs, MOST_CALLS_READ):
        selection.offer(_as_arguments(item, signature))
    if not selection.calls:
        fix = (
            "A generator can be read only once. qualify.record sees `model(x)`, and not "
            "`model.forward(x)`."
        )
        raise CheckError("`inputs` holds no call", [("fix", fix)])

    numbered = list(zip(selection.numbers, selection.calls))
    parts = [_split(number, call, signature) for number, call in numbered]
    for (number, _), part in zip(numbered, parts):
        _require_alike(parts[0], part, f"calls {numbered[0][0]} and {number}")
    form, first = parts[0]
    arrays = [{name: of_call[name] for name in first} for _, of_call in parts]
    filled = [of_call for of_call in arrays if all(array.size for array in of_call.values())]
    if not filled:
        raise CheckError("every call has an empty tensor", [("fix", "Give calls that hold data.")])
    return Calls(form, filled, selection.offered, selection.calls[0])


def _can_be_iterated(inputs: Any) -> bool:
    return isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")


def _as_arguments(item: Any, signature: inspect.Signature) -> Arguments:
    """A tuple is spread over the parameters and a dict gives keywords, if `forward` takes that."""
    if isinstance(item, Arguments):
        return item
    whole = Arguments((item,), {})
    if isinstance(item, Mapping):
        spread = Arguments((), dict(item))
        is_meant_as_keywords = bool(item.keys() & signature.parameters.keys())
    elif isinstance(item, list | tuple):
        spread, is_meant_as_keywords = Arguments(tuple(item), {}), False
    else:
        return whole
    if not (is_meant_as_keywords or _binds(spread, signature)) and _binds(whole, signature):
        return whole
    return spread


def _binds(call: Arguments, signature: inspect.Signature) -> bool:
    try:
        signature.bind(*call.args, **call.kwargs)
    except TypeError:
        return False
    return True


def _split(number: int, call: Arguments, signature: inspect.Signature) -> tuple[CallForm, Arrays]:
    try:
        return split(call, signature)
    except TypeError as error:
        raise refused(number, call, signature, str(error)) from None
    except ValueError as problem:
        fix = "Pass its tensors one by one, through a small nn.Module that wraps the model."
        facts = [("call", described(call)), ("fix", fix)]
        raise CheckError(f"no file can take call {number}: {problem}", facts) from None


def refused(number: int, call: Arguments, signature: inspect.Signature, error: str) -> CheckError:
    """The error for a call that the model does not take."""
    shown = [arg.replace(annotation=arg.empty) for arg in signature.parameters.values()]
    facts = [
        ("call", described(call)),
        ("forward", f"forward({', '.join(map(str, shown))})"),
        ("error", error),
        ("fix", _fix(call, signature)),
    ]
    return CheckError(f"the model does not take call {number}", facts)


def _fix(call: Arguments, signature: inspect.Signature) -> str:
    parameters = signature.parameters.values()
    named = [arg for arg in parameters if arg.kind not in (arg.VAR_POSITIONAL, arg.VAR_KEYWORD)]
    needed = [arg.name for arg in named if arg.default is arg.empty]
    items = call.args[0] if len(call.args) == 1 and not call.kwargs else call.kwargs or call.args
    if isinstance(items, Mapping):
        keys = [key for key in items if key in signature.parameters and not is_label(key)]
        if keys and len(keys) < len(items):
            return (
                f"{_LEAVE_OUT_LABELS} ({{key: batch[key] for key in {keys}}} for batch in loader)"
            )
        if not keys and len(needed) == 1:
            return f"{_LEAVE_OUT_LABELS} (batch[{next(iter(items), '')!r}] for batch in loader)"
    elif isinstance(items, list | tuple) and len(items) > max(len(needed), 1):
        part = "0" if len(needed) <= 1 else f":{len(needed)}"
        return f"{_LEAVE_OUT_LABELS} (batch[{part}] for batch in loader)"
    if len(call.args) + len(call.kwargs) < len(needed):
        return f"Give each call as a tuple, as in [({', '.join(needed)}), ...]."
    return (
        "Give what your own code passes to the model, batch axis and preprocessing included. "
        "qualify.record(model) keeps exactly that. The model must also run on a CPU in FP32."
    )


def is_label(name: str) -> bool:
    return name.lower() in ("label", "labels", "target", "targets", "y", "gt")


def _require_alike(
    first: tuple[CallForm, Arrays], other: tuple[CallForm, Arrays], which: str
) -> None:
    """One file has one set of inputs, and the constants are frozen into it."""
    apart = "One file serves one kind of call. Check each kind under a name of its own."
    (form, arrays), (other_form, other_arrays) = first, other
    constants = form.constants, other_form.constants
    if unshared := sorted(arrays.keys() ^ other_arrays.keys()):
        raise CheckError(f"only one of {which} gives {', '.join(unshared)}", [("fix", apart)])
    for name in [*arrays, *constants[0], *constants[1]]:
        kinds = [_kind(name, *of_call) for of_call in (first, other)]
        if kinds[0] != kinds[1]:
            as_tensor = "A plain value is frozen into the file. If it must vary, pass a tensor."
            fixes = [as_tensor, apart] if name not in arrays else [apart]
            title = f"{which} differ in {name}: {kinds[0]}, and {kinds[1]}"
            raise CheckError(title, [("fix", " ".join(fixes))])


def _kind(name: str, form: CallForm, arrays: Arrays) -> str:
    if name not in arrays:
        return form.constants.get(name, "its default")
    return f"{arrays[name].dtype} with {arrays[name].ndim} axes"


def described(call: Arguments) -> str:
    """The call with the type and shape of each tensor, and none of its content."""
    keywords = (f"{key}={_described(value)}" for key, value in call.kwargs.items())
    return f"model({', '.join([*map(_described, call.args), *keywords])})"


def _described(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key!r}: {_described(part)}' for key, part in value.items())}}}"
    if isinstance(value, list | tuple):
        parts = [*map(_described, value[:4]), *(["..."] if value[4:] else [])]
        return f"[{', '.join(parts)}]"
    return repr(value) if isinstance(value, int | float | None) else type(value).__name__
