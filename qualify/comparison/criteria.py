"""Gathers what a file is held to, on the host and the device, and the caveats that go with it."""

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

# For each key of `tolerance`: whether a written value is looser than the default, given the two.
_IS_LOOSER = {
    "atol": gt,
    "rtol": gt,
    "cosine": lt,
    "agreement": lt,
    "min_samples": lt,
    "min_inputs": lt,
}


def criteria(comparator: Comparator) -> Criteria:
    """Return the record of each output's rule, and of how the device is to build and judge."""
    evaluator, *without_qdq = [case_runner.evaluator for case_runner in comparator.case_runners]
    entry = comparator.entry
    space = comparator.reference.space
    candidate = comparator.candidate
    builds = {name: build_of(part, entry.engine) for name, part in candidate.parts.items()}
    # The part that a loop calls at each step is the plan's own. Any others are listed apart.
    main_build = builds.pop(candidate.script.steps[-1].part)
    plan = ReplayPlan(
        candidate.script,
        evaluator.rules,
        entry.amend(candidate.policy).agreement,
        candidate.precision,
        profile=main_build.profile,
        fixed_inputs=main_build.fixed_inputs,
        provider=entry.provider,
        tensorrt=entry.profile.tensorrt if entry.profile else "",
        budget=entry.budget.on_every_module(),
        module_budgets=entry.budget.by_module(),
        samples=sum(len(case.inputs) for case in comparator.plan.group("samples")),
        runtime=entry.runtime,
        engine=entry.engine,
        has_half=main_build.has_half,
        has_int8=main_build.has_int8,
        full_nodes=main_build.full_nodes,
        other_parts=builds,
        kind=kind_of(comparator).name if comparator.reference.samples.has_labels else None,
    )
    unrounded_rules = without_qdq[0].rules if without_qdq else {}
    return Criteria(space.ranges, evaluator.variant.description, plan, unrounded_rules)


def build_of(part: Part, engine: str) -> Build:
    """Return what TensorRT needs to know to build one ONNX file, such as its inputs' shapes."""
    profile = part.profile
    outline = part.graph
    dynamic = {name: dims for name, dims in profile.items() if part.signature.is_dynamic(name)}
    return Build(
        dynamic,
        engine,
        has_half="FLOAT16" in outline.dtypes,
        has_int8=outline.has_qdq,
        full_nodes=outline.full_nodes,
        part=part.name,
        fixed_inputs={name: dims for name, dims in profile.items() if name not in dynamic},
    )


def caveats_on(comparator: Comparator) -> Iterator[Caveat]:
    """Yield the caveats that follow from the entry, the task and the file, before any case runs."""
    facts = comparator.reference.facts
    binding = comparator.candidate.signature.binding
    for topic, text in _concessions(comparator.candidate, comparator.entry):
        yield Caveat(topic, text, urgent=True)
    for text in facts.caveats:
        yield Caveat("task", text)
    for text in boundaries.gaps(facts.space):
        yield Caveat("corners", text)
    if not facts.space.is_loop:
        for task_name, file_name in binding.inputs.items():
            if how := facts.inputs[task_name].implied:
                text = f"The file also takes {file_name}, which the caller must add: {how}."
                yield Caveat("extra-input", text)
    if comparator.case_runners[-1].evaluator.on_samples:
        yield Caveat(
            "limit-from-samples",
            "Not all of this file's rounding can be taken out, so its graph is held to a limit "
            "from the samples. Symmetric Q/DQ pairs around float weights allow a tight one.",
        )


def _concessions(candidate: Candidate, entry: Entry) -> Iterator[tuple[str, str]]:
    """Yield a caveat's topic and text for each thing that is checked loosely, or not at all."""
    tolerance = entry.tolerance.written()
    for name, default_policy in candidate.variant.policies.items():
        policy = entry.amend(default_policy, name)
        keys_of_output = tolerance.get(name, {})
        for key, is_looser in _IS_LOOSER.items():
            value = getattr(policy, key)
            default = getattr(default_policy, key)
            if is_looser(value, default):
                where = f"tolerance.{name}.{key}" if key in keys_of_output else f"tolerance.{key}"
                text = f"`{where}` is {value:g}, which is looser than the default of {default:.4g}."
                yield "looser-limit", text
    if unbound := candidate.problems(lambda part: part.signature.unbound_outputs()):
        yield "unchecked-output", f"Nothing checks these outputs of the file: {', '.join(unbound)}."
    for axis in entry.unpadded_axes:
        yield "never-padded", f"No row was padded along {axis}, so none may be on the device."
    if entry.waived_branches:
        places = ", ".join(entry.waived_branches)
        yield "waived-branch", f"No input was sought that takes the other way at {places}."
