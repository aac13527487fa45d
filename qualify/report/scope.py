"""What a run has shown and what it has not, in the words of the sign-off."""

from collections.abc import Iterator

from qualify import evidence as records
from qualify.config.entry import Entry
from qualify.evidence import Caveat, Criteria, Evidence, FileUnderTest, TargetCheck
from qualify.portable.arrays import describe_shape
from qualify.portable.replay.plan import SavedCase
from qualify.report.terminal import REUSED


def caveats_of_the_run(entry: Entry, evidence: Evidence) -> Iterator[Caveat]:
    """The caveats that follow from the entry's target, and from running on a host."""
    target, file = entry.profile, evidence.last(FileUnderTest)
    if not target:
        text = "No `target` is set, so nothing was checked against a JetPack release."
        yield Caveat("no-target", text)
    else:
        for fact in target.unconfirmed:
            yield Caveat("unconfirmed", f"{entry.target}: {fact}.")
    if target and not target.replay:
        text = f"{target.name} gets static checks only: its Python cannot replay."
        yield Caveat("no-replay", text)
    if entry.provider == "tensorrt" and file and not file.policy.half:
        text = 'An engine built with --fp16 is not covered by an FP32 run. Set engine = "fp16".'
        yield Caveat("fp16-engine", text, standing=True)
    built = evidence.last(records.EngineBuild)
    untried = "Nothing has been run on hardware."
    if built and built.engine_bytes:
        untried = f"{built.builder} built an engine for {built.gpu}, but no engine was run."
    elif target and entry.provider == "tensorrt" and file and "tensorrt-rtx" not in file.versions:
        untried += " No engine was built: that needs the extra [tensorrt]."
    yield Caveat("host-only", f"Run on this host's CPU only. {untried}", standing=True)


def basis(entry: Entry, evidence: Evidence) -> dict[str, list[str]]:
    """How each kind of claim is known."""
    target, file, criteria = entry.profile, evidence.last(FileUnderTest), evidence.last(Criteria)
    basis: dict[str, list[str]] = {"measured": [], "simulated": [], "from_tables": []}
    if file and criteria and evidence.results:
        ran = "Outputs and decisions against eager FP32 PyTorch, at the listed shapes"
        basis["simulated" if file.policy.half else "measured"].append(
            f"{ran}, on {criteria.runner}."
        )
        if file.policy.half:
            basis["measured"].append("That the file loads and runs on onnxruntime's CPU provider.")
    if evidence.last(records.Reused):
        basis["measured"].append(REUSED)
    if target and evidence.last(TargetCheck):
        basis["from_tables"].append(f"What {target.name} can load. Source: {target.source}.")
        basis["from_tables"].append(f"TensorRT's operators. Source: {target.parser.source}.")
    built = evidence.last(records.EngineBuild)
    knows_memory = bool(entry.modules or entry.memory_gb)
    if target and knows_memory and built and built.has_memory_figures:
        basis["simulated"].append(f"Memory, as {built.builder} plans it. JetPack's may differ.")
    elif target and knows_memory:
        basis["simulated"].append("Memory, estimated from the graph, without TensorRT's workspace.")
    if built and built.engine_bytes:
        basis["measured"].append(f"That {built.builder} builds it for {built.gpu}.")
    basis["not_checked"] = [
        "Building with the Jetson's own TensorRT, and results, latency and memory on a GPU. "
        "The replay does that.",
        "Shapes outside `axes`, and those inside it that are not listed. Shapes that take one path "
        "through the model are likely to behave alike, which is no proof.",
        *(
            f"{describe_shape(case.shape).capitalize()}. The replay runs it."
            for case in evidence.all(SavedCase)
            if case.group == "device-only"
        ),
        "Whether the trained model is good at its job, or wrong in a way that both sides share.",
    ]
    if criteria and criteria.plan.script.loops:
        basis["not_checked"].append("Which paths the model's code has. A loop's sizes are sampled.")
    if not target:
        basis["not_checked"].append("Whether any JetPack release can load the file.")
    elif not knows_memory:
        basis["not_checked"].append("Whether the model fits the module's memory. Set `modules`.")
    return basis
