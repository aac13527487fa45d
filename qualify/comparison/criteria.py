"""What a file is held to on the host and the device, and the shapes that its engine must serve."""

from collections.abc import Iterator
from operator import gt, lt

from qualify.candidate.candidate import Candidate
from qualify.candidate.part import Part
from qualify.cases import boundaries
from qualify.comparison.answering import kind_of
from qualify.comparison.comparator import Comparator
from qualify.config.entry import Entry
from qualify.evidence import Caveat, Criteria
from qualify.portable.replay.plan import ReplayPlan
from qualify.portable.runners.build import Build

_LOOSER = {
    "atol": gt,
    "rtol": gt,
    "cosine": lt,
    "agreement": lt,
    "min_samples": lt,
    "min_inputs": lt,
}


def criteria(comparator: Comparator) -> Criteria:
    whole, *graph = (case_runners.evaluator for case_runners in comparator.case_runners)
    entry, space, candidate = comparator.entry, comparator.reference.space, comparator.candidate
    builds = {name: build_of(part, entry.engine) for name, part in candidate.parts.items()}
    last = builds.pop(candidate.script.steps[-1].part)
    plan = ReplayPlan(
        candidate.script,
        whole.rules,
        entry.amend(candidate.policy).agreement,
        candidate.precision,
        profile=last.profile,
        fixed_inputs=last.fixed_inputs,
        provider=entry.provider,
        tensorrt=entry.profile.tensorrt if entry.profile else "",
        budget=entry.budget.on_every_module(),
        module_budgets=entry.budget.by_module(),
        samples=sum(len(case.inputs) for case in comparator.plan.group("samples")),
        runtime=entry.runtime,
        engine=entry.engine,
        has_half=last.has_half,
        has_int8=last.has_int8,
        full_nodes=last.full_nodes,
        other_parts=builds,
        kind=kind_of(comparator).name if comparator.reference.samples.has_labels else None,
    )
    return Criteria(space.ranges, whole.variant.description, plan, graph[0].rules if graph else {})


def build_of(part: Part, engine: str) -> Build:
    ranges, outline = part.profile, part.graph
    dynamic = {name: dims for name, dims in ranges.items() if part.signature.is_dynamic(name)}
    return Build(
        dynamic,
        engine,
        has_half="FLOAT16" in outline.dtypes,
        has_int8=outline.has_qdq,
        full_nodes=outline.full_nodes,
        part=part.name,
        fixed_inputs={name: dims for name, dims in ranges.items() if name not in dynamic},
    )


def caveats_on(comparator: Comparator) -> Iterator[Caveat]:
    facts, binding = comparator.reference.facts, comparator.candidate.signature.binding
    yield from (
        Caveat(*pair, urgent=True) for pair in _concessions(comparator.candidate, comparator.entry)
    )
    yield from (Caveat("task", text) for text in facts.caveats)
    yield from (Caveat("corners", text) for text in boundaries.gaps(facts.space))
    for ours, theirs in () if facts.space.is_loop else binding.inputs.items():
        if how := facts.inputs[ours].implied:
            yield Caveat(
                "extra-input", f"The file also takes {theirs}, which the caller must add: {how}."
            )
    if comparator.case_runners[-1].evaluator.on_samples:
        yield Caveat(
            "limit-from-samples",
            "Not all of this file's rounding can be taken out, so its graph is held to a limit "
            "from the samples. Symmetric Q/DQ pairs around float weights allow a tight one.",
        )


def _concessions(candidate: Candidate, entry: Entry) -> Iterator[tuple[str, str]]:
    """What the entry lets pass that the defaults would not, and what nothing looks at."""
    general = entry.tolerance.written()
    for name, default in candidate.variant.policies.items():
        written, own = entry.amend(default, name), general.get(name, {})
        for key, looser in _LOOSER.items():
            value, usual = getattr(written, key), getattr(default, key)
            if looser(value, usual):
                where = f"tolerance.{name}.{key}" if key in own else f"tolerance.{key}"
                text = f"`{where}` is {value:g}, which is looser than the default of {usual:.4g}."
                yield "looser-limit", text
    if spare := candidate.problems(lambda part: part.signature.unbound_outputs()):
        yield "unchecked-output", f"Nothing checks these outputs of the file: {', '.join(spare)}."
    for axis in entry.unpadded_axes:
        yield "never-padded", f"No row was padded along {axis}, so none may be on the device."
    if entry.waived_branches:
        places = ", ".join(entry.waived_branches)
        yield "waived-branch", f"No input was sought that takes the other way at {places}."
