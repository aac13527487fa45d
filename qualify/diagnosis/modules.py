"""Finds the first PyTorch module whose output the graph no longer holds.

Tensors are matched by value, so it works on files whose names say nothing.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from qualify.comparison.case_run import CaseRun
from qualify.graph.stored_weights import holds
from qualify.graph.taps import sampled, tap_samples
from qualify.model_state import takes_hooks
from qualify.portable.runners.script import MODEL
from qualify.reference.reference import Reference


@dataclass
class _Output:
    module: str
    size: int
    values: np.ndarray
    valid: np.ndarray
    origin: Any  # Its node in the autograd graph, which tells what it was computed from.

    def matches(self, values: np.ndarray, rtol: float) -> bool:
        wanted, got = self.values[self.valid], values[self.valid]
        near = rtol * (np.abs(wanted) + np.sqrt(np.mean(np.square(wanted, dtype=float))))
        return bool((np.abs(got - wanted) <= near).all())


@dataclass
class Location:
    first_wrong: str | None = None
    last_right: str | None = None
    output_is: str | None = None  # The module whose output the file returns instead.
    has_weights: bool = True  # Of the first wrong module.
    weights_found: bool | None = None  # Whether the graph holds them. None if that says nothing.

    def __str__(self) -> str:
        if self.first_wrong and self.last_right:
            return (
                f"module {self.first_wrong} is the first to differ; {self.last_right} still matches"
            )
        if self.first_wrong:
            return (
                f"module {self.first_wrong} is the first to differ, so look at what it is fed too"
            )
        return f"after the last module, {self.last_right}, which still matches"


def locate(reference: Reference, case_run: CaseRun) -> Location | None:
    if case_run.evaluator.script.loops:
        return None
    outputs, every = _module_outputs(reference, case_run)
    if not outputs:
        return None
    variant, batch = case_run.evaluator.variant, case_run.batch
    model, _ = variant.graph(MODEL)
    names = tap_samples(model)
    (called,) = case_run.evaluator.calls(batch, {MODEL: variant.open_copy(model)})
    fetched = [called.fetched[name] for name in names]
    tensors: dict[int, list[np.ndarray]] = {}
    for size, values in zip(fetched[::2], fetched[1::2]):
        tensors.setdefault(int(size[0]), []).append(values)
    rtol = 1e-4 if variant.policy.exact else 0.1
    held = [
        any(out.matches(values, rtol) for values in tensors.get(out.size, ())) for out in outputs
    ]
    wrong = _first_wrong(outputs, held)
    right = [out.module for out, matched in zip(outputs[:wrong], held) if matched]
    returned = next(iter(case_run.actual.values()))
    twin = [o for o in every if o.size == returned.size and o.matches(sampled(returned), rtol)]
    location = Location(None, right[-1] if right else None, twin[-1].module if twin else None)
    if wrong < len(outputs):
        location.first_wrong = outputs[wrong].module
        module = reference.model.module.get_submodule(location.first_wrong)
        location.has_weights = bool(module.state_dict())
        # A quantiser may have moved a factor from a layer's input into its weights.
        if not (variant.policy.quantised or variant.unrounded or any(module.children())):
            others = map(reference.model.module.get_submodule, reversed(right))
            like = next((other for other in others if type(other) is type(module)), None)
            location.weights_found = _weights_found(
                variant.graph(MODEL, simulated=False)[0], module, like
            )
    return location


def _weights_found(model: Any, module: Any, like: Any) -> bool | None:
    """Exporters fold some kinds of weight into others, which a matching module would show."""

    def found(part: Any) -> bool:
        # A bias of zeros may be dropped, and a constant weight folded.
        weights = (tensor.detach().numpy() for tensor in part.parameters())
        return all(holds(model, values) for values in weights if np.ptp(values) > 0)

    if found(module):
        return True
    folds = (
        not found(like)
        if like is not None
        else type(module).__name__.startswith(("Conv", "BatchNorm"))
    )
    return None if folds else False


def _first_wrong(outputs: list[_Output], held: list[bool]) -> int:
    """A module that was fused away matches nothing, but then one that it feeds does."""
    feeds_a_match = _sources([out.origin for out, matched in zip(outputs, held) if matched])
    for at, out in enumerate(outputs):
        if not (any(held[at:]) if out.origin is None else out.origin in feeds_a_match):
            return at
    return len(outputs)


def _sources(pending: list[Any]) -> set[Any]:
    """These nodes of the autograd graph, and all that they were computed from."""
    found = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found.add(node)
            pending += [source for source, _ in node.next_functions]
    return found


def _module_outputs(reference: Reference, case_run: CaseRun) -> tuple[list[_Output], list[_Output]]:
    """A sample of the output of each module that the result needs, and of all, in order."""
    import torch

    batch, model = case_run.batch, reference.model.module
    outputs: list[_Output] = []

    def hook(name: str) -> Any:
        def keep(module: Any, inputs: Any, result: Any) -> None:
            result = result[0] if isinstance(result, tuple) and result else result
            if not (isinstance(result, torch.Tensor) and result.is_floating_point()):
                return
            array, valid = result.detach().numpy(), np.array(True)
            for axis in reference.space.row_axes:
                if array.shape[:2] == (batch.shape["batch"], batch.shape[axis]):
                    valid = valid & batch.valid(("batch", axis), array.shape)
            values, valid = sampled(array).copy(), sampled(np.broadcast_to(valid, array.shape))
            # A constant output would match anything constant.
            if valid.any() and np.ptp(values[valid]) > 0:
                outputs.append(_Output(name, array.size, values, valid.copy(), result.grad_fn))

        return keep

    named = [(name, module) for name, module in model.named_modules() if name]
    named = [(name, module) for name, module in named if takes_hooks(module)]
    named = [pair for pair in named if "parametrizations" not in pair[0]]  # They return weights.
    handles = [module.register_forward_hook(hook(name)) for name, module in named]
    try:
        # Only the graph's links are wanted, so nothing is saved for a backward pass.
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda saved: saved):
            results = reference.model.tensors(
                batch.inputs, lambda _, run: torch.enable_grad()(run)()
            )
    finally:
        for handle in handles:
            handle.remove()
    used = _sources([tensor.grad_fn for tensor in results])
    return [out for out in outputs if out.origin in used or not (used and out.origin)], outputs
