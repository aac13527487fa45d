"""Finds a decoder's ONNX files in the folders that optimum-onnx writes.

A decoder comes as two files, one for the prompt and one for later steps, or as one that serves
both. Quantised copies have an ending after the usual name, as in decoder_model_int8.onnx.
"""

import re
from pathlib import Path

from qualify.portable.runners.script import MODEL

_ENCODER, _MERGED = "encoder_model", "decoder_model_merged"
_SEPARATE = ["decoder_model", "decoder_with_past_model"]
_KNOWN_NAME = re.compile(f"({'|'.join([_MERGED, _ENCODER, *_SEPARATE])})(.*)")


def files_for(given: Path, has_encoder: bool) -> list[Path]:
    """The files for the encoder if there is one, for the prompt, and for the steps after it.

    `given` is the folder, or any one of the files. Some of the paths returned may not exist.
    """
    known_name = None if given.is_dir() else _KNOWN_NAME.fullmatch(given.stem)
    part, ending = known_name.groups() if known_name else (None, "")
    folder = given if given.is_dir() else given.parent
    if not any(folder.glob("*.onnx")) and (folder / "onnx").is_dir():
        folder /= "onnx"

    def file_of(name: str) -> Path:
        return folder / f"{name}{ending}.onnx"

    if known_name or given.is_dir():
        choices = [list(map(file_of, names)) for names in _layouts(part, has_encoder)]
        decoders = max(choices, key=lambda files: sum(map(Path.is_file, files)))
    else:
        decoders = [given, given]
    return [file_of(_ENCODER), *decoders] if has_encoder else decoders


def _layouts(part: str | None, has_encoder: bool) -> list[list[str]]:
    """The possible names of the prompt's file and the later steps', given that `part` exists."""
    layouts = [_SEPARATE]  # First, because TensorRT often cannot build the merged file's If.
    if not has_encoder:
        layouts.append([MODEL, MODEL])
    layouts.append([_MERGED, _MERGED])
    return [names for names in layouts if part in (None, _ENCODER, *names)]
