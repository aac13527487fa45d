"""Names the likely cause of a mismatch, where an experiment points to one.

An experiment changes the failing input, or PyTorch's output, in the way that one common mistake
would, and looks at whether the two sides then agree. For example, if the file gives the same
result with an attention mask of all ones, it ignores the mask.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from qualify.candidate.kept_results import Sessions
from qualify.cases.case import Case
from qualify.comparison.analysis import conditions_between
from qualify.comparison.case_run import CaseRun
from qualify.comparison.comparator import Comparator
from qualify.comparison.headroom import first_harm, peaks
from qualify.comparison.inspections import moves_with_batch_mates
from qualify.diagnosis.activations import guesses
from qualify.diagnosis.loops import loop_causes, stalled_state
from qualify.diagnosis.modules import Location
from qualify.diagnosis.shrinking import Smallest
from qualify.portable.arrays import Arrays
from qualify.portable.judge.compare import compare
from qualify.portable.judge.rule import Expectation
from qualify.portable.logs import log_giving_up
from qualify.portable.runners.runner import RuntimeFault
from qualify.reference.facts import same

_MOST_ERROR_LEFT = (
    0.2  # A loose limit is easily met, so a cause must also explain most of the error.
)


class Causes:
    """The experiments on one failing case. Each private generator yields what it confirms."""

    def __init__(self, comparator: Comparator, smallest: Smallest, case_run: CaseRun) -> None:
        self.comparator = comparator
        self.smallest = smallest
        self.case_run = case_run
        self.facts, self.runs = comparator.reference.facts, comparator.reference.runs
        self.rules, self.outputs = case_run.evaluator.rules, case_run.evaluator.outputs

    def of_precision(self, seen: Case) -> str:
        """How FP16's or INT8's rounding caused the failure, or an empty string if it did not."""
        case_run, variant = self.case_run, self.case_run.evaluator.variant
        if case_run.result.fault in ("crash", "shape"):
            return ""
        if self.comparator.result(self.smallest.case).without_qdq and not variant.without_qdq:
            return (
                "the file is right with its Q/DQ pairs taken out. Calibrate on inputs like this "
                "one, name the sensitive layers in `keep_fp32`, or use FP16."
            )
        if not variant.policy.half:
            return ""
        if stalled := next(stalled_state(self.comparator, case_run), ""):
            return stalled
        harm = first_harm(
            peaks(case_run.evaluator, [self.runs.batch(seen), case_run.batch]), variant.policy
        )
        proven = case_run.result.fault == "non-finite" or not harm
        # A CPU computes FP16 in FP32.
        return (
            harm
            if proven or self._file_gives({}, case_run.expectation.outputs, variant.open())
            else ""
        )

    def likely(self, location: Location | None) -> str:
        """The first cause that an experiment confirms, or an empty string."""
        worst, signature = self.case_run.result.worst, self.comparator.candidate.signature
        if "invalid dimensions" in worst.summary and any(signature.frozen_axes()):
            return "an axis is fixed in the file. Export with it declared dynamic."
        if self.facts.state:
            return self.facts.about_state
        ran = worst.fault not in ("crash", "shape")
        return next(self._candidates(location or Location()) if ran else self._sizes(), "")

    def _file_gives(self, changes: Arrays, wanted: Arrays, runners: Sessions | None = None) -> bool:
        """Whether the file gives these outputs when some inputs are changed."""
        batch = self.case_run.batch
        try:
            actual = self.outputs(replace(batch, inputs=batch.inputs | changes), runners)
        except RuntimeFault as fault:
            log_giving_up("an experiment on the file", fault)
            return False
        return self._close(wanted, actual)

    def _close(self, wanted: Arrays, actual: Arrays) -> bool:
        """Whether the outputs in `wanted` are met, within their limits."""
        rules = {name: rule for name, rule in self.rules.items() if name in wanted}
        return not compare(
            Expectation(wanted, self.case_run.expectation.valid), actual, rules
        ).fault

    def _explains(self, name: str, wanted: np.ndarray, got: np.ndarray) -> bool:
        """Whether the guess `wanted` meets the file's output, and leaves little of the error."""
        guess = Expectation({name: wanted.astype(np.float32)}, self.case_run.expectation.valid)
        left = compare(guess, {name: got}, {name: self.rules[name]})
        return not left.fault and left.error < _MOST_ERROR_LEFT * self.case_run.result.worst.error

    def _candidates(self, where: Location) -> Iterator[str]:
        """Every experiment in turn, with the most specific causes first."""
        case_run, smallest = self.case_run, self.smallest
        inputs, expected = case_run.batch.inputs, case_run.expectation.outputs
        if any(
            np.isnan(np.where(case_run.expectation.valid[n], a, 0)).any()
            for n, a in expected.items()
        ):
            yield "PyTorch itself returns NaN for this input, so mend the model first."
        graph = self.comparator.candidate.graph
        if case_run.result.fault == "non-finite":
            if smallest.needs_padding and graph.infinite_masks:
                yield "padding leaves a softmax with nothing to attend to. Use a finite mask value."
            return
        if not self._file_gives({}, case_run.actual, case_run.evaluator.variant.runners_again):
            yield "; ".join(["the result changes between runs", *graph.training_nodes[:1]]) + "."
        for first, second in combinations(inputs, 2):
            swapped = {first: inputs[second], second: inputs[first]}
            if inputs[first].shape == inputs[second].shape and self._file_gives(swapped, expected):
                yield f"{first} and {second} are swapped. List input_names in forward()'s order."
        types = inputs.get("token_type_ids", np.zeros(0))
        one_pair = types.any() and not smallest.needs_rows
        if one_pair and self._file_gives({"token_type_ids": types * 0}, case_run.actual):
            yield "token_type_ids are ignored. Pass them to the model when exporting."
        yield from loop_causes(self.comparator, case_run)
        yield from self._branches()
        yield from self._other_inputs()
        yield from self._other_pixels()
        if smallest.needs_padding:
            yield from self._missing_positions()
            yield from self._padding()
        if smallest.needs_rows and moves_with_batch_mates(self.comparator, case_run):
            yield "rows affect each other: something reduces or normalises across the batch."
        yield from self._added_activation()
        if smallest.needs_content:
            yield from self._content()
        yield from self._frozen_values()
        yield from self._sizes()
        yield from self._everywhere(where)

    def _worst_output(self) -> tuple[str, np.ndarray, np.ndarray]:
        """The name of the output that is furthest off, PyTorch's array for it, and the file's."""
        name = self.case_run.result.worst.output
        return name, self.case_run.expectation.outputs[name], self.case_run.actual[name]

    def _added_activation(self) -> Iterator[str]:
        """Whether the file's output is PyTorch's after one more activation or clamp."""
        name, wanted, got = self._worst_output()
        if wanted.shape != got.shape or not wanted.size or self.rules[name].decider.index_outputs:
            return
        if changes := self._activation(got):
            activation, temperature = changes["activation"], changes.get("temperature", 1)
            what = "no activation" if activation == "none" else f"a {activation}"
            text = f"the graph applies {what} to {name}"
            if temperature != 1:
                text += f" at temperature {temperature:g}"
            text += ", unlike PyTorch's model."
            if self._activates:
                line = self.comparator.entry.line_with("options", changes)
                text += f" If it is meant to, write {line}"
            yield text
        moved = got[~np.isclose(wanted, got, rtol=1e-3)]
        # Any small change can look like a clamp, but a real one's bounds are round.
        is_round = moved.size < got.size and np.allclose(moved, moved.round(2), rtol=1e-7)
        if is_round and self._explains(name, np.clip(wanted, got.min(), got.max()), got):
            yield f"the graph applies a clamp to {name}, which PyTorch's model does not."

    @property
    def _activates(self) -> bool:
        """Whether the task has the options that describe an added activation."""
        return {"activation", "temperature"} <= set(self.facts.options)

    def _activation(self, got: np.ndarray) -> dict[str, Any]:
        """The options under which PyTorch would give this for the worst output, if any."""
        name, wanted, _ = self._worst_output()
        written = self.comparator.entry.options if self._activates else {}
        now = written.get("activation", "none"), written.get("temperature", 1.0)
        axis, valid = self.rules[name].class_axis or -1, self.case_run.expectation.valid[name]
        for activation, temperature, result in guesses(wanted, got, valid, axis, *now):
            if (activation, temperature) != now and self._explains(name, result, got):
                changes = {"activation": activation, "temperature": temperature}
                return {
                    key: value for key, value in changes.items() if value != 1 or key in written
                }
        return {}

    def _other_inputs(self) -> Iterator[str]:
        """Whether the file is right when it is fed another form, such as pixels from 0 to 255."""
        batch, (name, wanted, got) = self.case_run.batch, self._worst_output()
        for options, inputs in self.comparator.reference.model.task.inputs_under_options(
            batch.inputs
        ):
            actual = self.outputs(replace(batch, inputs=batch.inputs | inputs))
            if wanted.shape != got.shape or self._close(self.case_run.actual, actual):
                continue
            right = self._close(self.case_run.expectation.outputs, actual)
            more = {} if right or not self._activates else self._activation(actual[name])
            if right or more:
                line = self.comparator.entry.line_with("options", options | more)
                yield f"the file takes its input in another form. If it is meant to, write {line}"

    def _other_pixels(self) -> Iterator[str]:
        """Whether the file is right when a picture's colours are reversed, or in another range."""
        for name, pixels in self.case_run.batch.inputs.items():
            if pixels.ndim != 4 or pixels.shape[1] != 3 or pixels.dtype.kind != "f":
                continue
            forms = {
                "with red and blue swapped": pixels[:, ::-1].copy(),
                "times 255": pixels * 255,
                "divided by 255": pixels / 255,
            }
            for form, changed in forms.items():
                if self._file_gives({name: changed}, self.case_run.expectation.outputs):
                    yield f"the file is right if it is fed {name} {form}, unlike PyTorch's model."

    def _missing_positions(self) -> Iterator[str]:
        """Whether a decoder that pads on the left has no way to learn where each row starts."""
        facts, padded = self.facts, self.case_run.batch.padded_left
        takes = self.comparator.candidate.signature.binding.inputs
        lacks = "position_ids" in facts.calls[-1].inputs and "position_ids" not in takes
        if facts.decoding and padded and lacks:
            axis = facts.space.axes[padded[0]]
            never = {padded[0]: {"min": axis.low, "max": axis.high, "pads": False}}
            yield (
                "the file takes no position_ids, so padding on the left can shift a row's "
                "positions. Export it with that input or, if you never pad, write "
                + self.comparator.entry.line_with("axes", never)
            )

    def _padding(self) -> Iterator[str]:
        """Whether the file ignores the mask, reads the padding, or expects it on the other side."""
        batch = self.case_run.batch
        name, array = next(iter(batch.inputs.items()))
        axes = self.facts.inputs[name].axes
        live = batch.valid(axes, array.shape)
        other = np.where(live, array, array.max()).astype(array.dtype)
        masks = {key: np.ones_like(mask) for key, mask in batch.inputs.items() if "mask" in key}
        if masks and self._file_gives(masks, self.case_run.actual):
            yield "the attention mask is ignored. Export with a padded example, and pass the mask."
        # Otherwise PyTorch sees padding too.
        hidden = self.facts.has_mask or self.facts.rows_independent
        if hidden and not self._file_gives({name: other}, self.case_run.actual):
            yield "padding leaks into the result: pooling counts it, or a layer lacks the mask."
        if axes[1:] and axes[1] in batch.padded_left:
            shifts = [row[axes[1]] for row in batch.rows]
            on_the_right = {
                key: np.stack([np.roll(row, shift, axis=0) for row, shift in zip(rows, shifts)])
                for key, rows in batch.inputs.items()
                if rows.shape[:2] == array.shape[:2]
            }
            if self._file_gives(on_the_right, self.case_run.expectation.outputs):
                yield "the graph assumes padding on the right, and this tokenizer pads on the left."

    def _content(self) -> Iterator[str]:
        """Whether the file has other embeddings for some tokens, or clips its input."""
        name, values = next(iter(self.case_run.batch.inputs.items()))
        stale = self.comparator.candidate.stale_tokens()
        if stale and np.isin(values, stale).any():
            yield "some tokens' embeddings differ from the checkpoint's. Export it again."
        top = 0.9 * np.abs(values).max()
        if values.dtype.kind == "f" and top:
            clipped = replace(
                self.case_run.batch,
                inputs=self.case_run.batch.inputs | {name: values.clip(-top, top)},
            )
            if same(self.outputs(clipped), self.case_run.actual):
                yield f"the graph clips {name}: cutting its peaks changes nothing."

    def _branches(self) -> Iterator[str]:
        """Whether PyTorch's code goes another way on this input than on one that passes."""
        usual = replace(self.smallest.case, content="natural")
        usual = usual if usual.shape else Case(self.case_run.batch.shape)
        seen = self.runs.watched(self.case_run.batch)
        if not (seen and seen.exits) or self.comparator.result(usual).fault:
            return
        passing = self.runs.watched(self.runs.batch(usual))
        if passing and not seen.traces_like(passing):
            turned = [place for place, way in seen.exits.items() if way != passing.exits.get(place)]
            places = turned[:1] or [place for place, way in seen.exits.items() if not way.taken]
            yield (
                f"{' or '.join(places[:3])} branches on values, and this input goes another way "
                "than one that passes. Tracing froze the branch: write it with torch.where."
            )

    def _frozen_values(self) -> Iterator[str]:
        """Whether the user's code takes values out of PyTorch, and only the traced input passes."""
        seen = (
            self.runs.watched(self.case_run.batch) if self.comparator.entry.runs_own_code else None
        )
        exits = seen.exits.items() if seen else ()
        places = [place for place, line in exits if line.own and line.kind != "size"]
        if not places or self.comparator.entry.onnx:
            return
        if not self.comparator.result(self.facts.space.traced).fault:
            yield (
                f"{places[0]} takes values out of PyTorch, and the input that was traced "
                "passes. Tracing froze what was made of them: compute it with torch."
            )

    def _sizes(self) -> Iterator[str]:
        """Whether either side changes its path between the failing shape and the passing one."""
        shape, smallest = self.case_run.batch.shape, self.smallest
        if smallest.edge and smallest.sudden and self.case_run.result.worst.measured:
            window = self.facts.space.axes[smallest.edge[0]].window or 0
            if window and any(0 <= smallest.edge[1] - size <= 3 for size in (window // 2, window)):
                yield f"it starts at the edge of the attention window of {window}: check that edge."
        if not smallest.passes or (smallest.edge and not smallest.sudden):
            return
        comparator, shapes = self.comparator, (shape, shape | smallest.passes)
        found = conditions_between(comparator.reference, comparator.candidate, shapes)
        in_pytorch = [test for test in found if test.side == "PyTorch"]
        in_graph = [test for test in found if test.side != "PyTorch"]
        for test in in_pytorch:
            yield (
                f"PyTorch tests {test.text} at {test.where}, which turns between the two shapes. "
                "Such a branch is frozen when it is traced."
            )
        for test in in_graph:
            yield (
                f"the graph depends on {test.text} at {test.where}, and PyTorch's code tests no "
                "such thing: a size, or the end of a table, is frozen into the file."
            )

    def _permuted(self) -> bool:
        """Whether the order that fits the worst output also mends it on another input."""
        name, wanted, got = self._worst_output()
        if wanted.shape != got.shape or wanted.ndim < 2 or not wanted.size:
            return False
        ours, theirs = (self.rules[name].classes_last(side) for side in (wanted, got))
        ours, theirs = (side.reshape(-1, side.shape[-1])[0] for side in (ours, theirs))
        order, rule = ours.argsort()[theirs.argsort().argsort()], self.rules[name]
        other = self.comparator.outcome(replace(self.facts.space.traced, seed=1)).worst
        if not (other.result.fault and other.result.worst.measured):
            return False
        expected = other.expectation
        moved = rule.classes_back(rule.classes_last(expected.outputs[name])[..., order])
        found = compare(Expectation({name: moved}, expected.valid), other.actual, {name: rule})
        return not found.fault

    def _everywhere(self, where: Location) -> Iterator[str]:
        """The causes of a fault that shows on every input, going by the module where it starts."""
        if self._permuted():
            yield "the values are right but in another order, so the labels are permuted."
        if where.output_is:
            yield f"the file returns the output of {where.output_is}: the wrong layer."
        if where.first_wrong and not where.has_weights:
            yield "that module has no weights, so a function there or just before it differs."
        if where.weights_found:
            yield "that module's weights are in the file, so the steps that lead to it differ."
        if where.weights_found is False:
            own = [
                n
                for n in self.comparator.reference.seeded_weights
                if n.startswith(f"{where.first_wrong}.")
            ]
            if own:
                yield (
                    f"the checkpoint lacks {own[0]}, so a file exported elsewhere has other values "
                    "for it. Pass the trained checkpoint with --checkpoint."
                )
            yield (
                "that module's weights are not in the file: a stale export, a fresh head "
                "or a damaged file."
            )
