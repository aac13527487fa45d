"""ONNX files that someone else exported, with the files that belong to them."""

from collections.abc import Iterable
from pathlib import Path

from qualify.candidate import layouts
from qualify.candidate.artifact import Artifact
from qualify.config.entry import Entry
from qualify.errors import Failure, Unjudged
from qualify.evidence import Origin
from qualify.portable.files import is_lfs_pointer, sha256
from qualify.portable.runners.script import MODEL
from qualify.reference.loading import task_class
from qualify.reference.reference import Reference
from qualify.tasks._shared.generation import GenerationTask
from qualify.tasks._shared.tokenizer_check import VOCABULARY_FILES

# Each piece of a processor: the files that show that it is there, and those that go with them.
_PIECES = (
    (
        VOCABULARY_FILES,
        ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    ),
    (("*processor_config.json",), ()),
)


def supplied_files(given: Path, reference: Reference) -> tuple[dict[str, Path], list[str]]:
    """The file of each part, and the part that serves each call. `given` is the entry's `onnx`."""
    entry, files = reference.entry, [given]
    decodes = entry.has_model and issubclass(task_class(entry), GenerationTask)
    if not (given.is_file() or (decodes and given.is_dir())):
        problem = f"is not a file. Paths are relative to {entry.file.name}."
        raise unusable(entry, given, problem, Unjudged)
    if decodes:
        files = layouts.files_for(given, reference.facts.calls[0].wiring.opens)
    if absent := [file.name for file in dict.fromkeys(files) if not file.is_file()]:
        present = ", ".join(sorted(file.name for file in files[0].parent.glob("*.onnx"))) or "none"
        advice = "With optimum-cli, export a task that ends in -with-past, and copy every file."
        title = f"{entry.where('onnx')}: {files[0].parent} lacks {' and '.join(absent)}"
        raise Failure(title, [f"Its ONNX files: {present}.", advice], blocking=True)
    for file in files:
        if is_lfs_pointer(file):
            raise unusable(entry, file, "is a Git LFS pointer. Run `git lfs pull`.", Unjudged)
    layout = [file.stem if len(set(files)) > 1 else MODEL for file in files]
    return dict(zip(layout, files)), layout


def unusable(entry: Entry, path: Path, problem: str, kind: type[Failure] = Failure) -> Failure:
    return kind(f"{entry.where('onnx')}: {path} {problem}", blocking=True)


def _files(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    return {file.name: file for name in patterns for file in folder.glob(name) if file.is_file()}


def gather(
    paths: dict[str, Path], digests: dict[str, str], data: dict[str, Path], saved: Path
) -> Artifact:
    """Everything that ships with the supplied files.

    Args:
        paths: Each part's ONNX file.
        digests: The hashes of those, by their names in the bundle.
        data: The files of external weights, by their names in the bundle.
        saved: The checkpoint's own processor. It supplies each piece that the user's folder lacks.
    """
    users_folder = _processor_folder(next(iter(paths.values())).parent)
    sources = _files(saved, ["[!.]*"])
    for signs, companions in _PIECES:
        if users_folder and _files(users_folder, signs):
            patterns = (*signs, *companions)
            replaced = _files(saved, patterns)
            sources = {name: file for name, file in sources.items() if name not in replaced}
            sources |= _files(users_folder, patterns)
    hashes = {name: sha256(file) for name, file in (sources | data).items()} | digests
    sources |= data | {f"{name}.onnx": path for name, path in paths.items()}
    names = ", ".join(path.name for path in paths.values())
    return Artifact(paths, sources, hashes, users_folder or saved, Origin(supplied=names))


def _processor_folder(folder: Path) -> Path | None:
    """Where the user keeps a tokenizer or processor for the ONNX files in `folder`, if anywhere."""
    # The hub's layout keeps the tokenizer one level above onnx/.
    for place in [folder, folder.parent] if folder.name == "onnx" else [folder]:
        if any(_files(place, signs) for signs, _ in _PIECES):
            return place
    return None
