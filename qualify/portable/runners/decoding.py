"""What a decoder is given at each step, and how its next token is chosen."""

from __future__ import annotations

from dataclasses import dataclass, field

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

    def choose(self, logits: np.ndarray, step: int, so_far: np.ndarray) -> np.ndarray:
        """Each row's next token. `so_far` has the prompt and the tokens that were chosen."""
        scores = shifted(logits)
        scores[:, self.suppressed + self.suppressed_first * (not step)] = -np.inf
        for *start, last in self.banned:
            if len(start) < so_far.shape[1]:
                begun = (so_far[:, so_far.shape[1] - len(start) :] == start).all(axis=1)
                scores[begun, last] = -np.inf
        return scores.argmax(axis=-1)

    def until_stop(self, tokens: list[int]) -> list[int]:
        ends = [at for at, token in enumerate(tokens) if token in self.stop]
        return tokens[: ends[0] + 1] if ends else tokens


def shifted(logits: np.ndarray) -> np.ndarray:
    """The last position's, less their largest.

    Only differences choose a token, and an offset such as GPT-2's -100 would widen the limit.
    """
    last = logits[:, -1].astype(np.float32)
    with np.errstate(invalid="ignore"):
        return last - last.max(axis=-1, keepdims=True)
