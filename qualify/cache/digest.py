"""Hashes of content."""

import contextlib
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
    """Arrays and files count by their bytes."""
    text = json.dumps(parts, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def stamp_of(file: Path | str) -> tuple[int, ...]:
    """It changes whenever the file may have. One that is not there has an empty stamp."""
    with contextlib.suppress(OSError):
        found = os.stat(file)
        return found.st_size, found.st_ctime_ns, found.st_mtime_ns, found.st_ino, found.st_dev
    return ()


def is_settled(stamp: tuple[int, ...]) -> bool:
    return time.time_ns() - stamp[1] > _SETTLED_NS


def _hash_of(file: Path) -> str:
    """A case's id is asked for many times, and its recordings and pictures are read once."""
    stamp = stamp_of(file)
    return _remembered(file, stamp) if is_settled(stamp) else sha256(file)


@lru_cache(maxsize=4096)
def _remembered(file: Path, _: tuple[int, ...]) -> str:
    return sha256(file)


def _plain(value: Any) -> Any:
    if isinstance(value, Path):
        return _hash_of(value) if value.is_file() else str(value)
    array = np.ascontiguousarray(value)
    if array.dtype.hasobject:
        raise TypeError(f"an input must be text, a path, an array or JSON data, not {value!r}")
    return [str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
