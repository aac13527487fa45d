"""What `qualify init` knows of transformers' architectures."""

import importlib.util
import re
import tomllib
from pathlib import Path
from typing import Any

# transformers' Auto class -> the built-in task that loads a checkpoint with it.
_AUTO_TASKS = {
    "CAUSAL_LM": "text-generation",
    "SEQ_TO_SEQ_CAUSAL_LM": "text2text-generation",
    "IMAGE_CLASSIFICATION": "image-classification",
    "SEQUENCE_CLASSIFICATION": "text-classification",
    "QUESTION_ANSWERING": "question-answering",
}
_STARTS_AFTER_PADDING = re.compile(r"create_position_ids_from_input_ids|\.padding_idx \+ 1")
_MEASURED = Path(__file__).with_name("unqualified_architectures.toml")


def task_by_auto_class(class_name: str) -> str | None:
    """The task whose Auto class gives this model class. Asking imports torch, so it is slow."""
    from transformers.models.auto import modeling_auto

    for auto_class, task in _AUTO_TASKS.items():
        classes = getattr(modeling_auto, f"MODEL_FOR_{auto_class}_MAPPING_NAMES").values()
        if any(class_name in ([names] if isinstance(names, str) else names) for names in classes):
            return task
    return None


def reserved_positions(config: dict[str, Any]) -> int:
    """How many positions no token gets, since RoBERTa's kin count from their padding's id on.

    No config says that a model does so. Its source is read, which is quicker than loading it.
    """
    spec = importlib.util.find_spec("transformers")
    name = re.sub(r"\W", "_", str(config.get("model_type")))
    sources = Path(str(spec and spec.origin)).parent.glob(f"models/*/modeling_{name}.py")
    if not any(_STARTS_AFTER_PADDING.search(file.read_text(encoding="utf-8")) for file in sources):
        return 0
    return max(config.get("pad_token_id") or 0, 1) + 1  # Some take it to be 1, whatever is written.


def known_trouble(config: dict[str, Any]) -> str:
    """A warning if a tiny checkpoint of this architecture did not qualify, or an empty string."""
    name = config.get("model_type")
    for kind in tomllib.loads(_MEASURED.read_text(encoding="utf-8")).values():
        if name in kind["architectures"]:
            return f"a tiny {name} did not qualify when it was tried, since {kind['cause']}"
    return ""
