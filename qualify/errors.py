"""The ways in which a run goes wrong, each with a message meant for the user.

The class of an error says who is to blame. A plain `Failure` rejects the ONNX file. `Unjudged`
blames the entry or the machine, and leaves the verdict incomplete. `ConfigError` ends the run
before any test. `assert_that`, `assert_none` and `not_applicable` are public.
"""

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
_MOST_PROBLEMS = 12  # More would push a failure's title off the screen.
_HEADING_WIDTH = 9
_TEXT_WIDTH = 89  # With a heading and a failure's indent, a line has 100 characters.
_TRACEBACK_FRAMES = 4  # The innermost ones are shown.
_MOST_BRIEF_LETTERS = 400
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
    """A check did not hold, so the file is rejected.

    Attributes:
        title: The first line of the message.
        facts: The lines below it.
        cause: What went wrong at bottom. Failures that share a cause are explained once.
        blocking: Whether no test can run that needs what failed, such as the export.
    """

    rejects = True

    def __init__(
        self, title: str, facts: Iterable[str] = (), *, cause: str = "", blocking: bool = False
    ) -> None:
        self.title = title
        self.facts = list(facts)
        self.cause = cause or title
        self.blocking = blocking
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
    """End the test because it has nothing to look at. The model can still qualify.

    Args:
        reason: Why the test does not apply. The reports show it.

    Raises:
        NotApplicable: Always. From a fixture it is a skip.
    """
    raise NotApplicable(reason)


def assert_that(condition: object, title: str, *facts: str) -> None:
    """Reject the file unless the condition holds.

    Args:
        condition: What must be true.
        title: The first line of the message.
        *facts: Further lines, such as advice.

    Raises:
        AssertionError: The condition is false. It is shown without a traceback.
    """
    if not condition:
        raise Failure(title, facts)


def assert_none(
    title: str, problems: Iterable[str], *, cause: str = "", blocking: bool = False
) -> None:
    """Reject the file if there are any problems.

    Args:
        title: The first line of the message.
        problems: A line for each problem. A long list is cut to fit a screen.
        cause: Failures that share a cause are explained once. By default it is the title.
        blocking: Whether no test can run that needs what failed.

    Raises:
        AssertionError: There is a problem. It is shown without a traceback.
    """
    lines = list(problems)
    if len(lines) > _MOST_PROBLEMS:
        lines[_MOST_PROBLEMS:] = [f"... and {len(lines) - _MOST_PROBLEMS} more"]
    if lines:
        raise Failure(title, lines, cause=cause, blocking=blocking)


def labelled(lines: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Lay out (heading, text) pairs as two columns of a screen. Empty texts are left out."""
    for heading, body in lines:
        wrapped = textwrap.wrap(body, _TEXT_WIDTH, break_long_words=False, break_on_hyphens=False)
        for index, line in enumerate(wrapped):
            margin = heading if index == 0 else ""
            yield f"{margin:<{_HEADING_WIDTH}}{line}"


def out_of_memory(error: BaseException) -> bool:
    return isinstance(error, OutOfMemory) or isinstance(machines_fault(error), OutOfMemory)


def machines_fault(error: BaseException | str) -> MachineTrouble | None:
    """Return what to report if the machine caused this error, or None if it did not.

    `error` is an exception, or the line that `brief` made of one.
    """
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
    """Return an error of qualify's own work as a `Failure`. Any other kind is `Unjudged`."""
    if isinstance(error, Failure):
        return error
    if fault := machines_fault(error):
        return fault
    if isinstance(error, SystemExit):
        place = traceback.extract_tb(error.__traceback__)[-1]
        facts = [f"It did so at {place.filename}:{place.lineno}. Raise an error there instead."]
        return Unjudged("The model's own code called sys.exit()", facts, blocking=True)
    if isinstance(error, OSError):
        is_full = error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
        advice = "Free some space" if is_full else "Check the path and its permissions"
        facts = [f"{advice}, or point QUALIFY_CACHE elsewhere."]
        return Unjudged(f"A file cannot be used: {error}", facts, blocking=True)
    frames = traceback.format_exception(error, limit=-_TRACEBACK_FRAMES, chain=False)
    lines = "".join(frames).splitlines()
    return Unjudged("qualify itself failed. Please report this", lines, blocking=True)


@contextlib.contextmanager
def not_the_files_fault() -> Iterator[None]:
    """Raise any error of the block as `as_failure` words it, so that a crash rejects no file."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise as_failure(error) from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice nearest to a mistyped word, or else all of them."""
    names = sorted(choices)
    close = difflib.get_close_matches(word.lower(), names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names)}."


def brief(error: BaseException) -> str:
    """Return an exception as one line, which starts with the name of its class."""
    text = " ".join(str(error).split())
    if len(text) > _MOST_BRIEF_LETTERS:
        text = f"{text[:_MOST_BRIEF_LETTERS]}..."
    return f"{type(error).__name__}: {text}"
