"""Checkpoints as training leaves them: a Trainer's folder of steps, and an adapter."""

import re
from pathlib import Path, PureWindowsPath

from qualify.errors import Unjudged
from qualify.reference.hub import WEIGHTS, matches
from qualify.users_files import read_json


def _has_weights(folder: Path) -> bool:
    return any(matches(file.name, WEIGHTS) for file in folder.glob("*"))


def best_step(folder: Path) -> tuple[list[str], str, str]:
    """The `checkpoint-N` folders of one that has no model of its own, the best, and why."""
    names = (path.name for path in folder.glob("checkpoint-*") if path.is_dir())
    steps = sorted(
        (n for n in names if re.fullmatch(r"checkpoint-\d+", n)), key=lambda n: int(n[11:])
    )
    if not steps or _has_weights(folder):
        return [], "", ""
    for place in (folder, *(folder / step for step in reversed(steps))):
        state = read_json(place / "trainer_state.json")
        # The path is that of the machine that trained it, of whichever system.
        if (best := PureWindowsPath(state.get("best_model_checkpoint") or "").name) in steps:
            metric = state.get("best_metric")
            return (
                steps,
                best,
                f"the best{f', with a metric of {metric:.4g}' if metric is not None else ''}",
            )
    return steps, steps[-1], "the last; trainer_state.json names no best"


def choose_a_step(folder: Path, written: str) -> str:
    """What to tell someone who gave a Trainer's whole folder."""
    steps, best, why = best_step(folder)
    listed = f"It is a Trainer's folder, with {', '.join(steps)}."
    return f"{listed}\nUse {Path(written, best).as_posix()}, which is {why}." if steps else ""


def base_model(folder: Path, project: Path) -> str:
    """The hub id or path of an adapter's model."""
    config = read_json(folder / "adapter_config.json")
    if not config or (folder / "model.safetensors").exists():
        return ""
    if not (name := config.get("base_model_name_or_path")):
        title = f"{folder / 'adapter_config.json'} names no base model"
        raise Unjudged(title, ["Set its base_model_name_or_path."], blocking=True)
    # A path is relative to where the training ran, which is usually above its results.
    places = (place / name for place in (project, *folder.absolute().parents))
    return next((str(place) for place in places if (place / "config.json").is_file()), name)
