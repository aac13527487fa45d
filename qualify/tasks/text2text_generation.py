"""An encoder and a decoder that turn one text into another."""

from dataclasses import replace
from typing import Any

import numpy as np

from qualify.calls import STEPS
from qualify.portable.runners.decoding import NEXT
from qualify.task import Axis, Output, Row
from qualify.tasks._shared.generation import DECODER_PROMPT, GenerationTask
from qualify.tasks._shared.text import TOKENS, TextTask, sentences

_LONGEST_SOURCE = 256


class Text2TextGeneration(GenerationTask, TextTask):
    axes = {"batch": (1, 4), "sequence": Axis(2, _LONGEST_SOURCE), STEPS: Axis(1, 32)}
    row_contents = ("natural", "random", "constant")

    def load(self) -> Any:
        model = self._load_model("AutoModelForSeq2SeqLM")
        self._read_tokenizer(model)
        sequence, settings = Axis.of(self.axes["sequence"]), model.generation_config
        self._positions = sequence.most
        self.axes = self.axes | {
            "sequence": replace(sequence, high=min(sequence.high, _LONGEST_SOURCE))
        }
        start = settings.decoder_start_token_id
        if start is None:  # As `generate()` does.
            start = settings.bos_token_id or 0
        forced = [] if settings.forced_bos_token_id is None else [settings.forced_bos_token_id]
        self._start = np.array([start, *forced], np.int64)
        self.inputs = {
            "input_ids": TOKENS,
            "attention_mask": TOKENS,
            DECODER_PROMPT: ("batch", None),
        }
        self._prepare_loop(model, Output(TOKENS, "none"))
        return model

    def generate(self, sizes: dict[str, int], content: str, rng: np.random.Generator) -> Row:
        row = super().generate(sizes, content, rng) | {DECODER_PROMPT: self._start}
        return row | {NEXT: np.array(self._body(sizes[STEPS], content, rng), np.int64)}

    def encode(self, sample: Any) -> Row:
        return self._with_continuation(super().encode(sample) | {DECODER_PROMPT: self._start})

    def preprocessing(self) -> dict[str, Any]:
        return super().preprocessing() | {"decoder_prompt": self._start.tolist()}

    def samples(self) -> list[Any]:
        return [f"translate English to German: {line}" for line in sentences()[:9]]
