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
    """Each part's file, and the part for each of the task's calls."""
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
    for file in filter(is_lfs_pointer, files):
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
    """What lies beside the files ships with them. `saved`, the checkpoint's own processor,
    supplies the pieces that do not.
    """
    folder = next(iter(paths.values())).parent
    # The hub's layout keeps the tokenizer one level above onnx/.
    nearby = [folder, folder.parent] if folder.name == "onnx" else [folder]
    own = next((place for place in nearby for marks, _ in _PIECES if _files(place, marks)), None)
    sources = _files(saved, ["[!.]*"])
    for marks, companions in _PIECES:
        if own and _files(own, marks):
            replaced = _files(saved, (*marks, *companions))
            sources = {name: file for name, file in sources.items() if name not in replaced}
            sources |= _files(own, (*marks, *companions))
    hashes = {name: sha256(file) for name, file in (sources | data).items()} | digests
    sources |= data | {f"{name}.onnx": path for name, path in paths.items()}
    names = ", ".join(path.name for path in paths.values())
    return Artifact(paths, sources, hashes, own or saved, Origin(supplied=names))
