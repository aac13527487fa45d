"""Cache keys, each of which covers everything that one kind of result depends on.

That includes qualify's own source. Code that computes a cached result must be in the files that
its key lists here, or a change to it would leave old results in use.
"""

import sys
from functools import cache
from importlib import metadata
from pathlib import Path

from qualify.cache.digest import digest
from qualify.cache.usage import is_installed
from qualify.config.entry import Entry

_PACKAGE = Path(__file__).parents[1]
_REPORTED_LIBRARIES = (
    *("pytest-qualify", "onnxruntime", "onnxruntime-gpu", "pytest", "hypothesis", "torch"),
    *("transformers", "tokenizers", "numpy", "pillow", "soxr", "laya", "timm", "peft"),
    *("onnx", "onnxscript", "onnx-ir", "tensorrt-rtx"),
)
# Whole packages, so that no module that computes a cached result can be forgotten.
_REFERENCE_CODE = (
    "task.py",
    "calls.py",
    "users_files.py",
    "array_files.py",
    "model_state.py",
    "tasks",
    "cases",
    "reference",
    "portable/judge",
    "portable/runners/decoding.py",
)


@cache
def version_of(name: str) -> str | None:
    """Return the version of an installed distribution, or None if it is not installed."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:  # Most of the libraries are optional.
        return None


def versions() -> dict[str, str]:
    """Return the version of each installed library that a sign-off reports."""
    return {name: version for name in _REPORTED_LIBRARIES if (version := version_of(name))}


@cache
def own_code(*parts: str) -> str:
    """Return a hash of these files and folders of qualify's source, such as "graph"."""
    paths: list[Path] = []
    for part in parts:
        top = _PACKAGE / part
        paths += [top, *sorted(top.rglob("*"))]
    return digest([path for path in paths if path.is_file() and path.suffix != ".pyc"])


def _installed() -> list[str]:
    """Return the name and version of every distribution. A model may import any of them."""
    folders = (Path(folder) for folder in sys.path if is_installed(folder))
    return sorted({info.name for folder in folders for info in folder.glob("*.*-info")})


def reference_key(entry: Entry, *contents: str) -> str:
    """Return the key of what PyTorch computes. `contents` are hashes, such as the checkpoint's."""
    keys = (entry.task, repr(entry.options), entry.axes, entry.trust_remote_code)
    return digest(contents, keys, own_code(*_REFERENCE_CODE), _installed(), versions())


def export_key(reference: str, settings: object) -> str:
    """Return the key of an exported file, given its model's key and the exporter's settings."""
    code = own_code(
        "candidate/exporters.py",
        "candidate/complex_pairs.py",
        "candidate/delta_rule.py",
        "candidate/exportable.py",
        "candidate/local_paths.py",
        "candidate/output_sizes.py",
        "candidate/selective_scan.py",
        "candidate/substitutes.py",
        "graph/bfloat16.py",
        "graph/editing.py",
        "graph/footprint.py",
    )
    return digest(reference, settings, code)


def about_file(*subject: object) -> list[object]:
    """Return the key of a fact about an ONNX file. `subject` names it, and has the file's hash."""
    return [*subject, own_code("graph", "candidate", "config")]
