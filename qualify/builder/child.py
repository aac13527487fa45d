"""Parses and builds each of a model's ONNX files with TensorRT-RTX.

It runs as a process of its own, because the builder may abort or take all the memory.
"""

import json
import os
import re
import sys
from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import tensorrt_rtx as trt

from qualify.builder.log import compiled_plan, plain, planned_memory
from qualify.evidence import CompiledPlan, EngineBuild, Refusal
from qualify.portable.children import end_with_parent
from qualify.portable.files import write_json
from qualify.portable.logs import giving_up
from qualify.portable.runners.build import Profile
from qualify.portable.runners.runner import RuntimeFault
from qualify.portable.runners.tensorrt_builder import add_profile


@dataclass
class BuildJob:
    """What to build for one ONNX file."""

    path: str
    profile: Profile
    gpu: str
    plugins: list[str]
    is_qualifys_export: bool
    has_pairs: bool = False  # Of QuantizeLinear and DequantizeLinear nodes.


class Refused(Exception):
    """The parser or the builder will not take the file."""

    def __init__(self, reason: str, node: str = "", operator: str = "") -> None:
        self.reason = reason
        self.node = node
        self.operator = operator


class _Logger(trt.ILogger):
    """Keeps the errors, and the lines that describe the engine's kernels and memory."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[str] = []
        self.profile_warnings: list[str] = []
        self.about_the_plan = ""

    def log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.ERROR):
            self.errors.append(message)
        elif "not self-consistent" in message:
            self.profile_warnings.append(message)
        elif "LayerType: " in message or " Memory: " in message:
            self.about_the_plan += f"{message}\n"


_LOGGER = _Logger()  # TensorRT goes on using the first that it is given.


def _compile(path: str, job: BuildJob) -> EngineBuild:
    """Parse and build the file at `path`. Raises `Refused`."""
    builder = trt.Builder(_LOGGER)
    network = builder.create_network()
    parser = trt.OnnxParser(network, _LOGGER)
    if not parser.parse_from_file(path):
        if not parser.num_errors:
            raise RuntimeError("; ".join(_LOGGER.errors) or "the parser gave no reason")
        error = parser.get_error(0)
        operator = error.node_operator() or error.func().removeprefix("import")
        raise Refused(plain(error.desc()), error.node_name(), operator)
    config = builder.create_builder_config()
    config.num_compute_capabilities = 1
    config.set_compute_capability(getattr(trt.ComputeCapability, job.gpu), 0)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.clear_flag(trt.BuilderFlag.TF32)
    try:
        add_profile(builder, network, config, job.profile)
    except RuntimeFault as fault:
        raise Refused(str(fault)) from None
    _LOGGER.errors.clear()
    _LOGGER.profile_warnings.clear()
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise Refused(plain("\n".join(_LOGGER.errors[:2])))
    log = _LOGGER.about_the_plan
    _LOGGER.about_the_plan = ""
    weight_bytes, activation_bytes = planned_memory(log)
    return EngineBuild(
        f"TensorRT-RTX {trt.__version__}",
        job.gpu,
        engine.nbytes,
        compiled_plan(log),
        profile_warnings=list(map(plain, _LOGGER.profile_warnings)),
        weight_bytes=weight_bytes,
        activation_bytes=activation_bytes,
    )


def _in_fp16(job: BuildJob, scratch: Path) -> EngineBuild | None:
    """The build of an INT8 file with FP16 in place of its Q/DQ pairs, which INT8 has to beat."""
    from qualify.graph import editing, half
    from qualify.graph.arithmetic import full_nodes
    from qualify.graph.unrounding import remove_pairs

    model = editing.load(Path(job.path))
    kept = set(full_nodes(model, editing.element_types(model)))
    if not remove_pairs(model):
        return None
    half.to_half(model, kept)
    editing.save(model, scratch / "half.onnx", external=True)
    del model
    with giving_up("building the file in FP16 for comparison", Refused):
        return _compile(str(scratch / "half.onnx"), job)
    return None


def build(job: BuildJob, scratch: Path) -> EngineBuild:
    """Build one file, or tell why the builder refuses it.

    TensorRT-RTX lacks a few operators that JetPack has. If the file holds one, only the graph
    before it is built, and the result lists what was left out.
    """
    try:
        return _compile(job.path, job)
    except Refused as error:
        refused = error
    # Only a refusal needs the graph, which is slow to load.
    from qualify.builder import knowledge
    from qualify.graph import editing

    model = editing.load(Path(job.path))
    nodes = list(model.graph.all_nodes())
    unbuilt = EngineBuild(f"TensorRT-RTX {trt.__version__}", job.gpu)
    left_out = []
    if any(knowledge.why_left_out(node, job.plugins) for node in model.graph):
        left_out = knowledge.cut(model, job.plugins)
        if not model.graph.outputs:
            return replace(unbuilt, left_out=left_out)
        editing.save(model, scratch / "model.onnx", external=True)
        try:
            return replace(_compile(str(scratch / "model.onnx"), job), left_out=left_out)
        except Refused as error:
            refused = error
    # `plain` has dropped the error about a missing CUDA driver, which follows every other one.
    if not refused.reason or re.search("out of memory|bad_alloc|OutOfMemory", refused.reason):
        raise RuntimeError(refused.reason or "it gave no reason but the absence of a GPU")
    return replace(unbuilt, left_out=left_out, refusal=_explained(refused, nodes, job))


def _explained(refused: Refused, nodes: list[Any], job: BuildJob) -> Refusal:
    """The refusal with its node, that node's PyTorch module, and what to write instead."""
    from qualify.builder import knowledge
    from qualify.graph import editing

    named = [
        node
        for node in nodes
        if node.name and (node.name == refused.node or node.name in refused.reason)
    ]
    # One node's name may be part of another's, so the longest is the one meant.
    node = max(named, key=lambda node: len(node.name), default=None)
    node = node or next((node for node in nodes if node.op_type == refused.operator), None)
    modules = editing.modules_of(node, job.is_qualifys_export) if node else []
    return Refusal(
        node=editing.label(node) if node else "",
        module=modules[-1] if modules else "",
        reason=refused.reason,
        advice=knowledge.advice(node.op_type if node else "", refused.reason),
        file=Path(job.path).name,
    )


