"""A class and a box for each query of a detector such as DETR."""

import inspect
from typing import Annotated, Any

from pydantic import Field

from qualify import Decision
from qualify.task import Output
from qualify.tasks._shared.pictures import PICTURE_OPTIONS, PictureTask
from qualify.tasks._shared.scores import SCORE_OPTIONS, ScoresTask


class ObjectDetection(ScoresTask, PictureTask):
    axes = PictureTask.axes | {"batch": (1, 2)}
    gates = ("min_map",)
    option_types = {
        **SCORE_OPTIONS,
        **PICTURE_OPTIONS,
        "threshold": Annotated[float, Field(gt=0, lt=1)],
    }

    def load(self) -> Any:
        model = self._load_model("AutoModelForObjectDetection")
        self._read_processor(model)
        self._read_labels()
        # DETR has one more class, for "no object". Its successors score each class by itself.
        heads = (part for name, part in model.named_modules() if "class" in name)
        rivals = any(getattr(head, "out_features", 0) == len(self.labels) + 1 for head in heads)
        usual = "softmax" if rivals else "sigmoid"
        objects = Decision.named(
            "objects",
            boxes="pred_boxes",
            scores="logits",
            box_format="cxcywh",
            activation=None if self._activation in ("softmax", "sigmoid") else usual,
            background=-1 if rivals else None,
            threshold=self.options.get("threshold", 0.5),
            nms_after=None,
            most=self._most_objects(),
        )
        queries = ("batch", "queries")
        boxes = Output(queries, "none", least_scale=1)
        self.outputs = {"logits": self._scores(queries, objects), "pred_boxes": boxes}
        return model

    def _most_objects(self) -> int:
        """As many as the processor's post-processing keeps: its `top_k`, or one for each query."""
        finish = getattr(self._processor, "post_process_object_detection", None)
        top = inspect.signature(finish).parameters.get("top_k") if finish else None
        if top:
            return int(top.default)
        config = self._config
        return int(getattr(config, "num_queries", getattr(config, "num_detection_tokens", 100)))

    def forward(self, model: Any, inputs: dict[str, Any]) -> Any:
        found = model(**self._model_inputs(inputs), return_dict=True)
        return self._activated(found.logits), found.pred_boxes
