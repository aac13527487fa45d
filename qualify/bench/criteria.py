"""What a file is held to on the host and the device, and the shapes that its engine must serve."""

from collections.abc import Iterator
from operator import gt, lt

from qualify.bench.bench import Bench
from qualify.candidate.candidate import Candidate
from qualify.cases import boundaries
from qualify.config.entry import Entry
from qualify.evidence import Caveat, Criteria
from qualify.portable.replay.plan import ReplayPlan

_LOOSER = {"atol": gt, "rtol": gt, "cosine": lt, "agreement": lt, "min_samples": lt}


def criteria(bench: Bench) -> Criteria:
    whole, *graph = (trials.question for trials in bench.trials)
    entry, space, candidate = bench.entry, bench.reference.space, bench.candidate
    signature, outline = candidate.signature, candidate.graph
    ranges = signature.profile(space, bench.reference.typical_shape)
    dynamic = {name: dims for name, dims in ranges.items() if signature.is_dynamic(name)}
    plan = ReplayPlan(
        signature.binding,
        whole.rules,
        entry.amend(candidate.policy).agreement,
        candidate.precision,
        profile=dynamic,
        fixed_inputs={name: dims for name, dims in ranges.items() if name not in dynamic},
        provider=entry.provider,
        tensorrt=entry.profile.tensorrt if entry.profile else "",
        budget=entry.budget.written(),
        samples=sum(len(case.inputs) for case in bench.plan.group("samples")),
        runtime=entry.runtime,
        engine=entry.engine,
        has_half="FLOAT16" in outline.dtypes,
        has_int8=outline.has_qdq,
        full_nodes=outline.full_nodes,
    )
    unrounded = graph[0].rules if graph else {}
    return Criteria(space.ranges, whole.form.runner.description, plan, unrounded)


def caveats_on(bench: Bench) -> Iterator[Caveat]:
    facts, binding = bench.reference.facts, bench.candidate.signature.binding
    yield from (Caveat(text, urgent=True) for text in _concessions(bench.candidate, bench.entry))
    yield from map(Caveat, (*facts.caveats, *boundaries.gaps(facts.space)))
    if facts.state:
        yield Caveat(f"Only a first call was compared, because {facts.about_state}", urgent=True)
    for ours, theirs in binding.inputs.items():
        if how := facts.inputs[ours].implied:
            yield Caveat(f"The file also takes {theirs}, which the caller must add: {how}.")
    if bench.trials[-1].question.on_samples:
        yield Caveat(
            "Not all of this file's rounding can be taken out, so its graph is held to a limit "
            "from the samples. Symmetric Q/DQ pairs around float weights allow a tight one."
        )


def _concessions(candidate: Candidate, entry: Entry) -> Iterator[str]:
    """What the entry lets pass that the defaults would not, and what nothing looks at."""
    bound, general = candidate.signature.binding.outputs, entry.tolerance.written()
    for name, default in candidate.form.policies.items():
        written, own = entry.amend(default, name), general.get(name, {})
        for key, looser in _LOOSER.items():
            value, usual = getattr(written, key), getattr(default, key)
            if looser(value, usual):
                where = f"tolerance.{name}.{key}" if key in own else f"tolerance.{key}"
                yield f"`{where}` is {value:g}, which is looser than the default of {usual:.4g}."
    if spare := [name for name in candidate.graph.outputs if name not in bound.values()]:
        yield f"Nothing checks these outputs of the file: {', '.join(spare)}."
    if entry.waived_branches:
        yield f"No input was sought that turns these branches: {', '.join(entry.waived_branches)}."
