"""Label files as people keep them. Each reads right, or stops the run with its cause."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from qualify.config.entry import Entry
from qualify.config.samples import every_sample
from qualify.errors import Unjudged
from qualify.portable.answers import unpacked
from qualify.reference.answer_kinds import kind_named

NAMES = ["bolt", "nut"]
NUT = [{"label": "nut", "box": [10, 20, 30, 40]}]
YOLO_NUT = "1 0.2 0.6 0.2 0.4"


def read(root, files, kind, names=NAMES, form="file", **keys):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (root / name).write_text(content, encoding="utf-8")
        else:
            Image.fromarray(np.asarray(content, np.uint8)).save(root / name)
    entry = Entry(name="m", file=root / "models.toml", task="mine:Task", samples=keys)
    samples = list(every_sample(entry, form))
    labels = kind_named(kind)(entry, SimpleNamespace(tokenizer=root), names, samples)
    return list(map(labels.label_of, samples))


def boxes(root, files, pictures=("0.png",), names=NAMES, **keys):
    blank = {f"images/{name}": np.zeros((50, 100, 3)) for name in pictures}
    keys = {"path": "images", "annotations": "labels"} | keys
    return [
        [{"label": own["label"], "box": np.round(own["box"], 6).tolist()} for own in objects]
        for objects in read(root, blank | files, "objects", names, **keys)
    ]


def coco(*names, scale=1, size=(50, 100), box=(10, 20, 20, 20)):
    sides = {"height": size[0] * scale, "width": size[1] * scale}
    images = [{"id": at, "file_name": name} | sides for at, name in enumerate(names)]
    objects = [{"image_id": 0, "category_id": 7, "bbox": [edge * scale for edge in box]}]
    categories = [{"id": 7, "name": "nut"}]
    return json.dumps({"images": images, "annotations": objects, "categories": categories})


def voc(scale=1):
    edges = zip(("xmin", "ymin", "xmax", "ymax"), NUT[0]["box"])
    box = "".join(f"<{name}>{edge * scale}</{name}>" for name, edge in edges)
    size = f"<size><width>{100 * scale}</width><height>{50 * scale}</height></size>"
    part = "<part><name>thread</name><bndbox><xmin>1</xmin></bndbox></part>"
    nut = f"<object>{part}<name>nut</name><bndbox>{box}</bndbox></object>"
    return f"<annotation>{size}{nut}</annotation>"


BOXES = {
    "voc": {"labels/0.xml": voc()},
    "voc of larger pictures": {"labels/0.xml": voc(3)},
    "the folder around coco": {"labels/all.json": coco("0.png"), "labels/README.txt": "Hello"},
    "coco of larger pictures": {"labels/all.json": coco("0.png", scale=2)},
    "label studio": {"labels/result.json": coco("/data/upload/1/0.png")},
    "windows": {"labels/result.json": coco("images\\0.png")},
    "yolo": {"labels/0.txt": YOLO_NUT, "labels/notes.json": "{}"},
    "yolo with the suffix": {"labels/0.png.txt": YOLO_NUT},
    "classes.txt": {"labels/0.txt": f"0{YOLO_NUT[1:]}", "labels/classes.txt": "nut\nbolt\n"},
    "a named yaml": {"labels/0.txt": f"0{YOLO_NUT[1:]}", "a.yml": "names: [nut]", "b.yml": "{"},
    "data.yaml": {"labels/0.txt": f"0{YOLO_NUT[1:]}", "data.yaml": "names: {0: nut, 1: no}"},
}


@pytest.mark.parametrize("files", BOXES.values(), ids=BOXES)
def test_boxes_read_right(tmp_path, files):
    assert boxes(tmp_path, files) == [NUT]


UNCLEAR = {
    "no labels for these pictures": {"labels/0.csv": "nut,1,2,3,4"},
    "gives no picture an object": {"labels/0.txt": ""},
    "annotation_format": {"labels/0.txt": YOLO_NUT, "labels/0.xml": voc()},
    "holds 2 JSON files": {"labels/train.json": coco("0.png"), "labels/val.json": coco("0.png")},
    "twice": {"labels/0.txt": YOLO_NUT, "labels/0.png.txt": YOLO_NUT},
    "cropped, turned or stretched": {"labels/all.json": coco("0.png", size=(100, 100))},
    "a box outside": {"labels/all.json": coco("0.png", size=(0, 0), box=(200, 9, 9, 9))},
    "in shares": {"labels/all.json": coco("0.png", box=(0.1, 0.1, 0.2, 0.2))},
    "not Pascal VOC": {"labels/0.xml": voc()[:-9]},
    "the label 'screw'": {"labels/0.txt": YOLO_NUT, "labels/classes.txt": "bolt\nscrew"},
    "has only 1": {"labels/0.txt": YOLO_NUT, "labels/classes.txt": "bolt"},
}


@pytest.mark.parametrize(("cause", "files"), UNCLEAR.items(), ids=UNCLEAR)
def test_unclear_boxes_stop_the_run(tmp_path, cause, files):
    with pytest.raises(Unjudged, match=cause):
        boxes(tmp_path, files)


def test_the_key_that_an_error_names_settles_it(tmp_path):
    assert boxes(tmp_path, UNCLEAR["annotation_format"], annotation_format="voc") == [NUT]
    screws = {"annotation_format": "yolo", "classes": ["bolt", "screw"]}
    assert boxes(tmp_path, UNCLEAR["the label 'screw'"], **screws) == [NUT]


def test_one_folder_may_hold_both_images_and_labels(tmp_path):
    files = {"valid/images/0.png": np.zeros((50, 100, 3)), "valid/labels/0.txt": YOLO_NUT}
    assert boxes(tmp_path, files, (), path="valid", annotations="valid") == [NUT]


def test_one_name_in_two_folders(tmp_path):
    pictures = ("day/0.png", "night/0.png")
    with pytest.raises(Unjudged, match=r"both day/0\.png and night/0\.png"):
        boxes(tmp_path, {"labels/all.json": coco("0.png")}, pictures)
    listed = coco("night/0.png", "day/0.png")
    assert boxes(tmp_path, {"labels/all.json": listed}, pictures) == [[], NUT]


def test_a_misnamed_file_is_not_a_picture_without_objects(tmp_path):
    files = {"labels/0.txt": YOLO_NUT, "labels/1_jpg.txt": YOLO_NUT}
    assert boxes(tmp_path, files) == [NUT]
    with pytest.raises(Unjudged, match=r"1_jpg\.txt, which is not among the pictures"):
        boxes(tmp_path, files, ("0.png", "1.png"))


def test_names_need_a_model_that_has_names(tmp_path):
    with pytest.raises(Unjudged, match="classes have no names"):
        boxes(tmp_path, BOXES["voc"], names=[])
    assert boxes(tmp_path, BOXES["voc"], names=[], classes=NAMES)[0][0]["label"] == "1"


@pytest.mark.parametrize("names", [NAMES, ["crack"], []])
def test_black_and_white_masks_need_their_classes(tmp_path, names):
    files = {"images/0.png": np.zeros((1, 3, 3)), "masks/0.png": [[0, 255, 255]]}
    keys = {"path": "images", "masks": "masks"}
    with pytest.raises(Unjudged, match=r"(?s)only 0 and 255.*classes = \[0, 255\]"):
        read(tmp_path, files, "mask", names, **keys)
    (mask,) = read(tmp_path, files, "mask", names, classes=[0, 255], **keys)
    assert unpacked(mask).tolist() == [[0, 1, 1]]
    with pytest.raises(Unjudged, match="has the value 9"):
        read(tmp_path, {"masks/0.png": [[0, 9, 255]]}, "mask", names, classes=[0, 255], **keys)


def test_an_empty_transcript_is_a_label(tmp_path):
    rows = [{"text": "a", "label": "hello"}, {"text": "b", "label": ""}, {"text": "c"}]
    files = {"dev.jsonl": "\n".join(map(json.dumps, rows))}
    assert read(tmp_path, files, "text", [], "text", path="dev.jsonl") == ["hello", "", None]


@pytest.mark.parametrize(
    ("cell", "wanted"),
    [
        ("", []),
        ("1066", ["1066"]),
        ("[1]", ["[1]"]),
        ("{'text': ['Paris', 'in Paris'], 'answer_start': [3, 0]}", ["Paris", "in Paris"]),
        ('[{""text"": ""Paris""}]', ["Paris"]),
        ("{'text': [], 'answer_start': []}", []),
        ("{'text': array(['Paris'], dtype=object)}", None),
        ("['Paris' 'in Paris']", None),
    ],
)
def test_answers_in_a_table(tmp_path, cell, wanted):
    files = {"dev.csv": f'question,context,answers\nWhere?,Here.,"{cell}"'}
    if wanted is None:
        with pytest.raises(Unjudged, match="printed array"):
            read(tmp_path, files, "span", [], "text", path="dev.csv")
    else:
        assert read(tmp_path, files, "span", [], "text", path="dev.csv") == [wanted]


TAGS = ["O", "B-PER", "I-PER"]
CONLL = {
    "an index": "1\tAda\tB-PER\n2\tran\tO",
    "an empty second column": "1 Ada B-PER O\n2 ran O O",
    "phrases first": "-DOCSTART- -X- O O\n\nAda NNP B-NP B-PER\nran VBD B-VP O",
    "word classes last": "Ada B-PER PROPN\nran O VERB",
    "comments": "# id 12\n# text = Ada ran\nAda B-PER\n# O",
}


def tags(root, text, **keys):
    return read(root, {"dev.conll": text}, "tags", TAGS, "text", path="dev.conll", **keys)


@pytest.mark.parametrize("text", CONLL.values(), ids=CONLL)
def test_conll_columns(tmp_path, text):
    assert tags(tmp_path, text) == [["B-PER", "O"]]
    entry = Entry(name="m", file=tmp_path / "models.toml", samples={"path": "dev.conll"})
    assert next(every_sample(entry, "text")).truth.words[0] == "Ada"


def test_two_columns_of_tags_need_their_names(tmp_path):
    text = "Ada B-PER O\nran O B-PER"
    with pytest.raises(Unjudged, match=r'columns = \["tokens", "tags", "other"\]'):
        tags(tmp_path, text)
    assert tags(tmp_path, text, columns=["tokens", "other", "tags"]) == [["O", "B-PER"]]


def test_bioes_labels_fit_a_bio_model(tmp_path):
    assert tags(tmp_path, "Ada S-PER\nBo B-PER\nLee E-per") == [["S-PER", "B-PER", "E-PER"]]
    with pytest.raises(Unjudged, match="has the label 'S-LOC'"):
        tags(tmp_path, "Rome S-LOC")


def test_a_decimal_comma_is_called_by_its_name(tmp_path):
    (tmp_path / "dev.csv").write_text("text;label\nok;1,5")
    entry = Entry(name="m", file=tmp_path / "models.toml", samples={"path": "dev.csv"})
    (sample,) = every_sample(entry, "text")
    labels = kind_named("numbers")(entry, None, ["score"], [sample])
    with pytest.raises(Unjudged, match="decimal point"):
        labels.require_fit(sample, labels.label_of(sample), [0.0])


def test_summary_counts_what_was_read():
    wanted = "3 pictures with 2 objects: 2 nut; 1 of the pictures have none"
    assert kind_named("objects").summary([NUT, [], NUT], NAMES) == wanted
    mask = {"values": [0, 1, 255], "runs": [2, 1, 1]}
    assert (
        kind_named("mask").summary([mask], NAMES).endswith("50.0% bolt, 25.0% ignored, 25.0% nut")
    )


PICTURE = np.zeros((50, 100, 3))


@pytest.mark.parametrize(
    ("head", "folder", "label"),
    [
        ("val: images/val", "images/val", YOLO_NUT),
        ("path: set\nval: [images/val]", "set/images/val", YOLO_NUT),
        ("path: /content/on/another/machine\nval: images/val", "images/val", YOLO_NUT),
        ("val: ../valid/images", "valid/images", YOLO_NUT),
        ("val: images\ndownload: raise SystemExit", "images", "1 0.1 0.4 0.3 0.4 0.3 0.8"),
        ("val: images\nkpt_shape: [1, 3]", "images", f"{YOLO_NUT} 0.9 0.9 2"),
    ],
    ids=["plain", "path", "moved", "roboflow", "polygon", "pose"],
)
def test_data_yaml_as_teams_keep_it(tmp_path, head, folder, label):
    files = {"data.yaml": f"{head}\ntrain: absent\nnames: [bolt, nut]", f"{folder}/0.png": PICTURE}
    files[f"{folder.replace('images', 'labels')}/0.txt"] = label
    ((found,),) = read(tmp_path, files, "objects", path="data.yaml")
    assert (found["label"], np.round(found["box"]).tolist()) == ("nut", NUT[0]["box"])


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("train: images", "Choose a split"),
        ("val: elsewhere", "which is not there"),
        ("val: images", "has no labels for `val`"),
        ("val: [", "is not YAML"),
    ],
)
def test_data_yaml_that_cannot_be_followed_gives_the_cause(tmp_path, text, told):
    files = {"data.yaml": f"names: [bolt, nut]\n{text}", "images/0.png": PICTURE}
    with pytest.raises(Unjudged, match=told):
        read(tmp_path, files, "objects", path="data.yaml")


def test_suffix_of_data_yaml_may_be_in_capitals(tmp_path):
    files = {"DATA.YAML": "val: images\nnames: [bolt, nut]", "images/0.png": PICTURE}
    ((found,),) = read(tmp_path, files | {"labels/0.txt": YOLO_NUT}, "objects", path="DATA.YAML")
    assert found["label"] == "nut"
