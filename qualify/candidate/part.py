"""One ONNX file of a model, and the calls that it serves. `Part` is public."""

from dataclasses import replace
from pathlib import Path

from qualify.calls import STEPS
from qualify.candidate.findings import Findings
from qualify.candidate.signature import Signature
from qualify.errors import Unjudged, suggest
from qualify.portable.arrays import Shape
from qualify.portable.runners.build import BOUNDS, Profile
from qualify.portable.runners.script import Binding, Script
from qualify.reference.call_facts import CallFacts, Tensor
from qualify.reference.reference import Reference
from qualify.run import computed_once

_LEAST, _TYPICAL, _GREATEST = range(3)  # The bounds of a profile, as `Wiring.sizes` takes them.


class Part:
    """One ONNX file. Most models have one, and Whisper has an encoder and two decoders.

    Attributes:
        name: The file's name in the bundle, without .onnx.
        path: Where the file is now.
        graph: What the file declares, such as its opset, inputs and outputs.
        serves: The indices, among the task's calls, of those that this file answers.
    """

    def __init__(
        self, name: str, path: Path, digest: str, serves: list[int], reference: Reference
    ) -> None:
        self.name = name
        self.path = path
        self.serves = serves
        self._reference = reference
        self.findings = Findings(path, digest, reference)
        self.graph = self.findings.outline()

    @property
    def _calls(self) -> list[CallFacts]:
        return [self._reference.facts.calls[index] for index in self.serves]

    @computed_once
    def signature(self) -> Signature:
        """The file's inputs and outputs, matched with those of the calls that it serves."""
        self._require_known_names()
        entry = self._reference.entry
        inputs: dict[str, Tensor] = {}
        outputs: dict[str, Tensor] = {}
        for call in self._calls:
            outputs |= call.outputs
            for name, tensor in call.inputs.items():
                inert_so_far = inputs.get(name, tensor).inert
                inputs[name] = replace(tensor, inert=tensor.inert and inert_so_far)

        least, greatest = self._extreme(_LEAST), self._extreme(_GREATEST)
        ranges = {axis: (least[axis], greatest[axis]) for axis in least}
        formulas = [call.wiring.sums for call in self._calls]
        sums = {axis: repr([of_call.get(axis) for of_call in formulas]) for axis in formulas[0]}
        names = dict(entry.names) if entry.onnx else {}
        if self._reference.facts.binds_by_order:
            names |= _by_order(inputs, list(self.graph.inputs), names)
            names |= _by_order(outputs, list(self.graph.outputs), names)
        return Signature(self.graph, inputs, outputs, names, ranges, sums)

    def _require_known_names(self) -> None:
        """Raise if the entry's `names` or `tolerance` is for a tensor that the task lacks."""
        entry, facts = self._reference.entry, self._reference.facts
        tensors = [name for call in facts.calls for name in (*call.inputs, *call.outputs)]
        for key, written, known in (
            ("names", entry.names, tensors),
            ("tolerance", entry.tolerance.model_extra or (), [*facts.outputs]),
        ):
            unknown = [name for name in written if name not in known]
            if unknown:
                problem = f"the task has no {unknown[0]!r}. {suggest(unknown[0], known)}"
                raise Unjudged(f"{entry.where(key)}: {problem}", blocking=True)

    def _extreme(self, bound: int) -> Shape:
        """The least size of each axis over all the file's calls, or the greatest."""
        space, calls = self._reference.space, self._calls
        shape = space.largest if bound == _GREATEST else next(space.corners()) | space.one_step
        pick = max if bound == _GREATEST else min
        by_call = [call.wiring.sizes(shape, bound) for call in calls]
        sizes = {axis: pick(of_call[axis] for of_call in by_call) for axis in by_call[0]}
        # TensorRT wants sizes that fit together, though no one call may have them all.
        for axis, terms in calls[0].wiring.sums.items():
            if all(term in calls[0].wiring.sums for term in terms):
                sizes[axis] = sum(sizes[str(term)] for term in terms)
        return sizes

    def dims_at(self, shape: Shape) -> dict[str, list[int]]:
        """The dimensions of each input for a batch of this shape, halfway through any loop."""
        if self._reference.space.is_loop:
            shape = shape | {STEPS: (shape[STEPS] + 1) // 2}
        return self.signature.dims_at(self._calls[-1].wiring.sizes(shape, _TYPICAL))

    @property
    def largest_dims(self) -> dict[str, list[int]]:
        """The greatest dimensions that each input must take."""
        return self.signature.dims_at(self._extreme(_GREATEST))

    @property
    def profile(self) -> Profile:
        """TensorRT's optimisation profile: each input's least, typical and greatest dimensions."""
        least = self.signature.dims_at(self._extreme(_LEAST))
        typical = self.dims_at(self._reference.typical_shape)
        bounds = dict(zip(BOUNDS, (least, typical, self.largest_dims)))
        return {name: {bound: bounds[bound][name] for bound in BOUNDS} for name in least}

    def binding(self, call: CallFacts) -> Binding:
        """Which of the file's tensors takes and gives each value of one call.

        The keys are the names that a value has for the whole case, which in a loop are not those
        of the call: its `input_ids` are the case's `new_ids`.
        """
        facts, in_file = self._reference.facts, self.signature.binding
        sources = call.wiring.sources
        inputs = {sources.get(name, name): tensor for name, tensor in in_file.inputs.items()}
        judged = {
            sources.get(name, name): in_file.outputs[name]
            for name in call.outputs
            if sources.get(name, name) in facts.outputs and name in in_file.outputs
        }
        carried = {
            name: in_file.outputs[output]
            for name, output in call.wiring.carried.items()
            if output in in_file.outputs
        }
        return Binding(inputs, judged, self.name, carried, facts.unbatched_outputs)


def _by_order(
    tensors: dict[str, Tensor], file_names: list[str], names: dict[str, str]
) -> dict[str, str]:
    """Pair the tensors that no name matches by their order, if as many are left on each side."""
    unmatched = [name for name in tensors if name not in names and name not in file_names]
    taken = {names.get(name, name) for name in tensors}
    spare = [name for name in file_names if name not in taken]
    if len(unmatched) > len(spare):  # An exporter drops an input that has no effect.
        unmatched = [name for name in unmatched if not tensors[name].inert]
    return dict(zip(unmatched, spare)) if len(unmatched) == len(spare) else {}


def parts_of(
    paths: dict[str, Path], layout: list[str], hashes: dict[str, str], reference: Reference
) -> dict[str, Part]:
    """Each part by its name. `layout` names the part that serves each of the task's calls."""
    parts = {}
    for name in dict.fromkeys(layout):
        serves = [index for index, part in enumerate(layout) if part == name]
        parts[name] = Part(name, paths[name], hashes[f"{name}.onnx"], serves, reference)
    return parts


def script_of(parts: dict[str, Part], reference: Reference) -> Script:
    """The sequence of calls that runs a case on these files."""
    facts = reference.facts
    part_of_call = {index: part for part in parts.values() for index in part.serves}
    opening: list[Binding] = []
    steps: list[Binding] = []
    for index, call in enumerate(facts.calls):
        calls = opening if call.wiring.opens else steps
        calls.append(part_of_call[index].binding(call))
    framed = []  # The inputs of which each step takes one frame.
    if facts.space.is_loop and not facts.decoding:
        framed = [name for name, tensor in facts.inputs.items() if not tensor.implied]
    return Script(steps, opening, framed, facts.decoding)
