"""Logits for each pixel, at the model's own resolution."""

from typing import Any

from qualify.tasks._shared.pictures import PICTURE_OPTIONS, PictureTask
from qualify.tasks._shared.scores import SCORE_OPTIONS, ScoresTask


class SemanticSegmentation(ScoresTask, PictureTask):
    axes = PictureTask.axes | {"batch": (1, 2)}
    option_types = {**SCORE_OPTIONS, **PICTURE_OPTIONS}
    gates = ("min_miou",)
    _class_axis = 1

    def load(self) -> Any:
        model = self._load_model("AutoModelForSemanticSegmentation")
        self._read_processor(model)
        self._read_labels()
        axes = ("batch", None, "rows", "columns") if self._ranged else ("batch",)
        decision = "argmax" if len(self.labels) > 1 else self._above_half
        self.outputs = {"logits": self._scores(axes, decision)}
        return model
