"""Faulty exports and their healthy twins. Each builder takes a checkpoint and writes a file."""

from dataclasses import dataclass

import onnx
import torch
import transformers as tf
from exporting import audio_example, edit, export, load, logits, text_example, with_external_data
from tiny import VOCABULARY, WINDOW, tokenizer

_TASKS = {
    "masked": {"task": "hidden-state", "options": {"layer": -3}},
    "vit": {"task": "image-classification"},
    "uncropped": {"task": "image-classification"},
    "detr": {"task": "object-detection"},
    "segformer": {"task": "semantic-segmentation"},
    "dinov2": {"task": "image-embedding"},
    "reader": {"task": "question-answering"},
    "group-norm": {"task": "ctc", "axes": {"batch": [1, 4], "time": [105, 16000]}},
    "layer-norm": {"task": "ctc", "axes": {"batch": [1, 4], "time": [105, 16000]}},
}
_STATES = {"hidden_states": {0: "batch", 1: "sequence"}}


@dataclass
class Item:
    checkpoint: str
    build: object
    phrases: tuple  # What the failure must say. Empty for a healthy export.

    def entry(self, checkpoints, folder):
        self.build(checkpoints[self.checkpoint], folder / "model.onnx")
        task = _TASKS.get(self.checkpoint, {"task": "text-classification"})
        return {"checkpoint": checkpoints[self.checkpoint], "onnx": folder / "model.onnx"} | task


CATALOGUE = {}


def item(checkpoint, *phrases):
    def register(build):
        CATALOGUE[build.__name__] = Item(checkpoint, build, phrases)
        return build

    return register


def text(checkpoint, path, forward=logits, model=None, **options):
    model = model or load(checkpoint)
    example = text_example(types=model.config.model_type == "bert")
    return export(path, model, example, forward, **options)


def audio(checkpoint, path, forward=logits, model=None, axes=None):
    model = model or load(checkpoint, "ForCTC")
    example = audio_example(mask=model.config.feat_extract_norm == "layer")
    axes = axes or {0: "batch", 1: "time"}
    return export(path, model, example, forward, {"logits": {0: "batch", 1: "frames"}}, axes)


def wrong_when(condition):
    """A forward pass that is 2% off wherever `condition(batch, length)` holds."""

    def forward(model, **inputs):
        batch, length = torch._shape_as_tensor(next(iter(inputs.values())))
        return logits(model, **inputs) * (1 + 0.02 * condition(batch, length).float())

    return forward


def changed(name, change):
    return lambda model, **inputs: logits(model, **inputs | {name: change(inputs[name])})


def nudged(checkpoint, name, rows=slice(None), kind="ForSequenceClassification"):
    model = load(checkpoint, kind)
    weight = model.get_parameter(name).data
    weight[rows] += torch.randn_like(weight[rows]) * weight.std() * 0.5
    return model


# Healthy.


@item("modernbert")
def eager(checkpoint, path):
    return text(checkpoint, path)


@item("modernbert")
def sdpa(checkpoint, path):
    text(checkpoint, path, model=load(checkpoint, attention="sdpa"))


@item("bert")
def dynamo(checkpoint, path):
    text(checkpoint, path, dynamo=True)


@item("modernbert")
def opset_14(checkpoint, path):
    text(checkpoint, path, opset_version=14)


@item("modernbert")
def external_data(checkpoint, path):
    return with_external_data(eager(checkpoint, path))


@item("bert")
def reordered_int32_inputs_and_other_names(checkpoint, path):
    example = {name: tensor.int() for name, tensor in reversed(text_example(types=True).items())}
    export(path, load(checkpoint), example, outputs={"scores": {0: "n"}}, axes={0: "n", 1: "len"})


@item("modernbert")
def unused_token_types(checkpoint, path):
    spare = onnx.helper.make_tensor_value_info("token_type_ids", 7, ["batch", "sequence"])
    edit(eager(checkpoint, path), lambda model: model.graph.input.append(spare))


