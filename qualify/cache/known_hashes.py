"""Hashes of large files, kept while the system vouches that a file is untouched."""

import contextlib
import os
from pathlib import Path

from qualify.cache.digest import digest, is_settled, stamp_of
from qualify.portable.files import sha256, write_atomic

_LARGE = 64 << 20


def known_hash(file: Path, folder: Path | None) -> str:
    """No program can set the time of a change back, but some file systems only mirror mtime."""
    size, changed, modified, *_ = stamp = stamp_of(file) or (0, 0, 0)
    trusted = os.name == "posix" and changed != modified and is_settled(stamp)
    if folder is None or size < _LARGE or not trusted:
        return sha256(file)
    note = folder / "hashes" / digest(str(file.resolve()))
    with contextlib.suppress(OSError, ValueError):
        noted, known = note.read_text().split()
        if noted == digest(stamp, known):
            return known
    found = sha256(file)
    with contextlib.suppress(OSError):
        write_atomic(note, f"{digest(stamp, found)} {found}".encode())
    return found
