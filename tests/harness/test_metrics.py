"""Each metric against an independent figure, and each form of labels from file to verdict."""

import contextlib
import io
import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import judge
from PIL import Image
from project import SMALL
from sklearn import metrics as sk

from qualify.cli.main import main
from qualify.config.annotations import Truth
from qualify.config.entry import Entry
from qualify.config.samples import Sample
from qualify.errors import Unjudged
from qualify.metrics import built_in
from qualify.metrics.entity_f1 import entities
from qualify.portable.answers import _mask, packed, unpacked
from qualify.reference.answer_kinds import kind_named
from qualify.tasks._shared.images import make_picture
from qualify.tasks._shared.text import sentences

METRICS = built_in()
seeds = given(seed=st.integers(0, 10_000))
few = settings(max_examples=8)


def figure(name, labels, answers):
    metric = METRICS[name]
    return metric.figure(json.loads(json.dumps(list(map(metric.score_sample, labels, answers)))))


@few
@seeds
def test_macro_f1(seed):
    labels, answers = np.random.default_rng(seed).choice(list("abcd"), (2, 30))
    hits = [
        (2 * sum((labels == c) & (answers == c)), sum(labels == c) + sum(answers == c))
        for c in "abcd"
    ]
    wanted = np.mean([both / each for both, each in hits if each])
    assert figure("macro_f1", labels.tolist(), answers.tolist()) == pytest.approx(wanted)
    assert figure("macro_f1", [["a"], [], ["a"]], [["a"], ["a"], []]) == 0.5


def test_entity_f1():
    assert entities(["B-A", "I-A", "B-A", "O", "I-B", "I-B", "I-A", "S-A", "B-B", "E-B"]) == {
        *(("A", 0, 1), ("A", 2, 2), ("B", 4, 5), ("A", 6, 6), ("A", 7, 7), ("B", 8, 9))
    }
    labels = [["O", "B-ORG", "I-ORG", "O"], ["B-PER", "I-PER", "B-LOC"]]
    answers = [["B-ORG", "I-ORG", "I-ORG", "O"], ["B-PER", "I-PER", "O"]]
    assert figure("entity_f1", labels, answers) == pytest.approx(2 * 1 / (3 + 2))


@pytest.mark.parametrize(
    ("label", "answer", "wanted"),
    [
        (["The Denver Broncos"], "denver broncos.", 1),
        (["in 1066", "autumn of 1066"], "late autumn 1066", 2 / 3),
        (["one one two"], "one two two two", 4 / 7),
        (["Paris"], "", 0),
        ([], "", 1),
        ([], "Paris", 0),
    ],
)
def test_answer_f1(label, answer, wanted):
    assert figure("answer_f1", [label], [answer]) == pytest.approx(wanted)


@given(st.lists(st.lists(st.sampled_from("ab"), min_size=1, max_size=6), min_size=2, max_size=2))
def test_error_rates(texts):
    def distance(first, second):
        if not (first and second):
            return len(first) + len(second)
        swapped = distance(first[1:], second[1:]) + (first[0] != second[0])
        return min(swapped, distance(first[1:], second) + 1, distance(first, second[1:]) + 1)

    wanted = distance(*texts) / len(texts[0])
    for name, between in (("wer", " "), ("cer", "")):
        label, answer = (between.join(text) for text in texts)
        assert figure(name, [f"{label.upper()}."], [answer]) == pytest.approx(wanted)


@few
@seeds
def test_regression_and_miou(seed):
    rng = np.random.default_rng(seed)
    sides = rng.normal(size=(2, 9, 3))
    assert figure("mae", *sides) == pytest.approx(sk.mean_absolute_error(*sides))
    assert figure("rmse", *sides) == pytest.approx(sk.mean_squared_error(*sides) ** 0.5)
    labels, answers = rng.choice([0, 1, 4, 255], (3, 5, 7)), rng.choice([0, 1, 2], (3, 5, 7))
    wanted = sk.jaccard_score(labels[labels != 255], answers[labels != 255], average="macro")
    assert figure("miou", map(packed, labels), map(packed, answers)) == pytest.approx(wanted)


@few
@seeds
def test_mask_is_stretched_as_pytorch_does(seed):
    scores = torch.randn(1, 4, 6, 9, generator=torch.Generator().manual_seed(seed))
    wanted = torch.nn.functional.interpolate(scores, (70, 13), mode="bilinear")[0].argmax(0)
    got = unpacked(_mask(scores[0].permute(1, 2, 0).numpy(), {"size": (70, 13)}, 0))
    assert (got == wanted.numpy()).mean() > 0.995


