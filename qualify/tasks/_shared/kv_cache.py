"""Describes a decoder's calls, with its cache of keys and values as plain tensors.

An ONNX file cannot take transformers' cache object. So each layer's keys and values become the
inputs `past_key_values.N.key` and `.value`, and the outputs `present.N.key` and `.value`, as in
optimum-onnx. With an encoder, each layer has a pair for `decoder` and a pair for `encoder`.
A layer's other state is named in the same way: `cache_tensors.py` lists the kinds.

A call's axes are `new` for the tokens that it is given, `past` for those in its cache, `total`
for both together, and `source` for the length of the encoder's output.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from qualify.calls import STEPS, Axes, Call, Wiring
from qualify.portable.arrays import Arrays
from qualify.portable.logs import log_giving_up
from qualify.portable.runners.decoding import LOGITS
from qualify.tasks._shared import cache_tensors

_NEW = ("batch", "new")
_SOURCES = {"input_ids": "new_ids"}
_FLAGS: dict[str, Axes] = {"use_cache_branch": (None,), "cache_position": ("new",)}
_ENCODED, _ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
_PAST = 7  # In the example that is traced. Sizes that are equal there would be tied.


def _present(name: str) -> str:
    return name.replace("past_key_values", "present")


class CacheLayout:
    """The tensors in one model's cache, and the calls that pass them in and out."""

    def __init__(self, model: Any) -> None:
        """Learn the tensors from one small call. Raises `NotImplementedError` for other caches."""
        import torch

        self._has_encoder = bool(model.config.is_encoder_decoder)
        self._parameters = set(inspect.signature(model.forward).parameters)
        self._keyword = "cache" if "cache" in self._parameters else "past_key_values"
        self._kinds = ("decoder.", "encoder.") if self._has_encoder else ("",)
        given: dict[str, Any] = {"input_ids": torch.zeros(1, 1, dtype=torch.int64)}
        if self._has_encoder:
            given[_ENCODED] = torch.zeros(1, 2, _encoder_width(model))
        try:
            with torch.no_grad():
                results = self._step(model, given)
            self.vocabulary = results.pop(LOGITS).shape[-1]
            self._dims = {
                name.replace("present", "past_key_values"): tuple(tensor.shape)
                for name, tensor in results.items()
            }
        except (AttributeError, TypeError, ValueError, IndexError) as error:
            log_giving_up("a call with a cache of known kind", error)
            self._dims = {}
        if not self._dims:
            advice = "Write a custom task, and declare its state as `carried`."
            raise NotImplementedError(f"this model's cache is of no known kind. {advice}")

    def empty(self, batch: int) -> Arrays:
        """The cache before the first step."""
        return self._filled(batch, 0, 0)

    def _filled(self, batch: int, past: int, source: int) -> Arrays:
        """A cache of zeros for `past` tokens of the decoder, and `source` of the encoder."""
        sizes = {"batch": batch, "past": past, "source": source}
        arrays = {}
        for name, axes in self._axes("past", "source").items():
            dims = zip_longest(axes, self._dims[name])
            arrays[name] = np.zeros(
                [sizes[axis] if axis else dim for axis, dim in dims], np.float32
            )
        return arrays

    def _axes(self, self_attention: str, cross: str) -> dict[str, Axes]:
        """Each tensor's axes, with these names for the decoder's and the encoder's lengths."""
        return {
            name: cache_tensors.axes_of(name, cross if ".encoder." in name else self_attention)
            for name in self._dims
        }

    def _step(self, model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run one call on plain tensors. Returns the last position's logits and the new cache."""
        from transformers import EncoderDecoderCache

        caches = {kind: _cache_of_kind(model, inputs, kind) for kind in self._kinds}
        keys = {name: inputs[name] for name in inputs if name in self._parameters}
        if self._has_encoder:
            hidden = inputs.get(_ENCODED)
            if hidden is None:  # With its cache filled, only the shape is read.
                stored = inputs["past_key_values.0.encoder.key"]
                hidden = stored[:, 0, :, :1].expand(-1, -1, _encoder_width(model))
            keys = {"decoder_input_ids": inputs["input_ids"]}
            keys |= {"encoder_outputs": _encoder_output(model, hidden)}
            if _ENCODER_MASK in inputs:
                keys["attention_mask"] = inputs[_ENCODER_MASK]
        elif "attention_mask" in keys and not any(name.endswith(".key") for name in inputs):
            # Without attention, a model takes the mask of the new tokens alone.
            keys["attention_mask"] = keys["attention_mask"][:, -inputs["input_ids"].shape[1] :]
        if "logits_to_keep" in self._parameters:
            keys["logits_to_keep"] = 1
        whole = EncoderDecoderCache(*caches.values()) if self._has_encoder else caches[""]
        keys[self._keyword] = whole
        logits = model(**keys, use_cache=True, return_dict=True).logits
        results = {LOGITS: logits[:, -1:]}
        for at in range(len(caches[self._kinds[0]].layers)):
            for kind, cache in caches.items():
                for name, tensor in cache_tensors.tensors_of(cache.layers[at]).items():
                    results[f"present.{at}.{kind}{name}"] = tensor
        return results

    def _call(
        self, inputs: dict[str, Axes], example: Arrays, kept: list[str], wiring: Wiring
    ) -> Call:
        """A call that returns the logits and the `kept` tensors of the cache."""
        grown, count = self._axes("total", "source"), example["input_ids"].shape[1]
        outputs = {LOGITS: ("batch",), **{_present(name): grown[name] for name in kept}}
        flags = {"use_cache_branch": np.array([True]), "cache_position": np.arange(count)}
        wiring = replace(
            wiring,
            sources=_SOURCES | wiring.sources,
            carried={name: _present(name) for name in kept},
            optional=[*wiring.optional, *_FLAGS],
            sums=wiring.sums | {"total": ["past", "new"]},
        )
        return Call(inputs | _FLAGS, outputs, example | flags, self._step, wiring, [*_FLAGS])

    def decoder_calls(self, model: Any, example: Arrays) -> list[Call]:
        """The calls for the prompt and for each token after it. One file serves both."""
        ids = example["input_ids"]
        mask = np.pad(example["attention_mask"], [(0, 0), (0, _PAST)], constant_values=1)
        positions = np.maximum(mask.cumsum(axis=1) - 1, 0)[:, _PAST:]
        given = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        inputs: dict[str, Axes] = {"input_ids": _NEW, "attention_mask": ("batch", "total")}
        inputs |= {"position_ids": _NEW} | self._axes("past", "")
        sources = {"attention_mask": "mask_so_far", "position_ids": "new_positions"}
        first = Wiring(
            sources=sources,
            optional=["position_ids", *self._dims],
            sums={"new": ["sequence"], "past": [0]},
        )
        later = replace(
            first, optional=["position_ids"], sums={"new": [1], "past": ["sequence", STEPS, -1]}
        )
        given |= self._filled(len(ids), _PAST, 0)
        return [self._call(inputs, given, [*self._dims], wiring) for wiring in (first, later)]

    def encoder_decoder_calls(
        self, model: Any, example: Arrays, source: dict[str, Axes], prompt: str | int
    ) -> list[Call]:
        """The calls for the encoder, the prompt and each later token. Each has a file of its own.

        `source` has the axes of the encoder's inputs. `prompt` is the length of the decoder's
        prompt, or the axis that gives it.
        """
        import torch

        given, masked = {name: example[name] for name in source}, "attention_mask" in source
        hidden = _encode(model, {name: torch.from_numpy(a) for name, a in given.items()}).numpy()
        batch, frames, _ = hidden.shape
        encoder = Call(
            source,
            {"last_hidden_state": ("batch", "sequence" if masked else None)},
            given,
            _encode,
            Wiring(
                "encoder_model",
                True,
                {"last_hidden_state": _ENCODED},
                {_ENCODED: "last_hidden_state"},
            ),
        )
        inputs: dict[str, Axes] = {"input_ids": _NEW, _ENCODED: ("batch", "source")}
        if masked:
            inputs[_ENCODER_MASK] = ("batch", "source")
        inputs |= self._axes("past", "source")
        ids, length = example["decoder_input_ids"], "sequence" if masked else frames
        given = {
            "input_ids": ids,
            _ENCODED: hidden,
            _ENCODER_MASK: example.get("attention_mask", ids),
        }
        given |= self._filled(batch, _PAST, frames)
        wiring = partial(Wiring, sources={_ENCODER_MASK: "attention_mask"})
        first = wiring(
            "decoder_model",
            optional=[*self._dims],
            sums={"new": [prompt], "past": [0], "source": [length]},
        )
        later = wiring(
            "decoder_with_past_model",
            optional=[_ENCODED],
            sums=first.sums | {"new": [1], "past": [prompt, STEPS, -1]},
        )
        self_attention = [name for name in self._dims if ".decoder." in name]
        calls = [
            self._call(inputs, given, [*self._dims], first),
            self._call(inputs, given | {"input_ids": ids[:, :1]}, self_attention, later),
        ]
        return [encoder, *(replace(call, unexported=call.wiring.optional) for call in calls)]


def _cache_of_kind(model: Any, inputs: Mapping[str, Any], kind: str) -> Any:
    """The cache object for those of a call's inputs that are of one `kind`, such as "encoder."."""
    tensors = {
        name.removeprefix("past_key_values.").replace(kind, ""): tensor
        for name, tensor in inputs.items()
        if name.startswith("past_key_values.") and kind in name
    }
    past = 0
    if "attention_mask" in inputs:
        past = inputs["attention_mask"].shape[1] - inputs["input_ids"].shape[1]
    return cache_tensors.cache_of(tensors, model.config, past)


def _encode(model: Any, inputs: dict[str, Any]) -> Any:
    return model.get_encoder()(**inputs, return_dict=True).last_hidden_state


def _encoder_width(model: Any) -> int:
    """The size of each vector that the encoder gives."""
    encoder = getattr(model.config, "encoder", model.config)
    return int(getattr(encoder, "text_config", encoder).hidden_size)


def _encoder_output(model: Any, hidden: Any) -> Any:
    """The encoder's result as the model's `forward` takes it. One with experts asks for more."""
    from transformers.modeling_outputs import BaseModelOutput, MoEModelOutput

    kind = MoEModelOutput if hasattr(model.config, "num_experts") else BaseModelOutput
    return kind(last_hidden_state=hidden)