@item("masked")
def other_values_at_padded_positions(checkpoint, path):
    def forward(model, **inputs):
        states = model(**inputs, output_hidden_states=True).hidden_states[-3]
        return states.masked_fill(inputs["attention_mask"][..., None] == 0, float("nan"))

    text(checkpoint, path, forward, load(checkpoint, ""), outputs=_STATES)


@item("left")
def left_padding(checkpoint, path):
    eager(checkpoint, path)


@item("modernbert")
def own_tokenizer(checkpoint, path):
    tokenizer(types=False).save_pretrained(eager(checkpoint, path).parent)


@item("group-norm")
def audio_with_group_norm(checkpoint, path):
    return audio(checkpoint, path)


@item("layer-norm")
def audio_with_a_mask(checkpoint, path):
    audio(checkpoint, path)


@item("group-norm")
def audio_with_one_name_for_samples_and_frames(checkpoint, path):
    def rename(model):
        model.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "time"

    edit(audio(checkpoint, path), rename)


# Shapes.


@item("modernbert", "fixed at 12", "Got: 2 Expected: 12", "sequence 12 passes")
def frozen_length(checkpoint, path):
    return text(checkpoint, path, axes={0: "batch"})


@item("modernbert", "fixed at 2", "batch 2 passes")
def frozen_batch(checkpoint, path):
    text(checkpoint, path, axes={1: "sequence"})


@item("modernbert", "Reshape node", "sequence 12 passes", "frozen")
def length_frozen_inside(checkpoint, path):
    text(checkpoint, path, changed("input_ids", lambda ids: ids.reshape(ids.shape[0], 12)))


@item("modernbert", "fails from sequence 301; 300 passes", "frozen")
def wrong_above_a_length(checkpoint, path):
    text(checkpoint, path, wrong_when(lambda batch, length: length > 300))


@item("modernbert", "fails at sequence 37; 36 and 38 pass")
def wrong_at_a_multiple(checkpoint, path):
    text(checkpoint, path, wrong_when(lambda batch, length: length % 37 == 0))


@item("modernbert", "fails at sequence 2; sequence 3 passes")
def wrong_at_the_shortest(checkpoint, path):
    text(checkpoint, path, wrong_when(lambda batch, length: length == 2))


@item("modernbert", "fails at batch 7; 6 and 8 pass")
def wrong_at_one_batch_size(checkpoint, path):
    text(checkpoint, path, wrong_when(lambda batch, length: batch == 7))


@item("modernbert", "attention window", "model.layers.1.attn")
def window_lost(checkpoint, path):
    text(checkpoint, path, model=load(checkpoint, local_attention=4096))


@item("modernbert", "window")
def window_off_by_one(checkpoint, path):
    text(checkpoint, path, model=load(checkpoint, local_attention=WINDOW + 2))


@item("bert", "fails from sequence 129; 128 passes", "crashed")
def short_position_table(checkpoint, path):
    model = load(checkpoint)
    table = model.bert.embeddings.position_embeddings
    table.weight = torch.nn.Parameter(table.weight[:128].clone())
    text(checkpoint, path, model=model)


@item("modernbert", "declared as ['batch', 'sequence']")
def false_declared_shape(checkpoint, path):
    def declare(model):
        model.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "sequence"

    edit(eager(checkpoint, path), declare)


@item("group-norm", "fixed at 3000")
def audio_frozen_length(checkpoint, path):
    audio(checkpoint, path, axes={0: "batch"})


@item("group-norm", "fails from time 9001; 9000 passes")
def audio_wrong_above_a_length(checkpoint, path):
    audio(checkpoint, path, wrong_when(lambda batch, length: length > 9000))


@item("group-norm", "fails at time")
def audio_wrong_at_a_multiple(checkpoint, path):
    audio(checkpoint, path, wrong_when(lambda batch, length: length % 1024 == 0))


# Rows and masks.


@item("modernbert", "attention mask is ignored", "passes without padding", "against a limit of")
def mask_ignored(checkpoint, path):
    return text(checkpoint, path, changed("attention_mask", torch.ones_like))


