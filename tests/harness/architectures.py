"""A tiny random checkpoint of any architecture that transformers maps to a built-in task.

Its config is the library's default, with every size that a rule knows made small.
"""

import inspect
import json
import re
from copy import deepcopy
from dataclasses import dataclass

import tiny
import torch
import transformers as tf
from transformers.models.auto import modeling_auto

# An architecture that several tasks take is tried as the first of them.
AUTO_CLASSES = {
    "ctc": "CTC",
    "object-detection": "ObjectDetection",
    "semantic-segmentation": "SemanticSegmentation",
    "image-classification": "ImageClassification",
    "speech-to-text": "SpeechSeq2Seq",
    "text2text-generation": "Seq2SeqLM",
    "text-generation": "CausalLM",
    "text-classification": "SequenceClassification",
    "token-classification": "TokenClassification",
    "question-answering": "QuestionAnswering",
}
WIDTH, HEADS, SIDE, POSITIONS, CLASSES = 32, 2, 64, 96, 4
MOST_PARAMETERS = 40_000_000

# A config's key, as a pattern -> its small value. The first pattern that matches holds.
COUNTS = {
    r"(src_|tgt_|decoder_|encoder_)?vocab_size(_per_layer_input)?": tiny.VOCABULARY,
    r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(encoder|decoder)_layers": 2,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_(top)?k|top_k_experts|experts_per_token": 2,
    r"n_group|topk_group|first_k_dense_replace|n_shared_experts|num_dense_layers": 1,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": POSITIONS,
    r"sliding_window|window_size|local_attention|attention_window|attention_chunk_size": 16,
    r"num_queries|num_detection_tokens": 12,
    r"image_size": SIDE,
}
WIDTHS = {
    r"\w*(key_value|kv)_heads|(num|n)_(attention_)?heads?|\w+coder_attention_heads": HEADS,
    r"hidden_size|d_model|n_embd|emb_dim|dim|embed(ding)?_(size|dim)|word_embed_proj_dim": WIDTH,
    r"depths": 1,
    r"(neck_)?hidden_sizes|embed_dims|conv_dim": WIDTH,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|d_ff|dff|n_inner|hidden_dim": 2 * WIDTH,
    r"head_dim|d_kv|d_head|v_head_dim|kv_channels|\w+_lora_rank": WIDTH // HEADS,
    r"rotary_dim|qk_rope_head_dim|qk_nope_head_dim": WIDTH // HEADS // 2,
    r"linear_\w*head_dim|(mamba_d_|ssm_)?state(_size)?|index_head_dim": WIDTH // HEADS,
    r"(linear|index)_\w*heads": HEADS,
    r"mamba_(n|num)_heads": 8,
    r"mamba_(d_head|head_dim)": 2 * WIDTH // 8,
    r"mamba_d_ssm": 2 * WIDTH,
    r"(mamba_)?n_groups": 1,
}
_TOKENS = {"pad": 0, "bos": 2, "cls": 2, "decoder_start": 2, "eos": 3, "sep": 3, "mask": 4}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * (WIDTH // HEADS // 2),
    "long_factor": [4.0] * (WIDTH // HEADS // 2),
}

# Settings of published checkpoints that take another path through the code than the default.
VARIANTS = {
    "phi3+longrope": {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 80},
    "falcon+alibi": {"alibi": True},
}
# What no rule gives: sizes that must agree with each other.
_FOUR_STAGES = {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4], "patch_size": 8}
_BERT = {"model_type": "bert", "vocab_size": tiny.VOCABULARY, "num_hidden_layers": 2, **tiny.SIZES}
BY_HAND = {
    "encoder-decoder": {
        "encoder": _BERT,
        "decoder": _BERT | {"is_decoder": True, "add_cross_attention": True},
    },
    "beit": _FOUR_STAGES,
    "data2vec-vision": _FOUR_STAGES,
    "dpt": {"num_hidden_layers": 4, "backbone_out_indices": [0, 1, 2, 3]},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320},
    "mamba2": {"num_heads": 2 * HEADS},
    "dory": {
        "num_hidden_layers": 3,
        "n_input_layers": 1,
        "n_output_layers": 1,
        "layer_types": None,
    },
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bert-generation": {"is_decoder": True},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "codegen": {"n_head": 4},
    "donut-swin": {"window_size": 2},
    "swin": {"window_size": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "whisper": {"max_source_positions": 50, "suppress_tokens": None, "begin_suppress_tokens": None},
}
_NEED_TIMM = ("detr", "conditional_detr", "dab-detr", "deformable_detr", "table-transformer")


class NotBuilt(Exception):
    """No rule gives this architecture a small config with which it runs in PyTorch."""


@dataclass(frozen=True)
class Architecture:
    name: str  # transformers' `model_type`, with a variant after a "+".
    task: str

    @property
    def model_type(self):
        return self.name.partition("+")[0]


def tasks_of(model_type):
    """The built-in tasks whose Auto class takes this architecture, its usual one first."""
    tasks = [task for task in AUTO_CLASSES if model_type in _model_types(task)]
    is_encoder = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if is_encoder:  # BERT can be set up as a decoder, but its checkpoints are not.
        tasks = [task for task in tasks if task != "text-generation"]
    return tasks


def all_model_types():
    return sorted({model_type for task in AUTO_CLASSES for model_type in _model_types(task)})


def _auto_class(task):
    return getattr(tf, f"AutoModelFor{AUTO_CLASSES[task]}")


def _model_types(task):
    return _auto_class(task)._model_mapping._model_mapping


