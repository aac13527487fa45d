"""What a text decoder is fed at each step, and how its next token is chosen.

Step 0 takes the whole prompt, and each later step takes one token. The choice of token follows
greedy decoding in transformers' `generate()`, in numpy, so that it also runs on a device.
"""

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
    """One decoder's inputs and generation settings. Every token is given by its id."""

    prompt: str  # The name of the input that holds the prompt.
    mask: str  # The name of the prompt's attention mask, or "" if rows are never padded.
    most: int  # The most new tokens in a text.
    stop: list[int] = field(default_factory=list)  # Tokens that end a text.
    suppressed: list[int] = field(default_factory=list)  # Tokens that are never chosen.
    suppressed_first: list[int] = field(default_factory=list)  # Never chosen at the first step.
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
        """Return how many tokens may follow a prompt of this length."""
        if not self.max_length:
            return self.most
        return min(self.most, max(self.max_length - prompt_length, 1))

    def given(self, inputs: Arrays, step: int) -> Arrays:
        """Return every input, apart from the cache, that a decoder's file may need at this step."""
        prompt = inputs[self.prompt]
        new_ids = inputs[NEXT][:, step - 1 : step] if step else prompt
        new_length = new_ids.shape[1]
        prompt_mask = inputs[self.mask] if self.mask else np.ones_like(prompt)
        mask = np.pad(prompt_mask, [(0, 0), (0, step)], constant_values=1)
        positions = np.maximum(mask.cumsum(axis=1) - 1, 0)  # They do not count the padding.
        return {
            "new_ids": new_ids,
            "mask_so_far": mask,
            "new_positions": positions[:, -new_length:],
            "cache_position": np.arange(mask.shape[1])[-new_length:],
            "use_cache_branch": np.array([step > 0]),
        }

    def unfilled_caches(self, values: Arrays) -> Arrays:
        """Return zeros for the cross-attention cache, for the first step of a merged decoder.

        A merged decoder is one file that serves both the first step and the later ones. The first
        reads none of that cache, but the file declares it as long as the encoder's output.
        """
        caches = {}
        for name, empty in values.items():
            if ".encoder." in name:
                encoded_length = np.shape(values[ENCODED])[1]
                shape = (*empty.shape[:2], encoded_length, empty.shape[3])
                caches[name] = np.broadcast_to(np.float32(0), shape)
        return caches

    def so_far(self, inputs: Arrays, row: int, step: int) -> list[int]:
        """Return a row's prompt without its padding, and then the tokens of the earlier steps."""
        prompt = inputs[self.prompt][row]
        if self.mask:
            prompt = prompt[inputs[self.mask][row] != 0]
        return [*prompt.tolist(), *inputs[NEXT][row, :step].tolist()]

    def scores(self, logits: np.ndarray, step: int, so_far: list[int]) -> np.ndarray:
        """Return one row's logits as `generate()` changes them. The highest is the next token."""
        scores = logits.astype(np.float32)
        for sequence in self.biases:
            scores[_completing([sequence["tokens"]], so_far)] += sequence["bias"]
        if self.repetition_penalty != 1:
            penalty = self.repetition_penalty
            repeated = scores[so_far]
            scores[so_far] = np.where(repeated < 0, repeated * penalty, repeated / penalty)
        barred = _completing(self.banned, so_far)
        if size := self.no_repeat_ngram_size:
            ngrams = [so_far[start : start + size] for start in range(len(so_far) - size + 1)]
            barred += _completing(ngrams, so_far)
        if step < self.min_new_tokens or len(so_far) < self.min_length:
            barred += [token for token in self.stop if token < len(scores)]
        prompt_length = len(so_far) - step
        if self.forced_last and step + 1 == self.most_after(prompt_length):
            # A forced token overrides all the rules above, though not suppression.
            barred = []
            scores[:] = -np.inf
            scores[self.forced_last] = 0
        barred += self.suppressed
        if step == 0:
            barred += self.suppressed_first
        scores[barred] = -np.inf
        return scores

    def until_stop(self, tokens: list[int]) -> list[int]:
        """Return the tokens up to and with the first that ends a text."""
        for index, token in enumerate(tokens):
            if token in self.stop:
                return tokens[: index + 1]
        return tokens


def _completing(sequences: list[list[int]], so_far: list[int]) -> list[int]:
    """Return the tokens that would complete one of the sequences, if they came after `so_far`."""
    tokens = []
    for *start, last in sequences:
        if len(start) < len(so_far) and so_far[len(so_far) - len(start) :] == start:
            tokens.append(last)
    return tokens


def shifted(logits: np.ndarray) -> np.ndarray:
    """Return the logits of each row's last position, less their largest, for comparing.

    Only differences choose a token, and an offset such as GPT-2's -100 would widen the tolerance.
    """
    last = logits[:, -1].astype(np.float32)
    with np.errstate(invalid="ignore"):
        return last - last.max(axis=-1, keepdims=True)
