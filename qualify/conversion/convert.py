"""An FP32 export in FP16, or in INT8 with the rest in FP16. What must be FP32 stays so."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qualify.config.entry import Entry
from qualify.config.targets import HALF_STEPS_OPSET
from qualify.conversion.calibration import Calibration, lessons_from
from qualify.conversion.fp16 import needing_fp32
from qualify.conversion.int8 import Quantiser
from qualify.errors import Unjudged, suggest
from qualify.evidence import Spared
from qualify.graph import editing, half, qdq
from qualify.graph.footprint import multiply_adds
from qualify.portable.judge.policy import FP16, INT8
from qualify.portable.runners.onnxruntime import OnnxRuntimeRunner, session_options
from qualify.reference.reference import Reference

_IR_OF_OPSET_19 = 9


def convert(source: Path, target: Path, reference: Reference, opset: int) -> list[Spared]:
    """`opset` is the converted file's."""
    entry, run, model = reference.entry, reference.run, editing.load(source)
    named = {pattern: _named(model, pattern, entry) for pattern in entry.keep_fp32}
    spared = [Spared(p, f"`keep_fp32` names it ({len(found)} nodes)") for p, found in named.items()]
    kept = set().union(*named.values())
    dims = reference.facts.input_dims(reference.space.usual)
    work = {item.node: item.count for item in multiply_adds(model, dims)}
    taken = {value.name for value in model.graph.inputs}
    del model
    full = OnnxRuntimeRunner(source, session_options(run.threads))
    lessons = list(lessons_from(full, reference, taken))
    del full
    more, reasons = needing_fp32(source, kept, work, Calibration(reference, lessons, FP16), run)
    kept, model = kept | more, editing.load(source)
    spared += [Spared(*item) for item in reasons.items()]
    if entry.policy.quantised:
        half_steps = opset >= HALF_STEPS_OPSET and entry.takes_half_steps
        stored_as = np.float16 if half_steps else np.float32
        quantiser = Quantiser(Calibration(reference, lessons, INT8), run, stored_as)
        spared += [Spared(*item, "fp16") for item in quantiser.quantise(model, kept, work).items()]
        if not half_steps:
            kept |= set(map(editing.name_of, qdq.int8_nodes(model.graph)))
        if (
            opset > model.opset_imports[""]
        ):  # From 18 to 19, operators only gained types and options.
            model.opset_imports[""], model.ir_version = (
                opset,
                max(model.ir_version, _IR_OF_OPSET_19),
            )
    half.to_half(model, kept)
    editing.save(model, target, external=editing.has_external_data(source))
    return spared


def _named(model: ir.Model, pattern: str, entry: Entry) -> set[str]:
    found = {editing.name_of(node) for node in model.graph if _matches(node, pattern)}
    if not found:
        known = {module for node in model.graph for module in editing.modules_of(node)}
        advice = suggest(pattern, sorted(known, key=len)[:2000]) if known else ""
        title = f"{entry.where('keep_fp32')}: {pattern!r} matches no module, node or operator"
        raise Unjudged(title, [advice[:300]], blocking=True)
    return found


def _matches(node: ir.Node, pattern: str) -> bool:
    """A module may be named by the end of its path."""
    # TorchScript numbers the later calls of a module that is used twice.
    paths = (p for path in editing.modules_of(node) for p in (path, re.sub(r"_\d+$", "", path)))
    by_module = any(fnmatchcase(f".{path}", f"*.{pattern}") for path in paths)
    return by_module or fnmatchcase(editing.name_of(node), pattern) or node.op_type == pattern
