"""What is learnt from the PyTorch model once, and cached."""

import re
from collections.abc import Callable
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

Forward = Callable[..., Arrays]

_LEAST_PROBE_ROWS = 8  # From which the outputs' usual sizes are learnt.


@dataclass(frozen=True)
class Facts:
    space: Space
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    labels: list[str]
    caveats: list[str]
    padding_by_input: dict[str, int]
    single_row: bool
    has_tokens: bool
    repeat_error: float  # Between two runs on one batch.
    options: list[str]  # Those that the task takes.
    state: str  # What the model remembers from one call to the next, if that changes its outputs.
    rounds: bool  # It was trained with quantisation, and PyTorch rounds as the file does.
    rows_independent: bool = False
    loop: list[CallFacts] = field(default_factory=list)
    decoding: Decoding | None = None
    varied_contents: list[str] = field(default_factory=list)  # Those that change with the seed.
    has_thresholds: bool = False  # It compares values that rounding can move.
    unbatched_outputs: list[str] = field(default_factory=list)  # The file's have no batch axis.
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
        shares_an_input = not all(has_batch(t.axes) for t in self.inputs.values() if not t.implied)
        return shares_an_input or self.space.has_unpadded_range

    @property
    def has_mask(self) -> bool:
        return any("mask" in name and not tensor.implied for name, tensor in self.inputs.items())

    @property
    def about_state(self) -> str:
        return (
            f"the model keeps state in {self.state}: a second call on the same input gives other "
            "outputs. A file has no memory, so have forward() take and return that state, and "
            'declare it in the task, as in carried = {"state": "state_out"}.'
        )


def probe_batch(task: Task, tokens: int = 14) -> Batch:
    space = Space.of(task)
    content = "pair" if "pair" in space.contents else "natural"
    case = space.ragged(space.example(3, tokens), content)
    return build_batch(task, replace(case, seed=tokens - 14))


def same(first: Arrays, second: Arrays) -> bool:
    return all(np.array_equal(first[name], second[name], equal_nan=True) for name in first)


