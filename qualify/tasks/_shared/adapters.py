"""A PEFT adapter, such as LoRA, merged into its base model."""

from pathlib import Path
from typing import Any

_HEADS = ("classifier.weight", "score.weight", "classifier.out_proj.weight")


def adapter_weights(folder: Path) -> dict[str, Any]:
    """The tensors that the adapter in this folder holds, by name."""
    try:
        import peft
    except ImportError:
        raise ImportError("An adapter needs the extra [lora]: pip install peft") from None
    return peft.load_peft_weights(str(folder), device="cpu")


def head_size(weights: dict[str, Any]) -> dict[str, int]:
    """The `num_labels` of the adapter's own head, if it has one. The base's config lacks that."""
    ends = tuple(f".{head}" for head in _HEADS)
    sizes = [len(tensor) for name, tensor in weights.items() if name.endswith(ends)]
    return {"num_labels": sizes[-1]} if sizes else {}


def merged(base: Any, folder: Path, weights: dict[str, Any]) -> Any:
    """The base model with the adapter merged in. Raises if any of its `weights` does not fit."""
    import peft

    model = peft.PeftModel.from_pretrained(base, str(folder), torch_device="cpu")
    if model.active_peft_config.is_prompt_learning:
        raise NotImplementedError("this kind of adapter cannot be merged; write a custom task")
    # peft only warns of weights that do not fit, and then runs the untrained model.
    taken = peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys()
    lost = [
        name for name in weights.keys() - taken if "embed" not in name and "lm_head" not in name
    ]
    untrained = [name for name in taken - weights.keys() if "lora_" in name]
    if odd := sorted(lost or untrained):
        raise NotImplementedError(
            f"the adapter does not fit this task's model at {len(odd)} weights, such as {odd[0]}. "
            "Check `task` and the base model"
        )
    return model.merge_and_unload(safe_merge=True).requires_grad_()
