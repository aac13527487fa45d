"""Which settings of a checkpoint's `generate()` the file's loop follows, and which it cannot."""

from collections.abc import Mapping
from typing import Any

import numpy as np

FOLLOWED = (
    *("eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id"),
    "forced_eos_token_id",
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"),
    *("repetition_penalty", "no_repeat_ngram_size", "min_length", "min_new_tokens"),
)
# Those that change a text and are not followed, each with the value at which it does nothing.
_NOT_FOLLOWED = {
    "do_sample": False,
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "force_words_ids": None,
    "stop_strings": None,
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1.0,
    "watermarking_config": None,
    "return_timestamps": False,
}


def not_followed(settings: Mapping[str, Any]) -> list[str]:
    """The keys in these settings that change a text, and that the file's loop does not follow."""
    return [key for key, idle in _NOT_FOLLOWED.items() if settings.get(key) not in (None, idle)]


def choosing(settings: Any, vocabulary: int) -> dict[str, Any]:
    """The fields of a `Decoding` that say how a token is chosen, from a `GenerationConfig`."""

    def ids(tokens: Any) -> list[int]:
        return [int(token) for token in np.ravel(tokens or []) if token < vocabulary]

    stop = [] if settings.eos_token_id is None else np.ravel(settings.eos_token_id).tolist()
    # transformers never bans a token that ends the text.
    bad_words = settings.bad_words_ids or ()
    banned = [list(word) for word in bad_words if len(word) > 1 or word[0] not in stop]
    forced = settings.forced_eos_token_id
    biases = settings.sequence_bias or ()
    biases = biases.items() if isinstance(biases, dict) else biases
    return {
        "stop": stop,
        "suppressed": ids(settings.suppress_tokens),
        "suppressed_first": ids(settings.begin_suppress_tokens),
        "banned": banned,
        "biases": [{"tokens": list(tokens), "bias": float(bias)} for tokens, bias in biases],
        "forced_last": [] if forced is None else np.ravel(forced).tolist(),
        "repetition_penalty": float(settings.repetition_penalty or 1),
        "no_repeat_ngram_size": settings.no_repeat_ngram_size or 0,
        "min_new_tokens": settings.min_new_tokens or 0,
        "min_length": (settings.min_length or 0) if settings.min_new_tokens is None else 0,
    }
