"""Hashes, atomic writes and the reading of sign-offs."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import uuid
from pathlib import Path, PurePosixPath
from typing import Any, Iterator

FORMAT = 2  # Of sign-offs. upgrade.py reads the earlier ones.
ANSWERS = "answers.json"
INTERFACE = "interface.json"


class BundleError(Exception):
    """A sign-off that cannot be read."""


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as stream:
        for block in iter(lambda: stream.read(1 << 18), b""):
            digest.update(block)
    return digest.hexdigest()


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(32).startswith(b"version https://git-lfs")


def hash_of(value: Any) -> str:
    """Of JSON data, however it is laid out."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_folder(folder: Path) -> dict[str, str]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): sha256(path) for path in paths}


def write_atomic(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        partial.write_bytes(data)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomic(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())


def stays_inside(name: str) -> bool:
    """Whether a relative path is below the folder that it starts from."""
    path = PurePosixPath(name.replace("\\", "/"))
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def read_signoff(folder: Path) -> Any:
    path = folder / "signoff.json"
    try:
        signoff = json.loads(path.read_bytes())
    except OSError as error:
        raise BundleError(
            f"{path}: {error.strerror}. Give a whole reports/<model> folder."
        ) from None
    except ValueError as error:
        raise BundleError(f"{path} is not JSON ({error}). Copy the folder again.") from None
    fields = {"format": int, "verdict": str, "files": dict, "caveats": list}
    for key, kind in fields.items():
        if not isinstance(signoff, dict) or not isinstance(signoff.get(key), kind):
            raise BundleError(f"{path} has no valid {key!r}. Copy the folder again.")
        if not 0 < signoff["format"] <= FORMAT:
            raise BundleError(f"{path} has format {signoff['format']}. Upgrade qualify to read it.")
    return signoff


@contextlib.contextmanager
def well_formed(folder: Path) -> Iterator[None]:
    """For code that reads a sign-off's keys."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        what = f"has no key {error}" if isinstance(error, KeyError) else f"is malformed ({error})"
        raise BundleError(f"a signoff.json in {folder} {what}. Copy the folder again.") from None


def read_answers(folder: Path, signoff: Any, key: str = "answers") -> Any:
    """One key of answers.json, or None for a bundle that lacks it."""
    if ANSWERS not in signoff["files"]:
        return None
    for problem in changed_files(folder, {ANSWERS: signoff["files"][ANSWERS]}):
        raise BundleError(f"{folder}: {problem}. Copy the folder again.")
    return json.loads((folder / ANSWERS).read_bytes()).get(key) or None


def changed_files(folder: Path, hashes: dict[str, str]) -> list[str]:
    """How the listed files differ from their hashes."""
    problems = []
    for name, digest in hashes.items():
        if not stays_inside(name) or not (folder / name).is_file():
            problems.append(f"{name} is missing")
        elif sha256(folder / name) != digest:
            problems.append(f"{name} does not match its hash")
    return problems


def onnx_files(hashes: dict[str, str]) -> list[str]:
    return [name for name in hashes if name.startswith("model/") and name.endswith(".onnx")]


def tampering(folder: Path, hashes: dict[str, str]) -> list[str]:
    """How a bundle differs from its sign-off. A stray tokenizer file changes what ships too."""
    problems = changed_files(folder, hashes)
    if not onnx_files(hashes):
        problems.append("the sign-off lists no ONNX file")
    for path in sorted((folder / "model").rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and name not in hashes and not path.name.startswith("."):
            problems.append(f"{name} is not in the sign-off")
    cases = [problem for problem in problems if problem.startswith("cases/")]
    others = [problem for problem in problems if problem not in cases]
    return others + (
        cases
        if len(cases) < 3
        else [f"{cases[0]}, and {len(cases) - 1} more in cases/ are missing or changed"]
    )
