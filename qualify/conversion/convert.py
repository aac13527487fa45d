"""Chooses the conversion, and applies the user's own `keep_fp32`."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

import onnx_ir as ir

from qualify.conversion.calibration import Calibration
from qualify.conversion.fp16 import to_fp16
from qualify.conversion.int8 import to_int8
from qualify.errors import Unjudged, suggest
from qualify.evidence import Spared
from qualify.graph import editing
from qualify.graph.footprint import multiply_adds
from qualify.portable.runners.onnxruntime import OnnxRuntimeRunner, session_options
from qualify.reference.reference import Reference
from qualify.reference.rules import rules_for


def convert(source: Path, target: Path, reference: Reference) -> list[Spared]:
    entry, run, model = reference.entry, reference.run, editing.load(source)
    spared, kept = [], set()
    for pattern in entry.keep_fp32:
        found = {editing.name_of(node) for node in model.graph if _matches(node, pattern)}
        if not found:
            known = {module for node in model.graph for module in editing.modules_of(node)}
            advice = suggest(pattern, sorted(known, key=len)[:2000]) if known else ""
            title = f"{entry.where('keep_fp32')}: {pattern!r} matches no module, node or operator"
            raise Unjudged(title, [advice[:300]], blocking=True)
        kept |= found
        spared.append(Spared(pattern, f"`keep_fp32` names it ({len(found)} nodes)"))
    dims = reference.facts.input_dims(reference.space.usual)
    work = {item.node: item.count for item in multiply_adds(model, dims)}
    taken = {value.name for value in model.graph.inputs}
    del model
    full = OnnxRuntimeRunner(source, session_options(run.threads))
    outputs = reference.facts.outputs
    rules = rules_for(outputs, entry, dict.fromkeys(outputs, entry.policy))
    calibration = Calibration(reference, rules, full, taken)
    del full
    if entry.policy.quantised:
        reasons = to_int8(source, target, kept, work, calibration, run)
    else:
        reasons = to_fp16(source, target, kept, work, calibration, run)
    return [*spared, *(Spared(*item) for item in reasons.items())]


def _matches(node: ir.Node, pattern: str) -> bool:
    """A module may be named by the end of its path."""
    # TorchScript numbers the later calls of a module that is used twice.
    paths = (p for path in editing.modules_of(node) for p in (path, re.sub(r"_\d+$", "", path)))
    by_module = any(fnmatchcase(f".{path}", f"*.{pattern}") for path in paths)
    return by_module or fnmatchcase(editing.name_of(node), pattern) or node.op_type == pattern
