"""Hashes of content, and stamps that tell cheaply whether a file has changed."""

import hashlib
import json
import os
import time
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from qualify.portable.files import sha256

_SETTLED_NS = 3e9  # A second change within one tick of the clock would leave no trace.


def digest(*parts: Any) -> str:
    """Return 32 hex digits that stand for JSON data. Arrays and files count by their bytes."""
    text = json.dumps(parts, sort_keys=True, default=_as_json)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def stamp_of(file: Path | str) -> tuple[int, ...]:
    """Return a file's size, ctime, mtime, inode and device, which change whenever it may have.

    A file that is not there has an empty stamp.
    """
    try:
        status = os.stat(file)
    except OSError:  # Being absent is a state like any other.
        return ()
    return status.st_size, status.st_ctime_ns, status.st_mtime_ns, status.st_ino, status.st_dev


def is_settled(stamp: tuple[int, ...]) -> bool:
    """Return whether a file last changed so long ago that another change would alter its stamp."""
    ctime = stamp[1]
    return time.time_ns() - ctime > _SETTLED_NS


def _hash_of_file(file: Path) -> str:
    """Return a file's SHA-256. It is asked for often, so an unchanged file is read only once."""
    stamp = stamp_of(file)
    return _remembered_hash(file, stamp) if is_settled(stamp) else sha256(file)


@lru_cache(maxsize=4096)
def _remembered_hash(file: Path, stamp: tuple[int, ...]) -> str:
    """Return a file's SHA-256. `stamp` serves only as part of `lru_cache`'s key."""
    return sha256(file)


def _as_json(value: Any) -> Any:
    """Return the JSON data that stands for a path or an array in a digest."""
    if isinstance(value, Path):
        return _hash_of_file(value) if value.is_file() else str(value)
    array = np.ascontiguousarray(value)
    if array.dtype.hasobject:
        raise TypeError(f"an input must be text, a path, an array or JSON data, not {value!r}")
    return [str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
