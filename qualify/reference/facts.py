"""Learns about a PyTorch model from a few passes on small generated batches, called probes.

The result, `Facts`, is cached. It lets a later run plan and judge cases without loading the model.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qualify.calls import STEPS, Wiring, has_batch
from qualify.cases.batches import Batch, build_batch
from qualify.cases.case import Case
from qualify.cases.space import TOKEN_BUDGET, Space
from qualify.errors import Unjudged, ignoring_refusals
from qualify.model_state import changed_by
from qualify.portable.arrays import Arrays
from qualify.portable.judge.compare import compare
from qualify.portable.judge.constants import FP32_RTOL, STANDARD_ERRORS
from qualify.portable.judge.decision import unpadded
from qualify.portable.judge.joint import JointDecision
from qualify.portable.judge.limit import limit_for
from qualify.portable.judge.policy import FP32
from qualify.portable.judge.rule import Expectation, Rule
from qualify.portable.judge.scale import learn_sizes
from qualify.portable.runners.decoding import Decoding
from qualify.reference.call_facts import CallFacts, Tensor, learn_calls
from qualify.reference.decisions import store
from qualify.reference.thresholds import Nudge
from qualify.reference.work import WorkCounter
from qualify.task import Output, Task, judged_outputs, unbatched_outputs

# Runs the model on named arrays. A second argument wraps the pass, as in `Model.forward`.
Forward = Callable[..., Arrays]
_Probe = tuple[Batch, Arrays]  # A batch, and PyTorch's outputs for it.

_PROBE_ROWS = 3
_PROBE_TOKENS = 14  # The length of the first probe's rows.
_EXTRA_PROBE_TOKENS = (9, 11, 17, 15, 16, 18, 19)  # Other lengths show which axes are fixed.
_LEAST_EXTRA_PROBES = 3
_LEAST_ROWS_IN_ALL = 8  # From which the outputs' usual sizes are learnt.
_SEEDS_TRIED = 8  # To see whether generated content depends on its seed.
_MOST_NAMED = 3  # Of the weights or attributes that one message lists.
_MULTIPLY_ADDS_A_SECOND = 6e10  # Roughly, on a host's CPU.
_LEAST_ALLOWANCE = 512  # In tokens, however large the model is.


@dataclass(frozen=True)
class Facts:
    """What the rest of qualify needs to know about a model and its task, as plain data."""

    space: Space  # The shapes that `axes` allows.
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    labels: list[str]  # The names of the model's classes.
    caveats: list[str]
    padding_by_input: dict[str, int]  # The value that pads an input, where that is not 0.
    single_row: bool  # The outputs hold one row, so only a batch of 1 is qualified.
    has_tokens: bool  # The model has a table of token embeddings.
    repeat_error: float  # The largest difference between two runs on one batch.
    options: list[str]  # The names of the options that the task takes.
    state: str  # What the model remembers from one call to the next, if that changes its outputs.
    rounds: bool  # It was trained with quantisation, and PyTorch rounds as the file does.
    rows_independent: bool = False  # A row gives the same outputs alone as in a padded batch.
    loop: list[CallFacts] = field(default_factory=list)  # The calls of a model in a loop.
    decoding: Decoding | None = None  # How a decoder chooses its next token.
    varied_contents: list[str] = field(default_factory=list)  # Contents that change with the seed.
    has_thresholds: bool = False  # It compares values that rounding can move.
    unbatched_outputs: list[str] = field(default_factory=list)  # The file's have no batch axis.
    # Axes whose size follows another's, as (the other, times, plus).
    derived_axes: dict[str, tuple[str, int, int]] = field(default_factory=dict)
    binds_by_order: bool = False  # A file's tensors need not have the task's names.

    @property
    def calls(self) -> list[CallFacts]:
        """Each kind of call of a file, in the order of their first use."""
        outputs = dict(self.outputs)
        for name in self.unbatched_outputs:
            outputs[name] = outputs[name].as_one_row()
        return self.loop or [CallFacts(self.inputs, outputs, Wiring(derived=self.derived_axes))]

    @property
    def runs_samples_alone(self) -> bool:
        """Whether putting real inputs in one batch would change them."""
        rows_share_an_input = any(
            not has_batch(tensor.axes) for tensor in self.inputs.values() if not tensor.implied
        )
        return rows_share_an_input or self.space.has_unpadded_range

    @property
    def has_mask(self) -> bool:
        """Whether the PyTorch model takes a mask, to judge by its inputs' names."""
        return any("mask" in name and not tensor.implied for name, tensor in self.inputs.items())

    @property
    def about_state(self) -> str:
        """What to tell the user of a model that has undeclared `state`."""
        return (
            f"the model keeps state in {self.state}: a second call on the same input gives other "
            "outputs. A file has no memory, so have forward() take and return that state, and "
            'declare it in the task, as in carried = {"state": "state_out"}.'
        )