@few
@seeds
def test_map_is_pycocotools_own(seed):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    rng = np.random.default_rng(seed)
    boxes, kinds = rng.uniform(20, 90, (6, 4, 4)), rng.integers(3, size=(6, 4))
    places = [(image, at) for image in range(6) for at in range(4)]
    truth = [
        {"id": n + 1, "image_id": i, "category_id": int(kinds[i, at]), "bbox": [*boxes[i, at]]}
        | {"area": boxes[i, at, 2:].prod(), "iscrowd": int(n % 9 == 8)}
        for n, (i, at) in enumerate(places)
    ]
    found = [
        own | {"bbox": [*own["bbox"] + rng.normal(0, 4, 4)], "score": round(rng.random(), 5)}
        for own in truth[3:] * 2
    ]
    coco = COCO()
    coco.dataset = {"images": [{"id": n} for n in range(6)], "annotations": truth, "info": {}}
    coco.dataset["categories"] = [{"id": n} for n in range(3)]
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
        evaluator = COCOeval(coco, coco.loadRes([own | {"iscrowd": 0} for own in found]), "bbox")
        evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()

    def ours(items, image):
        return [
            {"label": str(own["category_id"]), "box": [x, y, x + width, y + height]}
            | ({"score": own["score"]} if "score" in own else {"crowd": own["iscrowd"]})
            for own in items
            for x, y, width, height in [own["bbox"]]
            if own["image_id"] == image
        ]

    sides = ([ours(items, image) for image in range(6)] for items in (truth, found))
    assert figure("map", *sides) == pytest.approx(evaluator.stats[0])


def test_paired_test_tells_a_fall_from_chance():
    rng, mae = np.random.default_rng(0), METRICS["mae"]
    before = rng.uniform(1, 9, 60)
    chances = [mae.chance_of_fall([*before], [*before + rng.normal(0, 0.3, 60)]) for _ in range(20)]
    assert sum(chance < 0.05 for chance in chances) <= 3
    assert mae.chance_of_fall([*before], [*before + rng.normal(0.2, 0.3, 60)]) < 0.01
    assert mae.chance_of_fall([*before], [*before - 0.1]) == 1


def pictures(root, count=6):
    rng = np.random.default_rng(0)
    (root / "images").mkdir()
    for at in range(count):
        image = Image.fromarray(make_picture("natural", 50 + 9 * at, 120 - 7 * at, rng))
        image.save(root / f"images/{at}.png")
        yield at, image


