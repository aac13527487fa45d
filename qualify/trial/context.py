"""What a trial is given by whoever runs it."""

import errno
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Protocol, TypeVar

from qualify.cases.case import Case
from qualify.errors import Failure, Unjudged
from qualify.export.cache import Cache

T = TypeVar("T")


class Sink(Protocol):
    """Takes evidence, as JSON data and optional bytes, to wherever the report is written."""

    def __call__(self, kind: str, data: Any, blob: bytes = b"") -> None: ...


@dataclass(frozen=True)
class Context:
    cache: Cache
    send: Sink
    depth: str = "standard"
    seed: int = 0
    fresh: bool = False
    threads: int = 1
    saved_case: Case | None = None
    rerun: Callable[[str], str] = str  # A saved case's name -> the command that runs it again.


def step(method: Callable[[Any], T]) -> T:
    """A cached property that keeps a failure too, so that a failed step is not tried again."""
    name = f"_{method.__name__}_result"

    @wraps(method)
    def once(self: Any) -> T:
        if name not in vars(self):
            try:
                vars(self)[name] = method(self)
            except Failure as failure:
                vars(self)[name] = failure
            except OSError as error:
                full = error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
                advice = "Free some space" if full else "Check the path and its permissions"
                facts = [f"{advice}, or point QUALIFY_CACHE elsewhere."]
                vars(self)[name] = Unjudged(f"A file cannot be used: {error}", facts, blocking=True)
            except Exception:
                lines = traceback.format_exc(limit=-4).splitlines()
                title = "qualify itself failed. Please report this"
                vars(self)[name] = Unjudged(title, lines, blocking=True)
        if isinstance(vars(self)[name], Failure):
            raise vars(self)[name].with_traceback(None)
        return vars(self)[name]

    return property(once)  # type: ignore[return-value]
