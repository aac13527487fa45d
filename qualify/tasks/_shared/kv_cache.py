"""A decoder's calls with its cache as plain tensors, under optimum-onnx's names."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qualify.calls import STEPS, Axes, Call, Wiring
from qualify.portable.arrays import Arrays
from qualify.portable.logs import log_giving_up
from qualify.portable.runners.decoding import LOGITS

_NEW = ("batch", "new")
_SOURCES = {"input_ids": "new_ids"}
_FLAGS: dict[str, Axes] = {"use_cache_branch": (None,), "cache_position": ("new",)}
_ENCODED, _ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
_PAST = 7  # In the example that is traced. Sizes that are equal there would be tied.


def _present(name: str) -> str:
    return name.replace("past_key_values", "present")


class Layout:
    def __init__(self, model: Any) -> None:
        """It learns the cache's tensors from one small call."""
        import torch

        self._two = bool(model.config.is_encoder_decoder)
        self._takes = set(inspect.signature(model.forward).parameters)
        self._kinds = ("decoder.", "encoder.") if self._two else ("",)
        given: dict[str, Any] = {"input_ids": torch.zeros(1, 1, dtype=torch.int64)}
        given |= {_ENCODED: torch.zeros(1, 2, _encoder_width(model))} if self._two else {}
        try:
            with torch.no_grad():
                results = self._step(model, given)
            self.vocabulary = results.pop(LOGITS).shape[-1]
            self._dims = {
                name.replace("present", "past_key_values"): (tensor.shape[1], tensor.shape[3])
                for name, tensor in results.items()
            }
        except (AttributeError, TypeError, ValueError, IndexError) as error:
            log_giving_up("a call with a plain cache", error)
            self._dims = {}
        if not self._dims:
            advice = "Write a custom task, and declare its state as `carried`."
            raise NotImplementedError(f"this model has no plain cache of keys and values. {advice}")

    def empty(self, batch: int) -> Arrays:
        return self._filled(batch, 0, 0)

    def _filled(self, batch: int, past: int, source: int) -> Arrays:
        return {
            name: np.zeros(
                (batch, heads, source if ".encoder." in name else past, width), np.float32
            )
            for name, (heads, width) in self._dims.items()
        }

    def _axes(self, own: str, cross: str) -> dict[str, Axes]:
        return {n: ("batch", None, cross if ".encoder." in n else own, None) for n in self._dims}

    def _step(self, model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
        from transformers import DynamicCache, EncoderDecoderCache

        # Without a config it keeps every position, and the mask applies any window.
        caches = {kind: DynamicCache() for kind in self._kinds}
        for name in (name for name in inputs if name.endswith(".key")):
            layer, _, kind = (
                name.removeprefix("past_key_values.").removesuffix("key").partition(".")
            )
            caches[kind].update(
                inputs[name], inputs[f"{name.removesuffix('key')}value"], int(layer)
            )
        keys = {name: inputs[name] for name in inputs if name in self._takes}
        if self._two:
            hidden = inputs.get(_ENCODED)
            if hidden is None:  # With its cache filled, only the shape is read.
                stored = inputs["past_key_values.0.encoder.key"]
                hidden = stored[:, 0, :, :1].expand(-1, -1, _encoder_width(model))
            keys = {"decoder_input_ids": inputs["input_ids"]}
            keys |= {"encoder_outputs": _encoder_output(model, hidden)}
            keys |= {"attention_mask": inputs[_ENCODER_MASK]} if _ENCODER_MASK in inputs else {}
        keys |= {"logits_to_keep": 1} if "logits_to_keep" in self._takes else {}
        cache = EncoderDecoderCache(*caches.values()) if self._two else caches[""]
        logits = model(**keys, past_key_values=cache, use_cache=True, return_dict=True).logits
        results = {LOGITS: logits[:, -1:]}
        for at in range(len(caches[self._kinds[0]].layers)):
            for kind, own in caches.items():
                layer = own.layers[at]
                results |= {f"present.{at}.{kind}key": layer.keys}
                results |= {f"present.{at}.{kind}value": layer.values}
        return results

    def _call(
        self, inputs: dict[str, Axes], example: Arrays, kept: list[str], wiring: Wiring
    ) -> Call:
        """One that returns the `kept` tensors of the cache."""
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
        """One file serves the prompt, with an empty cache, and each token after it."""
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
        """`source` has the encoder's inputs, and `prompt` is the length of the decoder's own."""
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
        inputs |= {_ENCODER_MASK: ("batch", "source")} if masked else {}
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
        own = [name for name in self._dims if ".decoder." in name]
        calls = [
            self._call(inputs, given, [*self._dims], first),
            self._call(inputs, given | {"input_ids": ids[:, :1]}, own, later),
        ]
        return [encoder, *(replace(call, unexported=call.wiring.optional) for call in calls)]


def _encode(model: Any, inputs: dict[str, Any]) -> Any:
    return model.get_encoder()(**inputs, return_dict=True).last_hidden_state


def _encoder_width(model: Any) -> int:
    """The size of each vector that the encoder gives."""
    return int(getattr(model.config, "encoder", model.config).hidden_size)


def _encoder_output(model: Any, hidden: Any) -> Any:
    """The encoder's result as the model's `forward` takes it. One with experts asks for more."""
    from transformers.modeling_outputs import BaseModelOutput, MoEModelOutput

    kind = MoEModelOutput if hasattr(model.config, "num_experts") else BaseModelOutput
    return kind(last_hidden_state=hidden)
