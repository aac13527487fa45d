"""Finds or downloads a checkpoint, and identifies it by content."""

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

_HUB_ID = r"\w[\w.-]*(/\w[\w.-]*)?"
# What training and exporting leave in a folder, none of which inference reads.
_BYPRODUCTS = ("*.onnx", "*.onnx?data", "optimizer.pt", "scheduler.pt", "rng_state*", "*.log", ".*")
_BYPRODUCT_FOLDERS = (".*", "checkpoint-*", "runs", "reports", "__pycache__")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    digest: str
    stamps: dict[Path, tuple[int, ...]]
    files: set[str]
    commit: str | None = None
    caveat: str = ""
    tokenizer: Path | None = None
    base: Path | None = None  # An adapter's model.

    def require_unchanged(self) -> None:
        """Weights that are saved during a run must not be cached under the old ones' hash."""
        for file, stamp in self.stamps.items():
            if stamp_of(file) != stamp:
                raise Unjudged(f"{file} changed during the run. Run it again.", blocking=True)


def resolve(entry: Entry, run: Run) -> Checkpoint:
    """With the tokenizer and the base model that it stands on."""
    request = Request(entry.checkpoint, entry.revision, code=entry.trust_remote_code)
    found = _identified(entry, "checkpoint", request, run)
    if entry.task in TASKS and (advice := training.choose_a_step(found.path, entry.checkpoint)):
        raise _unavailable(entry, "checkpoint", entry.checkpoint, advice)
    base = training.base_model(found.path, entry.file.parent)
    for role, key, name, revision in (
        ("base", "checkpoint", base, base_revision(found.path)),
        ("tokenizer", "tokenizer", entry.tokenizer, None),
    ):
        if name:
            wanted = Request(name, revision, role == "base", request.code)
            part = _identified(entry, key, wanted, run)
            found = replace(
                found,
                digest=digest(found.digest, part.digest),
                stamps=found.stamps | part.stamps,
                files=found.files | part.files,
                caveat=found.caveat or part.caveat,
                **{role: part.path},  # type: ignore[arg-type]
            )
    return found


def base_revision(adapter: Path) -> str | None:
    """The revision of its base model that an adapter was trained on, which peft loads too."""
    return training.read_json(adapter / "adapter_config.json").get("revision")


def configuration_folder(
    entry: Entry, name: str, key: str = "checkpoint", revision: str | None = None
) -> Path:
    """A folder with the small files in it, but perhaps no weights."""
    return _located(entry, key, Request(name, revision, weights=False), lambda text: None)[0]


def _located(
    entry: Entry, key: str, request: Request, progress: Progress
) -> tuple[Path, str | None]:
    """The file or folder and, if it came from the hub, a caveat or "" for none."""
    if (path := entry.path(request.name)).exists():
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
    if root.is_file():
        return [root]
    files = []
    for parent, folders, names in os.walk(root, followlinks=True):
        folders[:] = [name for name in folders if not matches(name, _BYPRODUCT_FOLDERS)]
        if Path(parent) != root and {"pyvenv.cfg", "signoff.json"} & set(names):
            folders.clear()
        else:
            files += [Path(parent, name) for name in names if not matches(name, _BYPRODUCTS)]
    return [file for file in files if file.is_file()]


def _identified(entry: Entry, key: str, request: Request, run: Run) -> Checkpoint:
    """By content, because weights can change under the same name and time."""
    root, caveat = _located(entry, key, request, run.progress)
    local = caveat is None
    files = (
        _local_files(root) if local else [root / name for name in request.wanted(files_in(root))]
    )
    files = [file for file in files if request.weights or not matches(file.name, WEIGHTS)]
    for file in files:
        # A clone often has pointers for the formats that it does not use.
        unused = file.suffix != ".safetensors" and (file.parent / "model.safetensors").exists()
        if is_lfs_pointer(file) and not (unused and file.suffix != ".json"):
            problem = f"{file} is a Git LFS pointer. Run `git lfs pull`."
            raise _unavailable(entry, key, request.name, problem)
    stamps = {file: stamp_of(file) for file in files if file == root or matches(file.name, WEIGHTS)}
    hashes = {file.relative_to(root).as_posix(): known_hash(file, run.hash_notes) for file in files}
    paths = set(map(os.path.abspath, files))
    return Checkpoint(
        root, digest(hashes), stamps, paths, None if local else root.name, caveat or ""
    )