def detector(root, folder, yolo=False):
    """Its labels are what transformers' own post-processing finds."""
    model = tf.AutoModelForObjectDetection.from_pretrained(folder)
    processor = tf.AutoImageProcessor.from_pretrained(folder)
    names = [{"id": n + 7, "name": name} for n, name in model.config.id2label.items()]
    coco = {"images": [], "annotations": [], "categories": names}
    (root / "labels").mkdir()
    for at, image in pictures(root):
        outputs = model(**processor(image, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0.001, [image.size[::-1]])
        coco["images"].append({"id": at, "file_name": f"{at}.png"})
        for kind, (x, y, right, bottom) in zip(found["labels"].tolist(), found["boxes"].tolist()):
            box = [x, y, right - x, bottom - y]
            coco["annotations"].append({"image_id": at, "category_id": kind + 7, "bbox": box})
            shares = np.divide([(x + right) / 2, (y + bottom) / 2, *box[2:]], image.size * 2)
            with (root / f"labels/{at}.txt").open("a") as file:
                print(kind, *shares, file=file)
    (root / "instances.json").write_text(json.dumps(coco))
    samples = {"path": "images", "annotations": "labels" if yolo else "instances.json"}
    return {"task": "object-detection", "samples": samples, "min_map": 0.99}


def segmenter(root, folder):
    model = tf.AutoModelForSemanticSegmentation.from_pretrained(folder)
    processor = tf.AutoImageProcessor.from_pretrained(folder)
    (root / "masks").mkdir()
    for at, image in pictures(root):
        outputs = model(**processor(image, return_tensors="pt"))
        (mask,) = processor.post_process_semantic_segmentation(outputs, [image.size[::-1]])
        mask[:9] = 255
        Image.fromarray(mask.numpy().astype(np.uint8)).save(root / f"masks/{at}.png")
    samples = {"path": "images", "masks": "masks"}
    return {"task": "semantic-segmentation", "samples": samples, "min_miou": 0.99}


def tagger(root, folder, conll=False):
    model = tf.AutoModelForTokenClassification.from_pretrained(folder)
    tokenizer, rows = tf.AutoTokenizer.from_pretrained(folder), []
    for words in (line.split()[:7] for line in sentences()[:8]):
        tokens = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        tags = model(**tokens).logits[0].argmax(-1).tolist()
        firsts = [tags[tokens.word_ids().index(at)] for at in range(len(words))]
        rows.append({"tokens": words, "ner_tags": firsts})
    tag = model.config.id2label
    lines = ("".join(f"{w} X {tag[n]}\n" for w, n in zip(*row.values())) for row in rows)
    name = "dev.conll" if conll else "dev.jsonl"
    (root / name).write_text("\n".join(lines if conll else map(json.dumps, rows)))
    return {"task": "token-classification", "samples": name, "min_f1": 1, "axes": SMALL}


def reader(root, folder):
    model = tf.AutoModelForQuestionAnswering.from_pretrained(folder)
    tokenizer, paragraphs = tf.AutoTokenizer.from_pretrained(folder), []
    for passage in (" ".join(line.split()[:9]) for line in sentences()[:8]):
        tokens = tokenizer("Who?", passage, return_tensors="pt")
        starts, ends = (side[0] for side in model(**tokens).to_tuple())
        inside = [at for at, side in enumerate(tokens.sequence_ids()) if side == 1]
        spans = [(first, last) for first in inside for last in inside if first <= last]
        first, last = map(
            tokens.token_to_chars, max(spans, key=lambda s: starts[s[0]] + ends[s[1]])
        )
        answers = [{"text": "something else"}, {"text": passage[first.start : last.end]}]
        paragraphs.append(
            {"context": passage, "qas": [{"id": "", "question": "Who?", "answers": answers}]}
        )
    (root / "dev.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    return {"task": "question-answering", "samples": "dev.json", "min_f1": 0.85, "axes": SMALL}


def regression(root, folder):
    model = tf.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer, texts = tf.AutoTokenizer.from_pretrained(folder), ["ok", "word", "the word", "a"]
    scores = (model(**tokenizer(text, return_tensors="pt")).logits.item() + 0.5 for text in texts)
    (root / "dev.csv").write_text("\n".join(["text,label", *map("{},{}".format, texts, scores)]))
    (root / "scores.py").write_text(
        "def bias(labels, answers): return sum(a[0] - b[0] for a, b in zip(labels, answers)) / 4"
    )
    keys = {"max_mae": 0.501, "max_rmse": 0.501, "metric": "scores:bias", "min_metric": 0.499}
    return {"task": "text-classification", "samples": "dev.csv", "axes": SMALL} | keys


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "labelled", "title"),
    [
        ("tagger", tagger, "entity F1"),
        slow("tagger", lambda *given: tagger(*given, conll=True), "entity F1"),
        slow("detr", detector, "mAP"),
        slow("detr", lambda *given: detector(*given, yolo=True), "mAP"),
        slow("segformer", segmenter, "mIoU"),
        slow("reader", reader, "answer F1"),
        slow("reranker", regression, "MAE"),
    ],
)
def test_labels_from_file_to_the_engines_figure(
    tmp_path, checkpoints, capsys, kind, labelled, title
):
    with torch.no_grad():
        keys = labelled(tmp_path, checkpoints[kind])
    found = judge(tmp_path, checkpoint=checkpoints[kind], **keys)
    assert found.verdict == "qualified", found.told
    subprocess.run([sys.executable, found.bundle / "replay.pyz", "--provider", "cpu"], check=True)
    assert main(["verify", str(found.bundle)]) == 0
    (line,) = (
        line for line in capsys.readouterr().out.split("\n") if f"{title} on the device" in line
    )
    assert line.split(": ")[1].split()[0] == line.split()[-1].rstrip(")")
    assert f"{title} on the device" in (found.bundle / "report.html").read_text()


@pytest.mark.slow
def test_gate_and_baseline_reject_a_worse_model(tmp_path, checkpoints):
    with torch.no_grad():
        keys = tagger(tmp_path, good := checkpoints["tagger"])
    judge(tmp_path, checkpoint=good, **keys).bundle.rename(tmp_path / "release")
    model = tf.AutoModelForTokenClassification.from_pretrained(good)
    model.classifier.weight.data = model.classifier.weight.roll(1, 0)
    model.save_pretrained(tmp_path / "worse")
    worse = {"checkpoint": "worse", "tokenizer": good, "baseline": "release"}
    found = judge(tmp_path, explain=True, **keys, **worse)
    assert found.verdict == "rejected" and "dev.jsonl, row" in found.told
    assert "Entity F1 is 0.0% on 8 samples; `min_f1` is 100.0%" in found.told
    assert "Entity F1 fell from 100.0% to 0.0% on 8 shared samples" in found.told


