"""Logits for a picture."""

from typing import Any

from qualify.task import Output
from qualify.tasks._shared.pictures import PICTURE_OPTIONS, PictureTask
from qualify.tasks._shared.scores import SCORE_OPTIONS, ScoresTask


class ImageClassification(ScoresTask, PictureTask):
    outputs = {"logits": Output()}
    option_types = {**SCORE_OPTIONS, **PICTURE_OPTIONS}
    gates = ("min_f1", "max_mae", "max_rmse")

    def load(self) -> Any:
        model = self._load_model("AutoModelForImageClassification")
        self._read_processor(model)
        self._read_labels()
        self.outputs = {"logits": self._scores(decision=self._whole_input_decision)}
        return model
