"""Turns transformers' cache object into named tensors, and back.

A tensor's name is its layer's number and its kind:

- `3.key` and `3.value` are attention's, and grow with each token.
- `3.indexer` has the keys by which sparse attention chooses tokens, and grows too.
- `3.conv_0` and `3.recurrent_0` are the state of a convolution, of linear attention or of a
  state-space layer. They keep their size, and zeros mean that no token has been seen.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from qualify.calls import Axes


def axes_of(name: str, length: str) -> Axes:
    """Return a tensor's leading axes, with `length` as the name of the one that counts tokens."""
    if name.endswith((".key", ".value")):
        return ("batch", None, length, None)
    if name.endswith(".indexer"):
        return ("batch", length)
    return ("batch",)


def cache_of(tensors: Mapping[str, Any], config: Any, past: Any) -> Any:
    """Return the cache that holds `tensors` after `past` tokens, for a model with this `config`."""
    import torch

    cache = _empty_cache(config)
    for name, tensor in tensors.items():
        number, kind = name.split(".")
        state, _, index = kind.partition("_")
        if kind == "key":
            cache.update(tensor, tensors[f"{number}.value"], int(number))
        elif kind == "indexer":
            cache.layers[int(number)].compressed_states[kind] = tensor
        elif state == "conv":
            layer = cache.layers[int(number)]
            layer.conv_states[int(index)] = tensor.clone()  # A lone token's call writes into it.
            layer.has_previous_state[int(index)] = True
        elif state == "recurrent":
            cache.layers[int(number)].recurrent_states[int(index)] = tensor.clone()
    for layer in cache.layers:
        if isinstance(layer, _ReplacedStates):  # A state does not show how old it is.
            layer.cumulative_length_linear = torch.zeros((), dtype=torch.int64) + past
    return cache


def _empty_cache(config: Any) -> Any:
    """Return a cache that keeps every position. The attention mask applies any window."""
    from transformers import cache_utils

    if not _holds_more_than_attention(config):
        return cache_utils.DynamicCache()
    layers = cache_utils.DynamicCache(config=config).layers
    for number, layer in enumerate(layers):
        kind = type(layer)
        if kind is cache_utils.DynamicSlidingWindowLayer:
            layers[number] = cache_utils.DynamicLayer()
        elif isinstance(layer, cache_utils.LinearAttentionLayer):
            if isinstance(layer, cache_utils.DynamicLayer):
                kind = cache_utils.LinearAttentionAndFullAttentionLayer
            exportable = type(kind.__name__, (_ReplacedStates, kind), {})
            layers[number] = exportable(number_of_states=layer.number_of_states)
    return cache_utils.Cache(layers=layers)


def _holds_more_than_attention(config: Any) -> bool:
    """Whether some layer of the decoder caches anything besides keys and values."""
    from transformers import cache_utils

    names = getattr(config.get_text_config(decoder=True), "layer_types", None) or ()
    kinds = [kind for name, kind in cache_utils.DYNAMIC_LAYER_TYPE_MAPPING.items() if name in names]
    with_more = (cache_utils.LinearAttentionLayer, cache_utils.DynamicCompressedLayer)
    return any(issubclass(kind, with_more) for kind in kinds)


class _ReplacedStates:
    """Has a layer replace its states. transformers writes into them, which ONNX cannot express."""

    conv_states: dict[int, Any]
    recurrent_states: dict[int, Any]
    has_previous_state: dict[int, bool]
    cumulative_length_linear: Any

    def update_conv_state(
        self, conv_states: Any, state_idx: int = 0, conv_kernel_size: int | None = None, **_: Any
    ) -> Any:
        """Return the new positions after the kept ones, and keep the last of them."""
        import torch

        kept = self.conv_states[state_idx]
        if kept is None:
            size = conv_kernel_size or conv_states.shape[-1]
            kept = conv_states.new_zeros(*conv_states.shape[:-1], size)
        positions = torch.cat([kept, conv_states], dim=-1)
        self.conv_states[state_idx] = positions[..., -int(kept.shape[-1]) :]
        self.has_previous_state[state_idx] = True
        return positions

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **_: Any) -> Any:
        if isinstance(recurrent_states, list):  # The states after each of the last few tokens.
            recurrent_states = recurrent_states[-1]
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states


def tensors_of(layer: Any) -> dict[str, Any]:
    """Return what one layer of a cache holds, by kind.

    Raises `ValueError` if it pools its tokens in groups, since its size then follows no axis.
    """
    if getattr(layer, "compression_tails", None):
        raise ValueError("the cache pools its tokens in groups")
    tensors = {"key": getattr(layer, "keys", None), "value": getattr(layer, "values", None)}
    tensors |= getattr(layer, "compressed_states", {})
    for state in ("conv", "recurrent"):
        by_index = getattr(layer, f"{state}_states", {})
        tensors |= {f"{state}_{index}": tensor for index, tensor in by_index.items()}
    return {kind: tensor for kind, tensor in tensors.items() if tensor is not None}
