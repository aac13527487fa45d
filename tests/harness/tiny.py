"""Tiny checkpoints with the real architectures, built on the spot."""

import json
import re
import runpy

import torch
import transformers as tf
from project import REPOSITORY

from qualify.tasks._shared.text import sentences

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
VOCABULARY = 3000
POSITIONS = 320
WINDOW = 32
TAGS = dict(enumerate(["B-PER", "B-LOC", "O", "B-ORG"]))


def tokenizer(types=True, **options):
    words = sorted(set(re.findall(r"[a-z0-9]+|[.,!?]", " ".join(sentences()).lower())))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ok", "word", *words]
    tokens += [f"rare{number}" for number in range(VOCABULARY - len(tokens) - 1)]
    names = ["input_ids", *["token_type_ids"] * types, "attention_mask"]
    vocab = {token: at for at, token in enumerate(tokens)}
    result = tf.BertTokenizer(vocab=vocab, model_input_names=names, **options)
    result.add_tokens(["<sensor>"])
    return result


def _bert(kind, layers=2, **options):
    config = tf.BertConfig(
        vocab_size=VOCABULARY,
        max_position_embeddings=POSITIONS,
        num_hidden_layers=layers,
        **SIZES,
        **options,
    )
    return kind(config)


def _modernbert():
    special = {"pad": 0, "cls": 2, "bos": 2, "sep": 3, "eos": 3}
    config = tf.ModernBertConfig(
        vocab_size=VOCABULARY,
        max_position_embeddings=POSITIONS,
        num_hidden_layers=3,
        local_attention=WINDOW,
        classifier_pooling="mean",
        id2label=dict(enumerate(["red", "green", "blue"])),
        **{f"{role}_token_id": token for role, token in special.items()},
        **SIZES,
    )
    return tf.ModernBertForSequenceClassification(config)


def _large_activations():
    """Like the real ModernBERT: its residual stream fits FP16, and the squares do not."""
    model = _modernbert()
    model.model.layers[1].mlp.Wo.weight.data *= 1e6
    return model, tokenizer(types=False)


def _wav2vec2(folder, norm):
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAONIHS"]
    (folder / "vocab.json").write_text(
        json.dumps({letter: at for at, letter in enumerate(letters)})
    )
    config = tf.Wav2Vec2Config(
        vocab_size=len(letters),
        num_hidden_layers=2,
        conv_dim=(16, 16, 16),
        conv_kernel=(10, 8, 4),
        conv_stride=(5, 4, 4),
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm=norm,
        do_stable_layer_norm=norm == "layer",
        **SIZES,
    )
    extractor = tf.Wav2Vec2FeatureExtractor(return_attention_mask=norm == "layer")
    return tf.Wav2Vec2ForCTC(config), extractor, tf.Wav2Vec2CTCTokenizer(folder / "vocab.json")


def _splade(live_terms):
    model = _bert(tf.BertForMaskedLM)
    if live_terms is not None:
        model.cls.predictions.bias.data.fill_(-50)
        model.cls.predictions.bias.data[100 : 100 + live_terms] = 3
    return model, tokenizer()


def _t5_encoder():
    config = tf.T5Config(
        vocab_size=VOCABULARY, d_model=32, d_kv=16, d_ff=64, num_layers=2, num_heads=2
    )
    return tf.T5EncoderModel(config)


def _sentence(folder, encoder):
    steps = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in steps
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    return encoder, tokenizer()


def _vit():
    config = tf.ViTConfig(image_size=32, patch_size=8, num_hidden_layers=1, num_labels=5, **SIZES)
    processor = tf.ViTImageProcessorPil(size={"height": 32, "width": 32})
    return tf.ViTForImageClassification(config), processor


def _resnet(kind=tf.ResNetConfig, **options):
    return kind(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", **options
    )


def _detr():
    stacks = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in stacks.items()}
    backbone = _resnet(out_features=["stage2"])
    config = tf.DetrConfig(
        backbone_config=backbone, d_model=32, num_queries=12, num_labels=4, **sizes
    )
    model = tf.DetrForObjectDetection(config)
    for name, weight in model.named_parameters():  # As it starts, every query gives one answer.
        if weight.ndim == 2:
            torch.nn.init.normal_(
                weight, std=1 if "query" in name else 0.6 if "class" in name else 0.25
            )
    return model, tf.DetrImageProcessorPil(size={"shortest_edge": 48, "longest_edge": 80})


def _segformer():
    config = tf.SegformerConfig(
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[8, 16],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=16,
        num_labels=4,
        initializer_range=0.2,
    )
    processor = tf.SegformerImageProcessorPil(size={"height": 64, "width": 64})
    return tf.SegformerForSemanticSegmentation(config), processor