@item("modernbert", "passes without padding", "sequence 257; 256 passes")
def mask_ignored_at_long_lengths(checkpoint, path):
    def drop(mask):
        length = torch._shape_as_tensor(mask)[1]
        return torch.where((length > 256) & (length < 500), 1, mask)

    text(checkpoint, path, changed("attention_mask", drop))


@item("modernbert", "no input 'attention_mask'")
def mask_pruned(checkpoint, path):
    export(path, load(checkpoint), {"input_ids": text_example()["input_ids"]})


def _pooled(pool):
    def forward(model, **inputs):
        states = model.model(**inputs).last_hidden_state
        return model.classifier(model.head(pool(states, inputs["attention_mask"][..., None])))

    return forward


@item("modernbert", "pooling counts it")
def pooling_counts_padding(checkpoint, path):
    text(checkpoint, path, _pooled(lambda states, mask: states.mean(1)))


@item("left", "pads on the left")
def assumes_right_padding(checkpoint, path):
    def pool(states, mask):
        leading = (torch.ones_like(mask).cumsum(1) <= mask.sum(1, keepdim=True)) * mask
        return (states * leading).sum(1) / leading.sum(1).clamp(min=1)

    text(checkpoint, path, _pooled(pool))


@item("modernbert", "not finite", "nothing to attend to")
def nan_under_heavy_padding(checkpoint, path):
    def make_infinite(model):
        for attribute in (
            a for node in model.graph.node for a in node.attribute if a.t.data_type == 1
        ):
            value = onnx.numpy_helper.to_array(attribute.t).copy()
            value[value < -1e30] = float("-inf")
            attribute.t.CopyFrom(onnx.numpy_helper.from_array(value))

    edit(eager(checkpoint, path), make_infinite)


@item("modernbert", "fails from batch 2; 1 passes", "rows affect each other")
def rows_leak(checkpoint, path):
    def forward(model, **inputs):
        own = logits(model, **inputs)
        return 0.98 * own + 0.02 * own.mean(0, keepdim=True)

    text(checkpoint, path, forward)


@item("group-norm", "differs from PyTorch")
def audio_normalised_across_the_batch(checkpoint, path):
    def forward(model, input_values):
        own = logits(model, input_values=input_values)
        return own * own.abs().mean() / own.abs().mean((1, 2), keepdim=True)

    audio(checkpoint, path, forward)


@item("layer-norm", "attention mask is ignored")
def audio_mask_ignored(checkpoint, path):
    audio(checkpoint, path, changed("attention_mask", torch.ones_like))


# Inputs.


@item("modernbert", "the token table is right")
def highest_ids_clamped(checkpoint, path):
    text(checkpoint, path, changed("input_ids", lambda ids: ids.clamp(max=VOCABULARY - 4)))


@item("bert", "attention_mask and token_type_ids are swapped")
def inputs_swapped(checkpoint, path):
    text(checkpoint, path, input_names=["input_ids", "token_type_ids", "attention_mask"])


@item("bert", "no input 'token_type_ids'")
def token_types_dropped(checkpoint, path):
    export(path, load(checkpoint), text_example())


@item("bert", "token_type_ids are ignored")
def token_types_ignored(checkpoint, path):
    text(checkpoint, path, changed("token_type_ids", lambda types: types * 0))


@item("modernbert", "attention_mask is float32")
def float_mask(checkpoint, path):
    example = text_example()
    export(path, load(checkpoint), example | {"attention_mask": example["attention_mask"].float()})


# Weights.


@item("modernbert", "module classifier is the first to differ", "fresh head")
def fresh_head(checkpoint, path):
    text(checkpoint, path, model=nudged(checkpoint, "classifier.weight"))


@item("bert", "module bert.encoder.layer.1.intermediate.dense is the first to differ")
def stale_layer(checkpoint, path):
    text(
        checkpoint, path, model=nudged(checkpoint, "bert.encoder.layer.1.intermediate.dense.weight")
    )


@item("group-norm", "module wav2vec2.encoder.layers.1.feed_forward.output_dense is the first")
def audio_stale_layer(checkpoint, path):
    name = "wav2vec2.encoder.layers.1.feed_forward.output_dense.weight"
    audio(checkpoint, path, model=nudged(checkpoint, name, kind="ForCTC"))


