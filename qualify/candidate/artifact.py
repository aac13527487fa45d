"""Runs an exporter in a child process, and keeps its files in the cache.

An export is written to `partial/` in its cache folder, moved to `model/`, and sealed by a manifest.
"""

import json
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from filelock import Timeout
from pydantic import TypeAdapter

from qualify.cache.digest import digest
from qualify.cache.keys import export_key
from qualify.cache.known_hashes import known_hash
from qualify.candidate.export_settings import ExportSettings
from qualify.errors import Failure, Unjudged, raise_if_the_machines_fault
from qualify.evidence import Origin
from qualify.portable.children import Bounds, Child, ChildFailure
from qualify.portable.files import hash_folder, write_json
from qualify.portable.logs import giving_up
from qualify.reference.python_child import relay_log, start_module
from qualify.reference.reference import Reference

_POLL_SECONDS = 0.05
_EXPORTER_BOUNDS = Bounds(seconds=3600)


@dataclass(frozen=True)
class Artifact:
    """A model's ONNX files, and all that ships with them."""

    paths: dict[str, Path]  # By part.
    sources: dict[str, Path]  # Name in the bundle's model/ folder -> where it is now.
    hashes: dict[str, str]
    processor: Path  # The folder that holds the tokenizer or processor.
    origin: Origin


class ExportError(Failure):
    """An exporter raised an error for a model that runs in PyTorch."""

    def __init__(self, error: str) -> None:
        super().__init__("The export failed", [error], blocking=True)


class ExportJob:
    """One run of one exporter, whose file is kept in the cache."""

    def __init__(self, reference: Reference, settings: ExportSettings) -> None:
        self.reference = reference
        self.settings = settings
        self.entry = reference.entry
        self.checkpoint = reference.model.checkpoint
        self.cache = reference.run.cache
        self.fresh = reference.run.fresh
        self.progress = reference.run.progress
        self.key = export_key(reference.model.key, repr(self.settings))

    def run(self, meanwhile: Iterator[object]) -> Artifact:
        """The cached export, made first if need be. `meanwhile` is advanced while that takes."""
        slot = self.cache.use("export", self.key)
        if not self.fresh and (artifact := cached(slot)):
            return artifact
        # One export at a time: it is the step that needs the most memory.
        lock = self.cache.lock("export")
        while not lock.is_locked:
            try:
                lock.acquire(timeout=_POLL_SECONDS)
            except Timeout:  # Another process is exporting.
                next(meanwhile, None)
        try:
            if not self.fresh and (artifact := cached(slot)):  # That process may have made it.
                return artifact
            return self._export(slot, meanwhile)
        finally:
            shutil.rmtree(slot / "partial", ignore_errors=True)
            lock.release()

    def _export(self, slot: Path, meanwhile: Iterator[object]) -> Artifact:
        settings, partial = self.settings, slot / "partial"
        shutil.rmtree(partial, ignore_errors=True)
        (partial / "model").mkdir(parents=True)
        self.cache.evict()
        self.progress(f"exporting at opset {settings.opset}")
        started = time.monotonic()
        self._run_exporter(settings, partial, meanwhile)
        origin = self._result(partial)
        self.checkpoint.require_unchanged()
        made = publish(slot, origin)
        self.progress(f"exported with {origin.exporter} in {time.monotonic() - started:.0f} s")
        return made

    def _run_exporter(
        self, settings: ExportSettings, partial: Path, meanwhile: Iterator[object]
    ) -> None:
        with Child("The exporter", _EXPORTER_BOUNDS) as child:
            job = self.entry, self.checkpoint, settings, partial
            start_module(child, "qualify.candidate.exporters", *job)
            started, beat = time.monotonic(), self.reference.run.heartbeat()
            while child.is_running(
                wait_seconds=_POLL_SECONDS if next(meanwhile, None) is None else 0
            ):
                beat(f"still exporting after {time.monotonic() - started:.0f} s")
            relay_log(child)
            try:
                child.wait()
            except ChildFailure as failure:
                if not shutil.disk_usage(partial).free:
                    raise self._no_room() from None
                raise_if_the_machines_fault(failure.facts[0])
                raise

    def _no_room(self) -> Unjudged:
        advice = "Free some space, or point QUALIFY_CACHE at another disk."
        return Unjudged(f"The export does not fit in {self.cache.root}", [advice], blocking=True)

    def _result(self, partial: Path) -> Origin:
        """Where the file came from, as the child reported it. Raises if it made no file."""
        result = json.loads((partial / "result.json").read_bytes())
        self.reference.model.usage.add(set(result.pop("used")) - self.checkpoint.files)
        if "error" in result:
            # A checkpoint that does not load, or refuses the example, has a better message.
            facts, runs = self.reference.facts, self.reference.runs
            runs.expectation_for(runs.batch(facts.space.traced), whole=True)
            if "No space left" in result["error"] or "File too large" in result["error"]:
                raise self._no_room()
            raise_if_the_machines_fault(result["error"])
            raise ExportError(result["error"])
        return Origin(**result)


def publish(slot: Path, origin: Origin) -> Artifact:
    """Move the files in `slot`/partial/model into place, and seal them with a manifest."""
    hashes = hash_folder(slot / "partial/model")
    for name in hashes:
        (slot / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(slot / "partial/model" / name, slot / "model" / name)
    # Written last, and checked on every use, so a partial export is never taken for whole.
    record = {"hashes": hashes, "origin": asdict(origin)}
    write_json(slot / "manifest.json", record | {"check": digest(record)})
    return _artifact(slot, hashes, origin)


def cached(slot: Path) -> Artifact | None:
    """The export in this cache folder. None if there is none, or if any file has changed."""
    manifest = slot / "manifest.json"
    if not manifest.is_file():
        return None
    damage = (OSError, ValueError, KeyError, TypeError, AttributeError)
    with giving_up("reading a cached export", *damage):
        record = json.loads(manifest.read_bytes())
        is_intact = record.pop("check") == digest(record)
        hashes = {name: known_hash(slot / "model" / name, slot.parent) for name in record["hashes"]}
        if is_intact and hashes == record["hashes"]:
            origin = TypeAdapter(Origin).validate_python(record["origin"])
            return _artifact(slot, hashes, replace(origin, cached=True))
    return None


def _artifact(slot: Path, hashes: dict[str, str], origin: Origin) -> Artifact:
    folder = slot / "model"
    sources = {name: folder / name for name in hashes}
    return Artifact(
        {part: folder / f"{part}.onnx" for part in origin.layout}, sources, hashes, folder, origin
    )
