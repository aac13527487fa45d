"""The selective scan of the first Mamba, without a loop over the tokens.

Each token t does `state = decay[t] * state + added[t]`. Two such steps in a row are again one such
step, so each round here joins neighbouring runs of tokens, and doubles their length.
"""

from typing import Any


def by_doubling(
    module: Any,
    hidden_states: Any,
    time_step: Any,
    B: Any,
    C: Any,
    gate: Any,
    cache: Any,
    *,
    most_tokens: int,
    **_: Any,
) -> Any:
    """Return a mixer's output and update its cache, as transformers' `mamba_scan_forward` does.

    `B` and `C` are [batch, tokens, state], and the other tensors [batch, channels, tokens]. The
    result is right for up to `most_tokens` tokens.
    """
    import torch
    from torch.nn import functional

    if module.dt_proj.bias is not None:
        time_step = time_step + module.dt_proj.bias[:, None]
    step = functional.softplus(time_step)[..., None]
    decay = (-module.A_log.exp()[:, None] * step).exp()  # [batch, channels, tokens, state]
    states = step * B[:, None] * hidden_states[..., None]

    positions = torch.arange(hidden_states.shape[2])
    for level in range((most_tokens - 1).bit_length()):
        earlier = (positions - 2**level).clamp(min=0)
        has_earlier = (positions >= 2**level)[:, None]
        states = torch.where(has_earlier, states + decay * states.index_select(2, earlier), states)
        decay = torch.where(has_earlier, decay * decay.index_select(2, earlier), decay)

    if cache is not None:
        initial_state = cache.get_recurrent_state(module.layer_idx, state_idx=0)
        if initial_state is not None:
            states = states + decay * initial_state[:, :, None]
        cache.update_recurrent_state(states[:, :, -1], module.layer_idx)
    outputs = (states * C[:, None]).sum(dim=-1) + hidden_states * module.D[:, None]
    return outputs * functional.silu(gate)
