"""An FP32 export in the entry's precision: searched for once, and cached like any export."""

import shutil
import time
from dataclasses import replace
from pathlib import Path

from qualify.cache.digest import digest
from qualify.cache.keys import own_code
from qualify.candidate.artifact import Artifact, cached, publish
from qualify.candidate.export_settings import final_opset
from qualify.candidate.part import parts_of, script_of
from qualify.cases.case import case_id
from qualify.conversion.calibration import calibration_cases
from qualify.errors import Failure, raise_if_the_machines_fault
from qualify.portable.runners.runner import RuntimeFault
from qualify.reference.reference import Reference


def converted(full: Artifact, reference: Reference) -> Artifact:
    """The FP32 export `full` in the entry's `precision`, from the cache if it is there."""
    run = reference.run
    slot = run.cache.use("export", _key(full, reference))
    if not run.fresh and (artifact := cached(slot)):
        return artifact
    with run.cache.lock(slot.name):
        if not run.fresh and (artifact := cached(slot)):  # Another process has just made it.
            return artifact
        started = time.monotonic()
        samples = len(reference.calibration.used)
        run.progress(f"converting to {reference.entry.precision} (calibration samples: {samples})")
        try:
            artifact = _convert(full, slot, reference)
        except RuntimeFault as fault:
            raise_if_the_machines_fault(str(fault))
            advice = "Run the entry without `precision` to see what is wrong with the export."
            title = "The export cannot be calibrated"
            raise Failure(title, [str(fault), advice], blocking=True) from None
        finally:
            shutil.rmtree(slot / "partial", ignore_errors=True)
    run.progress(f"converted in {time.monotonic() - started:.0f} s")
    return artifact


def _key(full: Artifact, reference: Reference) -> str:
    """A hash of everything that the converted file depends on."""
    entry = reference.entry
    settings = (
        entry.precision,
        entry.keep_fp32,
        entry.tolerance.written(),
        repr(entry.profile),
        entry.opset,
        full.origin.fallback,
    )
    inputs = [
        reference.calibration.source,
        len(reference.samples.used),
        *map(case_id, calibration_cases(reference)),
    ]
    code = own_code("conversion", "graph", "portable/judge", "portable/runners")
    return digest(reference.model.key, full.hashes, settings, inputs, code)


def _convert(full: Artifact, slot: Path, reference: Reference) -> Artifact:
    from qualify.conversion.convert import Unconverted, convert

    folder = slot / "partial/model"
    not_weights = shutil.ignore_patterns("*.onnx*")
    shutil.copytree(full.processor, folder, ignore=not_weights, dirs_exist_ok=True)
    parts = parts_of(full.paths, full.origin.layout, full.hashes, reference)
    dims = {name: part.dims_at(reference.space.usual) for name, part in parts.items()}
    export = Unconverted(full.paths, script_of(parts, reference), dims)
    del parts  # Their parsed graphs take memory that the conversion needs.
    opset = final_opset(reference.entry, full.origin.exporter)
    kept_higher = convert(export, folder, reference, opset)

    samples = reference.calibration
    source = "generated inputs"
    if samples.used:
        source = f"{len(samples.used)} samples ({samples.source}) and {source}"
    return publish(slot, replace(full.origin, cached=False, calibration=source, spared=kept_higher))
