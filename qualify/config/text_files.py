"""Opens text files as editors and spreadsheets really save them."""

import codecs
from pathlib import Path
from typing import TextIO

NOT_UTF8 = "is not UTF-8 or UTF-16 text. Save it as UTF-8."
_TOP_BYTES = 100_000  # The encoding is judged by so much of a file.
_MOST_LINE_BYTES = 4_000_000


def encoding_of(path: Path) -> str:
    """Return Python's name for a file's encoding. Any but UTF-8, -16 or -32 is only a guess."""
    import chardet

    with path.open("rb") as stream:
        top = stream.read(_TOP_BYTES)
        top += stream.readline(_MOST_LINE_BYTES)  # Ending with a line cuts no letter in two.
    guess = chardet.detect(top, max_bytes=len(top) + 1, exclude_encodings=["utf-7", "hz"])
    name = codecs.lookup(guess["encoding"] or "ascii").name
    return "utf-8" if name == "ascii" else name  # Other letters may follow further down.


def open_text(path: Path) -> TextIO:
    """Open a Unicode text file. One in a code page raises `UnicodeError` when it is read."""
    encoding = encoding_of(path)
    return path.open(encoding=encoding if encoding.startswith("utf") else "utf-8")
