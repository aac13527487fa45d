"""Cache keys: everything that a result depends on."""

import sys
from functools import cache
from importlib import metadata
from pathlib import Path

from qualify.cache.digest import digest
from qualify.cache.usage import is_installed
from qualify.config.entry import Entry

_PACKAGE = Path(__file__).parents[1]
_REPORTED = (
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
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str]:
    return {name: version for name in _REPORTED if (version := version_of(name))}


@cache
def own_code(*parts: str) -> str:
    paths = [_PACKAGE / part for part in parts]
    files = [file for path in paths for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
    return digest([file for file in files if file.suffix != ".pyc"])


def _installed() -> list[str]:
    """Every distribution, with its version. A model may import any of them."""
    folders = (Path(folder) for folder in sys.path if is_installed(folder))
    return sorted({found.name for folder in folders for found in folder.glob("*.*-info")})


def reference_key(entry: Entry, *contents: str) -> str:
    keys = (entry.task, repr(entry.options), entry.axes, entry.trust_remote_code)
    return digest(contents, keys, own_code(*_REFERENCE_CODE), _installed(), versions())


def export_key(reference: str, settings: object) -> str:
    code = own_code(
        "candidate/exporters.py",
        "candidate/complex_pairs.py",
        "candidate/exportable.py",
        "candidate/local_paths.py",
        "candidate/output_sizes.py",
        "graph/bfloat16.py",
        "graph/editing.py",
        "graph/footprint.py",
    )
    return digest(reference, settings, code)


def about_file(*question: object) -> list[object]:
    """The key of something that is read from a graph. The question holds the file's hash."""
    return [*question, own_code("graph", "candidate", "config")]
