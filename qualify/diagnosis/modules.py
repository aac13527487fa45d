"""Finds the first PyTorch module whose output matches no tensor in the ONNX file.

Tensors are matched by value, so it works on files whose names say nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from qualify.comparison.case_run import CaseRun
from qualify.graph.stored_weights import holds
from qualify.graph.taps import sampled, tap_samples
from qualify.model_state import takes_hooks
from qualify.portable.runners.script import MODEL
from qualify.reference.reference import Reference

_FP32_RTOL, _LOW_PRECISION_RTOL = 1e-4, 0.1  # Within which a tensor is taken for a module's output.


@dataclass
class _Output:
    """A sample of the values that one PyTorch module gave."""

    module: str
    size: int
    values: np.ndarray
    valid: np.ndarray
    origin: Any  # Its node in the autograd graph, which tells what it was computed from.

    def matches(self, values: np.ndarray, rtol: float) -> bool:
        wanted, got = self.values[self.valid], values[self.valid]
        near = rtol * (np.abs(wanted) + np.sqrt(np.mean(np.square(wanted, dtype=float))))
        return bool((np.abs(got - wanted) <= near).all())

    def is_like(self, array: np.ndarray, rtol: float) -> bool:
        """Whether a whole array is this output, going by its size and the sample."""
        return self.size == array.size and self.matches(sampled(array), rtol)


@dataclass
class Location:
    """Where the file departs from PyTorch, by the names of PyTorch's modules."""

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
    """Where the file first departs from PyTorch on a case. None if that cannot be told."""
    if case_run.evaluator.script.loops:
        return None
    outputs, all_outputs = _module_outputs(reference, case_run)
    if not outputs:
        return None
    variant = case_run.evaluator.variant
    tensors = _graph_tensors(case_run)
    rtol = _FP32_RTOL if variant.policy.exact else _LOW_PRECISION_RTOL
    is_in_graph = [
        any(output.matches(values, rtol) for values in tensors.get(output.size, ()))
        for output in outputs
    ]
    wrong = _first_wrong(outputs, is_in_graph)
    right = [output.module for output, matched in zip(outputs[:wrong], is_in_graph) if matched]
    name, returned = next(iter(case_run.actual.items()))
    wanted = case_run.expectation.outputs.get(name, returned)
    returned_by = [
        output.module
        for output in all_outputs
        if output.is_like(returned, rtol) and not output.is_like(wanted, rtol)
    ]
    location = Location(
        last_right=right[-1] if right else None,
        output_is=returned_by[-1] if returned_by else None,
    )
    if wrong == len(outputs):
        # A fault that is too small for this matching to see could lie anywhere.
        return None if _looks_right(case_run, rtol) else location

    location.first_wrong = outputs[wrong].module
    module = reference.model.module.get_submodule(location.first_wrong)
    location.has_weights = bool(module.state_dict())
    # Weights are looked for only in a leaf module, and only in a file that was never quantised,
    # since a quantiser may have moved a factor from a layer's input into its weights.
    if not (variant.policy.quantised or variant.without_qdq or any(module.children())):
        earlier = map(reference.model.module.get_submodule, reversed(right))
        healthy = next((other for other in earlier if type(other) is type(module)), None)
        graph, _ = variant.graph(MODEL, simulated=False)
        location.weights_found = _weights_found(graph, module, healthy)
    return location


def _looks_right(case_run: CaseRun, rtol: float) -> bool:
    """Whether even the output that failed would be taken for PyTorch's, within `rtol`."""
    name = case_run.result.worst.output
    wanted = case_run.expectation.outputs[name]
    valid = np.broadcast_to(case_run.expectation.valid.get(name, True), wanted.shape)
    output = _Output(name, wanted.size, wanted.ravel(), valid.ravel(), origin=None)
    got = case_run.actual[name]
    return got.shape == wanted.shape and output.matches(got.ravel(), rtol)


def _graph_tensors(case_run: CaseRun) -> dict[int, list[np.ndarray]]:
    """A sample of every tensor that the file computes on this case, grouped by its full size."""
    variant = case_run.evaluator.variant
    model, _ = variant.graph(MODEL)
    names = tap_samples(model)
    (called,) = case_run.evaluator.calls(case_run.batch, {MODEL: variant.open_copy(model)})
    fetched = [called.fetched[name] for name in names]
    tensors: dict[int, list[np.ndarray]] = {}
    # `tap_samples` gives two outputs for each tensor: its size, and then the sample.
    for size, values in zip(fetched[::2], fetched[1::2]):
        tensors.setdefault(int(size[0]), []).append(values)
    return tensors


def _weights_found(model: Any, module: Any, healthy: Any) -> bool | None:
    """Whether the graph holds the module's weights. None if the exporter folds such weights away.

    `healthy` is a module of the same type whose output matches, which shows whether it does.
    """

    def has_weights_of(part: Any) -> bool:
        # A bias of zeros may be dropped, and a constant weight folded.
        weights = (tensor.detach().numpy() for tensor in part.parameters())
        return all(holds(model, values) for values in weights if np.ptp(values) > 0)

    if has_weights_of(module):
        return True
    if healthy is None:
        is_folded = type(module).__name__.startswith(("Conv", "BatchNorm"))
    else:
        is_folded = not has_weights_of(healthy)
    return None if is_folded else False


def _first_wrong(outputs: list[_Output], is_in_graph: list[bool]) -> int:
    """The index of the first output that feeds none which the graph holds, or their count.

    A module that was fused away matches no tensor itself, but then one that it feeds does.
    """
    matched = [output.origin for output, found in zip(outputs, is_in_graph) if found]
    feeds_a_match = _sources(matched)
    for index, output in enumerate(outputs):
        if output.origin is None:  # Without autograd's links, go by the order.
            is_right = any(is_in_graph[index:])
        else:
            is_right = output.origin in feeds_a_match
        if not is_right:
            return index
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
    """Two lists of the modules' outputs in order: those that the result needs, and all of them."""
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

    def with_gradients(inputs: Any, forward: Callable[[], Any]) -> Any:
        with torch.enable_grad():
            return forward()

    named = [(name, module) for name, module in model.named_modules() if name]
    named = [(name, module) for name, module in named if takes_hooks(module)]
    named = [pair for pair in named if "parametrizations" not in pair[0]]  # They return weights.
    handles = [module.register_forward_hook(hook(name)) for name, module in named]
    try:
        # Only the graph's links are wanted, so nothing is saved for a backward pass.
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda saved: saved):
            results = reference.model.tensors(batch.inputs, with_gradients)
    finally:
        for handle in handles:
            handle.remove()
    used = _sources([tensor.grad_fn for tensor in results])
    if not used:  # Autograd cannot tell which of them the result needs.
        return outputs, outputs
    return [output for output in outputs if not output.origin or output.origin in used], outputs
