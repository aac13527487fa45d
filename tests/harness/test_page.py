"""report.html and index.html."""

from html.parser import HTMLParser

import catalogue
from project import classifier

HOSTILE = "<script>alert(1)</script>&amp;]]>\x07\u202eשלום"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.tags = "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_page_is_self_contained_and_leads_with_the_verdict(signed_off):
    page, signoff = Page(signed_off.reports / "tiny/report.html"), signed_off.signoff("tiny")
    assert not [tag for tag, attributes in page.tags if {"src", "href"} & set(attributes)]
    top = page.text.partition("Shapes tested")[0]
    for fact in (
        "qualified",
        "jetpack-5.1",
        signoff["files"]["model/model.onnx"],
        *signoff["caveats"],
    ):
        assert fact in top
    assert sum(tag == "circle" for tag, _ in page.tags) > len(signoff["shapes"])
    assert ("a", {"href": "./tiny/report.html"}) in Page(signed_off.reports / "index.html").tags


def test_samples_stay_text_and_failures_are_drawn(project, checkpoints):
    good = checkpoints["modernbert"]
    samples = project.write(
        "samples.tsv", f"text\tlabel\n{HOSTILE}\t{HOSTILE}\n{'word ' * 99}\tRED\n"
    )
    broken = catalogue.mask_ignored(good, project.root / "file/m.onnx")
    project.models({"tiny": classifier(good, samples=samples, onnx=broken)})
    project.write("test_x.py", f"def test_x(export): raise AssertionError({HOSTILE!r})")
    project.pytest("--junitxml=own.xml")
    page = Page(project.reports / "tiny/report.html")
    shown = "<script>alert(1)</script>&amp;]]>\\u0007\\u202eשלום"
    assert page.text.count(shown) >= 2 and shown in project.told("tiny")
    assert "script" not in dict(page.tags)
    assert "assert_parity()" in page.text
    assert sum(attributes.get("class") == "cross" for _, attributes in page.tags) >= 3
    assert "attention mask is ignored" in (project.root / "own.xml").read_text()
    signoff = project.signoff("tiny")
    assert (signoff["samples"]["used"], signoff["samples"]["truncated"]) == (2, 1)
