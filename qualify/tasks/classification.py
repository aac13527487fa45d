"""Logits for a text, a pair of texts, or each token."""

from typing import Any

from qualify.tasks.base import Output
from qualify.tasks.text import TOKENS, TextTask


class TextClassification(TextTask):
    def load(self) -> Any:
        model = self._load_model("AutoModelForSequenceClassification")
        self._read_tokenizer(model)
        self._read_labels()
        decision = "argmax"
        if len(self.labels) == 1:
            decision = "ranking"  # A reranker: one score has no argmax.
        elif self._config.problem_type == "multi_label_classification":
            decision = "threshold"
        self.outputs = {"logits": Output(decision=decision)}
        return model


class TokenClassification(TextTask):
    outputs = {"logits": Output(TOKENS)}

    def load(self) -> Any:
        model = self._load_model("AutoModelForTokenClassification")
        self._read_tokenizer(model)
        self._read_labels()
        return model
