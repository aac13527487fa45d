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


class Part:
    def __init__(
        self, name: str, path: Path, digest: str, serves: list[int], reference: Reference
    ) -> None:
        """`serves` has the places of its calls among the task's."""
        self.name, self.path, self.serves, self._reference = name, path, serves, reference
        self.findings = Findings(path, digest, reference)
        self.graph = self.findings.outline()

    @property
    def _calls(self) -> list[CallFacts]:
        return [self._reference.facts.calls[at] for at in self.serves]

    @computed_once
    def signature(self) -> Signature:
        entry, facts = self._reference.entry, self._reference.facts
        tensors = [name for call in facts.calls for name in (*call.inputs, *call.outputs)]
        for key, given, known in (
            ("names", entry.names, tensors),
            ("tolerance", entry.tolerance.model_extra or (), [*facts.outputs]),
        ):
            for name in set(given) - set(known):
                problem = f"the task has no {name!r}. {suggest(name, known)}"
                raise Unjudged(f"{entry.where(key)}: {problem}", blocking=True)
        inputs: dict[str, Tensor] = {}
        for name, tensor in (item for call in self._calls for item in call.inputs.items()):
            inputs[name] = replace(tensor, inert=tensor.inert and inputs.get(name, tensor).inert)
        outputs = {name: tensor for call in self._calls for name, tensor in call.outputs.items()}
        least, most = self._extreme(0), self._extreme(2)
        ranges = {axis: (least[axis], most[axis]) for axis in least}
        each = [call.wiring.sums for call in self._calls]
        sums = {axis: repr([own.get(axis) for own in each]) for axis in each[0]}
        names = dict(entry.names) if entry.onnx else {}
        if facts.binds_by_order:
            names |= _by_order(inputs, list(self.graph.inputs), names)
            names |= _by_order(outputs, list(self.graph.outputs), names)
        return Signature(self.graph, inputs, outputs, names, ranges, sums)

    def _extreme(self, bound: int) -> Shape:
        """The least sizes over all its calls, or the greatest."""
        space, calls = self._reference.space, self._calls
        shape = space.largest if bound else next(space.corners()) | space.one_step
        each = [call.wiring.sizes(shape, bound) for call in calls]
        sizes = {axis: (max if bound else min)(own[axis] for own in each) for axis in each[0]}
        # TensorRT wants sizes that fit together, though no one call may have them all.
        for axis, terms in calls[0].wiring.sums.items():
            if all(term in calls[0].wiring.sums for term in terms):
                sizes[axis] = sum(sizes[str(term)] for term in terms)
        return sizes

    def dims_at(self, shape: Shape) -> dict[str, list[int]]:
        """Of each of the file's inputs for a batch of this shape, halfway through any loop."""
        halfway = {STEPS: (shape[STEPS] + 1) // 2} if self._reference.space.is_loop else {}
        return self.signature.dims_at(self._calls[-1].wiring.sizes(shape | halfway, 1))

    @property
    def largest_dims(self) -> dict[str, list[int]]:
        return self.signature.dims_at(self._extreme(2))

    @property
    def profile(self) -> Profile:
        """For each of the file's inputs: its least, typical and greatest dimensions."""
        least, typical = self.signature.dims_at(self._extreme(0)), self._reference.typical_shape
        bounds = dict(zip(BOUNDS, (least, self.dims_at(typical), self.largest_dims)))
        return {name: {bound: bounds[bound][name] for bound in BOUNDS} for name in least}

    def binding(self, call: CallFacts) -> Binding:
        """By the names that the loop gives its tensors."""
        names, wiring = self.signature.binding, call.wiring
        ours = {name: wiring.sources.get(name, name) for name in (*names.inputs, *call.outputs)}
        judged = (name for name in call.outputs if ours[name] in self._reference.facts.outputs)
        return Binding(
            {ours[name]: theirs for name, theirs in names.inputs.items()},
            {ours[name]: names.outputs[name] for name in judged if name in names.outputs},
            self.name,
            {n: names.outputs[out] for n, out in wiring.carried.items() if out in names.outputs},
            self._reference.facts.unbatched_outputs,
        )


def _by_order(ours: dict[str, Tensor], theirs: list[str], names: dict[str, str]) -> dict[str, str]:
    """Pairs the tensors that no name matches, if as many are left on each side."""
    left = [name for name in ours if names.get(name, name) not in theirs and name not in names]
    spare = [name for name in theirs if name not in {names.get(own, own) for own in ours}]
    if len(left) > len(spare):  # An exporter drops an input that has no effect.
        left = [name for name in left if not ours[name].inert]
    return dict(zip(left, spare)) if len(left) == len(spare) else {}


def parts_of(
    paths: dict[str, Path], layout: list[str], hashes: dict[str, str], reference: Reference
) -> dict[str, Part]:
    """`layout` names the part for each of the task's calls."""
    return {
        name: Part(
            name,
            paths[name],
            hashes[f"{name}.onnx"],
            [at for at, part in enumerate(layout) if part == name],
            reference,
        )
        for name in dict.fromkeys(layout)
    }


def script_of(parts: dict[str, Part], reference: Reference) -> Script:
    facts, serving = reference.facts, {at: part for part in parts.values() for at in part.serves}
    made = [(call.wiring.opens, serving[at].binding(call)) for at, call in enumerate(facts.calls)]
    streams = facts.space.is_loop and not facts.decoding
    return Script(
        [binding for opens, binding in made if not opens],
        [binding for opens, binding in made if opens],
        [name for name, tensor in facts.inputs.items() if streams and not tensor.implied],
        facts.decoding,
    )
