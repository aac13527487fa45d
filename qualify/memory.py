"""Tells Python's collector when a model comes and goes."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

_SELDOM = 100_000  # New objects between collections.


@contextlib.contextmanager
def long_lived() -> Iterator[None]:
    """PyTorch and a model are a million objects, which every full collection would walk again."""
    usual = gc.get_threshold()
    gc.set_threshold(_SELDOM)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
    gc.collect()
    gc.freeze()


def give_back() -> None:
    """Return to the system what nothing refers to any more."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()  # What is left is the libraries', and pytest collects five more times as it ends.
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
