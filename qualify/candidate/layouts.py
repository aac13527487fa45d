"""Finds the file for each of a task's calls, in the folders that optimum-onnx writes."""

import re
from pathlib import Path

from qualify.portable.runners.script import MODEL

_ENCODER, _MERGED = "encoder_model", "decoder_model_merged"
_SEPARATE = ["decoder_model", "decoder_with_past_model"]
_KNOWN = re.compile(f"({'|'.join([_MERGED, _ENCODER, *_SEPARATE])})(.*)")


def files_for(given: Path, has_encoder: bool) -> list[Path]:
    """For the encoder if there is one, the prompt, and the steps after it. Some may not exist."""
    named = None if given.is_dir() else _KNOWN.fullmatch(given.stem)
    folder, ending = given if given.is_dir() else given.parent, named[2] if named else ""
    if not any(folder.glob("*.onnx")) and (folder / "onnx").is_dir():
        folder /= "onnx"
    # TensorRT often cannot build the merged file's If, so separate files come first.
    layouts = [_SEPARATE, *[[MODEL] * 2] * (not has_encoder), [_MERGED] * 2]
    layouts = [layout for layout in layouts if not named or named[1] in (_ENCODER, *layout)]
    options = [[folder / f"{name}{ending}.onnx" for name in layout] for layout in layouts]
    decoders = max(options, key=lambda files: sum(map(Path.is_file, files)))
    if not (named or given.is_dir()):
        decoders = [given, given]
    return [folder / f"{_ENCODER}{ending}.onnx"] * has_encoder + decoders
