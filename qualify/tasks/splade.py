"""SPLADE term weights: one for every term, or a list of those above zero."""

from typing import Any

from qualify.tasks.base import Output
from qualify.tasks.text import TextTask


class Splade(TextTask):
    def load(self) -> Any:
        model = self._load_model("AutoModelForMaskedLM")
        self._read_tokenizer(model, types=True)
        order = ("input_ids", "token_type_ids", "attention_mask")
        self.inputs = {name: self.inputs[name] for name in order if name in self.inputs}
        self.labels = self._tokenizer.convert_ids_to_tokens(list(range(self._traits.vocabulary)))
        self.outputs = {"weights": Output(decision="top-terms")}
        # The noise in a weight is its logit's, however near zero the weight is.
        self._traits.least_scale = 1.0
        if self.options.get("output") == "sparse":
            self.outputs = {
                "output_idx": Output(("terms",), "none"),
                "output_weights": Output(("terms",), "top-terms"),
            }
            self._traits.term_ids = {"output_weights": "output_idx"}
            self._traits.single_row, self._traits.ignores_padding = True, False
            self.axes["batch"] = (1, 1)
        return model

    def forward(self, model: Any, inputs: dict[str, Any]) -> Any:
        logits = super().forward(model, inputs)
        # log1p(relu) never decreases, so it can follow the maximum and skip a large tensor.
        live = logits * inputs["attention_mask"].unsqueeze(-1).to(logits.dtype)
        weights = live.max(dim=1).values.relu().log1p()
        if not self._traits.single_row:
            return weights
        rows, terms = weights.nonzero().unbind(1)
        return terms, weights.flatten()[rows * weights.shape[1] + terms]
