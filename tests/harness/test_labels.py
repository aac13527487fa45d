"""Which class a label means."""

from pathlib import Path

import pytest
from in_process import judge

from qualify.config.entry import Entry
from qualify.config.samples import Sample
from qualify.errors import Unjudged
from qualify.evidence import Answers
from qualify.reference.classes import Classes, only_names_folders


def meanings(labels, names="abc", **keys):
    entry = Entry(name="m", file=Path("models.toml"), samples={"path": "s.csv", **keys})
    return "".join(map(Classes(entry, list(names), labels.split()).meaning, labels.split()))


def test_names_and_numbers():
    assert meanings("0 2.0 B x") == "acbx"
    assert meanings("3 1 2.0") == "cab"
    assert meanings("3 1.0", names="321") == "31"
    assert meanings("-1 1 7", classes=[-1, 0, 1]) == "ac7"
    assert meanings("c POS", classes=["c", "mid", "pos"]) == "ac"


@pytest.mark.parametrize(
    ("labels", "keys"), [("1 3", {}), ("-1 0 1", {}), ("0 2 4", {}), ("0", {"classes": [0, 1]})]
)
def test_numbers_that_do_not_fit_stop_the_run(labels, keys):
    with pytest.raises(Unjudged, match=r"(?s)samples: s\.csv .* 0 to 2.*classes = \["):
        meanings(labels, **keys)


def test_a_folder_is_a_transcript_only_if_something_in_it_says_so():
    assert only_names_folders([(Sample(Path("p225/1.wav"), "p225"), "HELLO")])
    assert not only_names_folders([(Sample(Path("yes/1.wav"), "yes"), "YES")])
    assert not only_names_folders([(Sample(Path("p225/1.wav"), "hi"), "HELLO")])


@pytest.mark.slow
def test_labels_from_one_reach_the_answers(tmp_path, checkpoints):
    (tmp_path / "s.csv").write_text("text,label\nok,1\nword,2\nok word,3")
    keys = {"task": "text-classification", "axes": {"batch": [1, 2], "sequence": [2, 24]}}
    found = judge(tmp_path, checkpoint=str(checkpoints["modernbert"]), samples="s.csv", **keys)
    assert found.verdict == "qualified" and "1 to 3 were taken for classes 0 to 2" in found.caveats
    assert "tokenizer" not in found.caveats
    rows = sorted(found.evidence.last(Answers).rows, key=lambda row: row.place)
    assert [row.label for row in rows] == ["red", "green", "blue"]
