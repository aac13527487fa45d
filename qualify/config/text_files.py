"""Opens text files as editors and spreadsheets really save them."""

import codecs
from pathlib import Path
from typing import TextIO

NOT_UTF8 = "is not UTF-8 or UTF-16 text. Save it as UTF-8."
_TOP_BYTES = 100_000
_MOST_BYTES = 4_000_000


def encoding_of(path: Path) -> str:
    """Python's name for it. Only UTF-8, UTF-16 and UTF-32 are more than a guess."""
    import chardet

    with path.open("rb") as stream:
        top = stream.read(_TOP_BYTES) + stream.readline(_MOST_BYTES)  # Cuts no letter in two.
    found = chardet.detect(top, max_bytes=len(top) + 1, exclude_encodings=["utf-7", "hz"])
    name = codecs.lookup(found["encoding"] or "ascii").name
    return "utf-8" if name == "ascii" else name  # Other letters may follow further down.


def open_text(path: Path) -> TextIO:
    """Any line ending reads as a newline. A code page raises `UnicodeError` when it is read."""
    encoding = encoding_of(path)
    return path.open(encoding=encoding if encoding.startswith("utf") else "utf-8")
