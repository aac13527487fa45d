"""Logits for a text or a pair of texts."""

from typing import Any

from qualify.tasks._shared.scores import ScoresTask
from qualify.tasks._shared.text import TextTask


class TextClassification(ScoresTask, TextTask):
    gates = ("min_f1", "max_mae", "max_rmse")

    def load(self) -> Any:
        model = self._load_model("AutoModelForSequenceClassification")
        self._read_tokenizer(model)
        self._read_labels()
        self.outputs = {"logits": self._scores(decision=self._whole_input_decision)}
        return model
