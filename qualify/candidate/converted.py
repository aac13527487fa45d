"""An FP32 export in the entry's precision: searched for once, and cached like any export."""

import shutil
import time
from dataclasses import replace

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
    entry, run, given = reference.entry, reference.run, reference.calibration
    keys = (
        entry.precision,
        entry.keep_fp32,
        entry.tolerance.written(),
        repr(entry.profile),
        entry.opset,
        full.origin.fallback,
    )
    inputs = [
        given.source,
        len(reference.samples.used),
        *map(case_id, calibration_cases(reference)),
    ]
    code = own_code("conversion", "graph", "portable/judge", "portable/runners")
    slot = run.cache.use("export", digest(reference.model.key, full.hashes, keys, inputs, code))
    if not run.fresh and (found := cached(slot)):
        return found
    from qualify.conversion.convert import Unconverted, convert

    with run.cache.lock(slot.name):
        if not run.fresh and (found := cached(slot)):
            return found
        started, folder = time.monotonic(), slot / "partial/model"
        run.progress(
            f"converting to {entry.precision}, with {len(given.used)} samples to calibrate"
        )
        try:
            shutil.copytree(
                full.processor,
                folder,
                ignore=shutil.ignore_patterns("*.onnx*"),
                dirs_exist_ok=True,
            )
            parts = parts_of(full.paths, full.origin.layout, full.hashes, reference)
            dims = {name: part.dims_at(reference.space.usual) for name, part in parts.items()}
            export = Unconverted(full.paths, script_of(parts, reference), dims)
            del parts
            spared = convert(export, folder, reference, final_opset(entry, full.origin.exporter))
            real = f"{len(given.used)} samples ({given.source}) and " if given.used else ""
            source = f"{real}generated inputs"
            made = publish(
                slot, replace(full.origin, cached=False, calibration=source, spared=spared)
            )
        except RuntimeFault as fault:
            raise_if_the_machines_fault(str(fault))
            advice = "Run the entry without `precision` to see what is wrong with the export."
            raise Failure(
                "The export cannot be calibrated", [str(fault), advice], blocking=True
            ) from None
        finally:
            shutil.rmtree(slot / "partial", ignore_errors=True)
    run.progress(f"converted in {time.monotonic() - started:.0f} s")
    return made
