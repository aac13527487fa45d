"""Tells Python's garbage collector when a model is loaded, and when it is dropped."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

from qualify.portable.logs import giving_up

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # While a model loads. Python's default is far lower.


@contextlib.contextmanager
def long_lived() -> Iterator[None]:
    """Hide from the garbage collector what the block creates, until `give_back` is called.

    PyTorch and a model are a million objects, which every full collection would walk again.
    """
    usual_thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual_thresholds)
    gc.collect()
    gc.freeze()


def give_back() -> None:
    """Return to the operating system the memory that nothing refers to any more."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()  # What is left is the libraries', and pytest collects five more times as it ends.
    with giving_up("returning free memory through glibc", OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
