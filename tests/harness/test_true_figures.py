"""A figure is the one that the library's own pipeline gives, on pictures that are not square."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import judge
from PIL import Image, ImageOps
from test_metrics import METRICS, figure, pictures

from qualify import Decision
from qualify.evidence import Figures, Texts
from qualify.metrics._texts import normalised
from qualify.portable.answers import _objects
from qualify.portable.runners.decoding import Decoding
from qualify.reference.placement import Placement
from qualify.tasks._shared.generation_settings import choosing
from qualify.tasks._shared.images import make_picture
from qualify.tasks.speech_to_text import SpeechToText


def placement_of(encode):
    def batch(case):
        return SimpleNamespace(inputs={"x": np.asarray(encode(Image.open(case.inputs[0])))[None]})

    return Placement(SimpleNamespace(batch=batch))


@settings(max_examples=10)
@given(height=st.integers(100, 500), width=st.integers(100, 500))
def test_resize_crop_and_padding_are_measured(height, width):
    def measured(encode):
        return placement_of(encode).window((height, width))

    short, long = sorted((height, width))
    assert measured(lambda picture: picture.resize((64, 48))) == (width, height, 0, 0)
    cropped = (short, short, (width - short) / 2, (height - short) / 2)
    assert measured(lambda own: ImageOps.fit(own, (128, 128))) == pytest.approx(cropped, abs=2)
    padded = measured(lambda own: ImageOps.pad(own, (320, 320), centering=(0, 0)))
    assert padded == pytest.approx((long, long, 0, 0), rel=0.01)

    def toned(picture):
        boxed = np.asarray(ImageOps.pad(picture, (320, 320), centering=(0, 0)), float) ** 1.5
        return (boxed - boxed.mean()) / boxed.std()

    assert measured(toned) == padded
    assert measured(lambda picture: picture.rotate(90, expand=True)) is None


def figures(found):
    assert found.verdict == "qualified", found.told
    return [own.onnx for own in found.evidence.last(Figures).metrics]


@pytest.mark.parametrize("turn", [1, pytest.param(6, marks=pytest.mark.slow)])
def test_raw_head_behind_a_letterbox(tmp_path, turn):
    """Its labels were drawn on the pictures as they are stored."""
    shutil.copy(Path(__file__).with_name("oracles.py"), tmp_path)
    (tmp_path / "images").mkdir()
    (tmp_path / "weights.pt").touch()
    coco = {"images": [], "annotations": []}
    coco["categories"] = [{"id": 0, "name": "green"}, {"id": 1, "name": "red"}]
    for at in range(4):
        picture, exif = Image.new("RGB", (192, 96 + 16 * at)), Image.Exif()
        for kind, (x, y, side) in enumerate([(8, 8, 64 + 4 * at), (100, 12, 72 + 2 * at)]):
            picture.paste(("lime", "red")[kind], (x, y, x + side, y + side))
            coco["annotations"].append(
                {"image_id": at, "category_id": kind, "bbox": [x, y, side, side]}
            )
        exif[0x0112] = turn
        picture.save(tmp_path / f"images/{at}.png", exif=exif)
        sides = dict(zip(("width", "height"), picture.size))
        coco["images"].append({"id": at, "file_name": f"{at}.png"} | sides)
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    samples = {"path": "images", "annotations": "coco.json"}
    keys = {"checkpoint": "weights.pt", "task": "oracles:Letterboxed", "samples": samples}
    found = judge(tmp_path, **keys, min_map=0.5)
    assert figures(found) == [1]
    page = (found.bundle / "report.html").read_text()
    assert "4 pictures with 8 objects: 4 green, 4 red" in page
    assert page.partition("The pictures that differ most")[0].count('class="box"') == 8


def test_a_query_may_be_an_object_of_several_classes():
    outputs = {"boxes": np.float32([[[0, 0, 9, 9]] * 2]), "scores": np.float32([[[0.9, 0.8]] * 2])}

    def kinds(**keys):
        return Decision.named("objects", **keys).reported(outputs, 0, 0.001).kind.tolist()

    assert kinds(nms_after=None, most=3) == [0, 0, 1]
    assert kinds(nms_after=None, activation="softmax") == kinds(nms=0.5) == [0, 0]
    assert kinds() == [0]


@pytest.mark.parametrize("box", [[0.25, 0.5, 0.5, 1], [16, 16, 32, 32]])
def test_boxes_are_shares_or_pixels_whatever_the_scores_are(box):
    keys = {"boxes": "pred[0:4]", "scores": "pred[4:]", "activation": "sigmoid"}
    context = {"placement": [200, 100, 0, 0], "input_size": [32, 64]}
    outputs = {"pred": np.float32([[[*box, 9, -30]]])}
    (found,) = _objects(Decision.named("objects", **keys), outputs, 0, context, [])
    assert found["box"] == [50, 50, 100, 100]


def with_processor(root, checkpoint, processor):
    shutil.copytree(checkpoint, root / "checkpoint")
    processor.save_pretrained(root / "checkpoint")
    return root / "checkpoint"


@pytest.mark.slow
@torch.no_grad()
def test_detector_whose_processor_pads(tmp_path, checkpoints):
    """The processor gives training its boxes as shares of the padded input."""
    sizes = {"size": {"max_height": 80, "max_width": 80}, "pad_size": {"height": 80, "width": 80}}
    processor = tf.DetrImageProcessorPil(**sizes)
    folder = with_processor(tmp_path, checkpoints["detr"], processor)
    model = tf.AutoModelForObjectDetection.from_pretrained(folder)
    (tmp_path / "labels").mkdir()
    for at, image in pictures(tmp_path):
        inputs = processor(image, return_tensors="pt")
        assert not inputs["pixel_mask"].all()
        live = inputs["pixel_mask"][0].nonzero().amax(0) + 1
        canvas = (80 / live * torch.tensor(image.size[::-1])).tolist()
        (found,) = processor.post_process_object_detection(model(**inputs), 0.001, [canvas])
        objects = "".join(
            f"<object><name>{model.config.id2label[kind]}</name><bndbox><xmin>{x}</xmin><ymin>{y}"
            f"</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
            for kind, (x, y, right, bottom) in zip(
                found["labels"].tolist(), found["boxes"].tolist()
            )
        )
        size = "<size><width>{}</width><height>{}</height></size>".format(*image.size)
        (tmp_path / f"labels/{at}.xml").write_text(f"<annotation>{size}{objects}</annotation>")
    samples = {"path": "images", "annotations": "labels"}
    found = judge(tmp_path, checkpoint=folder, task="object-detection", samples=samples)
    assert figures(found) == [1] and "has no recipe" not in found.caveats


@pytest.mark.slow
@torch.no_grad()
def test_segmenter_whose_processor_crops(tmp_path, checkpoints):
    sizes = {"size": {"shortest_edge": 64}, "crop_size": {"height": 64, "width": 64}}
    processor = tf.MobileNetV2ImageProcessorPil(**sizes)
    folder = with_processor(tmp_path, checkpoints["segformer"], processor)
    model = tf.AutoModelForSemanticSegmentation.from_pretrained(folder)
    (tmp_path / "masks").mkdir()
    (tmp_path / "images").mkdir()
    for at, size in enumerate([(256, 128), (128, 192)]):
        image = Image.fromarray(make_picture("natural", *size[::-1], np.random.default_rng(at)))
        image.save(tmp_path / f"images/{at}.png")
        outputs = model(**processor(image, return_tensors="pt"))
        (seen,) = processor.post_process_semantic_segmentation(outputs, [(128, 128)])
        mask = Image.fromarray(seen.numpy().astype(np.uint8))
        whole = Image.new("L", size, 1)
        whole.paste(mask, ((size[0] - 128) // 2, (size[1] - 128) // 2))
        whole.save(tmp_path / f"masks/{at}.png")
    samples = {"path": "images", "masks": "masks"}
    found = judge(tmp_path, checkpoint=folder, task="semantic-segmentation", samples=samples)
    assert figures(found)[0] > 0.999


def test_spelling_of_a_transcript_is_no_error():
    assert figure("wer", ["Mu\u0308ller\u2014and/or so"], ["müller and or so"]) == 0
    assert figure("wer", ["one two", ""], ["one two", "thank you"]) == 1
    whisper = normalised(METRICS["wer"], {"is_english": True, "spellings": {"colour": "color"}})
    assert whisper.score_sample(
        "MISTER SMITH HAS TWENTY FIVE COLOUR", "Mr. Smith has 25 color."
    ) == [0, 5]


TOKENS = st.integers(0, 5)
SETTINGS = {
    "repetition_penalty": st.sampled_from([0.7, 1.3]),
    "no_repeat_ngram_size": st.integers(1, 3),
    "min_new_tokens": st.integers(0, 4),
    "min_length": st.integers(0, 8),
    "bad_words_ids": st.lists(st.lists(TOKENS, min_size=2, max_size=3), min_size=1, max_size=3),
    "sequence_bias": st.just([[[2], -1.5], [[1, 3], 2.0]]),
    "forced_eos_token_id": st.just(0),
    "suppress_tokens": st.just([4]),
    "begin_suppress_tokens": st.just([1]),
}


@pytest.fixture(scope="module")
def decoder():
    torch.manual_seed(0)
    config = tf.GPT2Config(vocab_size=12, n_embd=8, n_layer=1, n_head=1, initializer_range=0.5)
    return tf.GPT2LMHeadModel(config).eval()


@settings(max_examples=40)
@given(st.fixed_dictionaries({}, optional=SETTINGS), st.lists(TOKENS, min_size=2, max_size=4))
def test_tokens_are_scored_as_generate_scores_them(decoder, chosen, prompt):
    config = tf.GenerationConfig(eos_token_id=0, pad_token_id=0, **chosen)
    decoder.generation_config = config
    told = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    ids = torch.tensor([prompt])
    made = decoder.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=5, **told)
    decoding = Decoding("ids", "", 5, **choosing(config, 12))
    for step, (logits, scores) in enumerate(zip(made.logits, made.scores)):
        so_far = made.sequences[0, : len(prompt) + step].tolist()
        ours = decoding.scores(logits[0].numpy(), step, so_far)
        np.testing.assert_allclose(ours, scores[0], atol=1e-5)


def with_settings(root, checkpoint, **chosen):
    shutil.copytree(checkpoint, root / "checkpoint")
    file = root / "checkpoint/generation_config.json"
    stored = json.loads(file.read_text()) | {"_from_model_config": False}
    file.write_text(json.dumps(stored | chosen))
    return root / "checkpoint"


@pytest.mark.slow
@pytest.mark.parametrize(
    "end", [{"max_new_tokens": 5}, {"max_length": 9, "forced_eos_token_id": 3}]
)
def test_error_rate_is_that_of_the_checkpoints_own_generate(tmp_path, checkpoints, end):
    chosen = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2} | end
    folder = with_settings(tmp_path, checkpoints["gpt2"], **chosen)
    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (tf.AutoModelForCausalLM, tf.AutoTokenizer)
    )
    with (tmp_path / "dev.jsonl").open("w") as file:
        for text in ("the word", "ok", "a word is ok"):
            ids = tokenizer(text, return_tensors="pt")["input_ids"]
            said = tokenizer.decode(model.generate(ids)[0, ids.shape[1] :], True)
            print(json.dumps({"text": text, "label": said}), file=file)
    axes = {"batch": [1, 3], "sequence": [1, 16], "steps": [1, 9]}
    keys = {"task": "text-generation", "samples": "dev.jsonl", "axes": axes, "max_wer": 0}
    found = judge(tmp_path, checkpoint=folder, **keys)
    assert figures(found)[0] == 0 and found.evidence.last(Texts).same == 3


def test_beam_search_stops_a_gate_until_greedy_is_accepted(tmp_path, checkpoints, monkeypatch):
    folder = with_settings(tmp_path, checkpoints["gpt2"], num_beams=4)
    (tmp_path / "dev.csv").write_text("text,label\nok,word")
    keys = {"checkpoint": folder, "task": "text-generation", "samples": "dev.csv", "max_wer": 9}
    monkeypatch.setattr("qualify.reference.reference.load", None)
    found = judge(tmp_path, **keys)
    assert found.verdict == "incomplete" and "sets num_beams" in found.told
    assert "num_beams" not in judge(tmp_path, **keys, options={"greedy": True}).told


IDS = {"lang_to_id": {"<|en|>": 7, "<|hi|>": 8}, "task_to_id": {"transcribe": 9, "translate": 10}}


@pytest.mark.parametrize(
    ("chosen", "options", "wanted"),
    [
        ({}, {}, [7, 9]),
        ({"language": "hindi"}, {}, [8, 9]),
        ({"language": "<|hi|>", "task": "translate"}, {}, [8, 10]),
        ({"forced_decoder_ids": [[1, 8], [2, 10]]}, {}, [8, 10]),
        ({"language": "hi"}, {"language": "en", "task": "translate"}, [7, 10]),
    ],
)
def test_whispers_language_and_task(tmp_path, checkpoints, chosen, options, wanted):
    folder = with_settings(tmp_path, checkpoints["whisper"], is_multilingual=True, **IDS, **chosen)
    task = SpeechToText(folder, options)
    task.load()
    assert task.preprocessing()["decoder_prompt"][1:3] == wanted
    assert task.transcript_normaliser()["is_english"] == (wanted != [8, 9])