@item("modernbert", "labels are permuted", "decision changed")
def permuted_labels(checkpoint, path):
    text(checkpoint, path, lambda model, **inputs: logits(model, **inputs)[:, [1, 2, 0]])


@item("masked", "the wrong layer")
def wrong_layer(checkpoint, path):
    def forward(model, **inputs):
        return model(**inputs, output_hidden_states=True).hidden_states[-2]

    text(checkpoint, path, forward, load(checkpoint, ""), outputs=_STATES)


_TABLE = "model.embeddings.tok_embeddings.weight"


@item("modernbert", "embeddings differ", "module model.embeddings.tok_embeddings is the first")
def stale_rare_token(checkpoint, path):
    text(checkpoint, path, model=nudged(checkpoint, _TABLE, 1777))


@item("bert", "embeddings differ")
def stale_rare_token_in_a_fused_graph(checkpoint, path):
    def fuse(model):
        norm = next(node for node in model.graph.node if node.op_type == "LayerNormalization")
        tables = [
            f"model.bert.embeddings.{kind}_embeddings.weight"
            for kind in ("word", "position", "token_type")
        ]
        inputs = ["input_ids", "token_type_ids", *tables, *norm.input[1:]]
        options = {"domain": "com.microsoft", "epsilon": 1e-12}
        outputs = [norm.output[0], "mask_index"]
        norm.CopyFrom(onnx.helper.make_node("EmbedLayerNormalization", inputs, outputs, **options))
        model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
        gather = next(node for node in model.graph.node if tables[0] in node.input)
        gather.input[0] = "unused"
        unused = onnx.numpy_helper.from_array(torch.zeros(VOCABULARY, 1).numpy(), "unused")
        model.graph.initializer.append(unused)

    stale = nudged(checkpoint, "bert.embeddings.word_embeddings.weight", 1777)
    example = {name: tensor.int() for name, tensor in text_example(types=True).items()}
    edit(export(path, stale, example), fuse)


@item("modernbert", "embeddings differ")
def stale_added_token(checkpoint, path):
    text(checkpoint, path, model=nudged(checkpoint, _TABLE, VOCABULARY - 1))


# Modes.


@item("bert", "training mode")
def dropout_active(checkpoint, path):
    training = torch.onnx.TrainingMode.TRAINING
    text(
        checkpoint,
        path,
        model=load(checkpoint).train(),
        training=training,
        do_constant_folding=False,
    )


def _after_logits(nodes, **constants):
    def change(model):
        model.graph.node[-1].output[0] = "plain"
        model.graph.node.extend(onnx.helper.make_node(*node) for node in nodes)
        for name, value in constants.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(value.numpy(), name))

    return change


@item("modernbert", "training mode", "only after onnxruntime has optimised it")
def dropout_that_the_optimiser_hides(checkpoint, path):
    nodes = [
        ("Dropout", ["plain", "p", "on"], ["dropped"]),
        ("Mul", ["dropped", "one"], ["logits"]),
    ]
    values = {"p": torch.tensor(0.5), "on": torch.tensor(True), "one": torch.ones(3)}
    edit(eager(checkpoint, path), _after_logits(nodes, **values))


@item("modernbert", "not deterministic", "changes between runs")
def noise_between_runs(checkpoint, path):
    def forward(model, **inputs):
        own = logits(model, **inputs)
        return own + 0.05 * torch.rand_like(own)

    text(checkpoint, path, forward)


# Values.


@item("group-norm", "not finite", "'silence' content")
def nan_on_silence(checkpoint, path):
    def rescaled(values):
        peak = values.abs().amax(1, keepdim=True)
        return values / peak * peak

    audio(checkpoint, path, changed("input_values", rescaled))


@item("layer-norm", "'constant' content")
def wrong_on_constant_input(checkpoint, path):
    def flat_is_silent(values):
        flat = values.amax(1, keepdim=True) == values.amin(1, keepdim=True)
        return values * ~flat

    audio(checkpoint, path, changed("input_values", flat_is_silent))


