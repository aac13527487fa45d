"""Sample files, as people really save them."""

import csv
import io
import json
import re
import tomllib
import tracemalloc

import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet

from qualify.config.entry import Entry
from qualify.config.samples import Sample, every_sample, read_samples
from qualify.errors import Unjudged
from qualify.tasks._shared.images import read_picture

CLEAN = (Sample("good, très bon", "1"), Sample("bad", "0"))


def read(folder, name, data, form="text", **keys):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    samples = {"path": name, **keys}
    return read_samples(Entry(name="m", file=folder / "models.toml", samples=samples), form=form)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("s.csv", 'text,label\n"good, très bon",1\nbad,0'),
        ("s.csv", "\ufeffLABEL;Text\r\n\r\n1;good, très bon\r\n;\r\n0;bad\r\n"),
        ("s.csv", "sep=;\nReviews\ntext;label\ngood, très bon;1\nbad;0\n".encode("utf-16")),
        ("s.csv", ',text,label\n0,"good, très bon",1\n1,bad,0\n'),
        ("s.txt", 'text\tlabel\r\n"good, très bon"\t1\r\nbad\t0\r\n'.encode("utf-16")),
        ("s.json", '[{"text": "good, très bon", "label": 1}, {"text": "bad", "label": 0}]'),
        ("s.json", '{"text": "good, très bon", "label": 1}\n{"text": "bad", "label": 0}'),
        ("s.jl", '{"text": "good, très bon", "label": [1]}\n{"text": "bad", "label": ["0"]}'),
        ("s.csv", "text;label\ngood, très bon;['1']\nbad;[0]"),
        ("s.csv", '"text";"label"\n"good, très bon";1\nbad;0'.encode("utf-16-be")),
        ("s.TSV", "id\tsentence\tlabel\r1\tgood, très bon\t1\r2\tbad\t0\r"),
        ("s.jsonl", '{"Text": "good, très bon", "label": 1}\n\n{"text": "bad", "label": 0}\n'),
    ],
)
def test_reads_like_a_clean_file(tmp_path, name, data):
    assert read(tmp_path, name, data).used == CLEAN


