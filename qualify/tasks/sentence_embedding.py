"""A sentence-transformers checkpoint, with its own prompt, pooling, dense and normalising steps."""

import json
from dataclasses import replace
from typing import Any

from qualify.task import Output, Row
from qualify.tasks._shared.sentence_steps import (
    pool,
    read_pooling,
    read_settings,
    refusal,
    vector_step,
)
from qualify.tasks._shared.text import TextTask

_PLAIN_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}


class SentenceEmbedding(TextTask):
    outputs = {"sentence_embedding": Output(decision="cosine")}

    def load(self) -> Any:
        import torch

        encoder = self._load_encoder()
        self._read_tokenizer(encoder)
        self._read_settings()
        self._skipped = 0  # How many tokens at the start of a row the pooling leaves out.
        encoder.sentence_steps = torch.nn.Sequential()  # So they are exported with it.
        is_causal = str((self._config.architectures or [""])[0]).endswith("ForCausalLM")
        is_causal = is_causal and getattr(self._config, "is_causal", True)
        self._modes = ["lasttoken" if is_causal else "mean"]
        listing = self.checkpoint / "modules.json"
        if listing.is_file():
            self._read_modules(json.loads(listing.read_bytes()), encoder)
        else:
            mode = self._modes[0]
            self._add_caveat(f"The checkpoint has no modules.json: {mode} pooling is used.")
        if self._skipped:  # A row must hold more than its prompt.
            shortest = self._skipped + 1
            self.axes["sequence"] = replace(
                self.axes["sequence"], low=shortest, least=1, shortest_row=shortest
            )
        return encoder

    def _read_modules(self, modules: list[Any], encoder: Any) -> None:
        """Follow modules.json: the encoder, its pooling, and any Dense and Normalize after them."""
        for index, module in enumerate(modules):
            library = module["type"].partition(".")[0]
            kind = module["type"].rpartition(".")[2]
            allowed = (["Transformer"], ["Pooling"], ["Dense", "Normalize"])[min(index, 2)]
            if library != "sentence_transformers" or kind not in allowed or module.get("kwargs"):
                raise refusal(f"step {index} of modules.json is {module['type']}")
            if kind == "Pooling":
                self._modes, pools_prompt = read_pooling(self.checkpoint / module["path"])
                self._skipped = 0 if pools_prompt else self._prompt_length()
            elif kind != "Transformer":
                encoder.sentence_steps.append(vector_step(kind, self.checkpoint / module["path"]))

    def _read_settings(self) -> None:
        """Read the longest text, the default prompt, the letter case and the vector's width."""
        saved = next(self.checkpoint.glob("sentence_*_config.json"), self.checkpoint / "none")
        of_encoder = read_settings(
            saved,
            "max_seq_length do_lower_case unpad_inputs",
            transformer_task="feature-extraction",
            modality_config=_PLAIN_TEXT,
            module_output_name="token_embeddings",
        )
        of_model = read_settings(
            self.checkpoint / "config_sentence_transformers.json",
            "__version__ requirements prompts default_prompt_name similarity_fn_name truncate_dim",
            model_type="SentenceTransformer",
        )
        longest = min(
            self._longest, of_encoder.get("max_seq_length") or self._tokenizer.model_max_length
        )
        self.axes["sequence"] = replace(self.axes["sequence"], high=longest)
        self._lowers, self._width = of_encoder.get("do_lower_case"), of_model.get("truncate_dim")
        self._prompt = (of_model.get("prompts") or {}).get(of_model.get("default_prompt_name"), "")
        if self._lowers:
            self._add_caveat("The caller must put each text in lower case before the tokenizer.")
        if self._prompt:
            self._add_caveat(f"The caller must put the prompt {self._prompt!r} before each text.")

    def _add_caveat(self, text: str) -> None:
        self.signoff_caveats = [*self.signoff_caveats, text]

    def _prompt_length(self) -> int:
        """How many tokens of a row come before the text itself."""
        ids = self._tokenizer(self._cased(self._prompt))["input_ids"] if self._prompt else []
        ends_in_special = ids and ids[-1] in self._tokenizer.all_special_ids
        return len(ids) - 1 if ends_in_special else len(ids)

    def _cased(self, text: Any) -> Any:
        return text.lower() if self._lowers and isinstance(text, str) else text

    def encode(self, sample: Any) -> Row:
        first, *rest = sample if isinstance(sample, list | tuple) and sample else [sample]
        texts = [self._prompt + first if isinstance(first, str) else first, *rest]
        return super().encode(list(map(self._cased, texts)))

    def preprocessing(self) -> dict[str, Any]:
        return super().preprocessing() | {"text_before": self._prompt, "lower_case": self._lowers}

    def forward(self, model: Any, inputs: dict[str, Any]) -> Any:
        import torch

        states = model(**inputs, return_dict=True).last_hidden_state
        mask = inputs["attention_mask"].unsqueeze(-1).to(states.dtype)
        vector = torch.cat(
            [pool(mode, states, mask, self._skipped) for mode in self._modes], dim=-1
        )
        vector = model.sentence_steps(vector)
        return vector[:, : self._width] if self._width else vector
