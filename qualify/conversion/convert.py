"""An FP32 export in FP16, or in INT8 with the rest in FP16. What must be FP32 stays so."""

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


class Unconverted(NamedTuple):
    paths: dict[str, Path]  # By part.
    script: Script
    dims: dict[str, dict[str, list[int]]]  # Of each part's inputs, at the usual shape.


def convert(
    export: Unconverted, folder: Path, reference: Reference, opset: int
) -> list[KeptInHigherPrecision]:
    """Each part is searched while the others stay FP32. `opset` is the converted files'."""
    entry, threads = reference.entry, reference.run.threads
    named, work = _read(export, entry)
    spared = [
        KeptInHigherPrecision(
            pattern, f"`keep_fp32` names it ({sum(map(len, found.values()))} nodes)"
        )
        for pattern, found in named.items()
    ]
    full = {
        n: OnnxRuntimeRunner(path, session_options(threads)) for n, path in export.paths.items()
    }
    batches = list(calibration_batches(full, export.script, reference))
    models = {}
    for part, source in export.paths.items():
        others = {name: runner for name, runner in full.items() if name != part}
        full = full if others else {}  # Its memory is needed.
        calibration = partial(
            Calibration, reference, batches, Surroundings(export.script, part, others)
        )
        kept = set[str]().union(*(found[part] for found in named.values()))
        models[part], own = _converted(source, kept, work[part], calibration, reference, opset)
        spared += [
            replace(item, part=f"{source.name}: " * bool(others) + item.part) for item in own
        ]
    if export.script.decoding:
        narrow_cache(models, export.script)
    for part, source in export.paths.items():
        editing.save(models.pop(part), folder / source.name, editing.has_external_data(source))
    return spared


def _converted(
    source: Path,
    kept: set[str],
    work: dict[str, int],
    calibration: Callable[[Policy], Calibration],
    reference: Reference,
    opset: int,
) -> tuple[ir.Model, list[KeptInHigherPrecision]]:
    entry, run = reference.entry, reference.run
    more, reasons = needing_fp32(source, kept, work, calibration(FP16), run)
    kept, model = kept | more, editing.load(source)
    spared = [KeptInHigherPrecision(*item) for item in reasons.items()]
    if entry.policy.quantised:
        fp16_scales = opset >= FP16_SCALES_OPSET and entry.takes_fp16_scales
        quantiser = Quantiser(calibration(INT8), run, np.float16 if fp16_scales else np.float32)
        unbuilt = (
            set() if entry.takes_int8_depthwise else layer_groups.depthwise(model.graph) - kept
        )
        if unbuilt:
            reason = "TensorRT 8 often finds no INT8 kernel for one"
            spared.append(
                KeptInHigherPrecision(f"{len(unbuilt)} depthwise convolutions", reason, "fp16")
            )
        costly = quantiser.quantise(model, kept | unbuilt, work)
        spared += [KeptInHigherPrecision(*item, "fp16") for item in costly.items()]
        if not fp16_scales:
            kept |= set(map(editing.name_of, qdq.int8_nodes(model.graph)))
    if opset > model.opset_imports[""] == FP16_SCALES_OPSET - 1 and entry.policy.quantised:
        # Operators only gained types and options in that step.
        model.opset_imports[""], model.ir_version = opset, max(model.ir_version, _IR_OF_OPSET_19)
    half.to_half(model, kept)
    return model, spared


def _read(
    export: Unconverted, entry: Entry
) -> tuple[dict[str, dict[str, set[str]]], dict[str, dict[str, int]]]:
    """The nodes of each part that each `keep_fp32` pattern names, and each part's work by node."""
    named: dict[str, dict[str, set[str]]] = {pattern: {} for pattern in entry.keep_fp32}
    work, known = {}, set[str]()
    for part, path in export.paths.items():
        model = editing.load(path)
        work[part] = {item.node: item.count for item in multiply_adds(model, export.dims[part])}
        known.update(module for node in model.graph for module in editing.modules_of(node))
        for pattern, found in named.items():
            found[part] = editing.nodes_named(model, pattern)
    for pattern in (pattern for pattern, found in named.items() if not any(found.values())):
        advice = suggest(pattern, sorted(known, key=len)[:2000]) if known else ""
        title = f"{entry.where('keep_fp32')}: {pattern!r} matches no module, node or operator"
        raise Unjudged(title, [advice[:300]], blocking=True)
    return named, work
