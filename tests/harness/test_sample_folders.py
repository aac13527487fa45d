"""Folders and lists of recordings, pictures and texts, as data sets lay them out."""

import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from qualify.config.entry import Entry
from qualify.config.samples import read_samples
from qualify.errors import Unjudged
from qualify.tasks._shared.images import read_picture


def read(root, files, /, path="d", form="file", task="my:Task", **keys):
    """Each sample's label, by its text or its path. `files` are written below d/."""
    for name, text in files.items():
        (root / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "d" / name).write_text(text)
    entry = Entry(name="m", file=root / "models.toml", task=task, samples={"path": path, **keys})
    used = read_samples(entry, form=form).used
    return {str(s.value).removeprefix(f"{root}/d/"): s.label for s in used}


@pytest.mark.parametrize(
    ("files", "path", "wanted"),
    [
        ({"8/12/8-12-0.flac": "", "8/12/8-12.trans.txt": "8-12-1 NO\n8-12-0 GO ON"}, "d", "GO ON"),
        ({"dr1/SA1.WAV": "", "dr1/SA1.TXT": "0 46797 She had it"}, "d", "She had it"),
        ({"x/a.png": "", "metadata.csv": "file_name,label\nx/a.png,cat"}, "d", "cat"),
        ({"x/a.png": "", "x/metadata.jsonl": '{"file_name": "a.png", "label": 3}'}, "d", "3"),
        (
            {"a.wav": "", "m.json": '{"audio_filepath": "a.wav", "text": "hi"}\n' * 2},
            "d/m.json",
            "hi",
        ),
        ({"x/a.png": "", "list.txt": "x\\a.png"}, "d/list.txt", None),
        ({"x/a.png": "", "list.json": '["x/a.png"]'}, "d/list.json", None),
        ({"mask/a.png": ""}, "d", "mask"),
    ],
)
def test_file_gets_its_label(tmp_path, files, path, wanted):
    assert read(tmp_path, files, path) == {next(iter(files)): wanted}


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ({"images/a.png": "", "masks/a.png": ""}, "d", "holds masks/a.png.*files = "),
        ({"x/JPEGImages/a.jpg": "", "x/other/a.png": ""}, "d", "holds x/other/a.png"),
        ({"a.png": "", "a_mask.png": ""}, "d", "holds a_mask.png"),
        ({"a.png": "", "labels.csv": "image,label"}, "d", "holds labels.csv"),
        ({"list.txt": "gone.png"}, "d/list.txt", "row 1 names no file"),
        ({"m.jsonl": '{"clip": "a.wav", "text": "hi"}'}, "d/m.jsonl", "row 1 names no file"),
        ({"a.wav": "", "m.jsonl": '{"audio": "a.wav", "offset": 2}'}, "d/m.jsonl", "`offset`"),
    ],
)
def test_unclear_layout_stops(tmp_path, files, path, message):
    with pytest.raises(Unjudged, match=f"models.m.samples: {path} .*{message}"):
        read(tmp_path, files, path)


def test_files_chooses_the_inputs(tmp_path):
    files = {"images/a.png": "", "masks/a.png": ""}
    assert list(read(tmp_path, files, files="images/*")) == ["images/a.png"]


def test_folder_of_texts(tmp_path):
    files = {"neg/1.txt": "bad\nfilm\n", "pos/1.TXT": "good", "pos/2.txt": " "}
    assert read(tmp_path, files, form="text") == {"bad\nfilm": "neg", "good": "pos"}


def test_links_are_followed_once(tmp_path):
    read(tmp_path, {"cat/a.png": ""})
    shutil.copytree(tmp_path / "d/cat", tmp_path / "elsewhere")
    (tmp_path / "d/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "d/cat/loop").symlink_to(tmp_path / "d")
    assert read(tmp_path, {}) == {"cat/a.png": "cat", "dog/a.png": "dog"}
    shutil.rmtree(tmp_path / "elsewhere")
    with pytest.raises(Unjudged, match="holds dog, a link to nothing"):
        read(tmp_path, {})


def test_choice_of_files_is_the_same_wherever_the_folder_lies(tmp_path):
    files = {f"c/{at}.png": "" for at in range(40)}
    assert read(tmp_path / "a", files, limit=4) == read(tmp_path / "b", files, limit=4)
    entry = Entry(name="m", file=tmp_path / "a/models.toml", samples="d/")
    assert read_samples(entry, form="file").used[0].place == "d/c/0.png"


def save_deep(path, white, colour):
    """Pillow writes no 16-bit colour."""
    pixels = np.full(3 if colour else 1, white, ">u2").tobytes()
    header = struct.pack(">IIBBBBB", 1, 1, 16, 2 * colour, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(b"\0" + pixels), b"IEND")
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize("bits", [10, 12, 14])
def test_few_bits_in_a_deep_picture_stop_the_reading(tmp_path, bits, colour):
    save_deep(tmp_path / "a.png", 65535, colour)
    assert read(tmp_path, {}, ".", task="image-classification")
    assert read_picture(tmp_path / "a.png", "L").getextrema() == (255, 255)
    save_deep(tmp_path / "a.png", 2**bits - 1, colour)
    with pytest.raises(Unjudged, match=r"samples: a\.png .*white is 65535"):
        read(tmp_path, {}, ".", task="image-classification")


@pytest.mark.parametrize(("task", "name"), [("ctc", "a.wav"), ("image-embedding", "a.png")])
def test_broken_file_stops_the_reading(tmp_path, task, name):
    with pytest.raises(Unjudged, match=f"d/{name} cannot be read as a") as caught:
        read(tmp_path, {name: "not media"}, task=task)
    assert str(tmp_path) not in str(caught.value)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("ink", [0, 255])
def test_ink_on_a_transparent_ground_shows(tmp_path, mode, ink):
    picture = Image.fromarray(np.array([[[ink] * 3 + [255], [ink] * 3 + [0]]], np.uint8))
    picture.convert(mode).save(tmp_path / "a.png")
    assert np.asarray(read_picture(tmp_path / "a.png", "L")).tolist() == [[ink, 255 - ink]]
