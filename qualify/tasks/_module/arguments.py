"""Takes a call of `forward` apart into named arrays and constants, and puts it together again."""

import enum
import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import numpy as np

from qualify.portable.arrays import Arrays

Parameter = inspect.Parameter
_ANY_ARGUMENTS = inspect.signature(lambda *input, **keywords: None)


class Arguments(NamedTuple):
    """One call of a model: `model(*args, **kwargs)`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class CallForm:
    """What all the calls of a model share: where each tensor goes, and the constants."""

    template: tuple[tuple[Any, ...], dict[str, Any]]  # args and kwargs, with None for each tensor.
    slots: dict[str, int]  # Each input's place among the template's leaves.
    constants: dict[str, str]  # As text, to show and to compare.

    def filled(self, tensors: Mapping[str, Any]) -> Arguments:
        """The call with these tensors in their places."""
        from torch.utils import _pytree as pytree

        leaves, structure = pytree.tree_flatten(self.template)
        for name, index in self.slots.items():
            leaves[index] = tensors[name]
        return Arguments(*pytree.tree_unflatten(leaves, structure))

    @staticmethod
    def of_names(names: Sequence[str], signature: inspect.Signature) -> "CallForm":
        """The form that passes tensors by name if `forward` has those names, or else in order."""
        slots = {name: index for index, name in enumerate(names)}
        kinds = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        known = [
            name for name, parameter in signature.parameters.items() if parameter.kind in kinds
        ]
        if set(names) <= set(known):
            return CallForm(((), dict.fromkeys(names)), slots, {})
        return CallForm(((None,) * len(names), {}), slots, {})


def signature_of(model: Any) -> inspect.Signature:
    """The signature of the model's `forward`, without `self`."""
    if schema := getattr(model.forward, "schema", None):  # TorchScript has no Python signature.
        return inspect.Signature([_parameter(argument) for argument in schema.arguments[1:]])
    try:
        return inspect.signature(model.forward)
    except (TypeError, ValueError):  # A built-in function has no signature.
        return _ANY_ARGUMENTS


def _parameter(argument: Any) -> inspect.Parameter:
    default = argument.default_value if argument.has_default_value() else Parameter.empty
    return Parameter(argument.name, Parameter.POSITIONAL_OR_KEYWORD, default=default)


def exactly_as_in(call: Arguments, signature: inspect.Signature) -> inspect.Signature:
    """A signature that keeps this call's keywords as keywords, as a saved program demands."""
    names = _positional_names(signature, len(call.args))
    positional = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in names]
    keywords = [Parameter(name, Parameter.KEYWORD_ONLY) for name in call.kwargs]
    return inspect.Signature([*positional, *keywords])


def split(call: Arguments, signature: inspect.Signature) -> tuple[CallForm, Arrays]:
    """The call's form, and its tensors by name.

    Raises `TypeError` if `forward` cannot take the call, and `ValueError` if no file could.
    """
    import torch
    from torch.utils import _pytree as pytree

    bound = signature.bind(*call.args, **call.kwargs)
    for name, value in list(bound.arguments.items()):
        parameter = signature.parameters[name]
        if value is parameter.default and parameter.kind is not Parameter.POSITIONAL_ONLY:
            del bound.arguments[name]  # So a call that spells out a default is the same call.
    leaves, structure = pytree.tree_flatten_with_path((bound.args, bound.kwargs))
    positional = _positional_names(signature, len(bound.args))
    is_one_dict = len(bound.arguments) == 1 and [*map(type, bound.args)] == [dict]
    names = unique(_name_at(path, positional, is_one_dict) for path, _ in leaves)

    arrays, slots, constants, blanked = {}, {}, {}, []
    for index, (name, (_, leaf)) in enumerate(zip(names, leaves)):
        if isinstance(leaf, torch.Tensor | np.ndarray):
            arrays[name] = as_array(leaf)
            slots[name] = index
            leaf = None
        elif isinstance(leaf, torch.device):
            leaf = torch.device("cpu")
        elif isinstance(leaf, int | float | str | None | enum.Enum | torch.dtype | np.generic):
            constants[name] = repr(leaf)
        else:
            raise ValueError(
                f"{name} is a {type(leaf).__name__}, which is neither a tensor nor a plain constant"
            )
        blanked.append(leaf)
    if not arrays:
        raise ValueError("it holds no tensor")
    return CallForm(pytree.tree_unflatten(blanked, structure), slots, constants), arrays


def as_array(value: Any) -> np.ndarray:
    """A copy on the CPU. Floats become FP32, in which PyTorch's side always runs."""
    import torch

    try:
        tensor = torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value)
        tensor = tensor.detach().cpu()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy().copy()
    except (TypeError, RuntimeError):
        raise ValueError(f"a tensor of {value.dtype} is not a dense array of numbers") from None


def _positional_names(signature: inspect.Signature, count: int) -> list[str]:
    """A name for each of the first `count` positional arguments."""
    names: list[str] = []
    for name, parameter in signature.parameters.items():
        if parameter.kind is Parameter.VAR_POSITIONAL:
            rest = count - len(names)
            stem = "input" if name == "args" else name
            names += [stem] if rest == 1 else [f"{stem}_{index}" for index in range(rest)]
        elif len(names) < count:
            names.append(name)
    return names


def _name_at(path: Sequence[Any], positional: list[str], is_one_dict: bool) -> str:
    """The parameter's name, and then the keys that lead to the leaf within it."""
    side, first, *rest = map(_key_text, path)  # The side is 0 in args, and 1 in kwargs.
    parameter = positional[int(first)] if side == "0" else first
    return "_".join(rest if is_one_dict else [parameter, *rest])


def _key_text(key: Any) -> str:
    """One step of a path through nested lists, dicts and named tuples."""
    (value,) = astuple(key)
    return str(value)


def unique(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """The names as distinct identifiers, which any tool can take for a tensor's."""
    found, used = [], set(taken)
    for name in names:
        # Also put an underscore before a digit at the start, and in place of an empty name.
        stem = plain = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
        number = 1
        while plain in used:
            number += 1
            plain = f"{stem}_{number}"
        found.append(plain)
        used.add(plain)
    return found
