"""Guesses an entry from a checkpoint's small files, without loading it."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qualify.cli.architectures import known_trouble, reserved_positions, task_by_auto_class
from qualify.config.keys import TASKS
from qualify.errors import ConfigError
from qualify.task import Axis
from qualify.tasks._shared.model_limits import audio_frames, cached_position_count, position_count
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
_DEFAULT_FRAMES = 500


@dataclass
class Guess:
    """The entry that `qualify init` will write, with its reason and the notes to print."""

    task: str
    reason: str
    axes: dict[str, Any] = field(default_factory=dict)
    options: dict[str, object] = field(default_factory=dict)
    runs_code: bool = False  # Loading the checkpoint does.
    notes: list[str] = field(default_factory=list)
    gate: str = ""  # Examples for the entry's comments, where the task's usual ones do not fit.
    samples: str = ""


def adapter_task(folder: Path) -> Guess | None:
    """The task that a PEFT adapter in this folder was trained for, if there is one."""
    config = read_json(folder / "adapter_config.json")
    built_on = (config.get("auto_mapping") or {}).get("base_model_class", "")
    heads = (task for ending, task in _HEADS.items() if built_on.endswith(ending))
    task = _ADAPTED.get(config.get("task_type")) or next(heads, None)
    return Guess(task, "the checkpoint is an adapter for that") if task else None


def guess(folder: Path, name: str, task: str | None, known: Guess | None = None) -> Guess:
    """Guess the entry for the transformers checkpoint in `folder`, which the user called `name`.

    `task` is that of --task, and `known` is an adapter's. Without either, the config decides.
    """
    config = read_json(folder / "config.json") or read_json(folder / "encoder/config.json")
    if task:
        found = Guess(task, "it was given with --task")
    else:
        found = known or _task(folder, name, config)
    if found.task not in TASKS:
        return found
    if found.task == "hidden-state":
        found.options["layer"] = -1
    found.axes["batch"] = TASKS[found.task].axes["batch"]
    if found.task == "ctc":
        shortest, stride = audio_frames(config)
        found.axes |= {"batch": (1, 4), "time": (shortest, _DEFAULT_FRAMES * stride)}
    elif "steps" in TASKS[found.task].axes:
        found.axes |= _decoder_axes(found.task, config)
    elif "sequence" in TASKS[found.task].axes:
        found.axes["sequence"] = (16 if found.task == "laya" else 2, _longest_text(folder, config))
        if found.task == "laya":
            found.axes["markers"] = (1, 32)
    if trouble := known_trouble(config):
        found.notes.append(trouble)
    return found


def _decoder_axes(task: str, config: Any) -> dict[str, tuple[int, int]]:
    """The task's default ranges, cut to fit the model's positions."""
    positions = cached_position_count(config) or math.inf
    prompt, steps = (Axis.of(TASKS[task].axes[name]) for name in ("sequence", "steps"))
    most_steps = int(min(steps.high, positions / 2))
    if TASKS[task].sample_form != "text":
        return {"steps": (1, most_steps)}
    room = positions - most_steps
    if task == "text-generation":
        room /= 2  # An engine's profile joins the longest prompt with the longest cache.
    return {"sequence": (prompt.low, int(min(prompt.high, room))), "steps": (1, most_steps)}


def _longest_text(folder: Path, config: Any) -> int:
    """The most tokens that the model and each of its settings files allow."""
    positions = position_count(config)
    limits = (
        positions and positions - reserved_positions(config),
        read_json(folder / "tokenizer_config.json").get("model_max_length"),
        read_json(folder / "sentence_bert_config.json").get("max_seq_length"),
        read_json(folder / "rl_agent_config.json").get("max_len"),
    )
    return int(min([_DEFAULT_LENGTH, *(limit for limit in limits if limit and limit > 1)]))


def _task(folder: Path, name: str, config: Any) -> Guess:
    """The task that the checkpoint's files point to. Raises `ConfigError` if none fits."""
    if (folder / "rl_agent_config.json").is_file():
        return Guess("laya", "the checkpoint has rl_agent_config.json")
    architecture = str((config.get("architectures") or [""])[0])
    head = next((task for ending, task in _HEADS.items() if architecture.endswith(ending)), None)
    modules = json.dumps(read_json(folder / "modules.json"))
    if architecture.endswith("ForMaskedLM") and "splade" in f"{name} {modules}".lower():
        return Guess("splade", f"the checkpoint is a {architecture} that is called SPLADE")
    if "Pooling" in modules and head == "hidden-state":
        return Guess("sentence-embedding", "the checkpoint has a pooling step")
    if "pretrained_cfg" in config and not architecture:
        classifies = config.get("num_classes", 1)
        return Guess(
            f"image-{'classification' if classifies else 'embedding'}", "the checkpoint is timm's"
        )
    takes_pictures = {"image_size", "num_channels", "vision_config"} & config.keys()
    is_seq2seq = config.get("is_encoder_decoder")
    if architecture and (not head or (head == "hidden-state" and is_seq2seq)):
        head = task_by_auto_class(architecture)  # The end of its name does not tell.
        if head == "text2text-generation" and not is_seq2seq:
            head = None  # A language model that also hears, and has no encoder of text.
    if head == "hidden-state" and takes_pictures and not is_seq2seq:
        return Guess("image-embedding", f"the checkpoint is a {architecture}")
    is_encoder = "max_position_embeddings" in config and not is_seq2seq
    if head and architecture.isidentifier() and (head != "hidden-state" or is_encoder):
        return Guess(head, f"the checkpoint is a {architecture}")
    what = f"is a {architecture}" if architecture else "names no architecture in a config.json"
    raise ConfigError(
        f"no built-in task fits {name}, which {what}. Choose with --task: "
        f"{', '.join(TASKS)}, or your own module:Class."
    )
