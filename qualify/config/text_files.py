"""Opens text files as editors and spreadsheets really save them."""

import codecs
from pathlib import Path
from typing import TextIO

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
NOT_UTF8 = "is not UTF-8 or UTF-16 text. Save it as UTF-8."


def encoding_of(path: Path) -> str:
    with path.open("rb") as stream:
        start = stream.read(256)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 4:  # UTF-16 without its mark.
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def open_text(path: Path) -> TextIO:
    """Any line ending reads as a newline."""
    return path.open(encoding=encoding_of(path))