def probe_batch(task: Task, tokens: int = _PROBE_TOKENS) -> Batch:
    """Return a small padded batch of about this many tokens a row. Each length has its own seed."""
    space = Space.of(task)
    content = "pair" if "pair" in space.contents else "natural"
    case = space.ragged(space.example(_PROBE_ROWS, tokens), content)
    return build_batch(task, replace(case, seed=tokens - _PROBE_TOKENS))


def same(first: Arrays, second: Arrays) -> bool:
    """Whether each of the first arrays equals its namesake exactly. NaN equals NaN."""
    return all(np.array_equal(first[name], second[name], equal_nan=True) for name in first)


def learn(task: Task, model: Any, forward: Forward) -> Facts:
    """Probe the model. Raise `Unjudged` if it cannot run, or the task does not describe it."""
    batch = probe_batch(task)
    results = forward(batch.inputs)
    _require_no_nan_weights(model, results)
    repeated = forward(batch.inputs)
    is_repeatable = same(results, repeated)

    inputs = _learn_inputs(task, batch, results, forward)
    inert_inputs = {name for name in task.inputs if inputs[name].inert}
    is_loop = Space.of(task).is_loop
    caveats = list(task.signoff_caveats)
    probes = [(batch, results), *_extra_probes(task, len(batch.rows), is_loop, forward)]
    _require_declared_batch(task, results, len(batch.rows))
    outputs = {}
    for name, output in judged_outputs(task).items():
        outputs[name] = _learn_output(name, output, probes, is_loop)
        caveats += _argmax_caveats(name, output, outputs[name], probes)
    _check_decisions(task, outputs, results)

    space = Space.of(task)
    multiply_adds, has_thresholds = _work_and_thresholds(batch, forward)
    token_work = multiply_adds / space.tokens(batch.shape)
    facts = Facts(
        replace(space, allowance=_allowance(model), token_work=token_work),
        inputs,
        outputs,
        labels=list(map(str, task.labels)),
        caveats=caveats,
        padding_by_input=dict(task.padding_by_input),
        single_row=task.returns_one_row,
        has_tokens=task.token_table_of(model) is not None,
        repeat_error=0.0 if is_repeatable else _largest_difference(results, repeated),
        options=list(task.option_types or ()),
        state=_undeclared_state(model, batch, results, forward) if is_repeatable else "",
        rounds=_has_fake_quantisers(model),
        loop=learn_calls(task, model, inert_inputs) if is_loop else [],
        decoding=task.decoding(),
        varied_contents=[content for content in space.contents if _varies(task, content)],
        has_thresholds=has_thresholds,
        unbatched_outputs=unbatched_outputs(task),
        derived_axes=dict(task.derived_axes),
        binds_by_order=not task.knows_its_names,
    )
    claims_independence = task.rows_ignore_padding and all(map(has_batch, task.inputs.values()))
    rows_independent = claims_independence and _rows_agree(facts, batch, results, forward)
    return replace(facts, rows_independent=rows_independent)


def _learn_inputs(task: Task, batch: Batch, results: Arrays, forward: Forward) -> dict[str, Tensor]:
    """Describe the model's inputs, and then those that only a file may take."""
    inputs = {}
    for name, array in batch.inputs.items():
        inert = _has_no_effect(name, batch, results, forward)
        inputs[name] = Tensor.of(array, task.inputs[name], inert=inert)
    for name, array in batch.implied.items():
        first_axes = next(iter(task.inputs.values()))
        inputs[name] = Tensor.of(array, first_axes, inert=True, implied=task.implied_inputs[name])
    return inputs


def _has_no_effect(name: str, batch: Batch, results: Arrays, forward: Forward) -> bool:
    """Whether the outputs stay the same when one of several inputs gets other values.

    An exporter drops such an input, as it does the mask of a model that is cut off at layer 0.
    """
    if len(batch.inputs) == 1:
        return False
    array = batch.inputs[name]
    other_values = np.zeros_like(array) if (array == 1).all() else np.ones_like(array)
    with ignoring_refusals("trying whether an input has an effect"):
        return same(results, forward(batch.inputs | {name: other_values}))
    return False  # If the model refuses other values, they certainly have an effect.


