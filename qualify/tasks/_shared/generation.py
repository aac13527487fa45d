"""The base of the tasks that write tokens one step at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qualify.calls import STEPS, Call
from qualify.errors import Unjudged
from qualify.portable.runners.decoding import ENCODED, LOGITS, NEXT, Decoding
from qualify.task import Axis, Output, Row
from qualify.tasks._shared import kv_cache
from qualify.tasks._shared.generation_settings import FOLLOWED, choosing, not_followed
from qualify.tasks._shared.pretrained import PretrainedTask

DECODER_PROMPT = "decoder_input_ids"


class GenerationTask(PretrainedTask):
    """A case is a prompt and the tokens that follow it, which the input `NEXT` holds.

    The file is fed those tokens one by one with its cache, and PyTorch sees them all at once.
    """

    gates: Sequence[str] = ("max_wer", "max_cer")
    option_types: Mapping[str, Any] = {"greedy": bool}
    _tokenizer: Any
    _positions: int | None = None  # How many the decoder has.

    def _prepare_loop(self, model: Any, encoded: Output | None = None) -> None:
        """Add the loop's inputs and outputs. Call it once `inputs` has what the first step takes.

        `encoded` describes the encoder's output, if there is an encoder.
        """
        self._model = model
        self._continued: dict[int, np.ndarray] = {}  # The tokens written, by their prompt's hash.
        self.inputs = self.inputs | {NEXT: ("batch", STEPS)}
        self.outputs = {LOGITS: Output(("batch", "calls"))}
        if encoded:
            self.outputs[ENCODED] = encoded
        self.axes = self.axes | {STEPS: replace(Axis.of(self.axes[STEPS]), counts_calls=True)}
        self.rows_ignore_padding = False
        self._cache = kv_cache.CacheLayout(model)
        self.implied_inputs = {
            name: f"{'zeros' if first.size or '.encoder.' in name else 'empty'} at the first step"
            for name, first in self._cache.empty(1).items()
        }
        self._keep_followed_settings(model)

    def _keep_followed_settings(self, model: Any) -> None:
        """`generate()` must choose its tokens as the file's loop does, or texts would differ."""
        from transformers import GenerationConfig

        settings = model.generation_config
        model.generation_config = GenerationConfig(
            **{key: getattr(settings, key, None) for key in FOLLOWED}
        )
        self._most_tokens = settings.max_new_tokens
        self._most_length = 0 if self._most_tokens else settings.max_length or 0
        if dropped := not_followed(settings.to_dict()):
            text = (
                f"generation_config.json sets {', '.join(dropped)}. Both sides wrote greedy texts "
                "without that, so the checkpoint's own generate() may write others."
            )
            self.signoff_caveats = [*self.signoff_caveats, text]

    def implied_input(self, name: str, inputs: Row) -> np.ndarray:
        return self._cache.empty(len(inputs[NEXT]))[name]

    def sizes_of_output_axes(self, sizes: dict[str, int]) -> dict[str, int]:
        return {"calls": sizes[STEPS] + 1}

    def decoding(self) -> Decoding:
        prompt = (
            (DECODER_PROMPT, "") if ENCODED in self.outputs else ("input_ids", "attention_mask")
        )
        steps = Axis.of(self.axes[STEPS]).high
        rules = choosing(self._model.generation_config, self._cache.vocabulary)
        most = min(steps, self._most_tokens or steps)
        return Decoding(*prompt, most=most, max_length=self._most_length, **rules)

    def text_of(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _with_continuation(self, row: Row) -> Row:
        """The row of a real input, with the tokens that `generate()` writes after it."""
        import torch
        from transformers import GenerationMixin

        key, decoding = b"|".join(array.tobytes() for array in row.values()), self.decoding()
        if hash(key) not in self._continued:
            given = {name: torch.from_numpy(array)[None] for name, array in row.items()}
            most = decoding.most_after(len(row[decoding.prompt]))
            keys = {"max_new_tokens": most, "use_cache": True}
            # Whisper's own `generate` cuts the prompt and the stop from its result.
            tokens = GenerationMixin.generate(self._model, **given, **keys)[0].numpy()
            self._continued[hash(key)] = tokens[len(row[decoding.prompt]) :]
        return row | {NEXT: self._continued[hash(key)]}

    def forward(self, model: Any, inputs: dict[str, Any]) -> Any:
        """The logits at each step, less their largest, and the encoder's output.

        It makes one pass with no cache, so it shares no fault with the calls that are exported.
        """
        import torch

        given = dict(inputs)
        following = given.pop(NEXT)
        tokens = torch.cat([given.pop(DECODER_PROMPT), following], dim=1)
        result = model(**given, decoder_input_ids=tokens, use_cache=False, return_dict=True)
        logits = result.logits[:, -following.shape[1] - 1 :]
        return logits - logits.amax(-1, keepdim=True), result.encoder_last_hidden_state

    def calls(self, model: Any, example: Row) -> list[Call]:
        axes, prompt = self.inputs, self.decoding().prompt
        along = axes[prompt][1]
        longest = Axis.of(self.axes[along]).high if along else example[prompt].shape[1]
        steps = Axis.of(self.axes[STEPS]).high
        if self._positions and longest + steps > self._positions:
            title = (
                f"`axes` is wrong: a prompt of {longest} and {steps} steps need {longest + steps}"
            )
            advice = "Lower the end of `sequence` or of `steps`."
            facts = [f"The model has {self._positions} positions. {advice}"]
            raise Unjudged(f"{title} positions", facts, blocking=True)
        if ENCODED not in self.outputs:
            return self._cache.decoder_calls(model, example)
        source = {name: axes[name] for name in axes if name not in (prompt, NEXT)}
        return self._cache.encoder_decoder_calls(model, example, source, along or longest)