def learn(task: Task, model: Any, forward: Forward) -> Facts:
    batch = probe_batch(task)
    results = forward(batch.inputs)
    _require_no_nan_weights(model, results)
    again = forward(batch.inputs)

    inputs = {}
    for name, array in batch.inputs.items():
        # An exporter drops an input that has no effect, such as the mask at layer 0.
        other = np.zeros_like(array) if (array == 1).all() else np.ones_like(array)
        inert = False  # If the model refuses other values, it certainly has an effect.
        with ignoring_refusals("trying whether an input has an effect"):
            inert = len(batch.inputs) > 1 and same(results, forward(batch.inputs | {name: other}))
        inputs[name] = Tensor.of(array, task.inputs[name], inert=inert)
    for name, array in batch.implied.items():
        first = next(iter(task.inputs.values()))
        inputs[name] = Tensor.of(array, first, inert=True, implied=task.implied_inputs[name])
    loops = Space.of(task).is_loop
    probes, outputs, caveats = [(batch, results)], {}, list(task.signoff_caveats)
    more_probes = max(3, 0 if loops else _LEAST_PROBE_ROWS // len(batch.rows) - 1)
    for more in (probe_batch(task, tokens) for tokens in (9, 11, 17, 15, 16, 18, 19)[:more_probes]):
        with ignoring_refusals(
            "a probe of the outputs' axes"
        ):  # The case that needs such a shape reports it.
            probes.append((more, forward(more.inputs)))
    _require_declared_batch(task, results, len(batch.rows))
    for name, output in judged_outputs(task).items():
        learnt = _output(output, [(batch, results[name]) for batch, results in probes])
        outputs[name] = replace(
            learnt, stepped=loops and output.axes[1:2] in ((STEPS,), ("calls",))
        )
        caveats += _argmax_caveats(
            name, output, {run[name].shape[-1:] for _, run in probes}, outputs[name]
        )
    _check_decisions(task, outputs, results)
    space, work, nudge = Space.of(task), WorkCounter(), Nudge(0)
    with ignoring_refusals("counting the model's work"):
        forward(batch.inputs, lambda given, run: nudge(given, lambda: work(given, run)))
    token_work = work.multiply_adds / space.tokens(batch.shape)
    facts = Facts(
        replace(space, allowance=_allowance(model), token_work=token_work),
        inputs,
        outputs,
        labels=list(map(str, task.labels)),
        caveats=caveats,
        padding_by_input=dict(task.padding_by_input),
        single_row=task.returns_one_row,
        has_tokens=task.token_table_of(model) is not None,
        repeat_error=0.0 if same(results, again) else _difference(results, again),
        options=list(task.option_types or ()),
        state=_state(model, batch, results, forward) if same(results, again) else "",
        rounds=any(re.search("FakeQuant|Quantizer$", type(m).__name__) for m in model.modules()),
        loop=learn_calls(task, model, {n for n in task.inputs if inputs[n].inert}) if loops else [],
        decoding=task.decoding(),
        varied_contents=[content for content in space.contents if _varies(task, content)],
        has_thresholds=nudge.moved,
        unbatched_outputs=unbatched_outputs(task),
        derived_axes=dict(task.derived_axes),
        binds_by_order=not task.knows_its_names,
    )
    claimed = task.rows_ignore_padding and all(map(has_batch, task.inputs.values()))
    independent = claimed and _rows_agree(facts, batch, results, forward)
    return replace(facts, rows_independent=independent)


def _require_no_nan_weights(model: Any, results: Arrays) -> None:
    """Weights that training ruined make PyTorch's outputs NaN, so nothing can be compared."""
    if not any(np.isnan(values).any() for values in results.values()):
        return
    ruined = [name for name, tensor in model.state_dict().items() if tensor.isnan().any()]
    if ruined:
        title = f"The checkpoint holds NaN in {', '.join(ruined[:3])}, so PyTorch's outputs are NaN"
        raise Unjudged(title, ["Give a checkpoint from before training diverged."], blocking=True)


def _require_declared_batch(task: Task, results: Arrays, rows: int) -> None:
    """An output's axes start with "batch" by default, which is wrong if the inputs have none."""
    if any(map(has_batch, task.inputs.values())):
        return
    for name, values in results.items():
        if values.shape[:1] != (rows,):
            title = f"{type(task).__name__}.outputs does not fit the model"
            found = f"{name} has shape {list(values.shape)}, so its first axis is not 'batch'."
            advice = "Give its own axes, as in Output(axes=()) or Output(axes=('points',))."
            raise Unjudged(title, [found, advice], blocking=True)


def _varies(task: Task, content: str) -> bool:
    """Whether the task makes other rows of this content from other seeds."""
    shape = Space.of(task).example(1, 14)
    rows = (build_batch(task, Case(shape, content=content, seed=seed)).inputs for seed in range(8))
    with ignoring_refusals(
        "trying whether a content varies"
    ):  # The case that needs such a row reports it.
        first = next(rows)
        return any(not same(first, other) for other in rows)
    return False


def _state(model: Any, batch: Batch, first: Arrays, forward: Forward) -> str:
    changed: list[str] = []

    def twice(given: object, once: Callable[[], Any]) -> Any:
        changed.extend(changed_by(model, once))
        return once()

    with ignoring_refusals("looking for undeclared state"):
        if same(first, forward(batch.inputs, twice)):
            return ""
    return ", ".join(changed[:3]) or "an attribute"


def _argmax_caveats(name: str, output: Output, widths: set[Any], tensor: Tensor) -> list[str]:
    rank = len(tensor.axes) - tensor.stepped
    spatial = rank > 3 or (rank == 3 and (tensor.axes[-1] or len(widths) > 1))
    text = (
        f"The argmax of {name} runs over its last axis, which looks spatial, so its agreement may "
        "mean nothing. Name the axis of the classes, as in Output(..., class_axis=1)."
    )
    return (
        [text] if tensor.decision.name == "argmax" and output.class_axis is None and spatial else []
    )


def _check_decisions(task: Task, tensors: dict[str, Tensor], results: Arrays) -> None:
    """A decision that does not fit PyTorch's own outputs is the task's mistake."""
    common = FP32, limit_for(FP32, 1)
    rules = {
        n: Rule(
            t.decision.name, t.sizes, *common, t.decision.settings, t.decision.source, t.class_axis
        )
        for n, t in tensors.items()
    }
    problems = [
        f"{name}: class_axis is {t.class_axis}, and it has shape {list(t.dims)}"
        for name, t in tensors.items()
        if t.class_axis is not None
        and not (0 < t.class_axis < len(t.dims) or -len(t.dims) < t.class_axis < 0)
    ]
    misfits = {name: rule.decider.misfit(results[name]) for name, rule in rules.items()}
    problems += [f"{name}: {misfit}" for name, misfit in misfits.items() if misfit]
    if not problems and any(isinstance(rule.decider, JointDecision) for rule in rules.values()):
        found = compare(Expectation(results, {}), results, rules).worst
        problems += [found.summary] * (found.fault == "shape")
    if problems:
        raise Unjudged(
            f"{type(task).__name__}.outputs does not fit the model", problems, blocking=True
        )


def _allowance(model: Any) -> int:
    """Each weight costs about one multiply-add a token, apart from those that are looked up."""
    parts = (part for part in model.modules() if "Embedding" not in type(part).__name__)
    weights = sum(weight.numel() for part in parts for weight in part.parameters(False))
    return int(np.clip(6e10 / (weights + 1), 512, TOKEN_BUDGET))


def _output(output: Output, probes: list[tuple[Batch, np.ndarray]]) -> Tensor:
    tensor = Tensor.of(probes[0][1], output.axes, class_axis=output.class_axis)
    runs = [
        (values, np.broadcast_to(batch.valid(output.axes, values.shape), values.shape))
        for batch, values in probes
        if values.ndim == len(tensor.axes)
    ]
    rows = (np.atleast_1d(row) for run in runs for row in map(unpadded, *np.atleast_1d(*run)))
    least = max(output.least_scale, getattr(output.decision, "least_scale", 0))
    sizes = learn_sizes(runs, [axis is None for axis in tensor.axes], least)
    return replace(tensor, decision=store(output.decision, rows), sizes=sizes)


def row_by_row(facts: Facts, batch: Batch, forward: Forward) -> Arrays:
    """The batch's outputs, from each row run alone without its padding."""
    outputs: Arrays = {}
    for at, sizes in enumerate(batch.rows):
        cuts = {name: batch.live_part(facts.inputs[name].axes, at) for name in batch.inputs}
        row = {name: batch.inputs[name][(slice(at, at + 1), *cut)] for name, cut in cuts.items()}
        for name, result in forward(row).items():
            axes = facts.outputs[name].axes
            if name not in outputs:
                padded = {a: batch.shape.get(a) or max(r[a] for r in batch.rows) for a in sizes}
                dims = [padded.get(axis or "", size) for axis, size in zip(axes, result.shape)]
                outputs[name] = np.zeros([len(batch.rows), *dims[1:]], result.dtype)
            outputs[name][(at, *batch.live_part(axes, at))] = result[0]
    return outputs


def _rows_agree(facts: Facts, batch: Batch, together: Arrays, forward: Forward) -> bool:
    alone = row_by_row(facts, batch, forward)
    for name, tensor in facts.outputs.items():
        if together[name].shape != alone[name].shape:
            return False
        valid = batch.valid(tensor.axes, together[name].shape)
        near = FP32_RTOL / STANDARD_ERRORS * tensor.sizes.typical
        close = np.isclose(together[name], alone[name], rtol=0, atol=near)
        if not (close | ~valid).all():
            return False
    return True


def _difference(first: Arrays, second: Arrays) -> float:
    if any(first[name].shape != second[name].shape for name in first):
        return 1.0
    gaps = [np.abs(first[name].astype(float) - second[name]) for name in first]
    return max(float(np.nan_to_num(gap).max(initial=0)) for gap in gaps)