@pytest.mark.parametrize(
    ("names", "labels", "wanted"),
    [
        ("ab", ["1, 0", "0, 1"], ["a", "b"]),
        ("ab", ["0, 1", "1"], ["ab", "b"]),
        ("abc", ["[1 0 1]", "False, True, False"], ["ac", "b"]),
        ("a", ["0", "1"], ["", "a"]),
    ],
)
def test_a_flag_for_each_class_is_told_from_class_numbers(tmp_path, names, labels, wanted):
    entry = Entry(name="m", file=tmp_path / "models.toml", samples={"path": "dev.csv"})
    samples = [Sample("text", label) for label in labels]
    read = kind_named("classes")(entry, SimpleNamespace(tokenizer=tmp_path), names, samples)
    assert ["".join(read.label_of(sample)) for sample in samples] == wanted


def test_entities_need_the_tag_that_means_none(tmp_path):
    entry = Entry(name="m", file=tmp_path / "models.toml", samples={"path": "dev.conll"})
    sample = Sample("a word", truth=Truth("tags", ["0", "1"]))
    names = ["LABEL_0", "LABEL_1"]
    with pytest.raises(Unjudged, match="none of the model's is called O"):
        kind_named("tags")(entry, SimpleNamespace(tokenizer=tmp_path), names, [sample]).label_of(
            sample
        )


def test_own_metric_must_say_which_way_is_worse(project):
    entry = {"checkpoint": "x", "task": "text-classification", "metric": "scores:mse"}
    assert "nothing says which way is worse" in project.models({"m": entry}).pytest().stdout


BOX = {"image_id": 0, "category_id": 0, "bbox": [0, 0, 9, 9]}
COCO_FILE = {"images": [{"id": 0, "file_name": "0.png"}], "annotations": [BOX]}
COCO_FILE["categories"] = [{"id": 0, "name": "unicorn"}]


@pytest.mark.parametrize(
    ("kind", "file", "text", "keys", "phrase"),
    [
        (
            "tagger",
            "d.jsonl",
            '{"tokens": ["a"], "ner_tags": ["B-X"]}',
            {"min_f1": 0},
            "row 1 has the label 'B-X'",
        ),
        (
            "tagger",
            "d.jsonl",
            '{"tokens": ["a"], "ner_tags": [0, 1]}',
            {"min_f1": 0},
            "row 1 has 1 tokens and 2 tags",
        ),
        ("tagger", "d.txt", "a word", {"min_f1": 0}, "No sample has a label for it"),
        (
            "reranker",
            "d.csv",
            "text,label\nok,1\nword,high",
            {"max_mae": 1},
            "row 3 has a label that is no number",
        ),
        ("detr", "a.json", json.dumps(COCO_FILE), {"min_map": 0}, "0.png has the label 'unicorn'"),
        ("detr", "a.json", json.dumps(COCO_FILE).replace("9", "NaN"), {"min_map": 0}, "the box"),
        ("detr", "a/0.txt", "0 5 5 9 9", {"min_map": 0}, "0.txt, whose line 1 is not a class"),
        ("segformer", "a/0.png", np.full((50, 120), 9), {"min_miou": 0}, "has class 9 in 0.png"),
        ("segformer", "a/0.png", np.zeros((8, 8)), {"min_miou": 0}, "at its picture's size"),
    ],
    ids=range(9),
)
def test_labels_that_do_not_fit_stop_before_the_model_loads(
    tmp_path, checkpoints, monkeypatch, kind, file, text, keys, phrase
):
    tasks = {"tagger": "token-classification", "reranker": "text-classification"}
    tasks |= {"detr": "object-detection", "segformer": "semantic-segmentation"}
    (tmp_path / file).parent.mkdir(exist_ok=True)
    if isinstance(text, str):
        (tmp_path / file).write_text(text)
    else:
        Image.fromarray(text.astype(np.uint8)).save(tmp_path / file)
    samples = file
    if file.startswith("a"):
        list(pictures(tmp_path, 1))
        samples = {
            "path": "images",
            "annotations" if kind == "detr" else "masks": file.split("/")[0],
        }
    monkeypatch.setattr("qualify.reference.model.load", None)
    found = judge(tmp_path, checkpoint=checkpoints[kind], task=tasks[kind], samples=samples, **keys)
    assert found.verdict == "incomplete" and phrase in found.told, found.told
