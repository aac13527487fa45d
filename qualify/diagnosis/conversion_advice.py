"""For a supplied file that is rejected: the entry that has qualify make the file itself."""

from qualify.config.entry import Entry
from qualify.config.keys import EntryKeys
from qualify.config.toml_lines import toml
from qualify.portable.judge.policy import Policy

_OF_THE_FILE = {"onnx", "names", "opset", "engine", "extends"}


def conversion_advice(entry: Entry, policy: Policy) -> str:
    """Text to add to a failure. It is empty unless the file is a supplied FP16 or INT8 one."""
    if not entry.onnx or policy.exact:
        return ""
    keys = entry.model_dump(
        include=EntryKeys.model_fields.keys() - _OF_THE_FILE, exclude_unset=True
    )
    keys["precision"] = "int8" if policy.quantised else "fp16"
    lines = [
        f"[models.{toml(entry.name)}]",
        *(f"{key} = {toml(value)}" for key, value in keys.items()),
    ]
    if policy.quantised:
        if not entry.samples:
            lines.append('samples = "samples.csv"')
        lines.append("# It needs at least 75 of your real inputs, or 50 and a `calibration`.")
    advice = f"To have qualify convert the checkpoint itself, use this entry in {entry.file.name}:"
    return "\n".join(["", "", advice, "", *lines])
