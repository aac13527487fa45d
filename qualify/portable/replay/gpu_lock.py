"""Lets one replay at a time use a machine's GPU. A second would spoil the first's latency."""

from __future__ import annotations

import contextlib
import fcntl
import os
import tempfile
from pathlib import Path
from typing import Iterator


@contextlib.contextmanager
def gpu_to_itself() -> Iterator[None]:
    """Wait until no other replay runs here. The system frees the lock if its holder is killed."""
    # The lock is on a folder: any user may open a folder in /tmp, but not another user's file.
    folder = Path(tempfile.gettempdir(), "qualify-gpu.lock")
    try:
        folder.mkdir()
        folder.chmod(0o755)
    except FileExistsError:
        pass  # An earlier replay made it.
    lock = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("waiting for another replay to finish with the GPU", flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)
