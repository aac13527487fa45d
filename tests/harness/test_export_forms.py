"""The forms in which qualify exports what the exporters cannot take must equal the originals."""

import io

import numpy as np
import onnxruntime
import pytest
import torch
import transformers as tf
from architectures import Architecture, save_checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
from transformers.models.mamba.modeling_mamba import MambaMixer, mamba_scan_forward
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from qualify.candidate import delta_rule, selective_scan
from qualify.candidate.substitutes import torchscript_substitutes
from qualify.tasks._shared.kv_cache import CacheLayout

SUBSTITUTED = {
    "batch_norm": lambda x: torch.nn.functional.batch_norm(x.T[None], None, None, training=True),
    "cummax": lambda x: x.cummax(dim=1)[0],
    "cummax's indices": lambda x: torch.cummax(x, 0).indices,
    "diff": lambda x: x.diff(dim=1),
    "second diff": lambda x: torch.diff(x, n=2, prepend=x[:, :1] * 2, append=x[:, :2]),
    "einsum": lambda x: torch.einsum("Aa,Ba->BA", x, x[:2]),
    "permute": lambda x: x[None].permute(-1, 0, -2),
    "permute by a list": lambda x: torch.permute(x, dims=(-1, 0)),
    "scatter": lambda x: (x > 9).scatter_(1, x.argmax(1, keepdim=True), True),
    "searchsorted": lambda x: torch.searchsorted(x.abs().cumsum(1), x * 3),
    "searchsorted right": lambda x: torch.searchsorted(x[0].abs().cumsum(0), x * 3, right=True),
    "searchsorted side": lambda x: torch.searchsorted(x[0].abs().cumsum(0), x * 3, side="right"),
    "tensor_split": lambda x: torch.tensor_split(x, [x.shape[1] - 2], dim=-1)[0],
}


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SUBSTITUTED)
def test_substitute_equals_the_original_at_sizes_that_were_not_traced(name):
    file = io.BytesIO()
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "rows", 1: "columns"}}}
    with torchscript_substitutes():
        module = Calling(SUBSTITUTED[name])
        torch.onnx.export(module, (torch.ones(2, 5),), file, dynamo=False, **names)
    session = onnxruntime.InferenceSession(file.getvalue())
    for shape in ((3, 3), (4, 37)):
        x = np.random.default_rng(0).integers(-4, 5, shape).astype(np.float32)  # With many ties.
        wanted = SUBSTITUTED[name](torch.from_numpy(x))
        np.testing.assert_allclose(session.run(None, {"x": x})[0], wanted, atol=1e-5)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    tokens=st.integers(1, 200),
    decays_by_channel=st.booleans(),
    repeats_a_token=st.booleans(),
    decay=st.sampled_from([0, 0.1, 5]),
)
def test_one_chunk_equals_many(tokens, decays_by_channel, repeats_a_token, decay):
    torch.manual_seed(tokens)
    query, key, value = torch.randn(3, 2, tokens, 3, 8)
    if repeats_a_token:  # The triangular system is then at its densest.
        key = key[:, :1].expand_as(key)
    beta, g = torch.rand(2, tokens, 3), -decay * torch.rand_like(key)
    chunked = chunk_kimi_delta_attention if decays_by_channel else torch_chunk_gated_delta_rule
    keys = {
        "g": g if decays_by_channel else g[..., 0],
        "beta": beta,
        "initial_state": torch.randn(2, 3, 8, 8),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
    }
    found = delta_rule.in_one_chunk(query, key, value, most_tokens=tokens, **keys)
    torch.testing.assert_close(found, chunked(query, key, value, **keys), atol=1e-4, rtol=1e-4)


@settings(max_examples=10, derandomize=True, deadline=None)
@given(first=st.integers(1, 70), second=st.integers(1, 70))
def test_scan_by_doubling_in_two_calls_equals_the_loop(first, second):
    torch.manual_seed(first)
    config = tf.MambaConfig(hidden_size=4, state_size=3, num_hidden_layers=1)
    mixer, cache = MambaMixer(config, layer_idx=0), tf.DynamicCache(config=config)
    hidden, step, gate = torch.randn(3, 2, 8, first + second)
    writes, reads = torch.randn(2, 2, first + second, 3)
    found = []
    with torch.no_grad():
        for at in (slice(first), slice(first, None)):
            tensors = hidden[..., at], step[..., at], writes[:, at], reads[:, at], gate[..., at]
            found.append(selective_scan.by_doubling(mixer, *tensors, cache, most_tokens=70))
            cache.layers[0].has_previous_state[0] = True
        wanted = mamba_scan_forward(mixer, hidden, step, writes, reads, gate, None)
    torch.testing.assert_close(torch.cat(found, dim=-1), wanted)


@pytest.mark.parametrize("name", ["lfm2", "mamba2", "inkling_text", "deepseek_v32", "ergo"])
def test_cache_as_tensors_gives_the_logits_of_one_whole_pass(name, tmp_path):
    folder = save_checkpoint(Architecture(name, "text-generation"), tmp_path)
    model = tf.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    layout, ids = CacheLayout(model), torch.arange(5, 53).reshape(2, 24)
    example = {"input_ids": ids.numpy(), "attention_mask": np.ones((2, 24), np.int64)}
    call, _ = layout.decoder_calls(model, example)
    cache = {name: torch.from_numpy(first) for name, first in layout.empty(2).items()}
    with torch.no_grad():
        wanted = model(ids, use_cache=False).logits
        for start, end in ((0, 22), (22, 23), (23, 24)):
            new = {"input_ids": ids[:, start:end], "attention_mask": torch.ones_like(ids[:, :end])}
            results = call.forward(model, new | cache)
            torch.testing.assert_close(results["logits"][:, 0], wanted[:, end - 1])
            cache = {name: results[output] for name, output in call.wiring.carried.items()}
