"""Understands checkpoints as training leaves them.

transformers' Trainer leaves a folder with a `checkpoint-N` in it for each training step that it
saved. peft leaves an adapter, which names the base model that it changes.
"""

import re
from pathlib import Path, PureWindowsPath

from qualify.errors import Unjudged
from qualify.reference.hub import WEIGHTS, matches
from qualify.users_files import read_json


def _has_weights(folder: Path) -> bool:
    return any(matches(file.name, WEIGHTS) for file in folder.glob("*"))


def best_checkpoint(folder: Path) -> tuple[list[str], str, str]:
    """Return the names of a Trainer's `checkpoint-N` folders, the best one, and why it is best.

    All three are empty if `folder` has no such folders, or has weights of its own.
    """
    names = [path.name for path in folder.glob("checkpoint-*") if path.is_dir()]
    saved = [name for name in names if re.fullmatch(r"checkpoint-\d+", name)]
    saved.sort(key=lambda name: int(name.removeprefix("checkpoint-")))
    if not saved or _has_weights(folder):
        return [], "", ""
    newest_first = [folder / name for name in reversed(saved)]
    for state_folder in (folder, *newest_first):
        state = read_json(state_folder / "trainer_state.json")
        # The path is from the machine that trained it, so it may have either kind of slash.
        best = PureWindowsPath(state.get("best_model_checkpoint") or "").name
        if best in saved:
            metric = state.get("best_metric")
            if metric is None:
                return saved, best, "the best"
            return saved, best, f"the best, with a metric of {metric:.4g}"
    return saved, saved[-1], "the last; trainer_state.json names no best"


def advice_on_checkpoints(folder: Path, written: str) -> str:
    """Return advice for a user who gave a Trainer's whole folder, or "" for any other folder.

    `written` is the folder's path as the user wrote it.
    """
    saved, best, why = best_checkpoint(folder)
    if not saved:
        return ""
    listed = f"It is a Trainer's folder, with {', '.join(saved)}."
    return f"{listed}\nUse {Path(written, best).as_posix()}, which is {why}."


def base_model(folder: Path, project: Path) -> str:
    """Return the hub id or path of an adapter's base model, or "" if `folder` needs none."""
    config = read_json(folder / "adapter_config.json")
    if not config or (folder / "model.safetensors").exists():
        return ""
    name = config.get("base_model_name_or_path")
    if not name:
        title = f"{folder / 'adapter_config.json'} names no base model"
        raise Unjudged(title, ["Set its base_model_name_or_path."], blocking=True)
    # A path is relative to where the training ran, which is usually above its results.
    for start in (project, *folder.absolute().parents):
        if (start / name / "config.json").is_file():
            return str(start / name)
    return name