@item("group-norm", "'loud' content", "clips")
def clipped_at_extreme_gain(checkpoint, path):
    audio(checkpoint, path, changed("input_values", lambda values: values.clamp(-500, 500)))


# Files.


@item("modernbert", "applies a softmax to logits")
def softmax_added(checkpoint, path):
    text(checkpoint, path, lambda model, **inputs: logits(model, **inputs).softmax(-1))


@item("bert", "intermediate_act_fn is the first to differ", "has no weights")
def other_activation(checkpoint, path):
    text(checkpoint, path, model=load(checkpoint, hidden_act="relu"))


@item("modernbert", "weights.bin is missing")
def data_missing(checkpoint, path):
    external_data(checkpoint, path).with_name("weights.bin").unlink()


@item("modernbert", "weights.bin is cut short")
def data_truncated(checkpoint, path):
    data = external_data(checkpoint, path).with_name("weights.bin")
    data.write_bytes(data.read_bytes()[:-100])


@item("modernbert", "points outside the model's folder")
def data_outside(checkpoint, path):
    def relocate(model):
        for entry in (e for tensor in model.graph.initializer for e in tensor.external_data):
            if entry.key == "location":
                entry.value = "../weights.bin"

    external_data(checkpoint, path).with_name("weights.bin").rename(path.parents[1] / "weights.bin")
    edit(path, relocate)


@item("modernbert", "onnx.checker rejects", "cannot load")
def unknown_operator(checkpoint, path):
    edit(eager(checkpoint, path), _after_logits([("Frobnicate", ["plain"], ["logits"])]))


@item("modernbert", "the saved tokenizer gives")
def tokenizer_keeps_case(checkpoint, path):
    tokenizer(types=False, do_lower_case=False).save_pretrained(eager(checkpoint, path).parent)


@item("modernbert", "cuts texts at 16 tokens")
def tokenizer_cuts_short(checkpoint, path):
    saved = tokenizer(types=False)
    saved.model_max_length = 16
    saved.save_pretrained(eager(checkpoint, path).parent)


@item("modernbert", "labels are permuted", "calls class 0")
def labels_permuted_in_the_saved_config(checkpoint, path):
    config = tf.AutoConfig.from_pretrained(checkpoint)
    config.id2label = dict(enumerate(reversed(config.id2label.values())))
    config.save_pretrained(eager(checkpoint, path).parent)


@item("group-norm", "its do_normalize is False")
def processor_does_not_normalise(checkpoint, path):
    tf.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(audio(checkpoint, path).parent)


# Pictures and answers.

_PICTURES = {0: "batch", 2: "height", 3: "width"}


def picture(checkpoint, path, kind, forward=logits, example=None, axes=None, **options):
    example = {"pixel_values": torch.randn(2, 3, 32, 32) if example is None else example}
    return export(
        path, load(checkpoint, kind), example, forward, axes=axes or {0: "batch"}, **options
    )


def detector(
    checkpoint, path, change=lambda scores, boxes: (scores, boxes), mask=lambda mask: mask
):
    def forward(model, pixel_values, pixel_mask):
        found = model(pixel_values, mask(pixel_mask))
        return change(found.logits, found.pred_boxes)

    example = {
        "pixel_values": torch.randn(2, 3, 48, 64),
        "pixel_mask": torch.ones(2, 48, 64).long(),
    }
    outputs = {"logits": {0: "batch"}, "pred_boxes": {0: "batch"}}
    axes = {"pixel_values": _PICTURES, "pixel_mask": dict(enumerate(_PICTURES.values()))} | outputs
    model = load(checkpoint, "ForObjectDetection")
    return export(path, model, example, forward, outputs, dynamic_axes=axes)


def segmenter(checkpoint, path, change=lambda scores: scores):
    def forward(model, **inputs):
        return change(logits(model, **inputs))

    return picture(checkpoint, path, "ForSemanticSegmentation", forward, torch.randn(2, 3, 64, 64))


def reader(checkpoint, path, order=1):
    outputs = dict.fromkeys(("start_logits", "end_logits"), _STATES["hidden_states"])
    model = load(checkpoint, "ForQuestionAnswering")
    return text(
        checkpoint,
        path,
        lambda model, **inputs: model(**inputs)[:2][::order],
        model,
        outputs=outputs,
    )


