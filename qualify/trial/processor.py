"""The tokenizer or processor that ships beside the file."""

import json
import tempfile
from pathlib import Path

from qualify.device.files import changed_files, hash_folder, write_atomic
from qualify.errors import brief
from qualify.export.artifact import Artifact
from qualify.tasks.loading import quiet
from qualify.trial.reference import Reference


def saved_processor(reference: Reference) -> Path:
    """The checkpoint's own, saved in the cache."""
    folder = reference.memo.folder / "processor"

    def save() -> dict[str, str]:
        folder.mkdir(exist_ok=True)
        with quiet(), tempfile.TemporaryDirectory() as scratch:
            reference.loaded[0]._save_processor(Path(scratch))
            hashes = hash_folder(Path(scratch))
            for name in hashes:
                write_atomic(folder / name, Path(scratch, name).read_bytes())
        return hashes

    if changed_files(folder, reference.memo.data("processor", save)):
        save()
    return folder


def processor_differences(reference: Reference, artifact: Artifact) -> list[str]:
    def compare() -> list[str]:
        task = reference.loaded[0]
        try:
            with quiet():
                return task._processor_differences(artifact.processor)
        except Exception as error:
            return [f"it does not load: {brief(error)}"]

    hashes = {name: digest for name, digest in artifact.hashes.items() if "onnx" not in name}
    return reference.memo.data(["processor differences", hashes], compare)


def label_differences(labels: list[str], artifact: Artifact) -> list[str]:
    """Whether a config.json beside the file has the checkpoint's labels in another order."""
    for folder in (artifact.path.parent, artifact.processor):
        try:
            by_id = json.loads((folder / "config.json").read_bytes())["id2label"]
            theirs = [str(by_id[str(at)]) for at in range(len(by_id))]
        except (OSError, ValueError, KeyError, TypeError):
            continue
        if theirs != labels and sorted(theirs) == sorted(labels):
            at = next(at for at, label in enumerate(labels) if label != theirs[at])
            return [f"{folder / 'config.json'} calls class {at} {theirs[at]!r}, not {labels[at]!r}"]
    return []
