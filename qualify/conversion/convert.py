"""Converts an FP32 export to FP16, or to INT8 with the rest in FP16. `convert` is the way in.

A node stays in FP32 if the entry's `keep_fp32` names it, or if FP16 is measured to break it. A
model may have several files, called parts, such as an encoder and a decoder.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qualify.config.entry import Entry
from qualify.config.targets import FP16_SCALES_OPSET
from qualify.conversion import layer_groups
from qualify.conversion.calibration import Calibration, Surroundings, calibration_batches
from qualify.conversion.fp16 import needing_fp32
from qualify.conversion.half_cache import narrow_cache
from qualify.conversion.int8 import Quantiser
from qualify.errors import Unjudged, suggest
from qualify.evidence import KeptInHigherPrecision
from qualify.graph import editing, half, qdq
from qualify.graph.footprint import multiply_adds
from qualify.portable.judge.policy import FP16, INT8, Policy
from qualify.portable.runners.onnxruntime import OnnxRuntimeRunner, session_options
from qualify.portable.runners.script import Script
from qualify.reference.reference import Reference

_IR_OF_OPSET_19 = 9
# These bound the advice for a pattern that matches nothing, since a model has many modules.
_MOST_MODULES_TO_SUGGEST = 2000
_MOST_ADVICE_LETTERS = 300

_NodesByPart = dict[str, set[str]]  # A part's name -> the names of some of its nodes.


class Unconverted(NamedTuple):
    """An FP32 export, with what is needed to run it."""

    paths: dict[str, Path]  # The file of each part.
    script: Script  # The calls that run a case on the parts.
    dims: dict[str, dict[str, list[int]]]  # Each part's input dimensions, at the usual shape.


def convert(
    export: Unconverted, folder: Path, reference: Reference, opset: int
) -> list[KeptInHigherPrecision]:
    """Convert each part of the export, measuring it while the other parts stay in FP32.

    Args:
        export: The FP32 files.
        folder: Where the converted files are saved, under their original names.
        reference: The PyTorch side. Its entry names the precision, and it supplies the inputs.
        opset: The opset that the converted files should have.

    Returns:
        What was kept in a higher precision than the entry asks for, and why.

    Raises:
        Unjudged: A pattern in `keep_fp32` matches nothing.
    """
    threads = reference.run.threads
    named_nodes, work = _named_nodes_and_work(export, reference.entry)
    kept_higher = []
    for pattern, nodes_by_part in named_nodes.items():
        count = sum(len(nodes) for nodes in nodes_by_part.values())
        kept_higher.append(KeptInHigherPrecision(pattern, f"`keep_fp32` names it ({count} nodes)"))

    fp32_runners = {
        part: OnnxRuntimeRunner(path, session_options(threads))
        for part, path in export.paths.items()
    }
    batches = list(calibration_batches(fp32_runners, export.script, reference))
    models = {}
    for part, source in export.paths.items():
        other_runners = {name: runner for name, runner in fp32_runners.items() if name != part}
        if not other_runners:
            fp32_runners = {}  # The only part's session is not run again, and its memory is needed.
        surroundings = Surroundings(export.script, part, other_runners)
        calibration_for = partial(Calibration, reference, batches, surroundings)
        kept: set[str] = set()
        for nodes_by_part in named_nodes.values():
            kept |= nodes_by_part[part]
        models[part], kept_in_part = _convert_part(
            source, kept, work[part], calibration_for, reference, opset
        )
        prefix = f"{source.name}: " if other_runners else ""
        kept_higher += [replace(item, part=prefix + item.part) for item in kept_in_part]

    if export.script.decoding:
        narrow_cache(models, export.script)
    for part, source in export.paths.items():
        editing.save(models.pop(part), folder / source.name, editing.has_external_data(source))
    return kept_higher


def _convert_part(
    source: Path,
    kept: set[str],
    work: dict[str, int],
    calibration_for: Callable[[Policy], Calibration],
    reference: Reference,
    opset: int,
) -> tuple[ir.Model, list[KeptInHigherPrecision]]:
    """Return one file's converted model, and what the measurements kept in a higher precision.

    `kept` names the nodes that the user keeps in FP32, and `work` gives each layer's multiply-adds.
    """
    entry = reference.entry
    run = reference.run
    broken_by_fp16, reasons = needing_fp32(source, kept, work, calibration_for(FP16), run)
    kept = kept | broken_by_fp16
    model = editing.load(source)
    kept_higher = [KeptInHigherPrecision(name, reason) for name, reason in reasons.items()]

    if entry.policy.quantised:
        fp16_scales = opset >= FP16_SCALES_OPSET and entry.takes_fp16_scales
        quantiser = Quantiser(calibration_for(INT8), run, np.float16 if fp16_scales else np.float32)
        kept_higher += _quantise(model, quantiser, kept, work, entry)
        if not fp16_scales:
            # A pair with an FP32 scale takes and gives FP32, as must the layers fused with it.
            kept |= {editing.name_of(node) for node in qdq.int8_nodes(model.graph)}
        _raise_opset_for_fp16_scales(model, opset)
    half.to_half(model, kept)
    return model, kept_higher


def _quantise(
    model: ir.Model, quantiser: Quantiser, kept: set[str], work: dict[str, int], entry: Entry
) -> list[KeptInHigherPrecision]:
    """Add Q/DQ pairs to the model in place, and return the layers that are left to run in FP16."""
    kept_in_fp16 = []
    depthwise: set[str] = set()
    if not entry.takes_int8_depthwise:
        depthwise = layer_groups.depthwise(model.graph) - kept
    if depthwise:
        reason = "TensorRT 8 often finds no INT8 kernel for one"
        kept_in_fp16.append(
            KeptInHigherPrecision(f"{len(depthwise)} depthwise convolutions", reason, "fp16")
        )
    for layer, reason in quantiser.quantise(model, kept | depthwise, work).items():
        kept_in_fp16.append(KeptInHigherPrecision(layer, reason, "fp16"))
    return kept_in_fp16


def _raise_opset_for_fp16_scales(model: ir.Model, opset: int) -> None:
    """Restamp a model that is one opset short of allowing FP16 scales, if `opset` is later.

    No node needs changing, since operators only gained types and options between those two opsets.
    """
    current = model.opset_imports[""]
    if opset > current and current == FP16_SCALES_OPSET - 1:
        model.opset_imports[""] = opset
        model.ir_version = max(model.ir_version, _IR_OF_OPSET_19)


def _named_nodes_and_work(
    export: Unconverted, entry: Entry
) -> tuple[dict[str, _NodesByPart], dict[str, dict[str, int]]]:
    """Return the nodes that each `keep_fp32` pattern names, and each part's multiply-adds by node.

    Raises `Unjudged` for a pattern that names no node of any part.
    """
    named_nodes: dict[str, _NodesByPart] = {pattern: {} for pattern in entry.keep_fp32}
    work = {}
    modules: set[str] = set()
    for part, path in export.paths.items():
        model = editing.load(path)
        work[part] = {item.node: item.count for item in multiply_adds(model, export.dims[part])}
        for node in model.graph:
            modules.update(editing.modules_of(node))
        for pattern, nodes_by_part in named_nodes.items():
            nodes_by_part[part] = editing.nodes_named(model, pattern)

    for pattern, nodes_by_part in named_nodes.items():
        if not any(nodes_by_part.values()):
            shortest_modules = sorted(modules, key=len)[:_MOST_MODULES_TO_SUGGEST]
            advice = suggest(pattern, shortest_modules) if modules else ""
            title = f"{entry.where('keep_fp32')}: {pattern!r} matches no module, node or operator"
            raise Unjudged(title, [advice[:_MOST_ADVICE_LETTERS]], blocking=True)
    return named_nodes, work