def save_checkpoint(architecture, folder):
    """Write the checkpoint with a tokenizer or processor. Raises `NotBuilt`."""
    folder.mkdir(parents=True, exist_ok=True)
    problems = []
    for rules in (COUNTS | WIDTHS, COUNTS):
        try:
            model = _small_model(architecture, rules)
            processors = _processors(architecture.task, model, folder)
            _run_once(architecture.task, model, processors[0])
            for part in (model, *processors):
                part.save_pretrained(folder)
            _auto_class(architecture.task).from_pretrained(folder)  # As any user would load it.
            return folder
        except Exception as error:
            problems.append(f"{type(error).__name__}: {' '.join(str(error).split())[:150]}")
    raise NotBuilt(problems[0])


def _small_model(architecture, rules):
    kind = tf.CONFIG_MAPPING[architecture.model_type]
    keys = _small_keys(kind, rules) | {"num_labels": CLASSES}
    keys |= BY_HAND.get(architecture.model_type, {}) | VARIANTS.get(architecture.name, {})
    if architecture.task == "text2text-generation":
        keys["decoder_start_token_id"] = _TOKENS["decoder_start"]
    auto_class = _auto_class(architecture.task)
    classes = _model_types(architecture.task)[architecture.model_type]
    keys["architectures"] = [classes if isinstance(classes, str) else classes[0]]
    with torch.device("meta"):
        parameters = auto_class.from_config(kind(**deepcopy(keys))).num_parameters()
    if parameters > MOST_PARAMETERS:
        raise ValueError(f"it still has {parameters:,} parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(kind(**deepcopy(keys))).eval()
    _enliven(model)
    return model


def _small_keys(kind, rules):
    """The keywords that make this kind of config small, with those of the configs inside it."""
    keys = {"backbone_config": _backbone()} if kind.model_type in _NEED_TIMM else {}
    default = kind(**keys)
    values = {key: vars(default).get(key) for key in inspect.signature(kind.__init__).parameters}
    for key in values.keys() - keys.keys():
        small = _small_value(key, values[key], rules)
        if small is not None:
            keys[key] = small
    shares_keys = values.get("num_key_value_heads") not in (None, values.get("num_attention_heads"))
    if shares_keys and "num_key_value_heads" in keys:
        keys["num_key_value_heads"] = 1
    kinds_of_layer = list(dict.fromkeys(values.get("layer_types") or []))
    if len(kinds_of_layer) == 2 and "num_hidden_layers" in keys:
        keys["layer_types"] = kinds_of_layer  # One of each.
    return keys


def _small_value(key, default, rules):
    """What to write for one key, or None to leave its default."""
    if key == "backbone_config" and default:  # The layers after it expect its sizes.
        return None
    if isinstance(default, tf.PreTrainedConfig):
        return {"model_type": default.model_type} | _small_keys(type(default), rules)
    if key.endswith(("_token_id", "_index")):
        return _TOKENS.get(key.removesuffix("_token_id").removesuffix("_index"))
    small = next((small for pattern, small in rules.items() if re.fullmatch(pattern, key)), None)
    if small is None:
        return None
    if "vocab" in key:
        return small
    if default is None:
        return small if re.search("expert|moe|head", key) else None
    if isinstance(default, list | tuple):
        return [min(small, size) for size in default]
    return min(small, default) if type(default) is int else None


def _backbone():
    return tf.ResNetConfig(
        embedding_size=8,
        hidden_sizes=[8, 16, 32, 64],
        depths=[1] * 4,
        layer_type="basic",
        out_indices=[2, 3, 4],
    )


def _enliven(model):
    """Give each layer a gain near 1. As the library draws them, all inputs get one answer."""
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.Linear | torch.nn.Conv1d | torch.nn.Conv2d):
                module.weight.normal_(std=module.weight[0].numel() ** -0.5)
            elif isinstance(module, torch.nn.Embedding):
                module.weight.normal_(std=0.3)
            elif isinstance(module, torch.nn.BatchNorm2d):
                module.weight.fill_(1)
        for name, weight in model.named_parameters():
            if re.search("expert|router|gate.weight", name) and weight.ndim > 1:
                weight.normal_(std=WIDTH**-0.5)


def _processors(task, model, folder):
    if task == "ctc":
        letters = ["<pad>", "<s>", "</s>", "<unk>", "|"]
        letters += map(chr, range(256, 256 + tiny.VOCABULARY - len(letters)))
        (folder / "vocab.json").write_text(json.dumps({c: at for at, c in enumerate(letters)}))
        return _feature_extractor(model), tf.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    if task == "speech-to-text":
        return _feature_extractor(model), tiny.tokenizer(types=False)
    if model.main_input_name == "pixel_values":
        side = getattr(model.config, "image_size", SIDE)
        height, width = (side, side) if isinstance(side, int) else side
        return (tf.ViTImageProcessorPil(size={"height": height, "width": width}),)
    return (tiny.tokenizer(types=getattr(model.config, "type_vocab_size", 0) > 1),)


def _feature_extractor(model):
    kind = tf.FEATURE_EXTRACTOR_MAPPING[type(model.config)]
    return kind(chunk_length=1) if kind is tf.WhisperFeatureExtractor else kind()


def _run_once(task, model, processor):
    """Raises unless PyTorch gives finite logits, so that no fault of a config is qualify's."""
    ids = torch.tensor([[2, 10, 11, 12, 13, 14, 15, 3]])
    if task in ("ctc", "speech-to-text"):
        rate = processor.sampling_rate
        inputs = processor(torch.randn(rate).numpy(), sampling_rate=rate, return_tensors="pt")
    elif model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.randn(1, 3, processor.size.height, processor.size.width)}
    else:
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if task in ("speech-to-text", "text2text-generation"):
        inputs["decoder_input_ids"] = ids
    with torch.no_grad():
        first_output = model(**inputs)[0]
    if not first_output.isfinite().all():
        raise ValueError("PyTorch's logits are not finite")