def test_pairs_and_chosen_columns(tmp_path):
    assert read(tmp_path, "s.csv", "query,passage\na,b").used == (Sample(("a", "b")),)
    assert read(tmp_path, "s.csv", "body,stars\na,5", text="Body", label="stars").used == (
        Sample("a", "5"),
    )


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("s.csv", "text,label\ngood, very good,1", "line 2 has 3 fields"),
        ("s.csv", "text,sentence\na,b", "is ambiguous"),
        ("s.csv", "good,1\nbad,0", "has no header"),
        ("s.csv", 'text,label\n"good,1\nbad,0\n', "never closed"),
        ("s.csv", 'text\n"good\nbad\n', "never closed"),
        ("s.csv", "text,label,label\na,1,0", "two columns named 'label'"),
        ("s.yaml", "- text: good\n- text: bad", "format that is not read"),
        ("s.xml", "<rows><row>good</row></rows>", "format that is not read"),
        ("s.rtf", "{\\rtf1 good}", "format that is not read"),
        ("s.txt", "{\\rtf1\\ansi\ngood}", "other markup"),
        ("s.txt", '[\n "good",\n "bad"\n]', "other markup"),
        ("s.txt", "__label__pos good\n__label__neg bad", "looks like a table"),
        ("s.csv", "tokens,ner_tags\n\"['a', 'b']\",[0 1]", "row 2 holds a list"),
        ("s.jsonl", '{"text": {"en": "good"}}', "row 1 holds no text"),
        ("s.jsonl", '{"image": "a.png"}', "the task reads text"),
        ("s.csv", "utterance,intent\nplay music,command\nwhat time,question", "has no header"),
        ("s.csv", "what time is it,question\nplay,command", "has no header"),
        ("s.csv", "why,question\nplay,command\nhow,question", "has no header"),
        ("s.csv", "utterance,kind\nmessage mom,text\ncall mom,call\nstop,command", "has no header"),
        ("s.csv", "who won,question\ncall mom,call\nstop,command", "has no header"),
        ("s.csv", 'text,label\n"open,so so\nb,bad\n12",so so\nd,bad', "line 2 opens a quote"),
        ("s.txt", "utterance\tkind\nplay\tcommand\n", "has no header"),
        ("s.tsv", 'label\ttext\n1\t"open\n0\tb\n1\tsize 12"\n0\tc', "line 2 opens a quote"),
        ("s.csv", 'text,label\n"open,1\nb,0\nsize 12",1\nc,0', "line 2 opens a quote"),
        ("s.json", '{"text": {"0": "a"}}', "holds no array"),
        ("s.parquet", "text", "is not Parquet"),
        ("s.txt", "\n \n", "no samples"),
        ("s.txt", "a" * 1_000_001, "over 1,000,000 characters"),
        ("s.jsonl", '"a"\n{oops', "line 2 is not JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unclear_file_names_the_cause(tmp_path, name, data, message):
    with pytest.raises(Unjudged, match=f"models.m.samples: {name} .*{message}"):
        read(tmp_path, name, data)


@pytest.mark.parametrize(
    ("name", "data", "first"),
    [
        (
            "s.csv",
            'text,label\n"Hi, John\nlate, again\nThanks, Mary",neg\nfine,pos',
            "Hi, John\nlate",
        ),
        ("s.csv", "text,kind\nmessage mom,x\ntext,y", "message mom"),
        ("s.txt", "Text.\nMore.", "Text."),
        ("s.txt", "text,label\ngood,pos", "good"),
    ],
)
def test_text_that_only_looks_like_structure(tmp_path, name, data, first):
    assert read(tmp_path, name, data).used[0].value.startswith(first)


def test_parquet_and_what_is_skipped(tmp_path):
    columns = {"text": ["good, très bon", None, "bad"], "label": [1, 1, 0]}
    parquet.write_table(pyarrow.table(columns), stream := io.BytesIO())
    found = read(tmp_path, "s.parquet", stream.getvalue())
    assert found.used == CLEAN and str(found).endswith("the label is column 'label'; 1 skipped")


def test_media_files(tmp_path):
    def read_as_media(path):
        return read_samples(Entry(name="m", file=tmp_path / "m", samples=path), form="file")

    (tmp_path / "cat").mkdir()
    for name in ("a.jfif", "b.wav", "b.txt", "notes.md", ".DS_Store"):
        (tmp_path / "cat" / name).write_text("hi")
    found = read_as_media(".")
    assert [sample.label for sample in found.used] == ["cat", "hi"] and found.skipped == 1
    (tmp_path / "b.wav").touch()
    for header in ("file_name,transcription", "path,sentence"):
        (tmp_path / "s.csv").write_text(f"{header}\nb.wav,hello")
        assert read_as_media("s.csv").used == (Sample(tmp_path / "b.wav", "hello"),)
    (tmp_path / "cat/c.M4A").touch()
    with pytest.raises(Unjudged, match=r"cat/c\.M4A is in a format that is not read"):
        read_as_media("cat")


@pytest.mark.parametrize(
    ("kind", "white"), [("float32", 1), ("float32", 255), ("int32", 255), ("int32", 65535)]
)
def test_deep_tiff_reads_as_its_8_bit_twin(tmp_path, kind, white):
    clean = np.arange(256, dtype=np.uint8).reshape(16, 16)
    Image.fromarray((clean / 255 * white + 0.01 * (white > 1)).clip(0, white).astype(kind)).save(
        tmp_path / "a.tif"
    )
    assert np.array_equal(read_picture(tmp_path / "a.tif", "L"), clean)
    with pytest.raises(ValueError, match="run from -9"):
        read_picture(clean.astype(kind) - 9, "L")


def test_custom_task_gets_its_record_whole(tmp_path):
    (tmp_path / "s.jsonl").write_text('{"question": "a", "label": 1}\n{"text": "b"}')
    found = read_samples(Entry(name="m", file=tmp_path / "m", samples="s.jsonl"), form="record")
    assert found.used == (Sample({"question": "a"}, "1"), Sample("b"))


def test_large_file_is_sampled_reproducibly_in_bounded_memory(tmp_path):
    data = "".join(f"line {at} {'x' * 100}\n" for at in range(100_000)).encode()
    read(tmp_path, "s.txt", "so that imports are not counted")
    tracemalloc.start()
    first = read(tmp_path, "s.txt", data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (first.found, len(first.used)) == (100_000, 256) and peak < len(data) / 10
    assert int(first.used[-1].value.split()[1]) > 90_000
    assert read(tmp_path, "s.txt", data) == first


@given(
    texts=st.lists(st.text('ab,;"\t\né ', min_size=1).map(str.strip).filter(bool), min_size=1),
    separator=st.sampled_from(",;"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_whatever_a_csv_writer_writes_reads_back(tmp_path_factory, texts, separator, encoding):
    stream = io.StringIO()
    csv.writer(stream, delimiter=separator).writerows([("text", "label"), *((t, 1) for t in texts)])
    data = stream.getvalue().encode(encoding)
    samples = read(tmp_path_factory.getbasetemp(), "s.csv", data, quotes=True)
    assert [sample.value for sample in samples.used] == list(dict.fromkeys(texts))


ROWS = [["good", "pos"], ["very bad", "neg"]]
LABELLED = tuple(Sample(*row) for row in ROWS)
CZECH = "Večer jsme šli do kina, děkuji"


@pytest.mark.parametrize(
    ("name", "data", "wanted"),
    [
        ("s.json", json.dumps(ROWS), LABELLED),
        ("s.jsonl", '["good", 1]\n["bad", 0]', (Sample("good", "1"), Sample("bad", "0"))),
        ("s.txt", "good;pos\nvery bad;neg", LABELLED),
        ("s.txt", "good, pos\nvery bad, neg", LABELLED),
        ("s.csv", "good,pos\nvery bad,neg", LABELLED),
        ("s.txt", '{"text": "good", "label": "pos"}', LABELLED[:1]),
        ("s.tsv", 'text\tlabel\n"No" he said\t0', (Sample('"No" he said', "0"),)),
        ("s.csv", 'text,label\n"Hi,1\nall",0', (Sample("Hi,1\nall", "0"),)),
        ("s.txt", b"a\n" * 100_000 + b"caf\xe9", (Sample("a"), Sample("café"))),
        ("s.log", "good", (Sample("good"),)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_ambiguous_file_stops_with_a_line_that_settles_it(tmp_path, name, data, wanted):
    with pytest.raises(Unjudged, match=f"models.m.samples: {name} ") as caught:
        read(tmp_path, name, data)
    keys = tomllib.loads(re.search("samples = {.*}$", str(caught.value))[0])["samples"]
    assert read(tmp_path, keys.pop("path"), data, **keys).used == wanted


@pytest.mark.parametrize(
    ("name", "data", "keys", "wanted"),
    [
        ("s.txt", "review,sentiment\ngood,pos\nvery bad,neg", {"text": "review"}, LABELLED),
        ("s.txt", "Hi, Ann\nBye, Bo", {"format": "lines"}, (Sample("Hi, Ann"), Sample("Bye, Bo"))),
        (
            "s.csv",
            'text,label\n"a,1\n2",0',
            {"quotes": False},
            (Sample('"a', "1"), Sample('2"', "0")),
        ),
        ("s.json", '[["a", "b"]]', {"columns": ["text", "pair"]}, (Sample(("a", "b")),)),
        ("s.jsonl", '{"body": "good"}', {"text": "body"}, (Sample("good"),)),
        ("s.csv", "text:label\ngood:pos", {"separator": ":"}, LABELLED[:1]),
        ("s.txt", CZECH.encode("cp1250"), {"encoding": "cp1250"}, (Sample(CZECH),)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_other_keys_that_settle_a_file(tmp_path, name, data, keys, wanted):
    with pytest.raises(Unjudged, match=next(iter(keys)) if "separator" not in keys else "header"):
        read(tmp_path, name, data)
    assert read(tmp_path, name, data, **keys).used == wanted


@pytest.mark.parametrize(
    ("name", "data", "value"),
    [
        ("s.json", '[["Who won it?", "Ann won the race."]]', ["Who won it?", "Ann won the race."]),
        ("s.txt", "Well, it cost 1,000 pounds.\nYes, I think so.", "Well, it cost 1,000 pounds."),
        ("s.txt", "a" * 99_999 + "é", "a" * 99_999 + "é"),
        ("s.txt", '<meta charset="cp1252"> très', '<meta charset="cp1252"> très'),
        ("s.csv", f'text,label\n"{"a, b " * 40_000}c",1\nd,0', "a, b " * 40_000 + "c"),
        ("s.jsonl", '{"tokens": ["EU", "rejects"], "ner_tags": [3, 0]}', "EU rejects"),
        ("s.jsonl", '{"text": "good", "state": "Ohio"}', "good"),
        ("s.jsonl", '{"state": "a", "question": {"t": 1}}', {"state": "a", "question": {"t": 1}}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_ordinary_file_needs_no_key(tmp_path, name, data, value):
    assert read(tmp_path, name, data).used[0].value == value


def test_excel_in_a_western_language(tmp_path):
    texts = ["It’s a great film", "The café was awful", "Not worth £5 – avoid"]
    found = read(tmp_path, "s.csv", "\r\n".join(["text", *texts]).encode("cp1252"))
    assert [sample.value for sample in found.used] == texts and "read as cp1252" in str(found)


def test_custom_task_gets_a_row_of_a_table_as_a_record(tmp_path):
    def records(data):
        return read(tmp_path, "s.csv", data, "record").used

    assert records("Rig 2\n,x,y,code,label\n0,1,2.5,007,1\n1,-3,1e-3,7,0") == (
        Sample({"x": 1, "y": 2.5, "code": "007"}, "1"),
        Sample({"x": -3, "y": 0.001, "code": "7"}, "0"),
    )
    assert records("id,text,label\n1,42,0") == (Sample("42", "0"),)
    left, right = tmp_path / "l.png", tmp_path / "r.png"
    left.touch(), right.touch()
    assert records("left,right\nl.png,r.png") == (Sample({"left": left, "right": right}),)
    before = read(tmp_path, "s.csv", "left,right\nl.png,r.png", "record").sha256
    right.write_text("changed")
    assert read(tmp_path, "s.csv", "left,right\nl.png,r.png", "record").sha256 != before
    for data, message in [
        ("1,2\n3,4", "has no header"),
        ("l.png,r.png\nr.png,l.png", "has no header"),
        ("x,y\n1,2\nn/a,3\n4,5", "line 3 has no plain number in 'x'"),
        ("x;y\n1,5;2", "line 2 has no plain number in 'x'"),
        ("x,y\n1,2\n3,", "line 3 has no plain number in 'y'"),
        ("left,right\nl.png,gone.png", "row 2 names no file"),
    ]:
        with pytest.raises(Unjudged, match=message):
            records(data)


def test_every_sample_has_its_place_and_the_same_errors(tmp_path):
    read(tmp_path, "s.csv", 'text,label\n"a\nb",1\n\nc,0\nc,0')
    entry = Entry(name="m", file=tmp_path / "m", samples={"path": "s.csv", "limit": 1})
    assert [s.place for s in every_sample(entry, "text")] == [f"s.csv, row {n}" for n in (2, 5, 6)]
    (tmp_path / "s.csv").write_text("text,label\nsecret,0\nsecret,1,2")
    with pytest.raises(Unjudged, match="line 3 has 3 fields") as caught:
        list(every_sample(entry, "text"))
    assert "secret" not in str(caught.value)


@given(
    rows=st.lists(
        st.tuples(st.text("abc", min_size=1, max_size=2), st.sampled_from("01 ")), min_size=1
    ),
    limit=st.integers(1, 8),
    data=st.data(),
)
def test_limit_goes_by_content(tmp_path_factory, rows, limit, data):
    def chosen(rows):
        text = "\n".join(map(",".join, [("text", "label"), *rows]))
        used = read(tmp_path_factory.getbasetemp(), "s.csv", text, limit=limit).used
        places = [int(sample.place.split()[-1]) for sample in used]
        assert places == sorted(places)
        assert [rows[at - 2][0] for at in places] == [sample.value for sample in used]
        return set(used)

    first = chosen(rows)
    assert len({s.value for s in first}) == len(first) == min(limit, len(dict(rows)))
    assert chosen(data.draw(st.permutations(rows + rows[::2]))) == first
    assert len(first - chosen([("new", "1"), *rows])) <= 1