def _extra_probes(task: Task, rows_each: int, is_loop: bool, forward: Forward) -> list[_Probe]:
    """Run probes of other lengths than the first, and return those that the model takes."""
    count = _LEAST_EXTRA_PROBES
    if not is_loop:
        count = max(count, _LEAST_ROWS_IN_ALL // rows_each - 1)
    probes = []
    for tokens in _EXTRA_PROBE_TOKENS[:count]:
        batch = probe_batch(task, tokens)
        # The case that needs a refused shape reports it.
        with ignoring_refusals("a probe of the outputs' axes"):
            probes.append((batch, forward(batch.inputs)))
    return probes


def _learn_output(name: str, output: Output, probes: list[_Probe], is_loop: bool) -> Tensor:
    """Describe one output: its shape in the first probe, its usual sizes and its decision."""
    _, first_results = probes[0]
    tensor = Tensor.of(first_results[name], output.axes, class_axis=output.class_axis)
    values_and_masks = []
    for batch, results in probes:
        values = results[name]
        if values.ndim == len(tensor.axes):
            valid = np.broadcast_to(batch.valid(output.axes, values.shape), values.shape)
            values_and_masks.append((values, valid))
    least_scale = max(output.least_scale, getattr(output.decision, "least_scale", 0))
    has_fixed_size = [axis is None for axis in tensor.axes]
    sizes = learn_sizes(values_and_masks, has_fixed_size, least_scale)
    decision = store(output.decision, _unpadded_rows(values_and_masks))
    stepped = is_loop and output.axes[1:2] in ((STEPS,), ("calls",))
    return replace(tensor, decision=decision, sizes=sizes, stepped=stepped)


def _unpadded_rows(values_and_masks: list[tuple[np.ndarray, np.ndarray]]) -> Iterator[np.ndarray]:
    for values, valid in values_and_masks:
        for row, row_is_valid in zip(np.atleast_1d(values), np.atleast_1d(valid)):
            yield np.atleast_1d(unpadded(row, row_is_valid))


def _work_and_thresholds(batch: Batch, forward: Forward) -> tuple[int, bool]:
    """Return one pass's multiply-adds, and whether it compares values that rounding can move."""
    counter = WorkCounter()
    nudge = Nudge(0)  # It moves nothing, but notes whether it could have.

    def with_both(inputs: dict[str, Any], one_pass: Callable[[], Any]) -> Any:
        return nudge(inputs, lambda: counter(inputs, one_pass))

    with ignoring_refusals("counting the model's work"):
        forward(batch.inputs, with_both)
    return counter.multiply_adds, nudge.moved


def _has_fake_quantisers(model: Any) -> bool:
    """Whether the model has the modules that quantisation-aware training puts in."""
    class_names = (type(module).__name__ for module in model.modules())
    return any(re.search("FakeQuant|Quantizer$", name) for name in class_names)


def _require_no_nan_weights(model: Any, results: Arrays) -> None:
    """Raise `Unjudged` if NaN in the weights makes PyTorch's outputs NaN, which judge nothing."""
    if not any(np.isnan(values).any() for values in results.values()):
        return
    ruined = [name for name, tensor in model.state_dict().items() if tensor.isnan().any()]
    if ruined:
        names = ", ".join(ruined[:_MOST_NAMED])
        title = f"The checkpoint holds NaN in {names}, so PyTorch's outputs are NaN"
        raise Unjudged(title, ["Give a checkpoint from before training diverged."], blocking=True)


def _require_declared_batch(task: Task, results: Arrays, rows: int) -> None:
    """Raise `Unjudged` if an output lacks the batch axis that the task says it has.

    An output's axes start with "batch" by default, which may be wrong if no input has that axis.
    """
    if any(map(has_batch, task.inputs.values())):
        return
    for name, values in results.items():
        if values.shape[:1] != (rows,):
            title = f"{type(task).__name__}.outputs does not fit the model"
            problem = f"{name} has shape {list(values.shape)}, so its first axis is not 'batch'."
            advice = "Give its own axes, as in Output(axes=()) or Output(axes=('points',))."
            raise Unjudged(title, [problem, advice], blocking=True)


def _varies(task: Task, content: str) -> bool:
    """Whether the task makes other rows of this content from other seeds."""
    shape = Space.of(task).example(1, _PROBE_TOKENS)

    def row_from(seed: int) -> Arrays:
        return build_batch(task, Case(shape, content=content, seed=seed)).inputs

    # The case that needs a refused row reports it.
    with ignoring_refusals("trying whether a content varies"):
        first = row_from(0)
        return any(not same(first, row_from(seed)) for seed in range(1, _SEEDS_TRIED))
    return False


def _undeclared_state(model: Any, batch: Batch, first_results: Arrays, forward: Forward) -> str:
    """Return the attributes that make a second call give other outputs, or "" if it does not."""
    changed: list[str] = []

    def twice(inputs: object, one_pass: Callable[[], Any]) -> Any:
        changed.extend(changed_by(model, one_pass))
        return one_pass()

    with ignoring_refusals("looking for undeclared state"):
        if same(first_results, forward(batch.inputs, twice)):
            return ""
    return ", ".join(changed[:_MOST_NAMED]) or "an attribute"


def _argmax_caveats(name: str, output: Output, tensor: Tensor, probes: list[_Probe]) -> list[str]:
    """Return a caveat if an argmax runs, by default, over an axis that hardly holds classes."""
    if tensor.decision.name != "argmax" or output.class_axis is not None:
        return []
    rank = len(tensor.axes)
    if tensor.stepped:
        rank -= 1
    last_sizes = {results[name].shape[-1:] for _, results in probes}
    # [batch, tokens, classes] is usual, but the number of classes has no axis name, and is fixed.
    looks_spatial = rank > 3 or (rank == 3 and (tensor.axes[-1] or len(last_sizes) > 1))
    if not looks_spatial:
        return []
    return [
        f"The argmax of {name} runs over its last axis, which looks spatial, so its agreement may "
        "mean nothing. Name the axis of the classes, as in Output(..., class_axis=1)."
    ]


def _check_decisions(task: Task, outputs: dict[str, Tensor], results: Arrays) -> None:
    """Raise `Unjudged` if a decision does not fit PyTorch's own outputs: the task is then wrong."""
    limit = limit_for(FP32, 1)
    rules = {}
    problems = []
    for name, tensor in outputs.items():
        stored = tensor.decision
        class_axis = tensor.class_axis
        rules[name] = Rule(
            stored.name, tensor.sizes, FP32, limit, stored.settings, stored.source, class_axis
        )
        # It may count from either end, but it must not be the batch.
        if class_axis is not None and not 0 < abs(class_axis) < len(tensor.dims):
            shape = list(tensor.dims)
            problems.append(f"{name}: class_axis is {class_axis}, and it has shape {shape}")
    for name, rule in rules.items():
        if misfit := rule.decider.misfit(results[name]):
            problems.append(f"{name}: {misfit}")
    if not problems and any(isinstance(rule.decider, JointDecision) for rule in rules.values()):
        # A decision that reads several outputs shows only in use whether their shapes fit.
        worst = compare(Expectation(results, {}), results, rules).worst
        if worst.fault == "shape":
            problems.append(worst.summary)
    if problems:
        title = f"{type(task).__name__}.outputs does not fit the model"
        raise Unjudged(title, problems, blocking=True)


def _allowance(model: Any) -> int:
    """Return how many tokens the model runs in about a second.

    Each weight costs about one multiply-add a token, apart from those that are looked up.
    """
    weight_count = 0
    for module in model.modules():
        if "Embedding" not in type(module).__name__:
            weight_count += sum(weight.numel() for weight in module.parameters(False))
    tokens = _MULTIPLY_ADDS_A_SECOND / (weight_count + 1)
    return int(np.clip(tokens, _LEAST_ALLOWANCE, TOKEN_BUDGET))


def row_by_row(facts: Facts, batch: Batch, forward: Forward) -> Arrays:
    """Return the batch's outputs, from each row run alone without its padding."""
    outputs: Arrays = {}
    for row in range(len(batch.rows)):
        row_inputs = {}
        for name, array in batch.inputs.items():
            live = batch.live_part(facts.inputs[name].axes, row)
            row_inputs[name] = array[(slice(row, row + 1), *live)]
        for name, result in forward(row_inputs).items():
            axes = facts.outputs[name].axes
            if name not in outputs:
                dims = [_padded_size(batch, axis, size) for axis, size in zip(axes, result.shape)]
                outputs[name] = np.zeros([len(batch.rows), *dims[1:]], result.dtype)
            outputs[name][(row, *batch.live_part(axes, row))] = result[0]
    return outputs


def _padded_size(batch: Batch, axis: str | None, size_in_one_row: int) -> int:
    """Return the size of an output's dimension in the whole batch, where its rows are padded."""
    if axis is None or axis not in batch.rows[0]:
        return size_in_one_row
    return batch.shape.get(axis) or max(sizes[axis] for sizes in batch.rows)


def _rows_agree(facts: Facts, batch: Batch, together: Arrays, forward: Forward) -> bool:
    """Whether each row gives, when it runs alone, the outputs that it gave in the batch."""
    alone = row_by_row(facts, batch, forward)
    for name, tensor in facts.outputs.items():
        if together[name].shape != alone[name].shape:
            return False
        valid = batch.valid(tensor.axes, together[name].shape)
        tolerance = FP32_RTOL / STANDARD_ERRORS * tensor.sizes.typical
        close = np.isclose(together[name], alone[name], rtol=0, atol=tolerance)
        if not (close | ~valid).all():
            return False
    return True


def _largest_difference(first: Arrays, second: Arrays) -> float:
    """Return the largest absolute difference between two runs, or 1 if their shapes differ."""
    if any(first[name].shape != second[name].shape for name in first):
        return 1.0
    gaps = [np.abs(first[name].astype(float) - second[name]) for name in first]
    return max(float(np.nan_to_num(gap).max(initial=0)) for gap in gaps)
