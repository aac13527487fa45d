"""Calls a plain module with named arrays, and names the tensors that it returns."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from qualify.errors import raise_if_the_machines_fault
from qualify.model_state import restored
from qualify.portable.arrays import Arrays
from qualify.portable.logs import log_giving_up
from qualify.tasks._module.arguments import CallForm, unique


@dataclass(frozen=True)
class Caller:
    """Runs a model on named arrays, which `form` puts in their places among its arguments."""

    model: Any
    form: CallForm

    def outputs(self, inputs: Arrays) -> Arrays:
        """One pass, which leaves the model and PyTorch's random numbers as they were."""
        import torch

        tensors = {name: torch.from_numpy(array.copy()) for name, array in inputs.items()}
        with torch.no_grad(), torch.random.fork_rng(devices=[]), restored(self.model):
            results = named_outputs(self.model, self.form, tensors)
            return {name: tensor.detach().numpy().copy() for name, tensor in results.items()}

    def outputs_if_it_runs(self, inputs: Arrays) -> Arrays | None:
        """The outputs, or None if the model refuses these inputs."""
        try:
            return self.outputs(inputs)
        except Exception as error:
            raise_if_the_machines_fault(error)
            log_giving_up("a trial call of the model", type(error).__name__)
            return None


@contextlib.contextmanager
def without_fused_layers() -> Iterator[None]:
    """Turn off the kernels that nn.Transformer's layers use in eval mode. No exporter has them."""
    import torch

    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def named_outputs(model: Any, form: CallForm, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Every tensor in what the model returns, by its key, its field or its place."""
    args, kwargs = form.filled(tensors)
    found = list(_tensors_in(model(*args, **kwargs), []))
    names = ["_".join(path) for path, _ in found]
    names = [name if name[:1].isalpha() else f"output_{name}".rstrip("_") for name in names]
    if len(found) == 1 and all(key.isdecimal() for key in found[0][0]):
        names = ["output"]
    return dict(zip(unique(names, taken=tensors), (tensor for _, tensor in found)))


def _tensors_in(value: Any, path: list[str]) -> Iterator[tuple[list[str], Any]]:
    import torch

    if isinstance(value, torch.Tensor):
        yield path, value
        return
    parts: Any = ()
    if isinstance(value, Mapping):
        parts = value.items()
    elif dataclasses.is_dataclass(value):
        parts = vars(value).items()
    elif isinstance(value, list | tuple):
        parts = zip(getattr(value, "_fields", range(len(value))), value)
    for key, part in parts:
        yield from _tensors_in(part, [*path, str(key)])
