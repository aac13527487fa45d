"""What is learnt from the PyTorch model once, and cached."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qualify.cases.batches import Batch, build_batch, live_part, valid_mask
from qualify.cases.space import Space
from qualify.config.spec import Ranges
from qualify.device.rules import Arrays
from qualify.tasks.base import Task
from qualify.tasks.traits import Tensor, Traits

Forward = Callable[[Arrays], Arrays]


@dataclass(frozen=True)
class Facts:
    axes: Ranges
    traits: Traits
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    labels: list[str]
    repeat_error: float  # Between two runs on one batch.
    rows_independent: bool

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Facts":
        parts: dict[str, Any] = {
            side: {n: Tensor(**t) for n, t in data[side].items()} for side in ("inputs", "outputs")
        }
        axes = {axis: tuple(bounds) for axis, bounds in data["axes"].items()}
        return replace(cls(**data), axes=axes, traits=Traits(**data["traits"]), **parts)


def probe_batch(task: Task) -> Batch:
    space = Space(task.axes, task._traits)
    content = "pair" if "pair" in task._traits.contents else "natural"
    return build_batch(task, space.ragged(space.shape(3, space.length_of(14)), content))


def same(first: Arrays, second: Arrays) -> bool:
    return all(np.array_equal(first[name], second[name]) for name in first)


def learn(task: Task, forward: Forward) -> Facts:
    batch, traits = probe_batch(task), task._traits
    results, again = forward(batch.inputs), forward(batch.inputs)

    def described(array: np.ndarray, axes: tuple[str | None, ...], **rest: Any) -> Tensor:
        axes = (*axes, *[None] * array.ndim)[: array.ndim]
        return Tensor(axes, array.shape, str(array.dtype), **rest)

    inputs = {}
    for name, array in batch.inputs.items():
        # An exporter drops an input that has no effect, such as the mask at layer 0.
        other = np.zeros_like(array) if (array == 1).all() else np.ones_like(array)
        try:
            inert = len(batch.inputs) > 1 and same(results, forward(batch.inputs | {name: other}))
        except Exception:  # Then it certainly has an effect.
            inert = False
        inputs[name] = described(array, task.inputs[name], inert=inert)
    outputs = {}
    for name, output in task.outputs.items():
        valid = valid_mask(output.axes, results[name].shape, batch, traits.pads_left)
        typical = max(_typical(results[name], valid), traits.least_scale)
        outputs[name] = described(
            results[name], output.axes, decision=output.decision, typical=typical
        )
    drift = 0.0 if same(results, again) else _difference(results, again)
    facts = Facts(task.axes, traits, inputs, outputs, list(map(str, task.labels)), drift, False)
    independent = traits.ignores_padding and _rows_agree(facts, batch, results, forward)
    return replace(facts, rows_independent=independent)


def row_by_row(facts: Facts, batch: Batch, forward: Forward) -> Arrays:
    """The batch's outputs, from each row run alone without its padding."""
    outputs: Arrays = {}
    for at, sizes in enumerate(batch.rows):
        cuts = {name: live_part(tensor.axes, sizes, False) for name, tensor in facts.inputs.items()}
        row = {name: batch.inputs[name][(slice(at, at + 1), *cut)] for name, cut in cuts.items()}
        for name, result in forward(row).items():
            axes = facts.outputs[name].axes
            if name not in outputs:
                padded = {a: batch.shape.get(a) or max(r[a] for r in batch.rows) for a in sizes}
                dims = [padded.get(axis or "", size) for axis, size in zip(axes, result.shape)]
                outputs[name] = np.zeros([len(batch.rows), *dims[1:]], result.dtype)
            outputs[name][(at, *live_part(axes, sizes, False))] = result[0]
    return outputs


def _rows_agree(facts: Facts, batch: Batch, together: Arrays, forward: Forward) -> bool:
    alone = row_by_row(facts, batch, forward)
    for name, tensor in facts.outputs.items():
        valid = valid_mask(tensor.axes, together[name].shape, batch, False)
        if np.abs(np.where(valid, together[name] - alone[name], 0)).max() > 1e-4 * tensor.typical:
            return False
    return True


def _typical(output: np.ndarray, valid: np.ndarray) -> float:
    """The median magnitude of the output's vectors."""
    magnitudes = np.nan_to_num(np.abs(np.where(valid, output, 0).astype(np.float64)), posinf=0)
    peaks = np.atleast_2d(magnitudes).max(axis=-1, initial=0)
    return float(np.median(peaks[peaks > 0])) if peaks.any() else 0.0


def _difference(first: Arrays, second: Arrays) -> float:
    if any(first[name].shape != second[name].shape for name in first):
        return 1.0
    gaps = [np.abs(first[name].astype(float) - second[name]) for name in first]
    return max(float(np.nan_to_num(gap).max(initial=0)) for gap in gaps)
