"""Reads from a transformers config how long or short a model's input may be.

`qualify init` and the loaded task both ask here, so that an entry that init wrote fits its model.
"""

from collections.abc import Mapping
from typing import Any

_POSITION_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len")


def position_count(config: Mapping[str, Any]) -> int | None:
    """How many tokens the model has positions for, or None if it sets no limit."""
    for table in (config, config.get("text_config") or {}, config.get("encoder") or {}):
        for key in _POSITION_KEYS:
            if isinstance(table.get(key), int) and table[key] > 0:
                return int(table[key])
    return None


def cached_position_count(config: Mapping[str, Any]) -> int | None:
    """How many tokens a decoder can write before its cache of keys and values goes stale.

    Past its original length, LongRoPE encodes every position anew, the earlier ones too.
    """
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    key = "original_max_position_embeddings"
    if (rope.get("rope_type") or rope.get("type")) == "longrope":
        return rope.get(key) or config.get(key) or position_count(config)
    return position_count(config)


def audio_frames(config: Mapping[str, Any]) -> tuple[int, int]:
    """The fewest samples that a model of raw audio takes, and the samples in each later frame."""
    least = stride = 1
    for kernel, step in zip(config.get("conv_kernel", [400]), config.get("conv_stride", [320])):
        least += (kernel - 1) * stride
        stride *= step
    pooled_frames = config.get("squeeze_factor", 1)
    return least + (pooled_frames - 1) * stride, stride
