"""Hashes files, writes them atomically, and reads and checks a bundle's sign-off.

A bundle is the folder reports/<model>. Its signoff.json holds the verdict and, under `files`, the
SHA-256 of each file that the verdict is about, by its path within the bundle.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import uuid
from pathlib import Path, PurePosixPath
from typing import Any, Iterator

FORMAT = 2  # The version of signoff.json that is written. upgrade.py reads the earlier ones.
ANSWERS = "answers.json"
INTERFACE = "interface.json"
_HASH_BLOCK_BYTES = 1 << 18
_MOST_CASES_LISTED = 2  # More problems in cases/ are summed up in one sentence.


class BundleError(Exception):
    """A sign-off that cannot be read."""


def sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 of a file, without loading it whole."""
    digest = hashlib.sha256()
    with open(path, "rb") as stream:
        while block := stream.read(_HASH_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def is_lfs_pointer(path: Path) -> bool:
    """Return whether a file is the stub that Git LFS leaves until the real one is pulled."""
    with path.open("rb") as stream:
        return stream.read(32).startswith(b"version https://git-lfs")


def hash_of(value: Any) -> str:
    """Return the SHA-256 of JSON data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_folder(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of every file under a folder, by its relative path."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): sha256(path) for path in paths}


def write_atomic(path: Path, data: bytes) -> None:
    """Write a file so that a reader sees either all of it or what was there before."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        partial.write_bytes(data)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Write strict JSON atomically. NaN and infinity raise ValueError."""
    write_atomic(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())


def stays_inside(name: str) -> bool:
    """Return whether a relative path is below the folder that it starts from."""
    path = PurePosixPath(name.replace("\\", "/"))
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def read_signoff(folder: Path) -> Any:
    """Return a folder's signoff.json. Raise `BundleError` if it is absent, broken or too new."""
    path = folder / "signoff.json"
    try:
        signoff = json.loads(path.read_bytes())
    except OSError as error:
        raise BundleError(
            f"{path}: {error.strerror}. Give a whole reports/<model> folder."
        ) from None
    except ValueError as error:
        raise BundleError(f"{path} is not JSON ({error}). Copy the folder again.") from None
    _require_key(path, signoff, "format", int)
    if not 0 < signoff["format"] <= FORMAT:
        raise BundleError(f"{path} has format {signoff['format']}. Upgrade qualify to read it.")
    _require_key(path, signoff, "verdict", str)
    _require_key(path, signoff, "files", dict)
    _require_key(path, signoff, "caveats", list)
    return signoff


def _require_key(path: Path, signoff: Any, key: str, value_type: type) -> None:
    if not isinstance(signoff, dict) or not isinstance(signoff.get(key), value_type):
        raise BundleError(f"{path} has no valid {key!r}. Copy the folder again.")


@contextlib.contextmanager
def well_formed(folder: Path) -> Iterator[None]:
    """Wrap code that reads a sign-off, so that a missing or mistyped key raises `BundleError`."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        what = f"has no key {error}" if isinstance(error, KeyError) else f"is malformed ({error})"
        raise BundleError(f"a signoff.json in {folder} {what}. Copy the folder again.") from None


def read_answers(folder: Path, signoff: Any, key: str = "answers") -> Any:
    """Return one key of a bundle's answers.json, or None if the file or the key is absent.

    Raise `BundleError` if the file is not the one that the sign-off lists.
    """
    if ANSWERS not in signoff["files"]:
        return None
    problems = changed_files(folder, {ANSWERS: signoff["files"][ANSWERS]})
    if problems:
        raise BundleError(f"{folder}: {problems[0]}. Copy the folder again.")
    return json.loads((folder / ANSWERS).read_bytes()).get(key) or None


def changed_files(folder: Path, hashes: dict[str, str]) -> list[str]:
    """Return a sentence for each listed file that is missing or does not match its hash."""
    problems = []
    for name, digest in hashes.items():
        if not stays_inside(name) or not (folder / name).is_file():
            problems.append(f"{name} is missing")
        elif sha256(folder / name) != digest:
            problems.append(f"{name} does not match its hash")
    return problems


def onnx_files(hashes: dict[str, str]) -> list[str]:
    """Return the paths of the model's ONNX files, among those that a sign-off lists."""
    return [name for name in hashes if name.startswith("model/") and name.endswith(".onnx")]


def tampering(folder: Path, hashes: dict[str, str]) -> list[str]:
    """Return sentences on how a bundle's files differ from those that its sign-off lists.

    An extra file in model/ counts too, since a stray tokenizer file changes what ships.
    """
    problems = changed_files(folder, hashes)
    if not onnx_files(hashes):
        problems.append("the sign-off lists no ONNX file")
    for path in sorted((folder / "model").rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and name not in hashes and not path.name.startswith("."):
            problems.append(f"{name} is not in the sign-off")
    in_cases = [problem for problem in problems if problem.startswith("cases/")]
    elsewhere = [problem for problem in problems if problem not in in_cases]
    if len(in_cases) > _MOST_CASES_LISTED:
        in_cases = [f"{in_cases[0]}, and {len(in_cases) - 1} more in cases/ are missing or changed"]
    return elsewhere + in_cases
