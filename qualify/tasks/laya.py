"""Laya's decision model: a logit for each option of a question, and an action."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from qualify.task import Axis, Output, Row
from qualify.tasks._shared.text import TOKENS, TextTask, sentences

_MARKERS = ("batch", "markers")
# In laya's own form: "t" is the type, "ins" the instructions, and "crit" the options. The type
# "noul" is a yes or no, which has two options of its own.
_QUESTIONS: list[dict[str, Any]] = [
    {"t": "choice", "ins": "What is this?", "crit": {"praise": "", "complaint": "", "other": ""}},
    {"t": "score", "ins": "How urgent is it?", "crit": ["never", "soon", "today", "now"]},
    {"t": "noul", "ins": "Is it a question?"},
]


class Laya(TextTask):
    """Each option is scored at one position of the row, which is called its marker."""

    outputs = {"logits": Output(_MARKERS), "act_logits": Output()}
    axes = TextTask.axes | {"markers": (1, 32)}
    row_contents = ("natural", "random", "constant")
    preferred_exporter = "dynamo"

    def load(self) -> Any:
        try:
            from laya import common
        except ImportError:
            advice = "The laya task needs the extra [laya]: pip install 'laya>=0.4.15,<0.5'"
            raise ImportError(advice) from None
        from safetensors.torch import load_file

        # laya's Agent would rewrite the checkpoint's tokenizer_config.json, so it is not used.
        self._settings = json.loads((self.checkpoint / "rl_agent_config.json").read_bytes())
        if common.uses_parallel_layout(self._settings):
            raise NotImplementedError(
                "its parallel option layout takes other inputs; write a custom task"
            )
        # Refuses remote code before laya can reach for it.
        self._pretrained("AutoConfig", self.checkpoint / "encoder")
        model = common.build_model(self._settings, str(self.checkpoint / "encoder"), False)
        model.load_state_dict(load_file(self.checkpoint / "model.safetensors"), strict=True)
        model.encoder.set_attn_implementation("eager")
        self._config = model.encoder.config

        self._read_tokenizer(model.encoder, self.checkpoint / "tokenizer")
        self.inputs = {
            "input_ids": TOKENS,
            "attention_mask": TOKENS,
            "marker_pos": _MARKERS,
            "marker_mask": _MARKERS,
            "qtype": ("batch",),
        }
        self.signoff_caveats = ["Build each row with laya.common.build_sequence."]
        self.axes["sequence"] = replace(
            self.axes["sequence"],
            low=16,
            high=min(self._settings.get("max_len", 512), self._longest),
            pads_left=False,
            shortest_row=16,
            # The builder can cut the instructions to 8 tokens and each option to 4, and adds 4.
            needs=("markers", 4, 12),
        )
        self.axes["markers"] = Axis(1, 32, shortest_row=1)
        return model.float()

    def generate(self, sizes: dict[str, int], content: str, rng: np.random.Generator) -> Row:
        count, length = sizes["markers"], sizes["sequence"]
        words = [str(word) for word in rng.choice(" ".join(sentences()[:32]).split(), count)]
        kind = ("choice", "score", "noul")[rng.integers(3 if count == 2 else 2)]
        choices = {f"{word} {at}": "" for at, word in enumerate(words)}
        criteria = {"choice": choices, "score": words, "noul": None}[kind]
        question = {"t": kind, "ins": "Which one fits?", "crit": criteria}
        return self._build("", question, length, self._body(length, content, rng))

    def encode(self, sample: Any) -> Row:
        if isinstance(sample, str):
            sample = {"state": sample, "question": _QUESTIONS[0]}
        if not isinstance(sample, dict) or not {"state", "question"} <= set(sample):
            raise ValueError('expected text, or a record with "state" and "question"')
        names = {"type": "t", "instructions": "ins", "criteria": "crit"}
        question = {names.get(key, key): value for key, value in sample["question"].items()}
        if question["t"] == "choice" and isinstance(question["crit"], list):
            question["crit"] = dict.fromkeys(question["crit"], "")
        return self._build(sample["state"], question, self._longest, None)

    def _build(self, state: Any, question: Any, length: int, state_ids: list[int] | None) -> Row:
        """One row, made by laya's own builder. `state_ids` stand in for the text of `state`."""
        from laya.common import QTYPES, build_sequence

        head = min(self._settings.get("head_max_len", 192), length - 4)
        ids, markers, cut = build_sequence(
            self._tokenizer,
            state,
            question,
            length,
            head,
            state_ids=state_ids,
            return_truncation_stats=True,
        )
        if state_ids is None and cut["truncated"]:
            self.truncated_samples += 1
        return {
            "input_ids": np.array(ids, np.int64),
            "attention_mask": np.ones(len(ids), np.int64),
            "marker_pos": np.array(markers, np.int64),
            "marker_mask": np.ones(len(markers), bool),
            "qtype": np.array(QTYPES[question["t"]], np.int64),
        }

    def samples(self) -> list[Any]:
        most = Axis.of(self.axes["markers"]).high
        single = {"t": "score", "ins": "How urgent is it?", "crit": ["now"]}
        asked = [q for q in _QUESTIONS if len(q.get("crit", "ab")) <= most] or [single]
        return [
            {"state": text, "question": asked[at % len(asked)]}
            for at, text in enumerate(sentences())
        ]

    def forward(self, model: Any, inputs: dict[str, Any]) -> Any:
        return model(**inputs)

    def forward_for_export(self, model: Any, inputs: dict[str, Any]) -> Any:
        import torch

        # The model branches on having two markers, and a trace keeps one branch. An extra dead
        # marker has probability 0, which is what the other branch fills in.
        padded = {
            name: torch.cat([inputs[name], torch.zeros_like(inputs[name][:, :1])], dim=1)
            for name in ("marker_pos", "marker_mask")
        }
        logits, act_logits = self.forward(model, inputs | padded)
        return logits[:, :-1], act_logits
