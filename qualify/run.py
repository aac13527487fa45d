"""The options of a run, and the channel for its records.

The pytest plugin makes one `Run` for each model. The code that loads, exports and compares the
model takes that, and so needs to know nothing of pytest.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, Protocol, TypeVar

from qualify.cache.cache import Cache
from qualify.cases.case import Case
from qualify.errors import Failure, not_the_files_fault
from qualify.evidence import Caveat, Record

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 10


@dataclass(frozen=True)
class Progress:
    """A line for the terminal that says what a long piece of work is doing."""

    text: str


@dataclass(frozen=True)
class FailureFile:
    """A file for reports/_failures. Its bytes are sent beside this message."""

    name: str


class Sink(Protocol):
    """Takes a record, and any bytes that it names, to wherever the report is written."""

    def __call__(self, message: Record | Progress | FailureFile, blob: bytes = b"") -> None: ...


@dataclass(frozen=True)
class Run:
    """What the work on one model needs from the pytest session.

    Attributes:
        cache: Where results are kept between runs.
        send: Takes the model's records.
        depth: "smoke", "standard" or "deep".
        seed: The seed of the sweeps.
        fresh: Whether to ignore what earlier runs have cached.
        threads: How many threads this worker may use.
        saved_case: The case that --case names, if any.
        rerun: Given a saved case's name, returns the command that runs it again.
    """

    cache: Cache
    send: Sink
    depth: str
    seed: int
    fresh: bool
    threads: int
    saved_case: Case | None
    rerun: Callable[[str], str]

    @property
    def hash_notes(self) -> Path | None:
        """The folder in which `known_hash` keeps the hashes of large files. None in a fresh run."""
        return None if self.fresh else self.cache.root

    def caveat(self, id: str, text: str) -> None:
        self.send(Caveat(id, text))

    def progress(self, text: str) -> None:
        self.send(Progress(text))

    def heartbeat(self) -> Callable[[str], None]:
        """Return a function like `progress` for a loop. It drops lines that come too soon."""
        last = time.monotonic()

        def beat(text: str) -> None:
            nonlocal last
            if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
                last = time.monotonic()
                self.progress(text)

        return beat


def computed_once(method: Callable[[Any], T]) -> T:
    """Make a cached property that keeps a failure too, so that failed work is not tried again."""

    @wraps(method)
    def once(self: Any) -> T:
        name = method.__name__
        stored = vars(self)
        if name not in stored:
            try:
                with not_the_files_fault():
                    stored[name] = method(self)
            except Failure as failure:
                stored[name] = failure
        if isinstance(stored[name], Failure):
            raise stored[name].with_traceback(None)
        return stored[name]

    return property(once)  # type: ignore[return-value]
