"""A decoder that continues a prompt."""

import inspect
from dataclasses import replace
from typing import Any

import numpy as np

from qualify.calls import STEPS
from qualify.portable.runners.decoding import NEXT
from qualify.task import Axis, Row
from qualify.tasks._shared.generation import GenerationTask
from qualify.tasks._shared.text import TextTask, sentences

_LONGEST_PROMPT, _STEPS = 256, 32
_PADDING_TOLERANCE = 1e-2  # As a share of the largest logit. Rounding stays far below it.


class TextGeneration(GenerationTask, TextTask):
    axes = {"batch": (1, 4), "sequence": Axis(1, _LONGEST_PROMPT), STEPS: Axis(1, _STEPS)}
    row_contents = ("natural", "random", "constant")

    def load(self) -> Any:
        model = self._load_model("AutoModelForCausalLM")
        self._read_tokenizer(model)
        self.inputs.pop("token_type_ids", None)
        sequence = Axis.of(self.axes["sequence"])
        self._positions = sequence.most
        steps = min(_STEPS, sequence.high // 2)
        longest = min(_LONGEST_PROMPT, sequence.high - steps)
        # The next token follows the last position, so that must be a live one in every row.
        sequence = replace(sequence, high=longest, pads_left=True, pads=self._takes_padding(model))
        self.axes = self.axes | {"sequence": sequence, STEPS: Axis(1, steps)}
        self._prepare_loop(model)
        return model

    def _takes_padding(self, model: Any) -> bool:
        """Whether a prompt can be padded on the left. Some models count padding as positions."""
        import torch

        prompt = torch.tensor(self._prose[:4])[None]
        padding = torch.full_like(prompt, self.padding_by_input["input_ids"])
        mask = torch.cat([torch.zeros_like(prompt), torch.ones_like(prompt)], dim=1)
        keys = {"attention_mask": mask}
        if "position_ids" in inspect.signature(model.forward).parameters:
            keys["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)
        with torch.no_grad():
            model.eval()
            alone = model(prompt).logits[0, -1]
            padded = model(torch.cat([padding, prompt], dim=1), **keys).logits[0, -1]
        if (padded - alone).abs().max() <= _PADDING_TOLERANCE * alone.abs().max():
            return True
        text = "In PyTorch itself, padding changes this model's results, so no prompt was padded."
        self.signoff_caveats = [*self.signoff_caveats, text]
        return False

    def generate(self, sizes: dict[str, int], content: str, rng: np.random.Generator) -> Row:
        row = super().generate(sizes, content, rng)
        return row | {NEXT: np.array(self._body(sizes[STEPS], content, rng), np.int64)}

    def encode(self, sample: Any) -> Row:
        return self._with_continuation(super().encode(sample))

    def samples(self) -> list[Any]:
        return [" ".join(line.split()[: 3 + at]) for at, line in enumerate(sentences()[:9])]

    def forward(self, model: Any, inputs: dict[str, Any]) -> Any:
        """The logits at each step, less their largest.

        Each row runs alone and whole, so the result owes nothing to a cache or to padding.
        """
        import torch

        calls, rows = inputs[NEXT].shape[1] + 1, []
        keeps = "logits_to_keep" in inspect.signature(model.forward).parameters
        keys = {"logits_to_keep": calls} if keeps else {}
        for ids, mask, following in zip(
            inputs["input_ids"], inputs["attention_mask"], inputs[NEXT]
        ):
            tokens = torch.cat([ids[len(ids) - int(mask.sum()) :], following])[None]
            rows.append(model(tokens, use_cache=False, return_dict=True, **keys).logits[0, -calls:])
        logits = torch.stack(rows)
        return logits - logits.amax(-1, keepdim=True)
