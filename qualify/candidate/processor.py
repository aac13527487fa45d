"""The tokenizer or processor that ships beside the file."""

import contextlib
import json
import tempfile
from pathlib import Path

from qualify.candidate.artifact import Artifact
from qualify.candidate.local_paths import strip_paths
from qualify.errors import brief, raise_if_the_machines_fault
from qualify.portable.files import changed_files, hash_folder, write_atomic
from qualify.reference.quiet import quiet
from qualify.reference.reference import Reference


def saved_processor(reference: Reference) -> Path:
    """The checkpoint's own, saved in the cache."""
    folder = reference.memo.folder / "processor"

    def save() -> dict[str, str]:
        folder.mkdir(exist_ok=True)
        with quiet(), tempfile.TemporaryDirectory() as scratch:
            reference.save_processor(Path(scratch))
            strip_paths(Path(scratch))
            hashes = hash_folder(Path(scratch))
            for name in hashes:
                write_atomic(folder / name, Path(scratch, name).read_bytes())
        return hashes

    if changed_files(folder, reference.memo.value("processor", dict[str, str], save)):
        save()
    return folder


def review(reference: Reference, artifact: Artifact) -> tuple[list[str], list[str]]:
    """How it differs from the checkpoint's, and what a caller must add to it."""

    def compare() -> tuple[list[str], list[str]]:
        task, folder = reference.model.task, artifact.processor
        try:
            with quiet():
                return task.processor_differences(folder), task.processor_caveats(folder)
        except Exception as error:
            raise_if_the_machines_fault(error)
            return [f"it does not load: {brief(error)}"], []

    hashes = {name: digest for name, digest in artifact.hashes.items() if "onnx" not in name}
    return reference.memo.value(["processor", hashes], tuple[list[str], list[str]], compare)


def saved_labels(artifact: Artifact) -> dict[Path, list[str]]:
    """The classes that a config.json beside the file names."""
    found, places = {}, {path.parent for path in artifact.paths.values()}
    for file in (place / "config.json" for place in (*places, artifact.processor)):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            by_id = json.loads(file.read_bytes())["id2label"]
            found[file] = [str(by_id[str(at)]) for at in range(len(by_id))]
    return found
