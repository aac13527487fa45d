"""The `preprocessing` of interface.json. A built-in recipe ships only if following it works."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qualify.cache.keys import own_code
from qualify.candidate.artifact import Artifact
from qualify.errors import brief, raise_if_the_machines_fault
from qualify.handoff import reader
from qualify.handoff.tensor_files import raw, stored
from qualify.portable.arrays import Arrays
from qualify.portable.runners.decoding import NEXT
from qualify.reference.quiet import quiet
from qualify.reference.reference import Reference
from qualify.task import Task

_FOLDER = "preprocessing"
_GREY_LEVELS = 2.5  # Two libraries' resizing rounds differently, once for each side.
_CLOSE = 1e-3
_OTHER_SIZES = ((333, 500), (611, 457), (1280, 500))
_ALWAYS_TRUE = ("decoder_prompt",)
_NOT_PREPROCESSED = {NEXT, "decoder_input_ids"}


class Recipe(NamedTuple):
    """The steps that turn a text, a picture or a recording into the model's inputs."""

    steps: dict[str, Any]
    files: dict[str, bytes]  # Tables that the steps name, by their place in the bundle.
    is_checked: bool
    problem: str  # Why the task's steps were left out, if they were.

    @property
    def note(self) -> str:
        """One sentence on whether the steps were checked."""
        if self.problem:
            return (
                f"interface.json has no recipe for the inputs, since {self.problem}. Port the "
                "checkpoint's own preprocessing, and test it on known_answer/."
            )
        if self.is_checked:
            return "These steps were followed, and gave the processor's tensors."
        return "These steps are the task's own account, and were not run." if self.steps else ""


def recipe_of(reference: Reference, artifact: Artifact) -> Recipe:
    """The task's recipe, which is empty if following it does not give the task's own tensors."""

    def compute() -> tuple[Any, Arrays]:
        with quiet():
            steps, files, *outcome = _tried(reference.model.task, artifact)
        return [steps, *outcome], {n: np.frombuffer(blob, np.uint8) for n, blob in files.items()}

    key = ["recipe", artifact.hashes.get("tokenizer.json"), own_code("handoff")]
    (steps, is_checked, problem), arrays = reference.memo.arrays(key, compute)
    return Recipe(steps, {n: array.tobytes() for n, array in arrays.items()}, is_checked, problem)


def _tried(task: Task, artifact: Artifact) -> Recipe:
    """Have `reader` follow the task's steps in a scratch bundle, and keep them if that works."""
    steps, files = dict(task.preprocessing()), {}
    for key, value in steps.items():
        if isinstance(value, np.ndarray):
            name = f"{_FOLDER}/{key}.bin"
            steps[key], files[name] = stored(name, value), raw(value)
    # Only a built-in task's steps are in the reader's words.
    if not steps or not type(task).preprocessing.__module__.startswith("qualify."):
        return Recipe(steps, files, False, "")
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder)
        (bundle / _FOLDER).mkdir()
        (bundle / "model").mkdir()
        for name, blob in files.items():
            (bundle / name).write_bytes(blob)
        if "tokenizer.json" in artifact.hashes:
            shutil.copy(artifact.processor / "tokenizer.json", bundle / "model")
        problem = _problem(task, json.loads(json.dumps(steps)), bundle)
    if problem:
        return Recipe({key: steps[key] for key in _ALWAYS_TRUE if key in steps}, {}, False, problem)
    return Recipe(steps, files, True, "")


def _problem(task: Task, steps: dict[str, Any], bundle: Path) -> str:
    """How following the steps differs from the task's `encode`, or nothing."""
    if "tokenizer" in steps and not (bundle / steps["tokenizer"]).is_file():
        return "the checkpoint's tokenizer has no tokenizer.json"
    try:
        for file, sample in _inputs(task, bundle):
            made, wanted = reader.follow(steps, bundle, file), task.encode(sample)
            for name in task.inputs:
                if name in _NOT_PREPROCESSED:
                    continue
                if name not in made:
                    return f"no step makes {name}"
                if difference := _difference(made[name], wanted[name], _limit(name, steps)):
                    return f"plain steps give {name} {difference}"
    except Exception as error:
        raise_if_the_machines_fault(error)
        return f"plain steps cannot be followed ({brief(error)})"
    return ""


def _inputs(task: Task, folder: Path) -> Iterator[tuple[Path, Any]]:
    """The known input, and others whose size tries the rules for resizing and cutting."""
    from PIL import Image

    known = task.known_input()
    if not known:
        raise ValueError("the task has no known input")
    name, content, sample = known
    file = folder / name
    file.write_bytes(content)
    yield file, sample
    if file.suffix == ".png":
        for size in _OTHER_SIZES:
            Image.fromarray(sample).resize(size, Image.Resampling.NEAREST).save(file)
            yield file, file
    if file.suffix == ".txt":
        longer = f"Café {sample} " * 400
        file.write_text(longer, encoding="utf-8")
        yield file, longer


def _limit(name: str, steps: dict[str, Any]) -> float:
    """How far the input `name` may be from what the task makes."""
    if name != steps.get("input", "pixel_values"):
        return _CLOSE
    return float(_GREY_LEVELS * steps["scale"] / min(steps["deviation"]))


def _difference(made: np.ndarray, wanted: np.ndarray, limit: float) -> str:
    if made.shape != wanted.shape:
        return f"the shape {list(made.shape)}, and the file is fed {list(wanted.shape)}"
    error = np.abs(made.astype(float) - wanted).max(initial=0)
    return "" if error <= limit else f"values that are up to {error:.3g} from the processor's"
