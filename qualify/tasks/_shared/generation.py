"""The base of the tasks that write tokens one step at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qualify.calls import STEPS, Call
from qualify.errors import Unjudged
from qualify.portable.runners.decoding import ENCODED, LOGITS, NEXT, Decoding
from qualify.task import Axis, Output, Row
from qualify.tasks._shared import kv_cache
from qualify.tasks._shared.pretrained import PretrainedTask

DECODER_PROMPT = "decoder_input_ids"
# The settings of `generate()` that the file's loop follows too.
_FOLLOWED = (
    *("eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id"),
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"),
)
# Those that change a text and are not followed, each with the value at which it does nothing.
_NOT_FOLLOWED = {
    "do_sample": False,
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1.0,
}


class GenerationTask(PretrainedTask):
    gates: Sequence[str] = ("max_wer", "max_cer")
    _tokenizer: Any
    _positions: int | None = None  # How many the decoder has.

    def _prepare_loop(self, model: Any, encoded: Output | None = None) -> None:
        """Call it once `inputs` holds what comes before the first step."""
        self._model, self._continued = model, dict[int, np.ndarray]()
        self.inputs = self.inputs | {NEXT: ("batch", STEPS)}
        self.outputs = {LOGITS: Output(("batch", "calls"))} | (
            {ENCODED: encoded} if encoded else {}
        )
        self.axes = self.axes | {STEPS: replace(Axis.of(self.axes[STEPS]), counts_calls=True)}
        self.rows_ignore_padding = False
        self._cache = kv_cache.Layout(model)
        self.implied_inputs = {
            name: f"{'zeros' if '.encoder.' in name else 'empty'} at the first step"
            for name in self._cache.empty(1)
        }
        self._keep_followed_settings(model)

    def _keep_followed_settings(self, model: Any) -> None:
        """`generate()` must choose its tokens as the file's loop does, or texts would differ."""
        from transformers import GenerationConfig

        settings = model.generation_config
        model.generation_config = GenerationConfig(
            **{key: getattr(settings, key, None) for key in _FOLLOWED}
        )
        dropped = [
            key
            for key, idle in _NOT_FOLLOWED.items()
            if getattr(settings, key, None) not in (None, idle)
        ]
        if dropped:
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
        def ids(key: str) -> list[int]:
            found = np.ravel(getattr(self._model.generation_config, key, None) or [])
            return [int(token) for token in found if token < self._cache.vocabulary]

        settings = self._model.generation_config
        stop = [] if settings.eos_token_id is None else np.ravel(settings.eos_token_id).tolist()
        # transformers never bans a token that ends the text.
        banned = [
            list(ids) for ids in settings.bad_words_ids or () if ids[1:] or ids[0] not in stop
        ]
        prompt = (
            (DECODER_PROMPT, "") if ENCODED in self.outputs else ("input_ids", "attention_mask")
        )
        return Decoding(
            *prompt,
            most=Axis.of(self.axes[STEPS]).high,
            stop=stop,
            suppressed=ids("suppress_tokens"),
            suppressed_first=ids("begin_suppress_tokens"),
            banned=banned,
        )

    def text_of(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _with_continuation(self, row: Row) -> Row:
        """A real input, and what `generate()` makes of it."""
        import torch
        from transformers import GenerationMixin

        key, decoding = b"|".join(array.tobytes() for array in row.values()), self.decoding()
        if hash(key) not in self._continued:
            given = {name: torch.from_numpy(array)[None] for name, array in row.items()}
            keys = {"max_new_tokens": decoding.most, "use_cache": True}
            # Whisper's own `generate` cuts the prompt and the stop from its result.
            tokens = GenerationMixin.generate(self._model, **given, **keys)[0].numpy()
            self._continued[hash(key)] = tokens[len(row[decoding.prompt]) :]
        return row | {NEXT: self._continued[hash(key)]}

    def forward(self, model: Any, inputs: dict[str, Any]) -> Any:
        """The truth is one pass over all the tokens with no cache, so it shares no fault with
        the wrappers that are exported.
        """
        import torch

        given = dict(inputs)
        tokens = torch.cat([given.pop(DECODER_PROMPT), following := given.pop(NEXT)], dim=1)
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
