"""What Ultralytics' checkpoint says of itself, read without running any of its code."""

import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from qualify.portable.logs import giving_up

_USUAL_SIDE = {"classify": 224}
_TASKS = {
    "ClassificationModel": "classify",
    "DetectionModel": "detect",
    "SegmentationModel": "segment",
    "PoseModel": "pose",
    "OBBModel": "obb",
}


class Trained(NamedTuple):
    """What a checkpoint records of its training."""

    task: str  # Empty if it is none that qualify knows.
    names: list[str]
    size: tuple[int, int]  # The height and width that it was trained at.
    data: str  # The data set that it was trained on.


def sides(imgsz: Any, task: str) -> tuple[int, int]:
    """Ultralytics' `imgsz`, which is one side or two, as a height and a width."""
    given = imgsz or _USUAL_SIDE.get(task, 640)
    both = list(given) if isinstance(given, list | tuple) else [given]
    return int(both[0]), int(both[-1])


class _Inert(dict[Any, Any]):
    """Stands in for every class and function of a pickle. It only keeps what it is given."""

    state: Any = None

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *arguments: Any) -> "_Inert":
        return _Inert()

    def extend(self, items: Any) -> None:
        """A pickle fills a kind of list with this."""


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type(name, (_Inert,), {})

    def persistent_load(self, storage: Any) -> None:
        """The weights are not read."""


def read_checkpoint(path: Path) -> Trained:
    """What the checkpoint records. It is empty for an unreadable file, which loading explains."""
    with (
        giving_up(f"reading {path.name} without loading it", Exception),
        zipfile.ZipFile(path) as archive,
    ):
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as stream:
            saved = _InertUnpickler(stream).load()
        model = next(
            saved_model
            for saved_model in map(saved.get, ("ema", "model"))
            if saved_model is not None
        )
        task, settings = _TASKS.get(type(model).__name__, ""), saved.get("train_args") or {}
        names = model.state.get("names", {})
        names = [names[at] for at in range(len(names))]
        size = sides(settings.get("imgsz"), task)
        return Trained(task, list(map(str, names)), size, str(settings.get("data") or ""))
    return Trained("", [], sides(None, ""), "")
