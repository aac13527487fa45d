"""Everything that qualify asks of Ultralytics, which is kept offline meanwhile."""

import os
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from qualify.errors import Unjudged

_OFFLINE = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}


class Suppression(NamedTuple):
    """The settings of non-maximum suppression, by Ultralytics' names."""

    conf: float = 0.25
    iou: float = 0.7
    max_det: int = 300
    agnostic_nms: bool = False


@cache
def _ultralytics() -> Any:
    """The package, unable to install, download or send anything."""
    try:
        # Importing it also changes the environment and how numpy prints, so those are put back.
        with mock.patch.dict(os.environ, _OFFLINE), np.printoptions():
            import ultralytics.nn.tasks
            import ultralytics.utils.checks
    except ImportError as error:
        advice = 'Get it with the extra: pip install "pytest-qualify[ultralytics]"'
        title = f"The task yolo needs Ultralytics ({error})"
        raise Unjudged(title, [advice], blocking=True) from None
    # The user's own tests may have imported it first, with their settings.
    for module in (ultralytics.utils, ultralytics.utils.checks):
        vars(module).update(AUTOINSTALL=False, ONLINE=False)
    return ultralytics


def load_model(path: Path) -> Any:
    if not path.is_file():  # Ultralytics would look for it on the internet.
        raise ValueError("it is not a file. Give the .pt file, such as weights/best.pt")
    library = _ultralytics()
    # It takes any other suffix for a mistake, and a path with quotes in it for another.
    with mock.patch("ultralytics.utils.downloads.attempt_download_asset", str):
        return library.nn.tasks.load_checkpoint(str(path))[0]


def photographs() -> list[Path]:
    """The photographs that come with Ultralytics. Models trained on COCO find people in them."""
    return sorted(_ultralytics().utils.ASSETS.glob("*.jpg"))


def resized(picture: np.ndarray, height: int, width: int) -> np.ndarray:
    """The picture resized as Ultralytics does it, bilinearly and without antialiasing."""
    _ultralytics()
    import cv2

    return np.atleast_3d(cv2.resize(picture, (width, height), interpolation=cv2.INTER_LINEAR))


def suppress(raw: Any, model: Any, settings: Suppression) -> Any:
    """A raw head's objects as Ultralytics' predict() keeps them, padded with zeros to `max_det`."""
    import torch
    from ultralytics.utils.nms import non_max_suppression

    # Its tests of values are what the `objects` decision judges, so no other check is to see them.
    with torch._C.DisableTorchFunction():
        rows = non_max_suppression(
            raw.clone(),
            settings.conf,
            settings.iou,
            agnostic=settings.agnostic_nms,
            max_det=settings.max_det,
            nc=len(model.names),
            rotated=model.task == "obb",
            max_time_img=float("inf"),  # It would give up by the clock.
        )
        padding = ((0, 0, 0, settings.max_det - len(row)) for row in rows)
        return torch.stack(list(map(torch.nn.functional.pad, rows, padding)))


def ready_for_export(model: Any, is_dynamic: bool, suppresses: bool) -> None:
    """Fuse the model and switch its head, in place, as Ultralytics' exporter does."""
    model.fuse(verbose=False)
    head = model.model[-1]
    head.export, head.format, head.dynamic, head.shape = True, "onnx", is_dynamic, None
    head.xyxy = suppresses
    for part in model.modules():
        if hasattr(part, "forward_split"):
            part.forward = part.forward_split


def with_suppression(model: Any, settings: Suppression, rows: int, is_dynamic: bool) -> Any:
    """Ultralytics' own module that puts suppression in the graph, for up to so many rows."""
    import torchvision  # noqa: F401  The module would import it in mid-trace, which fails.
    from ultralytics.engine.exporter import NMSModel

    export = {"format": "onnx", "opset": None, "quantize": None, "batch": rows}
    return NMSModel(model, SimpleNamespace(**settings._asdict(), **export, dynamic=is_dynamic))
