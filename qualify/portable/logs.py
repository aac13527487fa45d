"""Tells pytest's log what qualify gave up on, and why.

Everything goes to the logger `qualify` at the level INFO, so `--log-cli-level=INFO` shows it.
"""

from __future__ import annotations

import logging
from types import TracebackType

LOGGER = logging.getLogger("qualify")
_MOST_LETTERS = 300


def log_giving_up(what: str, why: BaseException | str) -> None:
    """Log that `what`, such as "reading the cache", was given up because of `why`."""
    if isinstance(why, BaseException):
        why = f"{type(why).__name__}: {why}"
    if LOGGER.getEffectiveLevel() <= logging.INFO:
        text = f"gave up {what}: {' '.join(why.split())[:_MOST_LETTERS]}"
        # Not `LOGGER.info`, since logging is disabled while a model's libraries run.
        LOGGER.handle(LOGGER.makeRecord(LOGGER.name, logging.INFO, "", 0, text, (), None))


class giving_up:
    """Like `contextlib.suppress(*errors)`, but it logs the error as `log_giving_up` does."""

    def __init__(self, what: str, *errors: type[BaseException]) -> None:
        self._what = what
        self._errors = errors

    def __enter__(self) -> None:
        return None

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if not isinstance(error, self._errors):
            return False
        log_giving_up(self._what, error)
        return True
