"""The base of the tasks that read tokens."""

from __future__ import annotations

import copy
import inspect
import json
from bisect import bisect
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from qualify.task import Axis, Row
from qualify.tasks._shared.model_limits import position_count
from qualify.tasks._shared.pretrained import DATA, PretrainedTask, missing
from qualify.tasks._shared.tokenizer_check import tokenizer_caveats, tokenizer_differences

TOKENS = ("batch", "sequence")
_DEFAULT_LENGTH = 512


def sentences() -> list[str]:
    return (DATA / "sentences.txt").read_text(encoding="utf-8").splitlines()


class TextTask(PretrainedTask):
    """Reads the tokenizer, and makes rows of token ids.

    A row's content is "natural" prose, "random" tokens, a "pair" of texts, or one "constant" token.
    """

    axes = {"batch": (1, 8), "sequence": Axis(2, _DEFAULT_LENGTH)}
    row_contents: Sequence[str] = ("natural", "random", "pair", "constant")
    sample_form = "text"
    _tokenizer: Any

    @property
    def _longest(self) -> int:
        return Axis.of(self.axes["sequence"]).high

    @property
    def _padding_side(self) -> str:
        return "left" if Axis.of(self.axes["sequence"]).pads_left else "right"

    def _load_encoder(self) -> Any:
        """Load the model without a head, and without a decoder."""
        import transformers

        # For T5 and its kin, AutoModel adds a decoder, which embedding checkpoints do not have.
        encoder = type(self._pretrained("AutoConfig")).__name__.replace("Config", "EncoderModel")
        return self._load_model(encoder if hasattr(transformers, encoder) else "AutoModel")

    def _read_tokenizer(self, model: Any, folder: Path | None = None, types: bool = False) -> None:
        """Set the inputs and axes. `types` asks for token types if the model has them."""
        tokenizer = self._tokenizer = self._preprocessor("AutoTokenizer", folder)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise FileNotFoundError(missing("tokenizer"))
        config = self._config
        self.inputs = {"input_ids": TOKENS, "attention_mask": TOKENS}
        takes = inspect.signature(model.forward).parameters
        self._positions_start = _positions_start(model)
        positions = "each token's place in its padded row, from 0"
        if self._positions_start:
            positions = (
                f"each live token's place from {self._positions_start}, and one less for padding"
            )
        self.implied_inputs = {"position_ids": positions} if "position_ids" in takes else {}
        self._type_count = getattr(config, "type_vocab_size", 0)
        given = "token_type_ids" in tokenizer.model_input_names
        if "token_type_ids" in takes and (given or (types and self._type_count > 1)):
            self.inputs["token_type_ids"] = TOKENS
        else:
            self.implied_inputs |= {"token_type_ids": "zeros"}

        pads = (
            tokenizer.pad_token_id,
            getattr(config, "pad_token_id", None),
            tokenizer.eos_token_id,
        )
        self.padding_by_input = {"input_ids": next((pad for pad in pads if pad is not None), 0)}
        self.rows_ignore_padding = tokenizer.padding_side != "left"
        self._table = model.get_input_embeddings()
        self._vocabulary = min(len(tokenizer), len(self._table.weight))
        added = np.intersect1d(list(tokenizer.get_added_vocab().values()), self._ordinary_ids)
        self.rare_tokens = sorted({*added[-96:].tolist(), *self._ordinary_ids[-16:].tolist()})
        window = getattr(config, "local_attention", None) or getattr(config, "sliding_window", None)
        shortest = max(1, tokenizer.num_special_tokens_to_add())
        limit = position_count(config.to_dict())
        most = limit - self._positions_start if limit else None
        sequence = Axis(
            shortest,
            min(_DEFAULT_LENGTH, most or _DEFAULT_LENGTH),
            most=most,
            pads_left=tokenizer.padding_side == "left",
            shortest_row=shortest,
            window=window if isinstance(window, int) else None,
        )
        self.axes = self.axes | {"sequence": sequence}

    def token_table_of(self, model: Any) -> Any:
        return self._table.weight[: self._vocabulary]

    def implied_input(self, name: str, inputs: Row) -> np.ndarray:
        ids = inputs["input_ids"]
        if name == "token_type_ids":
            return np.zeros_like(ids)
        if not self._positions_start:
            return np.ones_like(ids).cumsum(axis=1) - 1
        live = ids != self._positions_start - 1
        return live.cumsum(axis=1) * live + self._positions_start - 1

    @cached_property
    def _ordinary_ids(self) -> np.ndarray:
        """Every id but those that give a row its structure, which some models count."""
        roles = ("pad", "cls", "sep", "bos", "eos")
        reserved = [getattr(self._tokenizer, f"{role}_token_id") for role in roles]
        return np.setdiff1d(np.arange(self._vocabulary), [i for i in reserved if i is not None])

    @cached_property
    def _prose(self) -> np.ndarray:
        """The ids of the built-in sentences, from which natural rows are cut."""
        ids = self._tokenizer(" ".join(sentences()), add_special_tokens=False)["input_ids"]
        known = np.array([i for i in ids if i != self._tokenizer.unk_token_id], np.int64)
        # A vocabulary for another script would make every row the same.
        if len(set(known.tolist())) < 32:
            return np.random.default_rng(0).choice(self._ordinary_ids, 1024)
        return known

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a text."""
        encoded = self._tokenizer("a", return_special_tokens_mask=True)
        ids, special = encoded["input_ids"], encoded["special_tokens_mask"]
        if 0 not in special:
            return ids[:1], ids[1:]
        return ids[: special.index(0)], ids[len(ids) - special[::-1].index(0) :]

    def _body(self, length: int, content: str, rng: np.random.Generator) -> list[int]:
        """The ids between a row's special tokens."""
        if content.startswith("tokens:"):
            ids = np.array(content.removeprefix("tokens:").split(","), np.int64)
        elif content in ("random", "constant"):
            ids = rng.choice(self._ordinary_ids, length if content == "random" else 1)
        else:
            ids = np.roll(self._prose, -rng.integers(len(self._prose)))
        return np.resize(ids, length).tolist()

    def generate(self, sizes: dict[str, int], content: str, rng: np.random.Generator) -> Row:
        length = sizes["sequence"]
        before, after = self._frame
        body = self._body(max(0, length - len(before) - len(after)), content, rng)
        ids, types = (before + body + after)[:length], [0] * length
        if content == "pair" and len(body) > 2:
            middle = len(before) + len(body) // 2
            if self._tokenizer.sep_token_id not in (None, self._tokenizer.eos_token_id):
                ids[middle] = self._tokenizer.sep_token_id
            if self._type_count > 1:
                types[middle + 1 :] = [1] * (length - middle - 1)
        return self._row(ids, types)

    def encode(self, sample: Any) -> Row:
        encoded = self._tokenized(sample)
        return self._row(encoded["input_ids"], encoded["token_type_ids"])

    def _tokenized(self, sample: Any) -> Any:
        """What the tokenizer makes of a text or a pair, cut to the end of `sequence`."""
        texts = [sample] if isinstance(sample, str) else sample
        is_text = isinstance(texts, list | tuple) and all(isinstance(t, str) for t in texts)
        if not is_text or len(texts) not in (1, 2):
            raise ValueError('expected text or a pair of texts (in JSONL, under the key "text")')
        texts = [text.encode(errors="replace").decode() for text in texts]  # Lone surrogates.
        longest = self._longest
        encoded = self._tokenizer(*texts, return_token_type_ids=True)
        if len(encoded["input_ids"]) > longest:
            self.truncated_samples += 1
            encoded = self._tokenizer(
                *texts, return_token_type_ids=True, truncation=True, max_length=longest
            )
        if len(encoded["input_ids"]) > longest:
            advice = "Raise the end of `axes.sequence`"
            raise ValueError(f"its special tokens alone are more than {longest}. {advice}")
        if not encoded["input_ids"]:
            raise ValueError("it has no tokens")
        return encoded

    def token_places(self, sample: Any, words: Sequence[str]) -> dict[str, Any] | None:
        tokens = self._tokenized(sample).encodings[0]
        if not words:
            places = zip(tokens.offsets, tokens.sequence_ids)
            return {
                "passage": sample[1],
                "offsets": [own if side else None for own, side in places],
            }
        ends = list(accumulate(len(word) + 1 for word in words))
        firsts: dict[int, int] = {}
        for at, ((start, end), side) in enumerate(zip(tokens.offsets, tokens.sequence_ids)):
            if side is not None:  # A token's offsets may take in the space before its word.
                firsts.setdefault(bisect(ends, max(start, end - 1)), at)
        return {"words": [firsts.get(at) for at in range(len(words))]}

    def preprocessing(self) -> dict[str, Any]:
        return {
            "tokenizer": "model/tokenizer.json",
            "longest_text_tokens": self._longest,
            "truncation_side": self._tokenizer.truncation_side,
            "padding_side": self._padding_side,
            "padding_id": self.padding_by_input["input_ids"],
            "ids_before_text": self._frame[0],
            "ids_after_text": self._frame[1],
        }

    def known_input(self) -> tuple[str, bytes, Any] | None:
        sample = self.samples()[0]
        if isinstance(sample, str):
            return "input.txt", sample.encode(), sample
        return "input.json", json.dumps(sample, indent=1).encode(), sample

    def _row(self, ids: list[int], types: list[int]) -> Row:
        row = {"input_ids": ids, "attention_mask": [1] * len(ids), "token_type_ids": types}
        return {name: np.array(row[name], np.int64) for name in self.inputs if name in row}

    def samples(self) -> list[Any]:
        lines = sentences()
        pairs = list(zip(lines[4:12], lines[12:20])) if "token_type_ids" in self.inputs else []
        return [*lines, *pairs]

    def save_processor(self, folder: Path) -> None:
        super().save_processor(folder)
        saved = copy.deepcopy(self._tokenizer)
        saved.model_max_length, saved.padding_side = self._longest, self._padding_side
        # Programs on the device read tokenizer.json, which holds settings of its own.
        if raw := getattr(saved, "backend_tokenizer", None):
            raw.enable_truncation(self._longest, direction=saved.truncation_side)
            raw.no_padding()
        saved.save_pretrained(folder)

    def processor_differences(self, folder: Path) -> list[str]:
        def load() -> Any:
            return self._pretrained("AutoTokenizer", folder, config=self._config)

        limits = self._longest, self._padding_side
        return tokenizer_differences(self._tokenizer, folder, load, sentences(), *limits)

    def processor_caveats(self, folder: Path) -> list[str]:
        pad = self.padding_by_input["input_ids"]
        limits = self._longest, self._padding_side
        return list(tokenizer_caveats(self._tokenizer, folder, self.inputs, *limits, pad))


def _positions_start(model: Any) -> int:
    """The first token's position: 0, or for RoBERTa's kin, one past the id of their padding."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1
