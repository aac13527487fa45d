"""The tokenizer or processor that ships beside the file."""

import json
import tempfile
from pathlib import Path

from qualify.candidate.artifact import Artifact
from qualify.candidate.local_paths import strip_paths
from qualify.errors import brief, raise_if_the_machines_fault
from qualify.portable.files import changed_files, hash_folder, write_atomic
from qualify.portable.logs import giving_up
from qualify.reference.quiet import quiet
from qualify.reference.reference import Reference


def saved_processor(reference: Reference) -> Path:
    """A folder in the cache that holds the checkpoint's own tokenizer or processor."""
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
    """How the shipped processor differs from the checkpoint's, and what a caller must add to it."""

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
    """Each config.json beside the files that names classes, with those names in order."""
    labels = {}
    folders = {path.parent for path in artifact.paths.values()}
    for folder in (*folders, artifact.processor):
        file = folder / "config.json"
        if file.is_file():
            with giving_up(
                f"reading the classes in {file}", OSError, ValueError, KeyError, TypeError
            ):
                by_id = json.loads(file.read_bytes())["id2label"]
                labels[file] = [str(by_id[str(index)]) for index in range(len(by_id))]
    return labels
