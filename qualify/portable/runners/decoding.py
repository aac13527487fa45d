"""What a decoder is given at each step, and how its next token is chosen."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..arrays import Arrays

NEXT = "next_ids"  # The input that holds the token for each step after the prompt.
LOGITS = "logits"
ENCODED = "encoder_hidden_states"


@dataclass(frozen=True)
class Decoding:
    prompt: str  # The input that holds it.
    mask: str  # And its mask, if rows are padded.
    most: int  # Tokens in a text.
    stop: list[int] = field(default_factory=list)
    suppressed: list[int] = field(default_factory=list)
    suppressed_first: list[int] = field(default_factory=list)
    banned: list[list[int]] = field(default_factory=list)  # Sequences that are never completed.
    biases: list[dict[str, Any]] = field(default_factory=list)  # Each has `tokens` and a `bias`.
    forced_last: list[int] = field(default_factory=list)  # One of these ends a text that is cut.
    # These five mean what they do in transformers.
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    min_new_tokens: int = 0
    min_length: int = 0
    max_length: int = 0

    def most_after(self, prompt_length: int) -> int:
        """How many tokens may follow a prompt."""
        room = max(self.max_length - prompt_length, 1) if self.max_length else self.most
        return min(self.most, room)

    def given(self, inputs: Arrays, step: int) -> Arrays:
        """All that a file may ask for. The first step takes the whole prompt."""
        prompt = inputs[self.prompt]
        new = inputs[NEXT][:, step - 1 : step] if step else prompt
        live = inputs[self.mask] if self.mask else np.ones_like(prompt)
        mask, count = np.pad(live, [(0, 0), (0, step)], constant_values=1), new.shape[1]
        return {
            "new_ids": new,
            "mask_so_far": mask,
            "new_positions": np.maximum(mask.cumsum(axis=1) - 1, 0)[:, -count:],
            "cache_position": np.arange(mask.shape[1])[-count:],
            "use_cache_branch": np.array([step > 0]),
        }

    def unfilled_caches(self, values: Arrays) -> Arrays:
        """The encoder's part of the cache, as zeros, for a merged decoder's first step.

        That step reads none of it, but the file declares it as long as the encoder's output.
        """
        return {
            name: np.broadcast_to(
                np.float32(0), (*empty.shape[:2], np.shape(values[ENCODED])[1], empty.shape[3])
            )
            for name, empty in values.items()
            if ".encoder." in name
        }

    def so_far(self, inputs: Arrays, row: int, step: int) -> list[int]:
        """A row's prompt without its padding, and then the tokens of the steps before this one."""
        prompt = inputs[self.prompt][row]
        prompt = prompt[inputs[self.mask][row] != 0] if self.mask else prompt
        return [*prompt.tolist(), *inputs[NEXT][row, :step].tolist()]

    def scores(self, logits: np.ndarray, step: int, so_far: list[int]) -> np.ndarray:
        """One row's logits, changed as `generate()` changes them. The highest is the next token."""
        scores = logits.astype(np.float32)
        for own in self.biases:
            scores[_completing([own["tokens"]], so_far)] += own["bias"]
        if self.repetition_penalty != 1:
            seen, penalty = scores[so_far], self.repetition_penalty
            scores[so_far] = np.where(seen < 0, seen * penalty, seen / penalty)
        barred = _completing(self.banned, so_far)
        if size := self.no_repeat_ngram_size:
            grams = [so_far[at : at + size] for at in range(len(so_far) - size + 1)]
            barred += _completing(grams, so_far)
        if step < self.min_new_tokens or len(so_far) < self.min_length:
            barred += [token for token in self.stop if token < len(scores)]
        if self.forced_last and step + 1 == self.most_after(len(so_far) - step):
            scores[:], barred = -np.inf, []
            scores[self.forced_last] = 0
        scores[barred + self.suppressed + self.suppressed_first * (step == 0)] = -np.inf
        return scores

    def until_stop(self, tokens: list[int]) -> list[int]:
        ends = [at for at, token in enumerate(tokens) if token in self.stop]
        return tokens[: ends[0] + 1] if ends else tokens


def _completing(sequences: list[list[int]], so_far: list[int]) -> list[int]:
    """The tokens that would complete one of the sequences."""
    return [
        last
        for *start, last in sequences
        if len(start) < len(so_far) and so_far[len(so_far) - len(start) :] == start
    ]


def shifted(logits: np.ndarray) -> np.ndarray:
    """The last position's, less their largest.

    Only differences choose a token, and an offset such as GPT-2's -100 would widen the limit.
    """
    last = logits[:, -1].astype(np.float32)
    with np.errstate(invalid="ignore"):
        return last - last.max(axis=-1, keepdims=True)
