"""Logits for each token."""

from typing import Any

from qualify.task import Output
from qualify.tasks._shared.scores import ScoresTask
from qualify.tasks._shared.text import TOKENS, TextTask


class TokenClassification(ScoresTask, TextTask):
    outputs = {"logits": Output(TOKENS)}
    gates = ("min_f1",)

    def load(self) -> Any:
        model = self._load_model("AutoModelForTokenClassification")
        self._read_tokenizer(model)  # It sets `inputs` and `axes`.
        self._read_labels()
        # As declared above, but now with any `activation` that the entry's options add.
        self.outputs = {"logits": self._scores(TOKENS)}
        return model