def _dinov2():
    config = tf.Dinov2Config(image_size=32, patch_size=8, num_hidden_layers=1, **SIZES)
    return tf.Dinov2Model(config), _vit()[1]


def _uncropped():
    """Its processor keeps a picture's proportions."""
    processor = tf.BitImageProcessorPil(size={"shortest_edge": 32}, do_center_crop=False)
    return tf.ResNetForImageClassification(_resnet(num_labels=5)), processor


def _laya(folder):
    encoder = folder.with_name(f"{folder.name}-encoder")
    for part in (_modernbert().model, tokenizer(types=False)):
        part.save_pretrained(encoder)
    script = runpy.run_path(REPOSITORY / "scripts/make_laya_checkpoint.py")
    script["make_checkpoint"](folder, str(encoder))
    return ()


_SPECIAL = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}


def _gpt2():
    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": POSITIONS}
    config = tf.GPT2Config(vocab_size=VOCABULARY, initializer_range=0.2, **sizes, **_SPECIAL)
    return tf.GPT2LMHeadModel(config), tokenizer(types=False)


def _mistral():
    keys = {"num_key_value_heads": 1, "num_hidden_layers": 2, "sliding_window": 8}
    config = tf.MistralConfig(
        vocab_size=VOCABULARY, initializer_range=0.2, **keys, **SIZES, **_SPECIAL
    )
    return tf.MistralForCausalLM(config), tokenizer(types=False)


def _t5():
    config = _t5_encoder().config.to_dict() | _SPECIAL | {"decoder_start_token_id": 0}
    config |= {"is_encoder_decoder": True, "use_cache": True}
    return tf.T5ForConditionalGeneration(tf.T5Config(**config)), tokenizer(types=False)


def _whisper():
    stacks = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in stacks.items()}
    sizes |= {"d_model": 32, "max_source_positions": 50, "max_target_positions": 40}
    config = tf.WhisperConfig(
        vocab_size=VOCABULARY, decoder_start_token_id=2, init_std=0.2, **sizes, **_SPECIAL
    )
    model = tf.WhisperForConditionalGeneration(config)
    settings = {"no_timestamps_token_id": 4, "suppress_tokens": list(range(7, 1500))}
    model.generation_config = tf.GenerationConfig(decoder_start_token_id=2, **settings, **_SPECIAL)
    return model, tf.WhisperFeatureExtractor(chunk_length=1), tokenizer(types=False)


_CLASSIFIER = tf.BertForSequenceClassification
_KINDS = {
    "modernbert": lambda _: (_modernbert(), tokenizer(types=False)),
    "large-activations": lambda _: _large_activations(),
    "bert": lambda _: (_bert(_CLASSIFIER, num_labels=3), tokenizer()),
    "left": lambda _: (_modernbert(), tokenizer(types=False, padding_side="left")),
    "reranker": lambda _: (_bert(_CLASSIFIER, num_labels=1), tokenizer()),
    "tagger": lambda _: (_bert(tf.BertForTokenClassification, id2label=TAGS), tokenizer()),
    "masked": lambda _: (_bert(tf.BertForMaskedLM, layers=4), tokenizer()),
    "splade": lambda _: _splade(None),
    "splade-0": lambda _: _splade(0),
    "splade-1": lambda _: _splade(1),
    "sentence": lambda folder: _sentence(folder, _bert(tf.BertModel)),
    "sentence-t5": lambda folder: _sentence(folder, _t5_encoder()),
    "group-norm": lambda folder: _wav2vec2(folder, "group"),
    "layer-norm": lambda folder: _wav2vec2(folder, "layer"),
    "vit": lambda _: _vit(),
    "uncropped": lambda _: _uncropped(),
    "detr": lambda _: _detr(),
    "segformer": lambda _: _segformer(),
    "dinov2": lambda _: _dinov2(),
    "reader": lambda _: (_bert(tf.BertForQuestionAnswering, initializer_range=0.1), tokenizer()),
    "laya": _laya,
    "gpt2": lambda _: _gpt2(),
    "mistral": lambda _: _mistral(),
    "t5": lambda _: _t5(),
    "whisper": lambda _: _whisper(),
}


class Checkpoints:
    """`checkpoints["bert"]` is that checkpoint's folder, built when first asked for."""

    def __init__(self, root, seed=0):
        self.root, self.seed = root, seed

    def __getitem__(self, kind):
        folder = self.root / kind
        if not folder.exists():
            folder.mkdir(parents=True)
            torch.manual_seed(self.seed)
            for part in _KINDS[kind](folder):
                part.save_pretrained(folder)
        return folder
