"""The gated delta rule of linear attention, as in Qwen3.5, without a loop over the tokens.

transformers works through a prompt in chunks, and tracing would freeze their number. Here all the
new tokens are one chunk. With state S, each token t does:

    S = decay[t] * S
    S = S + outer(key[t], update[t]),  where update[t] = beta[t] * (value[t] - key[t] @ S)
    output[t] = query[t] @ S

Each update depends linearly on those before it, so all of them solve one triangular system.
"""

from typing import Any


def in_one_chunk(
    query: Any,
    key: Any,
    value: Any,
    g: Any,
    beta: Any,
    initial_state: Any = None,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    most_tokens: int,
    **_: Any,
) -> tuple[Any, Any]:
    """Return the outputs and the last state, as transformers' chunked functions do.

    Tensors are [batch, tokens, heads, ...]. `g` is the logarithm of the decay, for each head or
    for each channel of a key. The result is right for up to `most_tokens` tokens.
    """
    import torch

    if (group := int(value.shape[2]) // int(key.shape[2])) > 1:
        query, key = (tensor.repeat_interleave(group, dim=2) for tensor in (query, key))
    if g.ndim == 3:
        g = g[..., None]
    query, key, value, g, beta = (
        tensor.transpose(1, 2) for tensor in (query, key, value, g, beta[..., None])
    )
    if use_qk_l2norm_in_kernel:
        query, key = _unit_length(query), _unit_length(key)
    query = query * int(query.shape[-1]) ** -0.5
    if initial_state is None:
        initial_state = torch.zeros_like(key.transpose(2, 3) @ value)

    positions = torch.arange(key.shape[2])
    is_after = (positions[:, None] > positions)[..., None]
    is_seen = (positions[:, None] >= positions)[..., None]
    # At [t, s], the decay from token s to token t. A difference of running sums would lose digits.
    between = (g[:, :, :, None] * is_after).cumsum(dim=2).exp() * is_seen
    since_start = g.cumsum(dim=2).exp()

    inverse = _triangular_inverse(beta * _overlaps(key, key, between), most_tokens)
    updates = inverse @ (beta * (value - (key * since_start) @ initial_state))
    outputs = (query * since_start) @ initial_state + _overlaps(query, key, between) @ updates
    added = (key * between[:, :, -1]).transpose(2, 3) @ updates
    return outputs.transpose(1, 2), initial_state * since_start[:, :, -1, :, None] + added


def _unit_length(vectors: Any) -> Any:
    return vectors * ((vectors * vectors).sum(dim=-1, keepdim=True) + 1e-6).rsqrt()


def _overlaps(readers: Any, keys: Any, decays: Any) -> Any:
    """Return at [t, s] the dot product of reader t with key s, as that has decayed by then."""
    if int(decays.shape[-1]) == 1:
        return (readers @ keys.transpose(2, 3)) * decays[..., 0]
    return (readers[:, :, :, None] * keys[:, :, None] * decays).sum(dim=-1)


def _triangular_inverse(matrices: Any, most_rows: int) -> Any:
    """Return the inverse of each matrix's lower triangle, with ones taken as its diagonal.

    Each round joins the inverses of neighbouring diagonal blocks, and so doubles their size.
    """
    import torch

    rows = torch.arange(matrices.shape[-1])
    inverse = (rows[:, None] == rows).to(matrices.dtype)
    for level in range((most_rows - 1).bit_length()):
        blocks = rows // 2**level
        pairs = blocks // 2
        joins_a_pair = (pairs[:, None] == pairs) & (blocks[:, None] > blocks)
        inverse = inverse - inverse @ (matrices * joins_a_pair) @ inverse
    return inverse