@item("detr")
def queries_in_another_order(checkpoint, path):
    detector(checkpoint, path, lambda *outputs: tuple(output.flip(1) for output in outputs))


@item("segformer")
def plain_segmenter(checkpoint, path):
    segmenter(checkpoint, path)


@item("dinov2")
def pooled_picture(checkpoint, path):
    picture(checkpoint, path, "", lambda model, **inputs: model(**inputs).pooler_output)


@item("reader")
def plain_reader(checkpoint, path):
    reader(checkpoint, path)


@item("uncropped")
def pictures_of_any_size(checkpoint, path):
    picture(checkpoint, path, "ForImageClassification", axes=_PICTURES)


@item("uncropped", "fixed at 32", "write axes = { height = [32, 32] }")
def landscapes_only(checkpoint, path):
    picture(checkpoint, path, "ForImageClassification", axes={0: "batch", 3: "width"})


@item("detr", "pred_boxes")
def boxes_transposed(checkpoint, path):
    detector(checkpoint, path, lambda scores, boxes: (scores, boxes[..., [1, 0, 3, 2]]))


@item("detr", "differs from PyTorch")
def boxes_and_classes_in_different_orders(checkpoint, path):
    detector(checkpoint, path, lambda scores, boxes: (scores, boxes.flip(1)))


@item("detr", "passes without padding")
def pixel_mask_ignored(checkpoint, path):
    detector(checkpoint, path, mask=lambda mask: mask * 0 + 1)


@item("segformer", "decision changed")
def mask_mirrored(checkpoint, path):
    segmenter(checkpoint, path, lambda scores: scores.flip(3))


@item("segformer", 'write options = { activation = "softmax", temperature = 1.7 }')
def softmax_over_each_pixel(checkpoint, path):
    segmenter(checkpoint, path, lambda scores: (scores / 1.7).softmax(1))


@item("dinov2", "differs from PyTorch")
def mean_of_the_patches(checkpoint, path):
    picture(checkpoint, path, "", lambda model, **inputs: model(**inputs)[0].mean(1))


@item("reader", "decision changed", "tokens")
def start_and_end_swapped(checkpoint, path):
    reader(checkpoint, path, order=-1)


@item("vit", 'write options = { pixels = "uint8", channels_last = true }')
def camera_frames(checkpoint, path):
    def forward(model, pixel_values):
        return model(pixel_values.float().permute(0, 3, 1, 2) / 127.5 - 1).logits.softmax(-1)

    frames = torch.zeros(2, 32, 32, 3, dtype=torch.uint8)
    return picture(checkpoint, path, "ForImageClassification", forward, frames)


@item("vit", 'write options = { pixels = "0-1" }')
def normalisation_in_the_graph(checkpoint, path):
    return picture(
        checkpoint, path, "ForImageClassification", changed("pixel_values", lambda x: x * 2 - 1)
    )


# Wrong for a few percent of all inputs, at any shape.


@item("vit", "it takes this content")
def one_shade_in_the_corner(checkpoint, path):
    def forward(model, pixel_values):
        corner = pixel_values[:, 0, :1, 0]
        return logits(model, pixel_values=pixel_values) * (1 - 0.1 * ((corner + 0.5).abs() < 0.03))

    picture(checkpoint, path, "ForImageClassification", forward)


@item("bert", "differs from PyTorch")
def one_checksum_in_forty(checkpoint, path):
    def forward(model, **inputs):
        checksum = (inputs["input_ids"] * inputs["attention_mask"]).sum(1, keepdim=True)
        return logits(model, **inputs) * (1 + 0.1 * (checksum % 40 == 17))

    text(checkpoint, path, forward)


@item("layer-norm", "differs from PyTorch")
def loud_first_sample_flips_the_sign(checkpoint, path):
    def forward(model, **inputs):
        first = inputs["input_values"][:, :1, None]
        return logits(model, **inputs) * (1 - 2 * ((first > 1.6) & (first < 2.4)))

    audio(checkpoint, path, forward)
