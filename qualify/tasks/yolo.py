"""Ultralytics' YOLO: detection, instance masks, pose, oriented boxes and classification."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from qualify.calls import Call
from qualify.portable.judge.constants import FP16_ROUNDOFF
from qualify.portable.judge.decision import Decision
from qualify.task import Axis, Output, Row, Task
from qualify.tasks._shared.images import make_picture, read_picture
from qualify.tasks._yolo import library, pictures
from qualify.tasks._yolo.files import sides
from qualify.tasks._yolo.library import Suppression

if TYPE_CHECKING:
    import torch

_HEADS = ("Classify", "Detect", "Segment", "Pose", "OBB")
_SIDES = ("height", "width")
_BUILT_IN_PICTURES = 16
_MOST_SOURCES = 48  # Of the samples, from which new pictures are made.


class Yolo(Task):
    inputs = {"images": ("batch", None, *_SIDES)}
    axes = dict.fromkeys(("batch", *_SIDES), Axis(1, 1))  # The checkpoint sets the sides.
    option_types = {
        "head": Literal["raw", "nms", "end2end"],
        "conf": Annotated[float, Field(gt=0, lt=1)],
        "iou": Annotated[float, Field(gt=0, lt=1)],
        "max_det": Annotated[int, Field(ge=1, le=1024)],
        "agnostic_nms": bool,
    }
    gates = ("min_map", "min_f1")
    sample_form = "file"
    row_contents = ("natural", "noise", "black", "white")
    takes_entry_samples = True

    def load(self) -> torch.nn.Module:
        if not self.remote_code_allowed:
            raise ValueError("it is a pickle, which needs trust_remote_code")
        self._model = model = library.load_model(self.checkpoint)
        head = model.model[-1]
        if not any(kind.__name__ in _HEADS for kind in type(head).__mro__):
            raise ValueError(
                f"its head is a {type(head).__name__}. For that, call qualify.check(model, inputs)"
            )
        self.labels = [model.names[at] for at in range(len(model.names))]
        self._is_classifier = model.task == "classify"
        self._channels = model.yaml.get("channels", 3)
        self._head = self.options.get("head", "raw")
        given = {key: self.options[key] for key in Suppression._fields if key in self.options}
        self._suppression = Suppression(**given)
        self._settle_sides(model)
        if self._is_classifier:
            # Probabilities. An error in a tiny one is measured against an even share.
            self.outputs = {"output0": Output(least_scale=1 / len(self.labels))}
        else:
            self._settle_head(head)
            self.outputs = self._detector_outputs(model, head)
        return model

    def _settle_sides(self, model: Any) -> None:
        """Set the sides' axes, and the size at which real pictures go in: `opt`, or the largest."""
        stride = 1 if self._is_classifier else int(model.stride.max())
        canvas, axes = [], {}
        for name, side in zip(_SIDES, sides(model.args.get("imgsz"), model.task)):
            side += -side % stride
            axes[name] = Axis(side, side, step=stride)
            written = self.written_axes.get(name, axes[name])
            canvas.append(written.opt or written.high)
        self.axes, self._canvas = self.axes | axes, (canvas[0], canvas[1])

    def _settle_head(self, head: Any) -> None:
        """Put the model's head in the form that `options.head` asks for."""
        can_be_end2end = getattr(head, "one2one_cv2", None) is not None
        if self._head == "end2end" and not can_be_end2end:
            raise ValueError('it has no end-to-end head. Write options.head = "raw" or "nms"')
        if can_be_end2end:
            head.end2end = self._head == "end2end"
        if head.end2end and self._head != "end2end":
            raise ValueError('it has only an end-to-end head. Write options.head = "end2end"')
        head.dynamic = True  # Otherwise it keeps the anchors of the last shape.
        head.max_det, head.agnostic_nms = self._suppression.max_det, self._suppression.agnostic_nms

    def _detector_outputs(self, model: Any, head: Any) -> dict[str, Output]:
        """The outputs under Ultralytics' names, with a decision that knows their columns.

        A raw head gives a box, a score for each class, and then any extras: an angle, joints or
        mask coefficients. The other heads give a box, one score, the class and the extras.
        """
        is_raw, settings = self._head == "raw", self._suppression
        extras = f"output0[{4 + len(self.labels) if is_raw else 6}:]"
        decision: dict[str, Any] = {"boxes": "output0[0:4]", "threshold": settings.conf}
        if is_raw:  # The caller will suppress overlapping boxes, after the graph.
            decision |= {"scores": f"output0[4:{4 + len(self.labels)}]", "nms_after": settings.iou}
        else:  # The graph has suppressed them, or an end-to-end head has none to suppress.
            overlap = settings.iou if self._head == "nms" else 1.0
            decision |= {"scores": "output0[4]", "classes": "output0[5]", "nms": overlap}
        decision["box_format"] = "cxcywh" if is_raw or model.task == "obb" else "xyxy"
        decision["pixels"] = float(model.stride.min()) / 2  # How far a joint may move.
        if model.task == "obb":
            decision["angle"] = extras
        if model.task == "pose":
            decision |= {"keypoints": extras, "joint_size": int(head.kpt_shape[1])}
        if model.task == "segment":
            decision |= {"masks": extras, "prototypes": "output1"}
        objects = Decision.named("objects", **decision, most=settings.max_det, is_yolo=True)
        if is_raw:
            outputs = {"output0": Output(("batch", None, "anchors"), objects, class_axis=1)}
        else:
            outputs = {"output0": Output(("batch", "objects"), objects)}
        if model.task == "segment":
            outputs["output1"] = Output(
                ("batch", None, "mask_height", "mask_width"), decision="none"
            )
        return outputs

    def options_that_differ(self, in_file: dict[str, Any]) -> dict[str, Any]:
        if self._is_classifier:
            return {}
        height, width = self._canvas
        cells = sum((height // size) * (width // size) for size in self._model.stride.tolist())
        ours = {"head": self._head} | self._suppression._asdict()

        def is_alike(key: str, theirs: Any) -> bool:
            if key == "max_det":  # Ultralytics cuts it to the number of cells.
                return bool(min(theirs, cells) == min(ours[key], cells))
            if key == "agnostic_nms" and len(self.labels) == 1:
                return True
            if isinstance(theirs, float):
                return math.isclose(theirs, ours[key], rel_tol=2 * FP16_ROUNDOFF)
            return bool(theirs == ours[key])

        return {key: value for key, value in in_file.items() if not is_alike(key, value)}

    def forward(self, model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> Any:
        results = model(inputs["images"])[0]
        first, *others = results if isinstance(results, tuple) else [results]
        if self._head == "nms" and not self._is_classifier:
            first = library.suppress(first, model, self._suppression)
        return first, *others

    def calls(self, model: torch.nn.Module, example: Row) -> list[Call]:
        import torch

        batch, *both_sides = (Axis.of(self.axes[name]) for name in ("batch", *_SIDES))
        has_dynamic_sides = any(axis.low < axis.high for axis in both_sides)
        suppresses = self._head == "nms" and not self._is_classifier
        library.ready_for_export(model, has_dynamic_sides, suppresses)
        model(torch.from_numpy(example["images"]))  # At one size, its anchors become constants.
        exported = model
        if suppresses:
            has_dynamic_batch = batch.low < batch.high
            exported = library.with_suppression(
                model, self._suppression, batch.high, has_dynamic_batch
            )
            # It loops over the rows, so the trace must see the most.
            example = {
                "images": np.resize(example["images"], (batch.high, *example["images"].shape[1:]))
            }
        (call,) = super().calls(model, example)
        outputs = dict(call.outputs)
        # These outputs have a fixed size in the file, so only their batch axis is left dynamic.
        if not has_dynamic_sides or suppresses:
            outputs["output0"] = ("batch",)
        if not has_dynamic_sides and "output1" in outputs:
            outputs["output1"] = ("batch",)
        return [replace(call, outputs=outputs, forward=lambda _, given: exported(given["images"]))]

    def _read(self, sample: Any) -> np.ndarray:
        return np.atleast_3d(read_picture(sample, "L" if self._channels == 1 else "RGB"))

    def _fitted(self, sample: Any) -> np.ndarray:
        """A sample's pixels at the model's size, cropped or letterboxed as Ultralytics does."""
        fit = pictures.centre_cropped if self._is_classifier else pictures.letterboxed
        return fit(self._read(sample), self._canvas)

    @staticmethod
    def _row(pixels: np.ndarray) -> Row:
        return {"images": np.moveaxis(pixels, -1, 0).astype(np.float32) / 255}

    def encode(self, sample: Any) -> Row:
        return self._row(self._fitted(sample))

    @cached_property
    def _sources(self) -> list[np.ndarray]:
        """Samples from all over the data set, of which new pictures are made."""
        stride = math.ceil(len(self.entry_samples) / _MOST_SOURCES) or 1
        spread = self.entry_samples[::stride]
        return list(map(self._fitted, spread or self.samples()))

    def generate(self, sizes: dict[str, int], content: str, rng: np.random.Generator) -> Row:
        canvas = sizes["height"], sizes["width"]
        if content != "natural":
            return self._row(self._read(make_picture(content, *canvas, rng)))
        sources = self._sources
        return self._row(pictures.collage(lambda: sources[rng.integers(len(sources))], canvas, rng))

    def samples(self) -> list[Any]:
        rng, side = np.random.default_rng(0), max(self._canvas)
        photographs = [np.asarray(read_picture(file, "RGB")) for file in library.photographs()]
        count = _BUILT_IN_PICTURES - len(photographs)
        return [
            *(pictures.drawn_shapes(side * 3 // 4, side, rng) for _ in range(count)),
            *photographs,
        ]

    def box_placement(self, sample: Any) -> Sequence[float]:
        """The x and y scales and shifts that take a box from the letterbox back to the picture."""
        height, width = self._read(sample).shape[:2]
        box = pictures.Letterbox.of((height, width), self._canvas)
        across, down = width / box.width, height / box.height
        return across, down, -box.left * across, -box.top * down

    def preprocessing(self) -> dict[str, Any]:
        size = dict(zip(_SIDES, self._canvas))
        steps: dict[str, Any] = {"channel_order": "grey" if self._channels == 1 else "RGB"}
        if self._is_classifier:
            is_square = size["height"] == size["width"]
            steps["resize"] = {"shortest_edge": size["height"]} if is_square else size
            steps |= {"resample": "bilinear, antialiased", "centre_crop": size}
            steps["crop_margin"] = "half of what is cut, rounded to the nearest or else to even"
        else:
            steps["letterbox"] = size | {"fill": pictures.FILL}
            steps["resample"] = "bilinear, not antialiased"
        levels = {
            "scale": 1 / 255,
            "mean": [0.0] * self._channels,
            "deviation": [1.0] * self._channels,
        }
        return steps | levels | {"channels_last": False, "input": "images"}

    def known_input(self) -> tuple[str, bytes, Any]:
        """The picture for the bundle's known answer: one in which the model finds something."""
        from PIL import Image

        candidates = [*self.samples(), *self.entry_samples[:_BUILT_IN_PICTURES]]
        chosen = next(filter(self._fires_on, candidates), candidates[0])
        picture = np.asarray(read_picture(chosen, "RGB"))
        stream = io.BytesIO()
        Image.fromarray(picture).save(stream, "png")
        return "input.png", stream.getvalue(), picture

    def _fires_on(self, sample: Any) -> bool:
        """Whether the model finds an object in the picture, with a score well above `conf`."""
        import torch

        if self._is_classifier:
            return True
        with torch.no_grad():
            images = torch.from_numpy(self.encode(sample)["images"])[None]
            found = self.forward(self._model, {"images": images})[0][0]
        scores = found[4 : 4 + len(self.labels)] if self._head == "raw" else found[:, 4]
        return bool(scores.max() >= (1 + self._suppression.conf) / 2)
