"""Finds or downloads a checkpoint, and identifies it by a hash of its content.

A name and a date would not do, because weights can change under both.
"""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from qualify.cache.digest import digest, stamp_of
from qualify.cache.known_hashes import known_hash
from qualify.config.entry import Entry
from qualify.config.keys import TASKS
from qualify.errors import Unjudged
from qualify.portable.files import is_lfs_pointer
from qualify.reference import training
from qualify.reference.hub import WEIGHTS, Progress, Request, Unavailable, fetch, files_in, matches
from qualify.reference.quiet import quiet
from qualify.run import Run
from qualify.users_files import read_json

_HUB_ID = r"\w[\w.-]*(/\w[\w.-]*)?"
# What training and exporting leave in a folder, none of which inference reads.
_BYPRODUCTS = ("*.onnx", "*.onnx?data", "optimizer.pt", "scheduler.pt", "rng_state*", "*.log", ".*")
_BYPRODUCT_FOLDERS = (".*", "checkpoint-*", "runs", "reports", "__pycache__")
# A folder with one of these is a virtual environment, or a bundle of qualify's.
_SIGNS_OF_OTHER_FOLDERS = {"pyvenv.cfg", "signoff.json"}


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on disk, with the tokenizer and the base model that it needs from elsewhere."""

    path: Path
    digest: str  # A hash of the content of `files`.
    stamps: dict[Path, tuple[int, ...]]  # The size and times of each file of weights.
    files: set[str]  # As absolute paths.
    commit: str | None = None  # If it came from the hub.
    caveat: str = ""
    tokenizer: Path | None = None  # If the entry names one.
    base: Path | None = None  # An adapter's base model.

    def require_unchanged(self) -> None:
        """Raise `Unjudged` if the weights have been saved again since they were hashed.

        The new weights' results must not be cached under the old ones' hash.
        """
        for file, stamp in self.stamps.items():
            if stamp_of(file) != stamp:
                raise Unjudged(f"{file} changed during the run. Run it again.", blocking=True)


def resolve(entry: Entry, run: Run) -> Checkpoint:
    """Return the entry's checkpoint, downloaded if need be. Raise `Unjudged` if it is unusable."""
    code = entry.trust_remote_code
    request = Request(entry.checkpoint, entry.revision, code=code)
    checkpoint = _identified(entry, "checkpoint", request, run)
    if entry.task in TASKS:
        advice = training.advice_on_checkpoints(checkpoint.path, entry.checkpoint)
        if advice:
            raise _unavailable(entry, "checkpoint", entry.checkpoint, advice)
    base_name = training.base_model(checkpoint.path, entry.file.parent)
    revision = base_revision(checkpoint.path)
    if base_name:
        base = _identified(entry, "checkpoint", Request(base_name, revision, code=code), run)
        checkpoint = replace(_including(checkpoint, base), base=base.path)
    if entry.tokenizer:
        request = Request(entry.tokenizer, weights=False, code=code)
        tokenizer = _identified(entry, "tokenizer", request, run)
        checkpoint = replace(_including(checkpoint, tokenizer), tokenizer=tokenizer.path)
    return checkpoint


def _including(checkpoint: Checkpoint, other: Checkpoint) -> Checkpoint:
    """Return the checkpoint with the other's files counted among its own."""
    return replace(
        checkpoint,
        digest=digest(checkpoint.digest, other.digest),
        stamps=checkpoint.stamps | other.stamps,
        files=checkpoint.files | other.files,
        caveat=checkpoint.caveat or other.caveat,
    )


def base_revision(adapter: Path) -> str | None:
    """Return the revision of its base model that an adapter was trained on, as peft reads it."""
    return read_json(adapter / "adapter_config.json").get("revision")


def configuration_folder(
    entry: Entry, name: str, key: str = "checkpoint", revision: str | None = None
) -> Path:
    """Return a folder with the small files of a path or hub id, but perhaps no weights.

    `key` is the entry's key that an error names.
    """
    request = Request(name, revision, weights=False)
    folder, _ = _located(entry, key, request, progress=lambda text: None)
    return folder


def _located(
    entry: Entry, key: str, request: Request, progress: Progress
) -> tuple[Path, str | None]:
    """Return the requested file or folder, and a caveat.

    The caveat is None for a local path, and "" for a copy that the hub has confirmed.
    """
    path = entry.path(request.name)
    if path.exists():
        return path, None
    try:
        if not re.fullmatch(_HUB_ID, request.name):
            raise Unavailable(f"{path} does not exist. Paths are relative to {entry.file.name}.")
        with quiet():
            return fetch(request, progress)
    except Unavailable as problem:
        raise _unavailable(entry, key, request.name, str(problem)) from None


def _unavailable(entry: Entry, key: str, name: str, problem: str) -> Unjudged:
    return Unjudged(f"{entry.where(key)}: cannot use {name}", problem.split("\n"), blocking=True)


def _local_files(root: Path) -> list[Path]:
    """Return the files at or under `root` that inference may read."""
    if root.is_file():
        return [root]
    files = []
    for parent, folders, names in os.walk(root, followlinks=True):
        folders[:] = [name for name in folders if not matches(name, _BYPRODUCT_FOLDERS)]
        if Path(parent) != root and _SIGNS_OF_OTHER_FOLDERS & set(names):
            folders.clear()
        else:
            files += [Path(parent, name) for name in names if not matches(name, _BYPRODUCTS)]
    return [file for file in files if file.is_file()]


def _identified(entry: Entry, key: str, request: Request, run: Run) -> Checkpoint:
    """Find the requested files, and return them as a checkpoint with the hash of their content."""
    root, caveat = _located(entry, key, request, run.progress)
    is_local = caveat is None
    if is_local:
        files = _local_files(root)
        commit = None
    else:
        files = [root / name for name in request.wanted(files_in(root))]
        commit = root.name  # The hub's cache names a folder after its commit.
    if not request.weights:
        files = [file for file in files if not matches(file.name, WEIGHTS)]
    for file in files:
        # A clone often has pointers for the formats that it does not use.
        if is_lfs_pointer(file) and not _is_unused_format(file):
            problem = f"{file} is a Git LFS pointer. Run `git lfs pull`."
            raise _unavailable(entry, key, request.name, problem)
    stamps = {file: stamp_of(file) for file in files if file == root or matches(file.name, WEIGHTS)}
    hashes = {file.relative_to(root).as_posix(): known_hash(file, run.hash_notes) for file in files}
    paths = set(map(os.path.abspath, files))
    return Checkpoint(root, digest(hashes), stamps, paths, commit, caveat or "")


def _is_unused_format(file: Path) -> bool:
    """Whether a loader passes over this file, because model.safetensors lies beside it."""
    if file.suffix in (".safetensors", ".json"):
        return False
    return (file.parent / "model.safetensors").exists()
