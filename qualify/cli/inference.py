"""Guesses an entry from a checkpoint's small files, without loading it."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qualify.config.keys import TASKS
from qualify.errors import ConfigError
from qualify.task import Axis
from qualify.users_files import read_json

_HEADS = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForCTC": "ctc",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForSemanticSegmentation": "semantic-segmentation",
    "ForQuestionAnswering": "question-answering",
    "VisionModelWithProjection": "image-embedding",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "WhisperForConditionalGeneration": "speech-to-text",
    "ForMaskedLM": "hidden-state",
    "ForPreTraining": "hidden-state",
    "Model": "hidden-state",
}
_ADAPTED = {
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "CAUSAL_LM": "text-generation",
    "SEQ_2_SEQ_LM": "text2text-generation",
    "QUESTION_ANS": "question-answering",
}
_DEFAULT_LENGTH = 512


@dataclass
class Guess:
    task: str
    reason: str
    axes: dict[str, Any] = field(default_factory=dict)
    options: dict[str, object] = field(default_factory=dict)
    runs_code: bool = False  # Loading the checkpoint does.
    notes: list[str] = field(default_factory=list)
    gate: str = ""  # Examples for the entry's comments, where the task's usual ones do not fit.
    samples: str = ""


def adapter_task(folder: Path) -> Guess | None:
    config = read_json(folder / "adapter_config.json")
    built_on = (config.get("auto_mapping") or {}).get("base_model_class", "")
    heads = (task for ending, task in _HEADS.items() if built_on.endswith(ending))
    task = _ADAPTED.get(config.get("task_type")) or next(heads, None)
    return Guess(task, "the checkpoint is an adapter for that") if task else None


def guess(folder: Path, name: str, task: str | None, known: Guess | None = None) -> Guess:
    config = read_json(folder / "config.json") or read_json(folder / "encoder/config.json")
    found = (
        Guess(task, "it was given with --task") if task else known or _task(folder, name, config)
    )
    if found.task not in TASKS:
        return found
    if found.task == "hidden-state":
        found.options["layer"] = -1
    found.axes["batch"] = TASKS[found.task].axes["batch"]
    if found.task == "ctc":
        kernels, strides = config.get("conv_kernel", [400]), config.get("conv_stride", [320])
        shortest = 1 + sum((size - 1) * math.prod(strides[:at]) for at, size in enumerate(kernels))
        found.axes |= {"batch": (1, 4), "time": (shortest, 500 * math.prod(strides))}
    elif "steps" in (own := TASKS[found.task].axes):
        keys = ("max_target_positions", "max_position_embeddings", "n_positions")
        positions = next(filter(None, map(config.get, keys)), math.inf)
        prompt, steps = (Axis.of(own[name]) for name in ("sequence", "steps"))
        most = int(min(steps.high, positions / 2))
        if TASKS[found.task].sample_form == "text":
            found.axes["sequence"] = (prompt.low, int(min(prompt.high, positions - most)))
        found.axes["steps"] = (1, most)
    elif "sequence" in TASKS[found.task].axes:
        positions = config.get("max_position_embeddings") or config.get("n_positions")
        if positions and any(
            kind in config.get("model_type", "") for kind in ("roberta", "camembert", "mpnet")
        ):
            positions -= config.get("pad_token_id", 1) + 1
        limits = (
            positions,
            read_json(folder / "tokenizer_config.json").get("model_max_length"),
            read_json(folder / "sentence_bert_config.json").get("max_seq_length"),
            read_json(folder / "rl_agent_config.json").get("max_len"),
        )
        longest = int(min([_DEFAULT_LENGTH, *(limit for limit in limits if limit and limit > 1)]))
        found.axes["sequence"] = (16 if found.task == "laya" else 2, longest)
        if found.task == "laya":
            found.axes["markers"] = (1, 32)
    return found


def _task(folder: Path, name: str, config: Any) -> Guess:
    if (folder / "rl_agent_config.json").is_file():
        return Guess("laya", "the checkpoint has rl_agent_config.json")
    architecture = str((config.get("architectures") or [""])[0])
    head = next((task for ending, task in _HEADS.items() if architecture.endswith(ending)), None)
    steps = json.dumps(read_json(folder / "modules.json"))
    if architecture.endswith("ForMaskedLM") and "splade" in f"{name} {steps}".lower():
        return Guess("splade", f"the checkpoint is a {architecture} that is called SPLADE")
    if "Pooling" in steps and head == "hidden-state":
        return Guess("sentence-embedding", "the checkpoint has a pooling step")
    if "pretrained_cfg" in config and not architecture:
        classifies = config.get("num_classes", 1)
        return Guess(
            f"image-{'classification' if classifies else 'embedding'}", "the checkpoint is timm's"
        )
    sees = {"image_size", "num_channels", "vision_config"} & config.keys()
    has_both = config.get("is_encoder_decoder")
    if architecture.endswith(("ForConditionalGeneration", "MTModel")) and has_both:
        reads_text = not (sees or {"num_mel_bins", "input_feat_per_channel"} & config.keys())
        head = "text2text-generation" if reads_text else head
    if head == "hidden-state" and sees and not has_both:
        return Guess("image-embedding", f"the checkpoint is a {architecture}")
    is_encoder = "max_position_embeddings" in config and not has_both
    if head and architecture.isidentifier() and (head != "hidden-state" or is_encoder):
        return Guess(head, f"the checkpoint is a {architecture}")
    what = f"is a {architecture}" if architecture else "names no architecture in a config.json"
    raise ConfigError(
        f"no built-in task fits {name}, which {what}. Choose with --task: "
        f"{', '.join(TASKS)}, or your own module:Class."
    )
