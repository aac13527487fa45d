"""The error of `qualify.check`."""

from collections.abc import Iterable

from qualify.errors import labelled


class CheckError(SystemExit, ValueError):
    """`qualify.check` cannot use what it was given, and has changed nothing.

    Catch it as a `ValueError`. It is also a `SystemExit`, so that a script which does not catch it
    prints the message with no traceback, and exits with status 1.
    """

    def __init__(self, title: str, facts: Iterable[tuple[str, str]] = ()) -> None:
        super().__init__("\n  ".join([f"qualify.check: {title}", *labelled(facts)]))