def _added(first: EngineBuild, second: EngineBuild) -> EngineBuild:
    """The builds of two of a model's files, summed into one."""
    refusal = first.refusal or second.refusal
    plan = None
    if first.plan and second.plan:
        plan = CompiledPlan(
            first.plan.kernels + second.plan.kernels,
            dict(Counter(first.plan.products) + Counter(second.plan.products)),
            first.plan.fused_attentions + second.plan.fused_attentions,
        )
    in_fp16 = None
    if first.in_fp16 or second.in_fp16:
        # A file without Q/DQ pairs has no build for comparison, and counts as it is.
        first_fp16 = replace(first.in_fp16 or first, in_fp16=None)
        second_fp16 = replace(second.in_fp16 or second, in_fp16=None)
        in_fp16 = _added(first_fp16, second_fp16)
    return replace(
        first,
        engine_bytes=0 if refusal else first.engine_bytes + second.engine_bytes,
        plan=plan,
        weight_bytes=first.weight_bytes + second.weight_bytes,
        activation_bytes=first.activation_bytes + second.activation_bytes,
        left_out=first.left_out + second.left_out,
        refusal=refusal,
        profile_warnings=first.profile_warnings + second.profile_warnings,
        in_fp16=in_fp16,
    )


def _main(folder: Path) -> None:
    """Build the jobs in `folder`/job.json, and write the result there."""
    end_with_parent()
    jobs = [BuildJob(**job) for job in json.loads((folder / "job.json").read_bytes())]
    builds = [build(job, folder) for job in jobs]
    # Saved now, so that the parent still has a result if the FP16 builds below crash.
    write_json(folder / "own.json", asdict(reduce(_added, builds)))
    for at, (job, built) in enumerate(zip(jobs, builds)):
        if job.has_pairs and built.engine_bytes and not built.left_out:
            builds[at] = replace(built, in_fp16=_in_fp16(job, folder))
    write_json(folder / "result.json", asdict(reduce(_added, builds)))
    os._exit(0)  # Nothing is left to save, so skip the library's slow teardown.


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
