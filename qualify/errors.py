"""The ways in which a run goes wrong, each with a message meant for the user."""

import contextlib
import difflib
import errno
import re
import textwrap
import traceback
from collections.abc import Iterable, Iterator
from typing import NoReturn

from qualify.portable.children import ChildFailure
from qualify.portable.logs import log_giving_up

MISMATCH = "mismatch"  # The cause that all wrong values and decisions share.
# What Python and the libraries say when an allocation fails. A user's own words do not count.
_NO_MEMORY = re.compile(
    r"^\w*MemoryError\b|\[Errno 12\]|std::bad_alloc|DefaultCPUAllocator: (can't|not enough)"
    r"|Failed to allocate memory for requested buffer|memory allocation of \d+ bytes failed"
    r"|failed to map segment|pthread_create failed|can't start new thread|[Uu]nable to mmap"
    r"|Cannot allocate memory \((os error )?12\)|cannot allocate memory for thread-local"
)


class ConfigError(Exception):
    """A mistake in the options or in models.toml."""


class Failure(AssertionError):
    """A check did not hold, so the file is rejected."""

    rejects = True

    def __init__(
        self, title: str, facts: Iterable[str] = (), *, cause: str = "", blocking: bool = False
    ) -> None:
        self.title = title
        self.facts = list(facts)
        self.cause = cause or title  # Failures that share a cause are explained once.
        self.blocking = blocking  # Nothing that needs the same step can run.
        super().__init__("\n  ".join([title, *self.facts]))


class Unjudged(Failure):
    """The entry or the machine is at fault, so nothing is known about the file."""

    rejects = False


class MachineTrouble(Unjudged):
    """The machine failed. Another run may not, so nothing may be concluded from it, or cached."""

    def __init__(self, title: str, facts: Iterable[str] = ()) -> None:
        super().__init__(title, facts, blocking=True)


class OutOfMemory(MachineTrouble):
    """An allocation failed in this process, or in a library that it called."""


class NotApplicable(Exception):
    """The model has nothing for this check to look at."""


def not_applicable(reason: str) -> NoReturn:
    """End the test. The reports give the reason, and the model can still qualify."""
    raise NotApplicable(reason)


def assert_that(condition: object, title: str, *facts: str) -> None:
    """Reject the file with this message, and no traceback, unless the condition holds."""
    if not condition:
        raise Failure(title, facts)


def assert_none(
    title: str, problems: Iterable[str], *, cause: str = "", blocking: bool = False
) -> None:
    """Fail with the problems, cut to fit a screen, if there are any."""
    found = list(problems)
    if len(found) > 12:
        found[12:] = [f"... and {len(found) - 12} more"]
    if found:
        raise Failure(title, found, cause=cause, blocking=blocking)


def labelled(lines: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Facts under their headings, to fit a screen. Empty ones are left out."""
    for heading, body in lines:
        wrapped = textwrap.wrap(body, 89, break_long_words=False, break_on_hyphens=False)
        yield from (f"{'' if at else heading:<9}{line}" for at, line in enumerate(wrapped))


def out_of_memory(error: BaseException) -> bool:
    return isinstance(error, OutOfMemory) or isinstance(machines_fault(error), OutOfMemory)


def machines_fault(error: BaseException | str) -> MachineTrouble | None:
    """What to report if the machine caused this error, which may be given as its `brief`."""
    if isinstance(error, ChildFailure):
        return MachineTrouble(str(error), error.facts)
    text = error if isinstance(error, str) else brief(error)
    if isinstance(error, MemoryError) or _NO_MEMORY.search(text):
        advice = "Free some, run fewer workers, or use a larger machine."
        return OutOfMemory("This machine ran out of memory", [text, advice])
    if text.startswith("SystemError"):
        advice = "It does so when memory runs out. Free some, and run again."
        return MachineTrouble("Python itself failed", [text, advice])
    if text.startswith(("ImportError", "ModuleNotFoundError")):
        return MachineTrouble("A library is missing or does not load", [text])
    return None


@contextlib.contextmanager
def ignoring_refusals(what: str) -> Iterator[None]:
    """Give up `what` if the model refuses the block's input. Trouble of the machine is raised."""
    try:
        yield
    except MachineTrouble:
        raise
    except Unjudged as refusal:
        log_giving_up(what, refusal)


def raise_if_the_machines_fault(error: BaseException | str) -> None:
    if fault := machines_fault(error):
        raise fault from None


def as_failure(error: BaseException) -> Failure:
    """What went wrong in one of qualify's own steps, which says nothing about the file."""
    if fault := error if isinstance(error, Failure) else machines_fault(error):
        return fault
    if isinstance(error, SystemExit):
        place = traceback.extract_tb(error.__traceback__)[-1]
        facts = [f"It did so at {place.filename}:{place.lineno}. Raise an error there instead."]
        return Unjudged("The model's own code called sys.exit()", facts, blocking=True)
    if isinstance(error, OSError):
        full = error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
        advice = "Free some space" if full else "Check the path and its permissions"
        facts = [f"{advice}, or point QUALIFY_CACHE elsewhere."]
        return Unjudged(f"A file cannot be used: {error}", facts, blocking=True)
    lines = "".join(traceback.format_exception(error, limit=-4, chain=False)).splitlines()
    return Unjudged("qualify itself failed. Please report this", lines, blocking=True)


@contextlib.contextmanager
def not_the_files_fault() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise as_failure(error) from None


def suggest(word: str, choices: Iterable[str]) -> str:
    names = sorted(choices)
    close = difflib.get_close_matches(word.lower(), names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names)}."


def brief(error: BaseException) -> str:
    """A library's exception as one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:400]}{'...' if len(text) > 400 else ''}"
