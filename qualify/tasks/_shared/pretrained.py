"""The base of the tasks that load a transformers checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qualify.task import Task
from qualify.tasks._shared import adapters

if TYPE_CHECKING:
    import torch

DATA = Path(__file__).with_name("data")


def missing(what: str) -> str:
    """The message for a checkpoint that has no tokenizer or no processor."""
    return f'the checkpoint has no {what}. Name one with tokenizer = "a hub id or a folder"'


class PretrainedTask(Task):
    option_types: Mapping[str, Any] = {}
    _config: Any

    def _pretrained(self, auto_class: str, folder: Path | None = None, **keys: Any) -> Any:
        """Call `from_pretrained` of one of transformers' classes, by default on the checkpoint."""
        import transformers

        transformers.logging.disable_progress_bar()
        return getattr(transformers, auto_class).from_pretrained(
            folder or self.base_folder or self.checkpoint,
            trust_remote_code=self.remote_code_allowed,
            local_files_only=not self.remote_code_allowed,
            **keys,
        )

    def _preprocessor(self, auto_class: str, folder: Path | None = None) -> Any:
        """Load the tokenizer or processor: the entry's, the checkpoint's, or its base model's."""
        what = "tokenizer" if "Tokenizer" in auto_class else "processor"
        saved = any(self.checkpoint.glob(f"*{what}*.json")) or not self.base_folder
        try:
            own = self.checkpoint if saved else None
            return self._pretrained(auto_class, self.tokenizer_folder or folder or own)
        except (OSError, ValueError, TypeError) as error:
            raise FileNotFoundError(f"{missing(what)} ({error})") from None

    def _load_model(self, auto_class: str) -> Any:
        """Load the model in FP32 with eager attention, and merge any adapter into it."""
        import torch

        keys = {"attn_implementation": "eager", "dtype": torch.float32, "output_loading_info": True}
        adapter = adapters.adapter_weights(self.checkpoint) if self.base_folder else {}
        if adapter and (self.checkpoint / "config.json").is_file():
            keys["config"] = self._pretrained("AutoConfig", self.checkpoint)
        elif adapter:
            size = adapters.head_size(adapter)
            if size.get("num_labels") != self._pretrained("AutoConfig").num_labels:
                keys |= size
        try:
            model, report = self._pretrained(
                auto_class, ignore_mismatched_sizes=bool(adapter), **keys
            )
        except ImportError as error:
            if "timm" not in str(error):
                raise
            raise ImportError("This checkpoint needs the extra [timm]: pip install timm") from None
        if adapter:
            model = adapters.merged(model, self.checkpoint, adapter)
        trained = {name.removeprefix("base_model.model.") for name in adapter}
        self.weights_not_found = sorted(set(report["missing_keys"]) - trained)
        self.weights_not_used = sorted(report["unexpected_keys"])
        self._config = model.config
        if getattr(model.config, "use_cache", False):
            model.config.use_cache = False
        return model

    def _read_labels(self) -> None:
        unnamed = {number: f"LABEL_{number}" for number in range(self._config.num_labels)}
        by_number = self._config.id2label or unnamed
        self.labels = [str(name) for _, name in sorted(by_number.items())]

    def forward(self, model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> Any:
        return model(**inputs, return_dict=True).logits

    def save_processor(self, folder: Path) -> None:
        # The Auto classes read it to choose a tokenizer, and it holds the labels.
        self._config.to_json_file(folder / "config.json")
