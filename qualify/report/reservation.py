"""Gives a model's folder to one run at a time."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from qualify.errors import ConfigError
from qualify.portable.logs import giving_up


@contextlib.contextmanager
def reserve(
    folder: Path, request: str, waiting: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Hold the folder's lock. `request` describes the run, and `waiting` announces a wait.

    A run with the same request waits its turn. Any other raises `ConfigError`, since it would
    replace what the first one signed.
    """
    lock = FileLock(folder.with_name(f".{folder.name}.lock"), thread_local=False)
    note = folder.with_name(f".{folder.name}.request")
    waited = False
    with giving_up(f"locking {folder}", OSError):  # The run reports a folder that it cannot write.
        folder.parent.mkdir(parents=True, exist_ok=True)
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.5)
            except Timeout:
                if not note.is_file() or note.read_text("utf-8") != request:
                    advice = "Wait for it, or pass another --reports."
                    raise ConfigError(f"another run is writing {folder}. {advice}") from None
                if not waited:
                    waiting()
                waited = True
        note.write_text(request, "utf-8")
    try:
        yield
    finally:
        lock.release()
