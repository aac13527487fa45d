"""The files that sentence-transformers saves beside an encoder. Unknown settings are refused."""

import json
from pathlib import Path
from typing import Any

_VECTOR = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
_DENSE_KEYS = "in_features out_features bias activation_function use_residual"
# Flags in the order that their results are joined, and the newer name for each.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def read_settings(path: Path, known: str = "", **fixed: Any) -> Any:
    """Read a JSON file of settings, and refuse any that the task would not follow.

    The keys in `known`, parted by spaces, may have any value. Any other must be as in `fixed`.
    """
    settings = json.loads(path.read_bytes()) if path.is_file() else {}
    for key, value in settings.items():
        if value not in (None, {}, []) and key not in known.split() and value != fixed.get(key):
            raise refusal(f"{path.parent.name}/{path.name} sets {key} = {json.dumps(value)}")
    return settings


def refusal(what: str) -> Exception:
    return NotImplementedError(f"{what}, which this task does not implement. Write a custom task.")


def read_pooling(folder: Path) -> tuple[list[str], bool]:
    """The modes, and whether a prompt's tokens are pooled too."""
    known = "word_embedding_dimension embedding_dimension pooling_mode include_prompt"
    config = read_settings(folder / "config.json", " ".join([known, *_MODES]))
    named = config.get("pooling_mode")
    flagged = [mode for flag, mode in _MODES.items() if config.get(flag)]
    modes = [named] if isinstance(named, str) else named or flagged
    if not modes or set(modes) - set(_MODES.values()):
        raise refusal(f"its pooling mode is {modes}")
    return modes, config.get("include_prompt", True)


def pool(mode: str, states: Any, mask: Any, skipped: int) -> Any:
    """One vector for each row of `states`, from its live tokens after the first `skipped`.

    `states` is [batch, sequence, width], and `mask` is [batch, sequence, 1].
    """
    place = mask.cumsum(1) * mask  # From 1 among the live tokens, and 0 for padding.
    if skipped:
        mask = mask * (place > skipped).to(mask.dtype)
    if mode == "max":
        return states.masked_fill(mask == 0, -1e9).max(dim=1).values
    if mode in ("cls", "lasttoken"):
        wanted = skipped + (1 if mode == "cls" else mask.sum(1, keepdim=True))
        return (states * mask * (place == wanted).to(states.dtype)).sum(1)
    weights = place * mask if mode == "weightedmean" else mask
    total = weights.sum(1).clamp(min=1e-9)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def vector_step(kind: str, folder: Path) -> Any:
    """A Dense or Normalize step, as a module."""
    import torch
    from safetensors.torch import load_file

    known = _DENSE_KEYS if kind == "Dense" else ""
    config = read_settings(folder / "config.json", known, **_VECTOR)

    class Normalize(torch.nn.Module):
        def forward(self, vector: Any) -> Any:
            return torch.nn.functional.normalize(vector, dim=-1)

    class Dense(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            sizes = config["in_features"], config["out_features"]
            self.linear = torch.nn.Linear(*sizes, config.get("bias", True))
            # Looked up in torch.nn, never imported: the name comes from the checkpoint.
            name = config.get("activation_function", "torch.nn.Tanh")
            if not (name.startswith("torch.nn.") and hasattr(torch.nn, name.rpartition(".")[2])):
                raise refusal(f"{folder.name} has the activation {name}")
            self.activation = getattr(torch.nn, name.rpartition(".")[2])()
            projects = config.get("use_residual") and sizes[0] != sizes[1]
            self.residual = torch.nn.Linear(*sizes, False) if projects else torch.nn.Identity()

        def forward(self, vector: Any) -> Any:
            result = self.activation(self.linear(vector))
            return result + self.residual(vector) if config.get("use_residual") else result

    if kind == "Normalize":
        return Normalize()
    dense = Dense()
    if (folder / "model.safetensors").exists():
        dense.load_state_dict(load_file(folder / "model.safetensors"))
    else:
        dense.load_state_dict(torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True))
    return dense
