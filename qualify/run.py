"""Private. What the steps of one model are given by whoever runs them."""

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
    text: str


@dataclass(frozen=True)
class FailureFile:
    """A file for reports/_failures."""

    name: str


class Sink(Protocol):
    """Takes a record, and any bytes that it names, to wherever the report is written."""

    def __call__(self, message: Record | Progress | FailureFile, blob: bytes = b"") -> None: ...


@dataclass(frozen=True)
class Run:
    cache: Cache
    send: Sink
    depth: str
    seed: int
    fresh: bool
    threads: int
    saved_case: Case | None
    rerun: Callable[[str], str]  # A saved case's name -> the command that runs it again.

    @property
    def hash_notes(self) -> Path | None:
        return None if self.fresh else self.cache.root

    def caveat(self, id: str, text: str) -> None:
        self.send(Caveat(id, text))

    def progress(self, text: str) -> None:
        self.send(Progress(text))

    def heartbeat(self) -> Callable[[str], None]:
        """`progress` for a long step, which may call it as often as it likes."""
        last = time.monotonic()

        def beat(text: str) -> None:
            nonlocal last
            if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
                last = time.monotonic()
                self.progress(text)

        return beat


def computed_once(method: Callable[[Any], T]) -> T:
    """A cached property that keeps a failure too, so that a failed step is not tried again."""

    @wraps(method)
    def once(self: Any) -> T:
        done = vars(self)
        if method.__name__ not in done:
            try:
                with not_the_files_fault():
                    done[method.__name__] = method(self)
            except Failure as failure:
                done[method.__name__] = failure
        if isinstance(done[method.__name__], Failure):
            raise done[method.__name__].with_traceback(None)
        return done[method.__name__]

    return property(once)  # type: ignore[return-value]
