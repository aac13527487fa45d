"""Chooses the exporter and the opset, from the entry and from what its target can load."""

from typing import NamedTuple

from qualify.config.entry import Entry
from qualify.config.targets import FP16_SCALES_OPSET
from qualify.errors import Failure

DYNAMO_IR = 10
# dynamo's conversion of its files to an older opset can leave them invalid.
_DYNAMO_OPSET = 18


class ExportSettings(NamedTuple):
    exporter: str | None  # None leaves it to the task's `preferred_exporter`.
    opset: int


def export_settings(entry: Entry) -> ExportSettings:
    """The settings of the first attempt. Raises `Failure` if the target cannot load the file."""
    target = entry.profile
    if target and entry.exporter == "dynamo" and not _loads_dynamos_ir(entry):
        raise Failure(
            f"The dynamo exporter cannot meet {target.name}",
            [
                f"It writes IR version {DYNAMO_IR}, and onnxruntime {target.onnxruntime} loads "
                f"up to {target.max_ir}.",
                f'Set {entry.where("exporter")} to "torchscript", or choose a newer target.',
                'If you deploy without onnxruntime, set runtime = "tensorrt".',
            ],
            blocking=True,
        )
    exporter, opset = entry.exporter, _opset(entry, entry.exporter)
    if not exporter and (opset < _DYNAMO_OPSET or not _loads_dynamos_ir(entry)):
        return ExportSettings("torchscript", opset)
    return ExportSettings(exporter, opset)


def other_settings(entry: Entry, tried: str | None) -> ExportSettings | None:
    """The settings of the exporter that was not `tried`, if the target can load its files."""
    if tried == "dynamo":
        return ExportSettings("torchscript", _opset(entry, "torchscript"))
    opset = _opset(entry, "dynamo")
    if opset < _DYNAMO_OPSET or not _loads_dynamos_ir(entry):
        return None
    return ExportSettings("dynamo", opset)


def final_opset(entry: Entry, exporter: str | None) -> int:
    """The opset of the file that ships: the export's, or the next if INT8 needs FP16 scales."""
    opset, target = _opset(entry, exporter), entry.profile
    allowed = not target or min(target.max_opset, target.parser.max_opset) >= FP16_SCALES_OPSET
    wanted = entry.policy.quantised and entry.takes_fp16_scales and not entry.opset
    if allowed and wanted and opset + 1 == FP16_SCALES_OPSET:
        return FP16_SCALES_OPSET
    return opset


def _opset(entry: Entry, exporter: str | None) -> int:
    if entry.opset:
        return entry.opset
    if not entry.profile or (exporter == "dynamo" and _skips_onnxruntime(entry)):
        return _DYNAMO_OPSET
    return entry.profile.default_opset


def _skips_onnxruntime(entry: Entry) -> bool:
    return bool(entry.profile and not entry.profile.needs_onnxruntime(entry.runtime))


def _loads_dynamos_ir(entry: Entry) -> bool:
    return not entry.profile or entry.profile.max_ir >= DYNAMO_IR or _skips_onnxruntime(entry)
