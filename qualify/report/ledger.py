"""Gathers one model's records, and stages the files that come with them."""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from qualify.cache.usage import OWN_THREAD
from qualify.config.entry import Entry
from qualify.evidence import BundleFile, Evidence, FileUnderTest, Gap, Record
from qualify.portable.files import sha256, stays_inside, write_atomic
from qualify.portable.junit import Suite
from qualify.portable.replay.plan import SavedCase
from qualify.run import FailureFile

T = TypeVar("T")


@dataclass(frozen=True)
class Chunk:
    """Part of a model's file, from a worker that shares no disk."""

    name: str
    offset: int


class Ledger:
    """One model's records during a run. Files wait in `staging` until the bundle is written."""

    def __init__(
        self, entry: Entry, folder: Path, depth: str, seed: int, hash_notes: Path | None = None
    ) -> None:
        self.entry = entry
        self.folder = folder
        self.depth = depth
        self.seed = seed
        self.hash_notes = hash_notes  # Where the hashes of large files are cached.
        self.staging = folder / f".partial-{os.getpid()}"
        self.cleared = False  # Whether the last bundle is out of the way.
        self.aside: Path | None = None  # Where it went.
        self.device_kept = False  # Whether an earlier device/ still applies, and was moved back.
        self.device_suites: list[Suite] = []  # The checks of each device of this run.
        self.copies: dict[str, Future[str]] = {}  # The hash of each staged file of the model.
        self._records: list[Record] = []
        self._thread = ThreadPoolExecutor(1, OWN_THREAD)

    def meanwhile(self, chore: Callable[..., T], *arguments: Path) -> Future[T]:
        """Do a chore on large files in the background, after those already waiting."""
        return self._thread.submit(chore, *arguments)

    def wait(self) -> None:
        """Return once every chore is done."""
        self.meanwhile(lambda: None).result()

    @property
    def evidence(self) -> Evidence:
        return Evidence(tuple(self._records))

    def add(self, message: Record | FailureFile | Chunk, blob: bytes = b"") -> None:
        """Take a record or a file. If the disk refuses it, the model gets a gap in its place."""
        try:
            self._add(message, blob)
        except OSError as error:
            self.note_write_error(error)

    def note_write_error(self, error: OSError | MemoryError) -> None:
        why = (error.strerror or error) if isinstance(error, OSError) else "no memory is left"
        self.add(Gap(f"{self.folder} could not be written: {why}"))

    def _add(self, message: Record | FailureFile | Chunk, blob: bytes) -> None:
        match message:
            case FailureFile(name):  # Outside the bundle, so that it outlasts the next run.
                return write_atomic(self.folder.parent / "_failures" / Path(name).name, blob)
            case Chunk(name, offset):
                with self._staged(f"model/{name}").open("ab" if offset else "wb") as file:
                    file.write(blob)
                return
            case SavedCase(name) | BundleFile(name):
                self._staged(name).write_bytes(blob)
            case FileUnderTest():
                if message.entry != self.entry.as_written:
                    self.add(Gap(f"a worker's {self.entry.file.name} differs from this one"))
                sent = {name: str(self._staged(f"model/{name}")) for name in message.hashes}
                message = replace(message, sources=message.sources or sent)
                self.copies = {
                    name: self.meanwhile(_copy, Path(source), Path(sent[name]))
                    for name, source in message.sources.items()
                    if self.cleared and not (self.folder / "model" / name).exists()
                }
        self._records.append(message)

    def _staged(self, name: str) -> Path:
        if not stays_inside(name):
            raise OSError(f"{name!r} is not a path inside the bundle")
        (self.staging / name).parent.mkdir(parents=True, exist_ok=True)
        return self.staging / name


def _copy(source: Path, target: Path) -> str:
    """Copy, and hash the very bytes that were copied."""
    if source == target:
        return sha256(source)
    digest = hashlib.sha256()
    with source.open("rb") as reader, target.open("wb") as writer:
        while block := reader.read(1 << 20):
            digest.update(block)
            writer.write(block)
    return digest.hexdigest()
